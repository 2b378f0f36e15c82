"""Block quantisation to FP8 (e4m3fn), and back."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cuops._reference.rotary import Rotation, look_up, rotate

BLOCK = 128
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


def decode_scales(scales: NDArray[Any], blocks: int) -> NDArray[np.float32]:
    if scales.dtype == np.float32:
        return scales
    if scales.dtype == np.int32:
        scales = np.ascontiguousarray(scales, "<i4")
    return _EXPONENT_VALUES[scales.view(np.uint8)[..., :blocks]]


def _per_element(scales: NDArray[np.float32], shape: tuple[int, ...], block_rows: int) -> NDArray[np.float32]:
    return scales.repeat(block_rows, -2)[..., : shape[-2], :].repeat(BLOCK, -1)[..., : shape[-1]]


def block_quant(values: NDArray[Any], scales: NDArray[Any], x: NDArray[Any], block_rows: int, exact: bool) -> None:
    if x.size == 0:
        return
    x = x.astype(np.float32)
    x[~np.isfinite(x)] = np.nan  # also quiets signalling NaNs, which fmax would not skip
    amax = np.fmax.reduceat(np.abs(x), np.arange(0, x.shape[-1], BLOCK), axis=-1)  # fmax skips NaN
    amax = np.fmax(np.fmax.reduceat(amax, np.arange(0, x.shape[-2], block_rows), axis=-2), np.float32(1e-10))
    if exact:
        scale: NDArray[Any] = amax / FP8_MAX
    else:
        mantissa, exponent = np.frexp(amax)
        exponent -= np.where(mantissa > 0.875, 8, 9)  # 448 is 0.875 * 2^9
        scale = np.ldexp(np.float32(1), exponent)
    values.view(np.uint8)[...] = encode_fp8(x / _per_element(scale, x.shape, block_rows))
    scales[...] = exponent + 127 if scales.dtype == np.uint8 else scale


def dequantize(out: NDArray[np.float32], values: NDArray[Any], scales: NDArray[Any], block_rows: int) -> None:
    scales = decode_scales(scales, -(-values.shape[-1] // BLOCK))
    np.multiply(decode_fp8(values), _per_element(scales, values.shape, block_rows), out=out)


def inverse_rope_quant(
    values: NDArray[Any],
    scales: NDArray[Any],
    o: NDArray[Any],
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    rotation: Rotation,
    exact: bool,
) -> None:
    """`values` is `[T, H, D]` like `o`, and `scales` is `[T, H, D/128]`."""
    heads = o.astype(np.float32)
    rotate(heads[None], *look_up(positions, cos, sin, rotation), rotation)
    block_quant(values, scales, heads, 1, exact)
