"""Rotary embedding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces
from cuops._runtime.faults import IndexRule

BAD_POSITION = IndexRule("position_ids", "token", "a position needs to be a row of cos_sin_cache")


class RotarySettings(NamedTuple):
    """How a head is rotated."""

    neox: bool
    offset: int
    inverse: bool
    eager: bool = False
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = False


def _axis_of_each_pair(section: tuple[int, int, int], interleaved: bool) -> NDArray[np.intp]:
    if not interleaved:
        return np.repeat(np.arange(3), section)
    pair = np.arange(sum(section))
    axis = pair % 3
    return np.where(pair < 3 * np.take(section, axis), axis, 0)


def check_positions(positions: NDArray[Any], cos: NDArray[Any]) -> None:
    rows, pairs = cos.shape
    for axis in positions if pairs else ():
        BAD_POSITION.enforce(axis, (axis < 0) | (axis >= rows))


def _look_up(positions: NDArray[Any], table: NDArray[Any], settings: RotarySettings) -> NDArray[Any]:
    """The cosines or sines `[B, S, 1, pairs]` of positions `[axes, B, S]`."""
    if settings.mrope_section is None:
        return np.asarray(table[positions[0], None])
    row = np.moveaxis(positions[_axis_of_each_pair(settings.mrope_section, settings.mrope_interleaved)], 0, -1)
    return np.asarray(table[row, np.arange(table.shape[1])][:, :, None])


def rotate(
    heads: NDArray[Any], positions: NDArray[Any], cos: NDArray[Any], sin: NDArray[Any], settings: RotarySettings
) -> None:
    """Rotates `[B, S, H, D]` in place, at checked positions `[axes, B, S]`."""
    if not (pairs := cos.shape[1]):
        return
    real = np.float64 if heads.dtype == np.float64 else np.float32

    def step(values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(heads.dtype).astype(real) if settings.eager else values

    part = heads[..., settings.offset : settings.offset + 2 * pairs]
    first, second = (part[..., :pairs], part[..., pairs:]) if settings.neox else (part[..., 0::2], part[..., 1::2])
    x, y = first.astype(real), second.astype(real)
    cos, sin = (step(_look_up(positions, table, settings).astype(real)) for table in (cos, sin))
    if settings.inverse:
        sin = -sin
    first[...] = step(x * cos) - step(y * sin)
    second[...] = step(y * cos) + step(x * sin)


def fused_rotary(
    query: NDArray[Any],
    key: NDArray[Any],
    query_out: NDArray[Any] | None,
    key_out: NDArray[Any] | None,
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    settings: RotarySettings,
) -> None:
    """Rotates in place, unless there are outputs."""
    if query.size or key.size:
        check_positions(positions, cos)
    for heads, out in ((query, query_out), (key, key_out)):
        if out is not None:
            out[...] = heads
        for piece in pieces(heads.shape[:2], heads.shape[2] * heads.shape[3]) if heads.size else ():
            rotate((heads if out is None else out)[piece], positions[(slice(None), *piece)], cos, sin, settings)
