"""Sampler."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cuops._arrays import Array, Layout
from cuops._core import Argument, Example, Inputs, Job, Op, index, on_host, read, written
from cuops._ops import checks
from cuops._ops.sampling.options import Options
from cuops._ops.sampling.reference import BAD_LOGITS, sample
from cuops._runtime.fields import Fields, indices
from cuops._runtime.plan import Constants, Gpu, Plan, plan_launch

_DTYPES = ("float16", "bfloat16", "float32")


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
        """Returns the tokens, as int64 `[B]`. Each option is a number, or an array `[B]`: float32, but integers for top_k.

        Args:
            logits: `[B, V]` in float16, bfloat16 or float32. A logit of -inf is never drawn.
            seeds: Integers `[B]`, such as one for each request.
            positions: Integers `[B]`, such as the lengths so far. Each pair of seed and position is an independent draw.
            temperature: Divides the logits. 0 gives the first maximum.
            top_k: Keeps so many of the likeliest tokens, and all that tie with the last. 0 is off.
            top_p: Keeps the fewest of the likeliest tokens whose probabilities reach this, and all that tie with the last.
            min_p: Keeps the tokens that have at least this share of the likeliest one's probability.
            out: The array to fill and return.
        """
        new = self._run((logits, seeds, positions, temperature, top_k, top_p, min_p, out))
        return new[0] if out is None else out

    def _prepare(self, logits: Layout, seeds: Layout, positions: Layout, *rest: Any) -> Job:
        options, out = Options(*rest[:-1]), rest[-1]
        checks.dtype(logits, _DTYPES)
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
        yield from ()


def _launch(gpu: Gpu, tokens: Layout, logits: Layout, seeds: Layout, positions: Layout, options: Options) -> Plan:
    checks.row_size(logits, logits.shape[1])
    rows, vocabulary = logits.shape[0], operator.index(logits.shape[1])
    constants: Constants = {"Logit": logits.dtype, "VOCABULARY": vocabulary, "WIDTH": logits.width}
    fields: Fields = {
        "logits": logits,
        "seeds": indices(seeds),
        "positions": indices(positions),
        "options": options.fields(),
        "tokens": tokens.elements(),
        "rows": rows,
        "bad_logits": BAD_LOGITS,
    }
    return plan_launch(gpu, "sampling/sample.cu", "sample", constants, fields, thread_blocks=rows, threads=512)
