"""The NumPy references of AttnMaskQ and mask_to_dense."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cuops._ops.offsets import checked_offsets
from cuops._ops.pieces import pieces
from cuops._runtime.faults import IndexRule

MAX_OFFSET = 2**31 - 1
_SORTED = "offsets need to start at 0, never decrease, and"
BAD_QUERY_OFFSET = IndexRule("cu_seqlens_q", "entry", f"{_SORTED} stay within int32 and the rows of any attn_mask_kv")
BAD_KEY_OFFSET = IndexRule("cu_seqlens_k", "entry", f"{_SORTED} stay within int32")
FOREIGN_ROW = IndexRule(
    "indices",
    "key",
    "AttnMaskQ writes the same column 1 for all keys, and 0 in column 2. Any other mask needs flashmask=True",
)


def attn_mask_q(
    rows: NDArray[Any], cu_q: NDArray[Any], cu_k: NDArray[Any], stops: NDArray[Any] | None, window: int
) -> None:
    """Fills `rows`, `[keys, columns]`."""
    cu_q = checked_offsets(cu_q, MAX_OFFSET if stops is None else len(stops), BAD_QUERY_OFFSET)
    cu_k = checked_offsets(cu_k, MAX_OFFSET, BAD_KEY_OFFSET)
    reach = None if stops is None else _reach(stops, cu_q, cu_k)

    keys = min(len(rows), int(cu_k[-1]))
    for (piece,) in pieces([keys]):
        key = np.arange(piece.start, piece.stop)
        sequence = np.searchsorted(cu_k, key, side="right") - 1
        end = cu_q[sequence + 1]
        diagonal = end - (cu_k[sequence + 1] - key)
        if reach is None:
            first = np.maximum(cu_q[sequence], diagonal)
        else:
            first = np.minimum(end, np.searchsorted(reach, key, side="right"))
        end = np.minimum(end, np.maximum(first, diagonal + window))
        rows[piece, 0], rows[piece, -1] = end, first
    rows[keys:] = cu_q[min(1, len(cu_q) - 1)]
    if rows.shape[1] == 4:
        rows[:, 1:3] = cu_q[-1], 0


def _reach(stops: NDArray[Any], cu_q: NDArray[np.int64], cu_k: NDArray[np.int64]) -> NDArray[np.int64]:
    """The running maximum of the stops. Counted from the start of the batch, it is sorted across all sequences."""
    reach = np.repeat(np.diff(cu_k), np.diff(cu_q))
    np.clip(stops[: cu_q[-1]], 0, reach, out=reach)
    reach += np.repeat(cu_k[:-1], np.diff(cu_q))
    return np.maximum.accumulate(reach, out=reach)


def columns_to_read(
    a: NDArray[Any], b: NDArray[Any] | None, c: NDArray[Any] | None, d: NDArray[Any], four_columns: bool
) -> list[NDArray[Any]]:
    """From the members of a `Rows`. It can do without b and c only if they are as AttnMaskQ writes them."""
    if b is None or c is None:
        return [a, d]
    if four_columns:
        return [a, b, c, d]
    FOREIGN_ROW.enforce(b, b != b[:1])
    FOREIGN_ROW.enforce(c, c != 0)
    return [a, d]


def mask_to_dense(matrix: NDArray[Any], rows: tuple[Any, ...]) -> None:
    """Fills `matrix`, `[queries, keys]`, from a `Rows`."""
    a, *middle, d = columns_to_read(*rows)
    for queries, keys in pieces(matrix.shape):
        query = np.arange(queries.start, queries.stop)[:, None]
        below, above = a[keys] <= query, query < d[keys]
        if middle:
            below, above = below & (query < middle[0][keys]), above & (middle[1][keys] <= query)
        hidden = below | above
        matrix[queries, keys] = ~hidden if matrix.dtype == bool else np.where(hidden, lowest(matrix.dtype.name), 0)


def lowest(dtype: str) -> Any:
    """What an additive mask holds for a hidden key."""
    return ml_dtypes.finfo(dtype).min
