"""DLPack's exchange API: a table of C functions by which a guest's library shares its stream and its allocator."""

from __future__ import annotations

import ctypes
import functools
from ctypes import (
    CFUNCTYPE,
    POINTER,
    PYFUNCTYPE,
    byref,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint32,
    c_void_p,
    py_object,
)

from cuops._arrays.dlpack import (
    Guest,
    GuestLibrary,
    Tensor,
    VersionedTensor,
    capsule_pointer,
    device_code,
    device_number,
    dtype_code,
)
from cuops._arrays.layout import span
from cuops._arrays.library import Allocator, Array

_CAPSULE_NAME = b"dlpack_exchange_api"
_Managed = POINTER(VersionedTensor)
_SetError = CFUNCTYPE(None, py_object, c_char_p, c_char_p)


class Table(ctypes.Structure):
    """A function raises by setting a Python error. Only `allocate` returns a status and reports through a callback."""

    _fields_ = (
        ("version", c_uint32 * 2),
        ("older_table", c_void_p),
        ("allocate", PYFUNCTYPE(c_int, POINTER(Tensor), POINTER(_Managed), py_object, _SetError)),
        ("from_python", c_void_p),
        ("to_python", PYFUNCTYPE(c_int, _Managed, POINTER(py_object))),
        ("describe", PYFUNCTYPE(c_int, py_object, POINTER(Tensor))),
        ("current_stream", PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))),
    )


_note_error = _SetError(lambda errors, kind, message: errors.append(message.decode(errors="replace")))
_is_capsule = PYFUNCTYPE(c_int, py_object, c_char_p)(("PyCapsule_IsValid", ctypes.pythonapi))
_release = PYFUNCTYPE(None, py_object)(("Py_DecRef", ctypes.pythonapi))


class Exchange(GuestLibrary):
    """One library's table. Its new arrays are `Guest`s, whose `array` is the library's own."""

    def __init__(self, table: Table) -> None:
        self._allocate, self._to_python, self._current_stream = table.allocate, table.to_python, table.current_stream
        self._describe = table.describe

    def borrow(self, array: Array) -> Guest | None:
        """Imports an array without a capsule, which is faster. Returns None to leave any error to `Guest.imported`."""
        if not self._describe:
            return None
        try:
            self._describe(array, tensor := Tensor())
        except RuntimeError:
            return None
        if (device := device_number(*tensor.device)) is None:
            return None
        guest = Guest("an array", tensor, device, self)
        guest.array = array
        return guest

    def stream(self, device: int) -> int:
        handle = c_void_p()
        self._current_stream(*device_code(device), byref(handle))
        return handle.value or 0

    def allocator(self, dtype: str, device: int) -> Allocator:
        where, element = device_code(device), dtype_code(dtype)

        def allocate(shape: tuple[int, ...], strides: tuple[int, ...]) -> Guest:
            # The library allocates only dense arrays. So ask for one long enough, and rewrite its axes before use.
            lengths = (c_int64 * len(shape))(max(span(shape, strides), 1), *[1] * (len(shape) - 1))
            managed, errors = _Managed(), list[str]()
            if self._allocate(Tensor(None, where, len(shape), *element, 1, lengths), managed, errors, _note_error):
                raise MemoryError(f"the library of the first array cannot allocate {dtype} {list(shape)}: {errors[0]}")
            tensor = managed.contents.tensor
            own_shape, own_strides = tensor.shape, tensor.strides
            for axis in range(len(shape)):
                own_shape[axis], own_strides[axis] = shape[axis], strides[axis]

            guest, array = Guest("a new array", tensor, device, self), py_object()
            self._to_python(managed, byref(array))
            guest.array = array.value
            _release(array)  # the reference that came with it, which ctypes does not count
            return guest

        return allocate


@functools.cache
def _exchange_at(address: int) -> Exchange | None:
    table = Table.from_address(address)
    return Exchange(table) if table.version[0] == 1 else None


@functools.cache
def _exchange_in(capsule: object) -> Exchange | None:
    return _exchange_at(capsule_pointer(capsule, _CAPSULE_NAME)) if _is_capsule(capsule, _CAPSULE_NAME) else None


def exchange_of(array: Array) -> Exchange | None:
    """None unless the array's library has a table that cuops knows."""
    return _exchange_in(getattr(type(array), "__dlpack_c_exchange_api__", None))
