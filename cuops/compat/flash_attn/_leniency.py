"""Rows that FlashAttention takes and no kernel here does: with strides, unaligned, or not a multiple of 8 long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuops._arrays import Array
from cuops._core import is_traced, read
from cuops._core.intake import layout_of
from cuops.compat._attention import _without_gradient
from cuops.compat.flash_attn._arrays import is_tensor, zeros


def _has_odd_rows(array: Any) -> bool:
    if not hasattr(array, "shape") or len(array.shape) < 3 or not hasattr(array, "__setitem__"):
        return False  # the op says what is wrong with it
    if is_tensor(array):  # which in a graph has no address
        strides, start = array.stride(), 0 if is_traced() else array.storage_offset() * array.itemsize
    else:
        layout = layout_of(read("array"), array)
        strides, start = layout.strides, layout.address
    is_unaligned = any(
        [length > 1 and stride % 8 != 0 for length, stride in zip(array.shape, strides[:-1], strict=False)]
    )
    return bool(array.shape[-1] % 8 or strides[-1] != 1 or is_unaligned or start % 16)


def _padded(array: Array) -> Array:
    """A contiguous copy. Zeros change no score, and only add columns to a result."""
    copy = zeros(array, (*array.shape[:-1], array.shape[-1] + -array.shape[-1] % 8))
    copy[..., : array.shape[-1]] = array
    return copy


def _leniently(call: Callable[..., Any], *arrays: Any, written: tuple[int, ...] = ()) -> Any:
    """`call(*arrays)`, on copies of those that have odd rows. `written` are the places of those that it writes.

    Outside a graph the call is just tried, so that usual arrays pay for no check. An op refuses before it writes.
    """
    if not is_traced():
        try:
            return _without_gradient(call, *arrays)
        except NotImplementedError:
            if not any(map(_has_odd_rows, arrays)):
                raise
    suited = [_padded(array) if _has_odd_rows(array) else array for array in arrays]
    result = _without_gradient(call, *suited)
    for slot in written:
        if suited[slot] is not arrays[slot]:
            arrays[slot][...] = _trimmed(suited[slot], arrays[slot])
    return result


def _trimmed(result: Array, like: Array) -> Array:
    """Without the columns that padding has added."""
    return result if result.shape[-1] == like.shape[-1] else result[..., : like.shape[-1]]
