"""FP8 from its definition, in plain loops and float64. It shares neither code nor conversions with cuops."""

import math

import ml_dtypes
import numpy as np
from backends import BFLOAT16

FLOATS = (np.dtype(np.float16), BFLOAT16, np.dtype(np.float32))
NAN = 0x7F
SCALE_FORMATS = ("float32", "uint8", "float8_e8m0fnu", "int32")
"""The dtypes that scales may have as inputs."""


def _value(code):
    exponent, mantissa = code >> 3 & 15, code & 7
    magnitude = math.ldexp(8 + mantissa, exponent - 10) if exponent else math.ldexp(mantissa, -9)
    return math.nan if code & NAN == NAN else -magnitude if code & 0x80 else magnitude


VALUES = np.array([_value(code) for code in range(256)])
"""What each e4m3fn code means."""
TIES = (VALUES[:126] + VALUES[1:127]) / 2
"""Halfway from each positive code to the next."""


def as_codes(array):
    assert array.dtype.name in ("uint8", "float8_e4m3fn")
    return array.view(np.uint8)


def encode(x):
    """The nearest codes, with ties to the even one. Infinity saturates like any large value."""
    x = np.asarray(x, np.float64)
    below, above = (np.searchsorted(TIES, np.abs(x), side) for side in ("left", "right"))
    codes = np.where(below % 2, above, below) + 0x80 * np.signbit(x)
    return np.where(np.isnan(x), NAN, codes).astype(np.uint8)


def quantize(x, block_rows=1, kind="pow2"):
    """The codes and scales of `BlockQuant((block_rows, 128), scales=kind)`."""
    x = x.astype(np.float32)
    codes = np.empty(x.shape, np.uint8)
    scales = np.empty((*x.shape[:-2], -(-x.shape[-2] // block_rows), -(-x.shape[-1] // 128)), np.float32)
    for *outer, i, j in np.ndindex(scales.shape):
        block = (*outer, slice(i * block_rows, (i + 1) * block_rows), slice(j * 128, (j + 1) * 128))
        finite = np.isfinite(x[block])
        amax = np.abs(x[block][finite]).max(initial=np.float32(1e-10))
        if kind == "exact":
            scale = amax / np.float32(448)
        else:
            scale = np.float32(next(2.0**e for e in range(-60, 128) if float(amax) <= 448 * 2.0**e))
        scales[(*outer, i, j)] = scale
        with np.errstate(all="ignore"):
            codes[block] = np.where(finite, encode(x[block] / scale), NAN)
    return codes, in_format(scales, "uint8") if kind == "ue8m0" else scales


def in_format(scales, dtype):
    """float32 scales in one of `SCALE_FORMATS`. The byte formats hold powers of two and NaN."""
    if dtype == "float32":
        return scales
    mantissas, exponents = np.frexp(scales)
    assert ((mantissas == 0.5) | np.isnan(scales)).all()
    exponents = np.where(np.isnan(scales), 255, exponents + 126).astype(np.uint8)
    if dtype == "int32":
        # The bytes that fill the last word are NaN, so that a read of one shows.
        padding = [(0, 0)] * (scales.ndim - 1) + [(0, -scales.shape[-1] % 4)]
        return np.ascontiguousarray(np.pad(exponents, padding, constant_values=255)).view("<i4")
    return exponents if dtype == "uint8" else exponents.view(ml_dtypes.float8_e8m0fnu)


def random_scales(rng, shape, dtype="float32"):
    """float32 scales that fit the format: powers of two only where it needs them."""
    exponents = rng.uniform(-8, -5, shape)
    return np.exp2(exponents if dtype == "float32" else np.round(exponents)).astype(np.float32)


def random_codes(rng, shape):
    return encode(rng.normal(0, 100, shape))


def dequantize(codes, scales, block_rows=1):
    """float64, from float32 scales."""
    rows, columns = codes.shape[-2:]
    return VALUES[codes] * scales[..., np.arange(rows)[:, None] // block_rows, np.arange(columns) // 128]


def rotary_table(rows, rotary_dim, dtype=np.float32):
    angles = np.outer(np.arange(rows), 10000.0 ** -(np.arange(0, rotary_dim, 2) / max(rotary_dim, 1)))
    return np.hstack([np.cos(angles), np.sin(angles)]).astype(dtype)


def unrotate(o, positions, table):
    """`[T, H, D]` with the interleaved rotation of its last elements undone, each step rounded to float32."""
    o, rows = o.astype(np.float32), table.astype(np.float32)[positions]
    pairs = table.shape[1] // 2
    with np.errstate(all="ignore"):
        for pair in range(pairs):
            at = o.shape[-1] - 2 * pairs + 2 * pair
            x, y, cos, sin = o[..., at].copy(), o[..., at + 1].copy(), rows[:, pair, None], rows[:, pairs + pair, None]
            o[..., at], o[..., at + 1] = x * cos + y * sin, y * cos - x * sin
    return o


def appended(cache, rows, slots, scale=1.0, skip_slot=None):
    """The cache after `CacheAppend`. An FP8 cache comes back as codes."""
    cache = cache.copy()
    if cache.itemsize == 1:
        with np.errstate(all="ignore"):
            cache, rows = as_codes(cache), encode(rows.astype(np.float32) / np.float32(scale))
    for token, slot in enumerate(slots):
        if slot >= 0 and slot != skip_slot:
            cache[divmod(slot, cache.shape[1])] = rows[token]
    return cache
