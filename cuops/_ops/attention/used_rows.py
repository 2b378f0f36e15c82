"""FlashAttention's `seqused_q`, `seqused_k` and `leftpad_k`, as plain offsets for `Attention`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host
from cuops._ops import checks
from cuops._ops.attention.problem import BAD_KEY_OFFSET, BAD_QUERY_OFFSET, LIMIT
from cuops._ops.offsets import checked_offsets
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields, indices
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

PARTS = 4
_THREADS = 128
_WITHIN_SEQUENCE = "a length needs to be from 0 to the rows that the offsets give that sequence"
_BAD_USED_QUERIES = IndexRule("seqused_q", "sequence", _WITHIN_SEQUENCE)
_BAD_USED_KEYS = IndexRule("seqused_k", "sequence", _WITHIN_SEQUENCE)
_BAD_PAD = IndexRule("leftpad_k", "sequence", "padding needs to be from 0 to the sequence's length")


@dataclass(frozen=True)
class UsedRows(Op):
    """Returns the offsets of queries and of keys for a batch whose sequences use only some of their rows.

    Each sequence becomes four: its left padding, its used rows, its unused queries and its unused keys. All but the
    second lack either queries or keys, so attention gives them zeros.
    """

    _ARGUMENTS = (
        index("cu_seqlens_q"),
        index("cu_seqlens_k"),
        index("seqused_q", optional=True),
        index("seqused_k", optional=True),
        index("leftpad_k", optional=True),
        number("the number of q's rows", int),
        number("the number of k's rows", int),
    )

    def _prepare(self, cu_q: Layout, cu_k: Layout, *others: Any) -> Job:
        *counts, queries, keys = others
        checks.index_vector(cu_q, "B + 1")
        checks.index_vector(cu_k, cu_q.size)
        sequences = checks.within("the number of sequences in cu_seqlens_q", cu_q.size - 1, 0, LIMIT // PARTS)
        for vector in filter(None, counts):
            checks.index_vector(vector, sequences)
        queries, keys = min(queries, LIMIT), min(keys, LIMIT)
        new = tuple(Layout.new(f"new {each.name}", "int32", (PARTS * sequences + 1,)) for each in (cu_q, cu_k))

        def plans(gpu: Gpu) -> list[Plan]:
            fields: Fields = {
                "query_offsets": {"values": indices(cu_q), "limit": queries, "bad_offset": BAD_QUERY_OFFSET},
                "key_offsets": {"values": indices(cu_k), "limit": keys, "bad_offset": BAD_KEY_OFFSET},
                "used_queries": _count_fields(counts[0], _BAD_USED_QUERIES),
                "used_keys": _count_fields(counts[1], _BAD_USED_KEYS),
                "pads": _count_fields(counts[2], _BAD_PAD),
                "query_parts": new[0],
                "key_parts": new[1],
                "sequences": sequences,
            }
            file, count = "attention/used_rows.cu", ceil_div(sequences + 1, _THREADS)
            return [plan_launch(gpu, file, "used_rows", {}, fields, thread_blocks=count, threads=_THREADS)]

        return Job(on_host(_split, *new, cu_q, cu_k, *others), plans, new)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        offsets = np.array([0, inputs.tokens // 4, inputs.tokens // 2, inputs.tokens], np.int32)
        used = np.diff(offsets) // 2
        yield Example(
            "used_rows",
            UsedRows(),
            {"cu_seqlens_q": offsets, "cu_seqlens_k": 2 * offsets, "seqused_q": used, "seqused_k": 2 * used},
            call=lambda op, **arrays: tuple(op._run((*arrays.values(), None, LIMIT, LIMIT))),
            bad=("seqused_k", 1, -7),
        )


def _count_fields(counts: Layout | None, rule: IndexRule) -> Fields:
    return {"values": indices(counts or Layout.null("int32")), "bad_count": rule}


def _checked_counts(counts: NDArray[Any] | None, most: NDArray[Any], absent: Any, rule: IndexRule) -> Any:
    if counts is None:
        return absent
    rule.enforce(counts, (counts < 0) | (counts > most))
    return counts


def _split(query_parts: NDArray[Any], key_parts: NDArray[Any], *given: Any) -> None:
    cu_q, cu_k, used_queries, used_keys, pads, queries, keys = given
    cu_q = checked_offsets(cu_q, min(queries, LIMIT), BAD_QUERY_OFFSET, any_start=True)
    cu_k = checked_offsets(cu_k, min(keys, LIMIT), BAD_KEY_OFFSET, any_start=True)
    queries, keys = np.diff(cu_q), np.diff(cu_k)
    used_queries = _checked_counts(used_queries, queries, queries, _BAD_USED_QUERIES)
    used_keys = _checked_counts(used_keys, keys, keys, _BAD_USED_KEYS)
    pads = _checked_counts(pads, used_keys, 0, _BAD_PAD)
    for parts, offsets, starts in (
        (query_parts, cu_q, (0, used_queries, queries)),
        (key_parts, cu_k, (pads, used_keys, used_keys)),
    ):
        parts[::PARTS] = offsets
        for part, start in enumerate(starts, 1):
            parts[part::PARTS] = offsets[:-1] + start
