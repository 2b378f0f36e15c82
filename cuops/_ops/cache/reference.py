"""The append to a paged cache, alone and after norm and rotation."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.fp8.static_scale import check_scale_values, quantize, scale_rule
from cuops._ops.pieces import pieces
from cuops._ops.rotary.reference import RotarySettings, check_positions, rotate
from cuops._runtime.faults import IndexRule

BAD_SLOT = IndexRule("slot_mapping", "token", "a slot needs to be less than the caches' pages times their page size")
BAD_SCALES = [scale_rule("k_scale"), scale_rule("v_scale")]


def check_append(slots: NDArray[Any], cache: Any, scales: tuple[Any, ...], skipped: int) -> None:
    BAD_SLOT.enforce(slots, (slots != skipped) & (slots >= cache.shape[0] * cache.shape[1]))
    for rule, scale in zip(BAD_SCALES, scales, strict=False):
        if isinstance(scale, np.ndarray):
            check_scale_values(rule, scale)


def cache_append(
    key: NDArray[Any],
    value: NDArray[Any],
    key_cache: NDArray[Any],
    value_cache: NDArray[Any],
    slots: NDArray[Any],
    key_scale: NDArray[np.float32] | float,
    value_scale: NDArray[np.float32] | float,
    skipped: int,
) -> None:
    if len(key):
        check_append(slots, key_cache, (key_scale, value_scale), skipped)
    for heads, cache, scale in ((key, key_cache, key_scale), (value, value_cache, value_scale)):
        for piece in pieces(slots.shape, cache.shape[2] * cache.shape[3]):
            stored = (slots[piece] >= 0) & (slots[piece] != skipped)
            place, rows = np.divmod(slots[piece][stored].astype(np.int64), cache.shape[1]), heads[piece][stored]
            if cache.itemsize == heads.itemsize:
                cache[place] = rows.view(cache.dtype)
            else:
                cache.view(np.uint8)[place] = quantize(rows, scale)


def _normalized(heads: NDArray[Any], weight: NDArray[Any], epsilon: float) -> NDArray[Any]:
    real = np.float64 if heads.dtype == np.float64 else np.float32
    x: NDArray[Any] = heads.astype(real)
    x /= np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(epsilon))
    x *= weight.astype(real)
    return x


def rotary_append(
    query: NDArray[Any],
    query_weight: NDArray[Any] | None,
    key_weight: NDArray[Any] | None,
    epsilon: float,
    round_once: bool,
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    settings: RotarySettings,
    *append: Any,
) -> None:
    """`append` holds the arguments of `cache_append`."""
    key, _, key_cache, _, slots, key_scale, value_scale, skipped = append
    check_positions(positions, cos)
    if len(key):
        check_append(slots, key_cache, (key_scale, value_scale), skipped)
    for heads, weight in ((query, query_weight), (key, key_weight)):
        for (tokens,) in pieces(heads.shape[:1], heads.shape[1] * heads.shape[2]):
            rows = heads[tokens] if weight is None else _normalized(heads[tokens], weight, epsilon)
            rows = rows if round_once else rows.astype(heads.dtype, copy=False)
            rotate(rows[None], positions[..., tokens], cos, sin, settings)
            heads[tokens] = rows
    cache_append(*append)
