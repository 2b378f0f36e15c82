"""Rotary embedding."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._runtime.faults import IndexRule

BAD_POSITION = IndexRule("position_ids", "token", "a position needs to be a row of cos_sin_cache")


class Rotation(NamedTuple):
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


def look_up(
    positions: NDArray[Any], cos: NDArray[Any], sin: NDArray[Any], rotation: Rotation
) -> tuple[NDArray[Any], NDArray[Any]]:
    """The cosines and sines `[B, S, 1, pairs]` of positions `[axes, B, S]`."""
    rows, pairs = cos.shape
    if pairs == 0:
        return (np.empty((*positions.shape[1:], 1, 0), cos.dtype),) * 2
    for axis in positions:
        BAD_POSITION.enforce(axis, (axis < 0) | (axis >= rows))
    if rotation.mrope_section is None:
        return cos[positions[0], None], sin[positions[0], None]
    row = np.moveaxis(positions[_axis_of_each_pair(rotation.mrope_section, rotation.mrope_interleaved)], 0, -1)
    return cos[row, np.arange(pairs)][:, :, None], sin[row, np.arange(pairs)][:, :, None]


def rotate(heads: NDArray[Any], cos: NDArray[Any], sin: NDArray[Any], rotation: Rotation) -> None:
    """Rotates `[B, S, H, D]` in place by the angles from `look_up`."""
    real = np.float64 if heads.dtype == np.float64 else np.float32

    def step(values: NDArray[Any]) -> NDArray[Any]:
        return values.astype(heads.dtype).astype(real) if rotation.eager else values

    pairs = cos.shape[-1]
    part = heads[..., rotation.offset : rotation.offset + 2 * pairs]
    first, second = (part[..., :pairs], part[..., pairs:]) if rotation.neox else (part[..., 0::2], part[..., 1::2])
    x, y = first.astype(real), second.astype(real)
    cos, sin = step(cos.astype(real)), step(sin.astype(real))
    if rotation.inverse:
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
    rotation: Rotation,
) -> None:
    """In place, unless there are outputs."""
    cos, sin = look_up(positions, cos, sin, rotation)
    for heads, out in ((query, query_out), (key, key_out)):
        if out is not None:
            out[...] = heads
        rotate(heads if out is None else out, cos, sin, rotation)
