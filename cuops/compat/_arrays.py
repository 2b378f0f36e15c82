"""The few array functions that NumPy, CuPy, PyTorch and Paddle do not spell alike."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cuops._arrays import Array, is_tensor


def module_of(array: Array) -> Any:
    if is_tensor(array):  # torch.compile must not meet `sys.modules`
        import torch

        return torch
    names = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    return sys.modules[next(name for name in names if name in ("numpy", "cupy", "paddle"))]


def zeros(like: Array, shape: tuple[int, ...]) -> Array:
    return like.new_zeros(shape) if hasattr(like, "new_zeros") else np.zeros_like(like, shape=shape, order="C")


def after_zero(vector: Array) -> Array:
    return module_of(vector).concatenate([zeros(vector, (1,)), vector])


def lengths_of(name: str, offsets: Any) -> Array:
    if not hasattr(offsets, "shape"):
        raise TypeError(f"{name} is a {type(offsets).__name__}, but with these options needs to be an array")
    return offsets[1:] - offsets[:-1]


def detached(array: Any) -> Any:
    return array.detach() if getattr(array, "requires_grad", False) else array


def count(like: Array, length: int, start: int = 0) -> Array:
    """`length` consecutive integers, on the device of `like`."""
    place = {"device": like.device} if hasattr(like, "new_zeros") else {}
    return module_of(like).arange(start, start + length, **place)


def with_plain_rows(array: Array) -> Array:
    """The array itself, or a copy if its last axis is not contiguous."""
    if is_tensor(array):
        return array if array.ndim == 0 or array.stride(-1) == 1 else array.contiguous()
    if not getattr(array, "strides", None):
        return array
    if hasattr(array, "contiguous"):  # Paddle, which counts strides in elements
        return array if array.strides[-1] == 1 else array.contiguous()
    return array if array.strides[-1] == array.itemsize else array.copy(order="C")
