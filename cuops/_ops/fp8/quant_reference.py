"""Block quantisation to FP8 (e4m3fn), and back."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces
from cuops._ops.rotary.reference import RotarySettings, check_positions, rotate

BLOCK = 128
LEAST_AMAX = 1e-10
"""A block whose elements are all smaller gets the scale of this one."""
FP8_MAX = np.float32(448)
FP8_NAN = 0x7F

_FP8_VALUES = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
_EXPONENT_VALUES = np.append(np.ldexp(1.0, np.arange(255) - 127), np.nan).astype(np.float32)


def encode_fp8(x: NDArray[np.float32]) -> NDArray[np.uint8]:
    """Rounds to nearest even and saturates. The cast alone would turn overflow into NaN."""
    codes = np.clip(x, -FP8_MAX, FP8_MAX).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)
    return np.where(np.isnan(x), np.uint8(FP8_NAN), codes)


def decode_fp8(codes: NDArray[Any]) -> NDArray[np.float32]:
    return np.asarray(_FP8_VALUES[codes.view(np.uint8)])


def decode_scales(scales: NDArray[Any], piece: tuple[slice, ...]) -> NDArray[np.float32]:
    """`scales[piece]` as floats, where the last index counts blocks."""
    if scales.dtype == np.float32:
        return scales[piece]
    if scales.dtype == np.int32:
        scales, piece = np.ascontiguousarray(scales[piece[:-1]], "<i4"), (..., piece[-1])  # type: ignore[assignment]
    return _EXPONENT_VALUES[scales.view(np.uint8)[piece]]


def _per_element(scales: NDArray[np.float32], shape: tuple[int, ...], block_rows: int) -> NDArray[np.float32]:
    return scales.repeat(block_rows, -2)[..., : shape[-2], :].repeat(BLOCK, -1)[..., : shape[-1]]


def _block_pieces(shape: tuple[int, ...], block_rows: int) -> Iterator[tuple[tuple[slice, ...], tuple[slice, ...]]]:
    """Cuts an array of this shape into pieces of whole blocks. Yields the index of their scales and of their values."""
    for piece in pieces((*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // BLOCK)), block_rows * BLOCK):
        rows, columns = (slice(s.start * n, s.stop * n) for s, n in zip(piece[-2:], (block_rows, BLOCK), strict=True))
        yield piece, (*piece[:-2], rows, columns)


def block_quant(
    values: NDArray[Any],
    scales: NDArray[Any],
    x: NDArray[Any],
    block_rows: int,
    exact: bool,
    least_amax: float = LEAST_AMAX,
) -> None:
    for blocks, elements in _block_pieces(x.shape, block_rows):
        _quantize(values[elements], scales[blocks], x[elements], block_rows, exact, least_amax)


def _quantize(
    values: NDArray[Any], scales: NDArray[Any], x: NDArray[Any], block_rows: int, exact: bool, least_amax: float
) -> None:
    x = x.astype(np.float32)
    x[~np.isfinite(x)] = np.nan  # also quiets signalling NaNs, which fmax would not skip
    amax = np.fmax.reduceat(np.abs(x), np.arange(0, x.shape[-1], BLOCK), axis=-1)  # fmax skips NaN
    amax = np.fmax(np.fmax.reduceat(amax, np.arange(0, x.shape[-2], block_rows), axis=-2), np.float32(least_amax))
    if exact:
        scale: NDArray[Any] = amax / FP8_MAX
    else:
        mantissa, exponent = np.frexp(amax)
        exponent -= np.where(mantissa > 0.875, 8, 9)  # 448 is 0.875 * 2^9
        scale = np.ldexp(np.float32(1), exponent)
    values.view(np.uint8)[...] = encode_fp8(x / _per_element(scale, x.shape, block_rows))
    scales[...] = exponent + 127 if scales.dtype == np.uint8 else scale


def dequantize(out: NDArray[np.float32], values: NDArray[Any], scales: NDArray[Any], block_rows: int) -> None:
    for blocks, elements in _block_pieces(values.shape, block_rows):
        floats = decode_fp8(values[elements])
        np.multiply(floats, _per_element(decode_scales(scales, blocks), floats.shape, block_rows), out=out[elements])


def inverse_rope_quant(
    values: NDArray[Any],
    scales: NDArray[Any],
    o: NDArray[Any],
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    settings: RotarySettings,
    exact: bool,
) -> None:
    """`values` and `scales` may have any axes after T that hold a token's heads, and their blocks, in order."""
    check_positions(positions, cos)
    for (tokens,) in pieces(o.shape[:1], o.shape[1] * o.shape[2]):
        heads = o[tokens].astype(np.float32)
        rotate(heads[None], positions[..., tokens], cos, sin, settings)
        codes, factors = np.empty(heads.shape, np.uint8), np.empty(heads[..., ::BLOCK].shape, scales.dtype)
        block_quant(codes, factors, heads, 1, exact)
        values.view(np.uint8)[tokens] = codes.reshape(-1, *values.shape[1:])
        scales[tokens] = factors.reshape(-1, *scales.shape[1:])
