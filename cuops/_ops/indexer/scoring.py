"""One description of a call for index scores, and its NumPy reference."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.attention.reference import check_pages, extents_of
from cuops._ops.attention.slots import compressed_batch, query_positions
from cuops._ops.fp8.formats import FP8_DTYPES
from cuops._ops.fp8.quant_reference import decode_fp8
from cuops._ops.indexer.cache import KEY_SIZE, IndexCache
from cuops._ops.pieces import pieces
from cuops._runtime.faults import IndexRule

MAX_HEADS = 128
BAD_CONTEXT = IndexRule(
    "context_lens", "element", "a length needs to be from 0 to what both max_context_len and block_table allow"
)
BAD_SPAN = IndexRule("cu_seq_len_k_end", "row", "a row cannot have more keys than max_seqlen_k")


class Scoring(NamedTuple):
    """Any of its arrays is a `Layout`, or for the reference a NumPy array. A *row* is a query."""

    batch: Batch
    query: Any
    """`[T, H, D]`."""
    weights: Any
    cache: IndexCache
    """Without a table, all keys are in one page."""
    columns: int
    ratio: int = 1
    ends: Any = None
    """`[T]`: where each row's keys end, in place of the causal rule."""
    starts: Any = None
    from_start: bool = False
    """Whether column 0 of a row is its first key, and not key 0."""

    @staticmethod
    def paged(
        query: Layout,
        weights: Layout,
        stored: Layout,
        table: Layout,
        lengths: Layout,
        offsets: Layout | None,
        ratio: int,
    ) -> Scoring:
        query, weights = checked_queries(query, weights, KEY_SIZE)
        cache = IndexCache.checked(stored)
        batch = compressed_batch(table, lengths, offsets, cache.shape[1], query.shape[0], ratio)
        columns = checks.within(
            f"the number of keys in a row of {table.name}", table.shape[1] * cache.shape[1], 0, LIMIT
        )
        return Scoring(batch, query, weights, cache, columns, ratio)

    @property
    def bad_end(self) -> IndexRule:
        return BAD_SPAN if self.from_start else BAD_CONTEXT


def checked_queries(query: Layout, weights: Layout, head_size: int) -> tuple[Layout, Layout]:
    checks.dtype(query, FP8_DTYPES)
    checks.shape(query, "T", "H", head_size)
    checks.within(f"the number of {query.name}'s rows", query.shape[0], 0, LIMIT)
    checks.within(f"the number of {query.name}'s heads", query.shape[1], 1, MAX_HEADS)
    checks.dtype(weights, ("float32",))
    checks.shape(weights, *query.shape[:2])
    return aligned_rows(query, 16).as_bytes(), checks.contiguous_rows(weights)


class Sight(NamedTuple):
    """For each row, its sequence and the keys [start, end) that it sees."""

    sequences: NDArray[np.int64]
    starts: NDArray[np.int64]
    ends: NDArray[np.int64]


def checked_sight(scoring: Scoring) -> Sight:
    """Finds the keys that each row sees. Raises for any bad index."""
    batch, rows = scoring.batch, len(scoring.query)
    sequences, starts, ends = np.zeros((3, rows), np.int64)
    if scoring.ends is None:
        extents_of(batch)
        for row, sequence, position in query_positions(batch):
            sequences[row], ends[row] = sequence, (position + 1) // scoring.ratio
    else:
        sequences, ends = np.arange(rows) // batch.queries, scoring.ends.astype(np.int64).clip(0, batch.keys)
        if scoring.starts is not None:
            starts = scoring.starts.astype(np.int64).clip(0, batch.keys)
        if scoring.from_start:
            BAD_SPAN.enforce(scoring.ends, ends - starts > scoring.columns)
        elif batch.table is not None:
            BAD_CONTEXT.enforce(scoring.ends, scoring.ends > ends)
    if batch.table is not None:
        needed = np.zeros(batch.sequences, np.int64)
        np.maximum.at(needed, sequences[ends > 0], ends[ends > 0])
        check_pages(batch, np.zeros_like(needed), needed, scoring.cache.shape[0])
    return Sight(sequences, starts, ends)


def write_scores(scoring: Scoring, sight: Sight, out: NDArray[Any], first_row: int = 0) -> None:
    """Writes the scores of the visible keys, for as many rows as `out` has."""
    table, page_size = scoring.batch.table, scoring.batch.page_size
    sequences, starts, ends = (array[first_row : first_row + len(out)] for array in sight)
    query, weights = scoring.query[first_row:], scoring.weights[first_row:]
    seeing = np.flatnonzero(starts < ends)
    for low, high in itertools.pairwise(np.flatnonzero(np.diff(sequences[seeing], prepend=-1, append=-1))):
        rows = seeing[low:high]
        first = starts[rows].min()
        for (run,) in pieces([ends[rows].max() - first], KEY_SIZE):
            key = first + np.arange(run.start, run.stop)
            place = (0, key) if table is None else (table[sequences[rows[0]], key // page_size], key % page_size)
            keys, scales = scoring.cache.read(place)
            for (piece,) in pieces([len(rows)], query.shape[1] * max(len(key), KEY_SIZE)):
                own = rows[piece]
                products = np.maximum(decode_fp8(query[own]).astype(np.float64) @ keys.T, 0)
                scores = ((weights[own, None] @ products)[:, 0] + 0.0) * scales
                row, column = np.nonzero((starts[own, None] <= key) & (key < ends[own, None]))
                out[own[row], key[column] - starts[own[row]] * scoring.from_start] = scores[row, column]


def index_scores(scoring: Scoring, out: NDArray[Any], fill: bool) -> None:
    if len(out):
        sight = checked_sight(scoring)
        if fill:
            out[...] = -np.inf
        write_scores(scoring, sight, out)
