"""One adapter per array library, found by an array's type. A library is imported only once its arrays turn up."""

from __future__ import annotations

import numpy as np

from cuops._arrays.dlpack import GUEST, Guest
from cuops._arrays.layout import Layout
from cuops._arrays.library import HOST, Array, Description, Expected, Library
from cuops._arrays.numpy_arrays import NUMPY

__all__ = [
    "HOST",
    "LIBRARIES",
    "Array",
    "Description",
    "Expected",
    "Layout",
    "Library",
    "derives_from",
    "is_tensor",
    "library_of",
]

LIBRARIES: dict[type, Library] = {Guest: GUEST}
"""The adapter for each type of array that has been seen so far."""


def library_of(array: object) -> Library | None:
    """The array's adapter, or None if it is not an array or has to be imported as a guest."""
    kind = type(array)
    if kind not in LIBRARIES and (library := _recognise(kind)):
        LIBRARIES[kind] = library
    return LIBRARIES.get(kind)


def derives_from(kind: type, name: str) -> bool:
    """`issubclass` by a name such as "torch.Tensor", which needs neither an import nor `sys.modules`."""
    return name in [f"{base.__module__}.{base.__name__}" for base in kind.__mro__]


# This is the mark of `torch.compiler.assume_constant_result`. Dynamo cannot iterate over the bases of a `Parameter`, so
# it calls the function instead of tracing it.
vars(derives_from)["_dynamo_marked_constant"] = True


def is_tensor(value: object) -> bool:
    """Whether this is a PyTorch tensor. PyTorch need not be installed."""
    return derives_from(type(value), "torch.Tensor")


def _recognise(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return NUMPY
    if derives_from(kind, "cupy.ndarray"):
        from cuops._arrays.cupy_arrays import CUPY

        return CUPY
    if derives_from(kind, "torch.Tensor"):
        from cuops._arrays.torch_arrays import TORCH, holds_own_data

        return TORCH if holds_own_data(kind) else None
    return None
