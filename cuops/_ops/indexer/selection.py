"""The selection of each row's largest scores, for `TopK` and `Indexer`: its description and its reference."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._runtime.faults import IndexRule
from cuops._runtime.plan import MAX_INT

MAX_K = 8192

BAD_LENGTH = IndexRule("lengths", "entry", "a length needs to be at most that of a row of scores")
BAD_START = IndexRule("rowStarts", "row", "a row cannot start before its first score")
BAD_PAGE = IndexRule("to_slots[0]", "element", "a chosen key's page needs slots from 0 to 2^31 - 1")
SHORT_TABLE = IndexRule("the choice of keys", "sequence", "that row of to_slots[0] has no page for this key")


class Slots(NamedTuple):
    """The cache whose slots are returned in place of indices."""

    table: Any
    page_size: int
    sequences: Any = None
    """`[T]`: the row of the table for each row that has scores. By default, it has the same number."""

    @property
    def pages(self) -> int:
        """The number of pages whose slots fit an int32."""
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
    """This many rows share an entry of `lengths`. It is the last row's length, and each earlier row is one shorter."""
    bad_length: IndexRule | None = BAD_LENGTH
    """None if a length past the row just counts as the row's."""


def checked_choices(out: Layout | None, rows: int, k: int) -> Layout:
    """The array for the chosen indices: `out`, or else a new one."""
    chosen = out or Layout.new("indices", "int32", (rows, k))
    checks.dtype(chosen, ("int32",))
    checks.shape(chosen, rows, k)
    return checks.contiguous_rows(chosen)


def select(selection: Selection) -> None:
    """The reference."""
    scores, out, lengths, slots, starts, drafts, bad_length = selection
    rows, columns = scores.shape
    if lengths is not None and bad_length:
        bad_length.enforce(lengths, lengths > columns)
    if starts is not None:
        BAD_START.enforce(starts, starts < 0)

    def scores_of(row: int) -> NDArray[Any]:
        end = columns if lengths is None else int(lengths[row // drafts]) - (drafts - 1 - row % drafts)
        return np.asarray(scores[row, 0 if starts is None else starts[row] : max(end, 0)])

    write_choices(out, map(scores_of, range(rows)), slots)


def write_choices(out: NDArray[Any], rows: Iterable[NDArray[Any]], slots: Slots | None) -> None:
    """Fills each row of `out` with the indices, or the slots, of the largest scores in the same one of `rows`."""
    result = np.empty_like(out) if slots else out  # a bad page shows only after the choice, and must leave `out` alone
    for row, scores in enumerate(rows):
        chosen = _largest(scores, out.shape[1])
        chosen = _slots_of(chosen, row, slots) if slots and chosen.size else chosen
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
