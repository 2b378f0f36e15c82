"""The append to a paged cache, alone and after norm and rotation."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._reference.quant import encode_fp8
from cuops._reference.rotary import Rotation, look_up, rotate
from cuops._runtime.faults import IndexRule

BAD_SLOT = IndexRule("slot_mapping", "token", "a slot needs to be less than the caches' pages times their page size")


def _check_slots(slots: NDArray[Any], cache: NDArray[Any], skipped: int) -> NDArray[np.intp]:
    """The tokens that are stored."""
    slots = slots.astype(np.int64)
    stored = (slots >= 0) & (slots != skipped)
    BAD_SLOT.enforce(slots, stored & (slots >= cache.shape[0] * cache.shape[1]))
    return np.flatnonzero(stored)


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
    tokens = _check_slots(slots, key_cache, skipped)
    place = np.divmod(slots[tokens], key_cache.shape[1])
    for heads, cache, scale in ((key, key_cache, key_scale), (value, value_cache, value_scale)):
        if cache.itemsize == heads.itemsize:
            cache[place] = heads[tokens].view(cache.dtype)
        else:
            cache.view(np.uint8)[place] = encode_fp8(heads[tokens].astype(np.float32) / np.float32(scale))


def _normalize(heads: NDArray[Any], weight: NDArray[Any], epsilon: float) -> None:
    real = np.float64 if heads.dtype == np.float64 else np.float32
    x: NDArray[Any] = heads.astype(real)
    heads[...] = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + np.float32(epsilon)) * weight.astype(real)


def rotary_append(
    query: NDArray[Any],
    query_weight: NDArray[Any] | None,
    key_weight: NDArray[Any] | None,
    epsilon: float,
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    rotation: Rotation,
    *append: Any,
) -> None:
    """`append` holds the arguments of `cache_append`."""
    key, _, key_cache, _, slots, _, _, skipped = append
    cos, sin = look_up(positions, cos, sin, rotation)
    _check_slots(slots, key_cache, skipped)
    for heads, weight in ((query, query_weight), (key, key_weight)):
        if weight is not None:
            _normalize(heads, weight, epsilon)
        rotate(heads[None], cos, sin, rotation)
    cache_append(*append)
