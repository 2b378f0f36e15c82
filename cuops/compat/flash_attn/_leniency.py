"""Copies arrays whose rows only FlashAttention takes: strided, unaligned, or not a multiple of 8 elements long."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cuops._arrays import Array, is_tensor, library_of
from cuops._core import is_traced, read
from cuops._core.intake import layout_of
from cuops.compat._arrays import zeros
from cuops.compat._attention import _without_gradient

_LIKE_VALUES = ("v", "v_cache", "dv", "out", "dout")
"""The arrays with the values' head size. The others have the keys'."""


def _has_odd_rows(array: Any) -> bool:
    if not hasattr(array, "shape") or len(array.shape) < 3 or not hasattr(array, "__setitem__"):
        return False  # the op says what is wrong with it
    if is_tensor(array):  # Dynamo cannot see where a view starts, so there the operator checks that when it runs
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


def _is_recorded(array: Any) -> bool:
    """Whether a graph is being traced, which would keep a call even if that is then refused."""
    if is_traced():
        return True
    library = library_of(array)
    return library.is_tracing() if library else is_tensor(array)  # a fake tensor has no library


def _check_head_sizes(arrays: dict[str, Any]) -> None:
    """Padding could make different head sizes equal, and the op would then accept them."""
    first: dict[bool, str] = {}
    for name, array in arrays.items():
        other = first.setdefault(name in _LIKE_VALUES, name)
        if tuple(getattr(array, "shape", ()))[-1:] != tuple(getattr(arrays[other], "shape", ()))[-1:]:
            raise ValueError(f"{name} and {other} differ in their last axis, but need the same head size")


def _leniently(call: Callable[..., Any], written: tuple[str, ...] = (), /, **arrays: Any) -> Any:
    """`call(*arrays.values())`, on copies of those that have odd rows. The `written` ones are copied back.

    An eager call is first tried as it is, so that ordinary arrays pay for no check. An op refuses before it writes.
    """
    if not _is_recorded(arrays["q"]):
        try:
            return _without_gradient(call, *arrays.values())
        except NotImplementedError:
            if not any(map(_has_odd_rows, arrays.values())):
                raise
    copies = {name: _padded(array) for name, array in arrays.items() if _has_odd_rows(array)}
    if copies:
        _check_head_sizes(arrays)
    result = _without_gradient(call, *{**arrays, **copies}.values())
    for name in written:
        if name in copies:
            arrays[name][...] = _trimmed(copies[name], arrays[name])
    return result


def _trimmed(result: Array, like: Array) -> Array:
    """Without the columns that padding has added."""
    return result if result.shape[-1] == like.shape[-1] else result[..., : like.shape[-1]]
