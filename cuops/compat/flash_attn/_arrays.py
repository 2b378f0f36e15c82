"""The few array functions that NumPy, CuPy, PyTorch and Paddle do not spell alike."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from cuops._arrays import Array, derives_from


def module_of(array: Array) -> Any:
    if derives_from(type(array), "torch.Tensor"):  # torch.compile must not meet `sys.modules`
        import torch

        return torch
    names = [kind.__module__.partition(".")[0] for kind in type(array).__mro__]
    return sys.modules[next(name for name in names if name in ("numpy", "cupy", "paddle"))]


def zeros(like: Array, shape: tuple[int, ...]) -> Array:
    return like.new_zeros(shape) if hasattr(like, "new_zeros") else np.zeros_like(like, shape=shape)


def count(like: Array, length: int) -> Array:
    """0 to `length` - 1, on the device of `like`."""
    module = module_of(like)
    return module.arange(length, device=like.device) if hasattr(like, "new_zeros") else module.arange(length)
