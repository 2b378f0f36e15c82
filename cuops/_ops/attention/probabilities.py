"""The matrix of probabilities that FlashAttention returns under dropout, for `cuops.compat`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._core import Example, Inputs, Job, number, on_host, read
from cuops._ops import checks
from cuops._ops.attention.arguments import check_rows
from cuops._ops.attention.base import SLOPES, by_sequence
from cuops._ops.attention.dropout import SEED
from cuops._ops.attention.packed import OFFSETS, Packed
from cuops._ops.attention.problem import LIMIT, Problem
from cuops._ops.attention.reference import extents_of, key_blocks, query_blocks, scores_of, sequences_of
from cuops._ops.attention.schedule import mask_constants, mask_fields
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS, _ROUNDING = 256, 128


@dataclass(frozen=True, kw_only=True)
class SignedProbabilities(Packed):
    """Computes the probabilities `[B, H, queries, keys]` from a call's LSE.

    Those that dropout drops are negative. The last two axes are rounded up to a multiple of 128.
    """

    _ARGUMENTS = (
        *(read("query"), read("key"), read("lse"), *OFFSETS, SLOPES, SEED),
        *(number("max_seqlen_q", int), number("max_seqlen_k", int)),
    )

    def _prepare(self, query: Layout, key: Layout, lse: Layout, *rest: Any) -> Job:
        *others, most_queries, most_keys = rest
        batch, key, _, extras = self._checked(query, key, key, *others)
        checks.dtype(lse, ("float32",))
        checks.shape(lse, *self._lse_shape(query))
        sides = (
            checks.within("max_seqlen_q", most_queries, 0, LIMIT),
            checks.within("max_seqlen_k", most_keys, 0, LIMIT),
        )
        shape = batch.sequences, query.shape[-2], *[_ROUNDING * ceil_div(side, _ROUNDING) for side in sides]
        matrix = Layout.new("probabilities", query.dtype, shape)
        rows, lse = (by_sequence(array, query, batch) for array in (check_rows(query), self._lse_by_token(lse)))
        problem = Problem(batch, self._scoring(query.shape[-1]), rows, key, None, None, lse, **extras)
        return Job(on_host(_reference, problem, matrix), lambda gpu: [_launch(gpu, problem, matrix)], (matrix,))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        heads = {name: inputs.normal(inputs.tokens, 1, 64, dtype="float16") for name in ("query", "key")}
        yield Example(
            "attention_probabilities",
            SignedProbabilities(dropout=0.25),
            {**heads, "lse": 3 + abs(inputs.normal(inputs.tokens, 1, dtype="float32"))},
            call=lambda op, **arrays: op._run((*arrays.values(), None, None, None, 7, 100, 100))[0],
            aligned=tuple(heads),
            tolerance=2e-3,
        )


def _reference(problem: Problem, matrix: NDArray[Any]) -> None:
    matrix[...] = 0
    scoring, heads = problem.scoring, problem.query.shape[2]
    for sequence in sequences_of(problem.batch, extents_of(problem.batch)):
        for top, bottom in query_blocks(problem, sequence._replace(queries=min(sequence.queries, matrix.shape[2]))):
            rows = sequence.entry, slice(sequence.first_query + top, sequence.first_query + bottom)
            query = problem.query[rows].astype(np.float64).swapaxes(0, 1)
            query = query.reshape(problem.key_heads, problem.group, bottom - top, -1)
            lse = problem.lse[rows].T.reshape(problem.key_heads, problem.group, -1, 1)
            for place, visible, bias, gain in key_blocks(problem, sequence, top, bottom):
                scores = scores_of(scoring, query, problem.key[place].astype(np.float64).swapaxes(0, 1)[:, None])
                signed = np.where(visible, np.exp(scores + bias - lse) * np.where(gain, 1, -1), 0)
                own = matrix[sequence.number, :, top:bottom, place[1][0] - sequence.first_key :][..., : len(place[1])]
                own[...] = signed.reshape(heads, bottom - top, -1)[..., : own.shape[2]]


def _launch(gpu: Gpu, problem: Problem, matrix: Layout) -> Plan:
    *_, heads, head_size = problem.query.shape
    constants = {
        **mask_constants(problem),
        **problem.scoring_constants(),
        "FUSES_SCALE": False,
        "Data": matrix.dtype,
        "HEADS": heads,
        "GROUP": problem.group,
        "HEAD_SIZE": head_size,
    }
    fields: Fields = {
        **mask_fields(problem),
        "scoring": problem.scoring_fields(),
        "query": problem.query,
        "key": problem.key,
        "lse": problem.lse.elements(),
        "matrix": matrix.view((matrix.size,), (1,)),
        "rows": matrix.shape[2],
        "columns": matrix.shape[3],
    }
    file, count = "attention/probabilities.cu", ceil_div(matrix.size, _THREADS)
    return plan_launch(gpu, file, "probabilities", constants, fields, thread_blocks=count, threads=_THREADS)
