"""The CUDA driver through ctypes, for what CuPy does not expose: cuLaunchKernelEx and tensor maps."""

from __future__ import annotations

import ctypes
import functools
import sys
from array import array
from ctypes import byref, c_char_p, c_uint32, c_uint64, c_void_p


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def failure(action: str, status: int) -> RuntimeError:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return RuntimeError(f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def call(function: str, *arguments: object) -> None:
    """Plain ints are passed as C ints: wrap handles and sizes."""
    if status := getattr(library(), function)(*arguments):
        raise failure(function, status)


@functools.lru_cache(maxsize=4096)
def encode_tensor_map(address: int, shape: tuple[int, ...], strides: tuple[int, ...], rows: int) -> array[int]:
    """The 16 words of a CUtensorMap for [rows, 128] tiles of a [group, row, byte] array."""
    uint8, no_interleave, swizzle_128_bytes, fetch_256_bytes, fill_with_zeros = 0, 0, 3, 3, 0
    buffer = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(buffer) // 64) * 64
    call(
        "cuTensorMapEncodeTiled",
        c_void_p(aligned),
        uint8,
        3,
        c_void_p(address),
        (c_uint64 * 3)(*reversed(shape)),
        (c_uint64 * 2)(strides[1], strides[0]),
        (c_uint32 * 3)(128, rows, 1),
        (c_uint32 * 3)(1, 1, 1),
        no_interleave,
        swizzle_128_bytes,
        fetch_256_bytes,
        fill_with_zeros,
    )
    return array("q", ctypes.string_at(aligned, 128))
