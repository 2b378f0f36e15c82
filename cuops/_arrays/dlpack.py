"""Guests: arrays of any other library, read through DLPack.

The capsule is parsed here because neither NumPy nor CuPy imports all the dtypes that the ops take.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Hashable, Iterable
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

import numpy as np

from cuops._arrays.layout import Layout, dense_strides
from cuops._arrays.library import HOST, Array, Description, Library, Place

_HOST_MEMORY, _GPU_MEMORY = (1, 3), (2, 13)  # DLDeviceType: CPU and pinned; CUDA and managed
_READ_ONLY, _COPIED = 1, 2  # flags of a versioned capsule
_LEGACY_STREAM, _NO_STREAM = 1, -1  # DLPack's names for stream 0, and for "do not synchronise"
_SIZED_DTYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_NAMED_DTYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2", 14: "float8_e8m0fnu"}


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class VersionedTensor(ctypes.Structure):
    _fields_ = (("version", c_uint32 * 2), ("owner", c_void_p * 2), ("flags", c_uint64), ("tensor", Tensor))


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_number(kind: int, index: int) -> int | None:
    return HOST if kind in _HOST_MEMORY else int(index) if kind in _GPU_MEMORY else None


def device_code(device: int) -> tuple[int, int]:
    return (_HOST_MEMORY[0], 0) if device == HOST else (_GPU_MEMORY[0], device)


@functools.cache
def _dtype_name(code: int, bits: int) -> str:
    return _NAMED_DTYPES.get(code) or f"{_SIZED_DTYPES.get(code, f'dlpack{code}_')}{bits}"


def dtype_code(dtype: str) -> tuple[int, int]:
    """DLPack's code and bits."""
    bits = 8 * np.dtype(dtype).itemsize
    return next(code for code in (*_SIZED_DTYPES, *_NAMED_DTYPES) if _dtype_name(code, bits) == dtype), bits


def guest_device(name: str, array: Array) -> int:
    try:
        kind, index = array.__dlpack_device__()
    except AttributeError as error:  # a tracer of jax.jit, for example
        raise TypeError(f"{name} is a {type(array).__name__}, but needs to be an array that holds data") from error
    except (BufferError, RuntimeError, TypeError) as error:
        raise ValueError(f"{name} does not say which single device it is on: {error}") from error
    if (device := device_number(kind, index)) is None:
        raise ValueError(f"{name} is on a device of DLPack type {int(kind)}, but needs to be on a CUDA GPU or the CPU")
    return device


def _export(name: str, array: Array, stream: int | None) -> object:
    options = {} if stream is None else {"stream": stream or _LEGACY_STREAM}
    try:
        try:
            return array.__dlpack__(max_version=(1, 1), **options)
        except TypeError:  # a producer from before DLPack 1.0
            return array.__dlpack__(**options)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be shared through DLPack: {error}") from error


class Guest:
    """A guest's memory, which stays valid while this object lives: it holds the array and its unconsumed capsule."""

    array: Array
    writable = True
    _capsule: object

    def __init__(self, name: str, tensor: Tensor, device: int, exchange: Library | None) -> None:
        ndim, bits, strides = tensor.ndim, tensor.bits, tensor.strides
        if tensor.lanes != 1 or bits % 8:
            raise TypeError(f"{name} has {tensor.lanes} x {bits} bits to an element, but needs whole bytes")
        self.device = device
        self.exchange = exchange
        """Its own library, if that has DLPack's exchange API."""
        self.dtype = _dtype_name(tensor.code, bits)
        self.itemsize: int = bits // 8
        self.shape = tuple(tensor.shape[:ndim])
        self.strides = tuple(strides[:ndim]) if strides else dense_strides(self.shape)
        self.address: int = (tensor.data or 0) + tensor.byte_offset

    @staticmethod
    def imported(name: str, array: Array, place: Place, exchange: Library | None) -> Guest:
        """The place's stream is made to wait for the work that produces a GPU array, unless it has an `exchange`."""
        stream = None if place.device == HOST else _NO_STREAM if exchange else place.stream()
        capsule = _export(name, array, stream)
        label = _capsule_name(capsule)
        pointer = capsule_pointer(capsule, label)
        if label == b"dltensor_versioned":
            versioned = VersionedTensor.from_address(pointer)
            tensor, flags = versioned.tensor, versioned.flags
        else:
            tensor, flags = Tensor.from_address(pointer), 0

        guest = Guest(name, tensor, place.device, exchange)
        guest.array, guest._capsule = array, capsule
        # JAX arrays are immutable, but their capsules do not say so.
        immutable = type(array).__module__.partition(".")[0] in ("jax", "jaxlib")
        guest.writable = not (flags & (_READ_ONLY | _COPIED) or immutable)
        return guest


class GuestLibrary(Library):
    def describe(self, name: str, array: Guest) -> Description:
        layout = Layout(name, array.dtype, array.itemsize, array.shape, array.strides, array.address)
        return Description(layout, array.device, array.writable)

    def kind(self, array: Guest) -> Hashable:
        return array.dtype, array.device, array.writable, array.exchange

    @staticmethod
    def mark_written(arrays: Iterable[Guest]) -> None:
        for array in arrays:
            # Paddle's autograd learns from this that a tensor which it has saved was overwritten.
            if bump_version := getattr(array.array, "_bump_inplace_version", None):
                bump_version()


GUEST = GuestLibrary()
