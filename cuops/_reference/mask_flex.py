"""The tiles of a FlashMask, as FlexAttention lists them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def mask_to_blocks(
    given_first: NDArray[Any],
    given_end: NDArray[Any],
    first: NDArray[Any],
    end: NDArray[Any],
    *lists: NDArray[Any],
    queries: int,
    block_size: int,
) -> None:
    """Fills `first`, `end`, and counts and indices of the partial and full tiles, by query block, then by key block."""
    for clamped, given in ((first, given_first), (end, given_end)):
        clamped[: len(given)] = np.clip(given, 0, queries)
        clamped[len(given) :] = 0
    rows, columns = lists[1].shape[2:]

    top = np.arange(rows)[:, None] * block_size
    latest_first, earliest_end = first.reshape(columns, block_size).max(1), end.reshape(columns, block_size).min(1)
    full = (latest_first <= top) & (top + block_size <= earliest_end)

    # Each key touches a run of tiles in its column. Summing +1 at the starts and -1 past the ends counts them.
    seen = np.flatnonzero(first < end)
    steps = np.zeros((rows + 1, columns), np.int32)
    np.add.at(steps, (first[seen] // block_size, seen // block_size), 1)
    np.add.at(steps, ((end[seen] - 1) // block_size + 1, seen // block_size), -1)
    partial = (steps.cumsum(0, np.int32)[:rows] > 0) & ~full

    for listed, counts, indices in zip((partial, full, partial.T, full.T), lists[::2], lists[1::2], strict=True):
        counts[0, 0] = listed.sum(1)
        indices[0, 0] = np.argsort(~listed, axis=1, kind="stable")
