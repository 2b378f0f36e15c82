"""CuPy arrays. Importing this module imports CuPy."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import cupy

from cuops._arrays.layout import Layout
from cuops._arrays.library import Array, Description, Library, Matcher, numpy_like_layout

_current_stream = cupy.cuda.get_current_stream


class CuPyLibrary(Library):
    @staticmethod
    def probe(array: Array) -> tuple[Hashable, int]:
        data = array.data
        address = data.ptr
        return (data.device_id, array.shape, array.strides, array.dtype, address & 15), address

    def matcher(self, present: dict[int, Array], absent: Sequence[int]) -> Matcher:
        expected = [
            (slot, type(a), a.shape, a.strides, a.dtype, a.data.device_id, a.data.ptr & 15)
            for slot, a in present.items()
        ]
        zeros = [0] * (len(present) + len(absent))

        def match(arrays: tuple[Array, ...]) -> list[int] | None:
            for slot in absent:
                if arrays[slot] is not None:
                    return None
            addresses = zeros.copy()
            for slot, kind, shape, strides, dtype, device, misalignment in expected:
                array = arrays[slot]
                if type(array) is not kind or array.shape != shape or array.strides != strides or array.dtype != dtype:
                    return None
                data = array.data
                address = addresses[slot] = data.ptr
                if data.device_id != device or address & 15 != misalignment:
                    return None
            return addresses

        return match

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
