"""NumPy arrays, and the NumPy view of any library's host memory."""

from __future__ import annotations

from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays.layout import Layout
from cuops._arrays.library import HOST, Array, Description, Library, numpy_like_layout


class NumPyLibrary(Library):
    @staticmethod
    def probe(array: Array) -> tuple[Hashable, int]:
        address = array.ctypes.data
        return (HOST, array.shape, array.strides, array.dtype, address & 15, array.flags.writeable), address

    def describe(self, name: str, array: Array) -> Description:
        return Description(numpy_like_layout(name, array, array.ctypes.data), HOST, array.flags.writeable)

    def empty(self, layout: Layout, device: int) -> Array:
        strides = [stride * layout.itemsize for stride in layout.strides]
        return np.ndarray(layout.shape, layout.dtype, strides=strides if layout.size else None)


def host_view(layout: Layout, address: int) -> NDArray[Any]:
    """The view `layout` of the argument at `address`. The caller keeps that argument alive."""
    # Some dtypes exist in PyTorch alone. Ops that take those only move their bytes.
    dtype = np.dtype(layout.dtype if layout.dtype in np.sctypeDict else f"V{layout.itemsize}")
    if layout.size == 0:
        return np.empty(layout.shape, dtype)
    interface = {
        "version": 3,
        "data": (address + layout.offset, False),
        "typestr": f"|V{layout.itemsize}",
        "shape": layout.shape,
        "strides": tuple(stride * layout.itemsize for stride in layout.strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface)).view(dtype)


NUMPY = NumPyLibrary()
