"""The tiles of a FlashMask, as FlexAttention lists them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.mask.reference import columns_to_read
from cuops._ops.pieces import pieces


def mask_to_blocks(mask: tuple[Any, ...], *results: NDArray[Any], queries: int, block_size: int) -> None:
    """Fills the results of MaskToBlocks from a `Rows`."""
    given = columns_to_read(*mask)
    bounds, lists = results[:-8], results[-8:]
    for bound in bounds:
        bound[len(given[0]) :] = 0
    for piece in pieces(given[0].shape):
        clamped = [np.clip(column[piece], 0, queries) for column in given]
        for bound, values in zip(bounds, _gaps(clamped, queries) if len(clamped) == 4 else clamped[::-1], strict=True):
            bound[piece] = values
    rows, columns = lists[1].shape[2:]
    by_column = [bound.reshape(columns, block_size) for bound in bounds]

    for (lines,) in pieces([rows], columns):
        for listed, counts, indices in zip(_kinds(by_column, lines), lists[0:4:2], lists[1:4:2], strict=True):
            _list(listed, counts[0, 0, lines], indices[0, 0, lines])
    for (lines,) in pieces([columns], max(rows, block_size)):
        kinds = _kinds([bound[lines] for bound in by_column], slice(0, rows))
        for listed, counts, indices in zip(kinds, lists[4::2], lists[5::2], strict=True):
            _list(listed.T, counts[0, 0, lines], indices[0, 0, lines])


def _gaps(columns: list[NDArray[Any]], queries: int) -> list[Any]:
    """The firsts, then the ends, of the ranges before, between and after the two hidden ones."""
    a, b, c, d = columns
    x, y = np.where(a < b, (a, b), 0), np.where(c < d, (c, d), 0)  # an empty range must not split a visible one
    upper, lower = np.where(x[0] < y[0], (x, y), (y, x))
    return [0, upper[1], np.maximum(x[1], y[1]), upper[0], lower[0], queries]


def _kinds(bounds: list[NDArray[Any]], rows: slice) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Which tiles of these rows are partial, and which full, for firsts and then ends `[columns, block_size]`."""
    size = bounds[0].shape[1]
    ranges = list(zip(bounds[: len(bounds) // 2], bounds[len(bounds) // 2 :], strict=True))
    touching = sum(_count(first // size, np.where(first < end, -(-end // size), 0), rows) for first, end in ranges)
    covering = sum(_count(-(-first // size), end // size, rows) for first, end in ranges)
    return np.logical_and(touching, covering < size), np.equal(covering, size)


def _count(starts: NDArray[Any], stops: NDArray[Any], rows: slice) -> NDArray[np.int32]:
    """For each tile, how many keys of its column have it in their run of rows: +1 at starts, -1 at stops, summed."""
    starts, stops = (np.clip(row, rows.start, rows.stop) - rows.start for row in (starts, stops))
    counted = starts < stops
    column, steps = np.nonzero(counted)[0], np.zeros((rows.stop - rows.start + 1, len(starts)), np.int32)
    np.add.at(steps, (starts[counted], column), 1)
    np.add.at(steps, (stops[counted], column), -1)
    return steps.cumsum(0, np.int32)[:-1]


def _list(listed: NDArray[np.bool_], counts: NDArray[Any], indices: NDArray[Any]) -> None:
    counts[...], indices[...] = listed.sum(1), np.argsort(~listed, axis=1, kind="stable")
