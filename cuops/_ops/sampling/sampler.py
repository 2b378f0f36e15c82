"""Sampler."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Argument, Example, Inputs, Job, Op, index, on_host, read, written
from cuops._ops import checks
from cuops._ops.sampling.options import Options
from cuops._ops.sampling.reference import BAD_LOGITS, sample
from cuops._runtime.fields import Fields, indices
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch, power_of_two_above

_TOKENS_OF_THREAD = 8
"""A thread gets more only once the team is as large as it can be."""
_MOST_BLOCKS, _CLUSTERED_THREADS = 8, 256
"""The blocks of a cluster, and the threads of each. On an H100, no other shape is much faster at any batch size."""


@dataclass(frozen=True)
class Sampler(Op):
    """Draws a token from each row of logits, after temperature, top-k, top-p and min-p, in that order.

    A row's token depends only on that row, its options, its seed and its position. So there is no random state, and a
    request gets the same text in any batch.

    Example:
        >>> import numpy as np
        >>> logits = np.float32([[1, 3, 3, 2], [0, 0, 0, 9]])
        >>> Sampler()(logits, [7, 8], [0, 0], temperature=np.float32([0, 0.8]), top_p=0.9).tolist()
        [1, 3]
    """

    _ARGUMENTS = (
        read("logits"),
        index("seeds"),
        index("positions"),
        read("temperature", or_number=True),
        Argument("top_k", "index", number_type=int),
        read("top_p", or_number=True),
        read("min_p", or_number=True),
        written("out", optional=True),
    )

    def __call__(
        self,
        logits: Array,
        seeds: Array | Sequence[int],
        positions: Array | Sequence[int],
        *,
        temperature: Array | float = 1.0,
        top_k: Array | Sequence[int] | int = 0,
        top_p: Array | float = 1.0,
        min_p: Array | float = 0.0,
        out: Array | None = None,
    ) -> Array:
        """Returns the tokens, as int64 `[B]`.

        An option is a number or an array `[B]`, of float32 or for top_k integers.

        Args:
            logits: `[B, V]` in float16, bfloat16 or float32. A logit of -inf is never drawn.
            seeds: Integers `[B]`, such as one for each request.
            positions: Integers `[B]`, such as the lengths so far. Each pair of seed and position draws anew.
            temperature: Divides the logits. 0 gives the first maximum.
            top_k: Keeps this many of the likeliest tokens, and all that tie with the last. 0 is off.
            top_p: Keeps the fewest of the likeliest tokens whose probabilities reach this, with ties likewise.
            min_p: Keeps the tokens that have at least this share of the likeliest one's probability.
            out: The array to fill and return, with any stride.
        """
        new = self._run((logits, seeds, positions, temperature, top_k, top_p, min_p, out))
        return new[0] if out is None else out

    def _prepare(self, logits: Layout, seeds: Layout, positions: Layout, *rest: Any) -> Job:
        options, out = Options(*rest[:-1]), rest[-1]
        checks.dtype(logits, checks.FLOATS_TO_32_BITS)
        if logits.ndim != 2 or logits.shape[1] == 0:
            raise checks.wrong_shape(logits, "[B, V], with a V of at least 1")
        logits, rows = checks.contiguous_rows(logits), logits.shape[0]
        checks.index_vector(seeds, rows)
        checks.index_vector(positions, rows)
        options.check(rows)
        tokens = out or Layout.new("tokens", "int64", (rows,))
        checks.dtype(tokens, ("int64",))
        checks.shape(tokens, rows)
        arguments = tokens, logits, seeds, positions, options
        return Job(on_host(sample, *arguments), lambda gpu: [_launch(gpu, *arguments)], () if out else (tokens,))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        rows, rng = inputs.tokens, inputs.rng
        state = {"seeds": rng.integers(0, 2**31, rows), "positions": rng.integers(0, 4096, rows, np.int32)}
        numbers = {"temperature": 0.8, "top_k": 20, "top_p": 0.9}
        yield Example("sampler", Sampler(), {"logits": inputs.normal(rows, 520), **state, **numbers})
        arguments = {
            "logits": inputs.normal(rows, 301, dtype="float32"),
            **state,
            "temperature": rng.choice([0, 0.7, 1, 1.5], rows).astype(np.float32),
            "top_k": rng.choice([0, 5, 100], rows),
            "top_p": rng.choice([0.5, 0.9, 1], rows).astype(np.float32),
            "min_p": rng.choice([0, 0.05], rows).astype(np.float32),
            "out": np.full(rows, -1),
        }
        yield Example("sampler_by_row", Sampler(), arguments, written=("out",), bad=("top_k", 2, -1))


def _team(gpu: Gpu, vocabulary: int) -> tuple[int, int]:
    """The blocks that share a row, and the threads of each."""
    threads = power_of_two_above(ceil_div(vocabulary, _TOKENS_OF_THREAD))
    blocks = min(ceil_div(threads, _CLUSTERED_THREADS), _MOST_BLOCKS) if gpu.arch >= 90 else 1
    return blocks, max(min(threads // blocks, _CLUSTERED_THREADS if blocks > 1 else 1024), 64)


def _launch(gpu: Gpu, tokens: Layout, logits: Layout, seeds: Layout, positions: Layout, options: Options) -> Plan:
    checks.row_size(logits, logits.shape[1])
    rows, vocabulary = logits.shape[0], operator.index(logits.shape[1])
    cluster, threads = _team(gpu, vocabulary)
    shared_bytes = 1024 * (12 + 2 * cluster)
    constants: Constants = {
        "Logit": logits.dtype,
        "VOCABULARY": vocabulary,
        "WIDTH": math.gcd(vocabulary, logits.width, 4),
        "CLUSTER": cluster,
        "SHARED_BYTES": shared_bytes,
    }
    fields: Fields = {
        "logits": logits,
        "seeds": indices(seeds),
        "positions": indices(positions),
        "options": options.fields(),
        "tokens": tokens.elements(),
        "rows": rows,
        "bad_logits": BAD_LOGITS,
    }
    return plan_launch(
        gpu,
        "sampling/sample.cu",
        "sample",
        constants,
        fields,
        thread_blocks=rows * cluster,
        threads=threads,
        cluster=cluster,
        shared_bytes=shared_bytes,
    )
