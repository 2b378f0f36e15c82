"""CuPy arrays. Importing this module imports CuPy."""

from __future__ import annotations

from collections.abc import Hashable

import cupy

from cuops._arrays.layout import Layout
from cuops._arrays.library import Array, Description, Library, numpy_like_layout

_current_stream = cupy.cuda.get_current_stream


class CuPyLibrary(Library):
    @staticmethod
    def probe(array: Array) -> tuple[Hashable, int]:
        data = array.data
        address = data.ptr
        return (data.device_id, array.shape, array.strides, array.dtype, address & 15), address

    def describe(self, name: str, array: Array) -> Description:
        return Description(numpy_like_layout(name, array, array.data.ptr), array.data.device_id)

    def empty(self, layout: Layout, device: int) -> Array:
        if cupy.cuda.runtime.getDevice() != device:
            with cupy.cuda.Device(device):
                return self.empty(layout, device)
        dtype = "uint8" if layout.dtype == "float8_e4m3fn" else layout.dtype  # CuPy has no FP8
        memory = cupy.cuda.alloc(layout.size * layout.itemsize)
        return cupy.ndarray(layout.shape, dtype, memory, tuple([stride * layout.itemsize for stride in layout.strides]))

    def stream(self, device: int) -> int:
        return _current_stream(device).ptr  # type: ignore[no-any-return]


CUPY = CuPyLibrary()
