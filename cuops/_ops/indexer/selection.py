"""The selection of each row's largest scores, for `TopK` and `Indexer`: its reference and its plan."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields, Int, indices
from cuops._runtime.plan import MAX_INT, Constants, Gpu, Plan, plan_launch

MAX_K = 8192

BAD_LENGTH = IndexRule("lengths", "entry", "a length needs to be at most that of a row of scores")
BAD_START = IndexRule("rowStarts", "row", "a row cannot start before its first score")
BAD_PAGE = IndexRule("to_slots[0]", "element", "a chosen key's page needs slots from 0 to 2^31 - 1")
SHORT_TABLE = IndexRule("the choice for to_slots[0]", "sequence", "its row needs a page for each chosen key")


class Slots(NamedTuple):
    """The cache whose slots are returned in place of indices."""

    table: Any
    page_size: int
    sequences: Any = None
    """`[T]`: the row of the table for each row that has scores. By default, it has the same number."""

    @property
    def pages(self) -> int:
        """Those whose slots fit an int32."""
        return min((MAX_INT + 1) // self.page_size, MAX_INT)


class Selection(NamedTuple):
    """Any of its arrays is a `Layout`, or for the reference a NumPy array."""

    scores: Any
    """`[T, N]`, with contiguous rows."""
    out: Any
    """int32 `[T, k]`, with contiguous rows."""
    lengths: Any = None
    slots: Slots | None = None
    starts: Any = None
    """`[T]`: the column from which a row's indices count. Its length still counts from column 0."""
    drafts: int = 1
    """So many rows share an entry of `lengths`, which is the last one's. Each earlier row has one score less."""
    bad_length: IndexRule | None = BAD_LENGTH
    """None if a length past the row just counts as the row's."""


def select(selection: Selection) -> None:
    """The reference."""
    scores, out, lengths, slots, starts, drafts, bad_length = selection
    rows, columns = scores.shape
    if lengths is not None and bad_length:
        bad_length.enforce(lengths, lengths > columns)
    if starts is not None:
        BAD_START.enforce(starts, starts < 0)

    def chosen_of(row: int) -> NDArray[Any]:
        end = columns if lengths is None else int(lengths[row // drafts]) - (drafts - 1 - row % drafts)
        chosen = _largest(scores[row, 0 if starts is None else starts[row] : max(end, 0)], out.shape[1])
        return _slots_of(chosen, row, slots) if slots and chosen.size else chosen

    result = np.empty_like(out) if slots else out  # a bad page shows only after the choice
    for row in range(rows):
        chosen = chosen_of(row)
        result[row, : chosen.size], result[row, chosen.size :] = chosen, -1
    out[...] = result


def _largest(scores: NDArray[Any], k: int) -> NDArray[np.intp]:
    scores = scores.astype(np.float32)
    is_chosen = scores > -np.inf
    if np.count_nonzero(is_chosen) > k:
        cut = np.partition(scores[is_chosen], -k)[-k]
        is_chosen = scores > cut
        is_chosen[np.flatnonzero(scores == cut)[: k - np.count_nonzero(is_chosen)]] = True
    return np.flatnonzero(is_chosen)


def _slots_of(keys: NDArray[np.intp], row: int, slots: Slots) -> NDArray[np.int64]:
    sequence, width = row if slots.sequences is None else int(slots.sequences[row]), slots.table.shape[1]
    entries, offsets = np.divmod(keys, slots.page_size)
    if entries[-1] >= width:
        raise SHORT_TABLE.error(sequence, int(keys[-1]))
    pages = slots.table[sequence, entries].astype(np.int64)
    if (bad := np.flatnonzero((pages < 0) | (pages >= slots.pages))).size:
        raise BAD_PAGE.error(sequence * width + int(entries[bad[0]]), int(pages[bad[0]]))
    return pages * slots.page_size + offsets  # type: ignore[no-any-return]


class Team(NamedTuple):
    """The blocks that share a row, and the threads of each."""

    blocks: int
    threads: int
    prefetch: int = 8192
    """The scores that are asked for before a row's length is known."""


_FOR_SHORT_ROWS, _LONGEST_SHORT = Team(1, 128, prefetch=0), 10240
"""With more rows in flight, their waits overlap. Longer ones would leave the L2 cache before their second pass."""


def _teams(gpu: Gpu) -> list[tuple[int, Team]]:
    """Each with the most rows for which it is chosen. Up to those, clusters of eight and four fit an H100 at once."""
    count = gpu.multiprocessors
    if gpu.arch < 90:
        return [(count, Team(1, 1024)), (MAX_INT, Team(1, 512))]
    return [
        (count // 5, Team(8, 512, prefetch=0)),  # so few rows are mostly in the L2 cache
        (2 * count // 5, Team(4, 512)),
        (count, Team(2, 512)),
        (MAX_INT, Team(1, 512)),
    ]


def plan_selection(gpu: Gpu, selection: Selection) -> Plan:
    rows, columns = selection.scores.shape
    if rows > 2 * gpu.multiprocessors and columns <= _LONGEST_SHORT:
        return _plan(gpu, selection, _FOR_SHORT_ROWS)
    return _plan(gpu, selection, next(team for most, team in _teams(gpu) if rows <= most))


def selection_alternatives(gpu: Gpu, selection: Selection) -> list[Plan]:
    """A plan for each module that some number or length of rows needs."""
    return [_plan(gpu, selection, team) for team in [_FOR_SHORT_ROWS, *(team for _, team in _teams(gpu))]]


def _plan(gpu: Gpu, selection: Selection, team: Team) -> Plan:
    scores, out, lengths, slots, starts, drafts, bad_length = selection
    (rows, columns), k = scores.shape, operator.index(out.shape[1])
    if columns > LIMIT:
        raise checks.wrong_shape(scores, "rows of at most 2^30 scores on a GPU")
    table, page_size, sequences = slots or (None, 0, None)
    batch = Batch(rows, rows, 1, columns, lengths=lengths, table=table, page_size=page_size, bad_page=BAD_PAGE)
    window = min(128 * team.threads, 2**16)
    shared_bytes = 4 * k + window // 4 + 14 * 1024 + team.blocks * team.threads
    constants: Constants = {
        **batch.constants(),
        "Score": scores.dtype,
        "K": k,
        "DRAFTS": drafts,
        "CLAMPS": bad_length is None,
        "STARTS": starts is not None,
        "SEQUENCES": sequences is not None,
        "WINDOW": window,
        "LONGEST_ALONE": MAX_K,
        "CLUSTER": team.blocks,
        "SHARED_BYTES": shared_bytes,
        "PREFETCH": team.prefetch,
    }
    absent = Layout.null("int32")
    fields: Fields = {
        "scores": scores,
        "out": out,
        "lengths": (lengths or absent).elements(),
        "rows": Int(rows),
        "columns": Int(columns),
        "starts": indices(starts or absent),
        "sequences": indices(sequences or absent),
        "table": batch.table_fields(slots.pages if slots else 0),
        "bad_length": bad_length or BAD_LENGTH,
        "bad_start": BAD_START,
        "short_table": SHORT_TABLE,
    }
    return plan_launch(
        gpu,
        "indexer/top_k/select.cu",
        "top_k",
        constants,
        fields,
        thread_blocks=rows * team.blocks,
        threads=team.threads,
        cluster=team.blocks,
        shared_bytes=shared_bytes,
    )
