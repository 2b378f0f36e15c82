"""The index scores with DeepGEMM's arguments, in which arrays say which keys each query sees."""

from __future__ import annotations

import operator
from dataclasses import dataclass

from cuops._arrays import Layout
from cuops._core import Job, Op, index, number, read
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.fp8.formats import FP8_DTYPES
from cuops._ops.indexer.cache import KEY_SIZE, IndexCache
from cuops._ops.indexer.scores import scores_job
from cuops._ops.indexer.scoring import BAD_CONTEXT, Scoring, checked_queries


def _head_size(query: Layout) -> int:
    if not 0 < query.shape[-1] <= KEY_SIZE or query.shape[-1] % 16:
        raise checks.wrong_shape(query, f"heads of a multiple of 16 elements, up to {KEY_SIZE}")
    return operator.index(query.shape[-1])


@dataclass(frozen=True)
class MqaLogits(Op):
    """Scores packed keys, of which each query sees a range."""

    fill: bool

    _ARGUMENTS = (
        read("q"),
        read("kv[0]"),
        read("kv[1]"),
        read("weights"),
        index("cu_seq_len_k_start"),
        index("cu_seq_len_k_end"),
        number("max_seqlen_k", int),
    )

    def _prepare(
        self, query: Layout, codes: Layout, scales: Layout, weights: Layout, starts: Layout, ends: Layout, widest: int
    ) -> Job:
        checks.shape(query, "T", "H", "D")
        query, weights = checked_queries(query, weights, _head_size(query))
        checks.dtype(codes, FP8_DTYPES)
        checks.shape(codes, "N", query.shape[2])
        rows, keys = query.shape[0], checks.within(f"the number of {codes.name}'s rows", codes.shape[0], 0, LIMIT)
        checks.dtype(scales, ("float32",))
        if checks.column(scales).shape != (keys,):
            raise checks.wrong_shape(scales, f"[{keys}]")
        scales = checks.column(scales)
        checks.index_vector(starts, rows)
        checks.index_vector(ends, rows)
        page = aligned_rows(codes, 16).as_bytes().broadcast(0), checks.contiguous_rows(scales).broadcast(0)
        from_start = checks.within("max_seqlen_k", widest, 0, LIMIT) > 0
        batch, columns = Batch(1, 1, rows, keys), widest if from_start else keys
        scoring = Scoring(batch, query, weights, IndexCache(*page), columns, 1, ends, starts, from_start)
        return scores_job(scoring, None, self.fill)


@dataclass(frozen=True)
class PagedMqaLogits(Op):
    """Scores a paged cache, with equally many queries for each sequence."""

    fill: bool

    _ARGUMENTS = (
        read("q"),
        read("kv_cache"),
        read("weights"),
        index("context_lens"),
        index("block_table"),
        number("max_context_len", int),
    )

    def _prepare(
        self, query: Layout, stored: Layout, weights: Layout, lengths: Layout, table: Layout, columns: int
    ) -> Job:
        checks.shape(query, "B", "next_n", "H", "D")
        sequences, drafts = query.shape[0], checks.within(f"{query.name}'s next_n", query.shape[1], 1, LIMIT)
        head_size = _head_size(query)
        aligned_rows(query, 16)  # before its axes are joined, so that an error has the caller's strides
        query, weights = checked_queries(checks.joined_rows(query), weights, head_size)
        cache = IndexCache.checked(stored, key_size=head_size, has_head=True)
        checks.block_table(table, sequences)
        checks.dtype(lengths, checks.INTEGERS)
        keys = min(table.shape[1] * cache.shape[1], checks.within("max_context_len", columns, 0, LIMIT))
        batch = Batch(sequences, sequences, drafts, keys, table=table, page_size=cache.shape[1], bad_length=BAD_CONTEXT)
        if lengths.ndim == 1:
            checks.shape(lengths, sequences)
            scoring = Scoring(batch._replace(lengths=lengths), query, weights, cache, columns)
        else:
            checks.shape(lengths, sequences, drafts)
            scoring = Scoring(batch, query, weights, cache, columns, ends=checks.joined_rows(lengths))
        return scores_job(scoring, None, self.fill)
