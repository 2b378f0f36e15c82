"""Access to the CUDA driver. Most calls use cuda-bindings. Those that every launch makes use ctypes, for speed."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from ctypes import byref, c_char_p, c_void_p
from typing import Any


@functools.cache
def bindings() -> Any:
    """`cuda.bindings.driver`, which a machine without a GPU need not have."""
    from cuda.bindings import driver

    return driver


@functools.cache
def library() -> ctypes.CDLL:
    """The driver itself. It takes packed bytes for a struct, which cuda-bindings would fill field by field."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def failure(action: str, status: int) -> RuntimeError:
    text = c_char_p()
    library().cuGetErrorString(status, byref(text))
    return RuntimeError(f"{action} failed with CUDA error {status}: {(text.value or b'unknown').decode()}")


def call(function: str, *arguments: object) -> Any:
    """Calls a function of cuda-bindings, and returns its result if it has one."""
    status, *results = getattr(bindings(), function)(*arguments)
    if status:
        raise failure(function, int(status))
    return results[0] if results else None


def stream_handle(stream: int) -> int:
    """To an array library, 0 is the legacy default stream. cuda-bindings can be set to take it for the thread's own."""
    return stream or int(bindings().CU_STREAM_LEGACY)


def record_event(stream: int) -> Any:
    """A new event for the work that is queued on `stream`. The caller destroys it."""
    event = call("cuEventCreate", bindings().CUevent_flags.CU_EVENT_DISABLE_TIMING)
    call("cuEventRecord", event, stream_handle(stream))
    return event


_MapBuffer = ctypes.c_char * (128 + 64)


@functools.cache
def tensor_map_encoder(
    itemsize: int, rank: int, in_context: Callable[[], AbstractContextManager[None]]
) -> Callable[..., bytes]:
    """Makes a CUtensorMap of an address, a shape, strides in bytes and a box, in one flat list.

    Axes come innermost first, and the strides leave that one out. `in_context` serves a thread that has no context yet.
    """
    cuda = bindings()
    kind = int(getattr(cuda.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * itemsize}"))
    options = (
        int(cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B),
        int(cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B),
        int(cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),  # zeros past the ends
    )
    no_context = int(cuda.CUresult.CUDA_ERROR_INVALID_CONTEXT)
    encode_tiled, every_element = library().cuTensorMapEncodeTiled, b"\1\0\0\0" * rank
    pack, strides, box = struct.Struct(f"{2 * rank - 1}Q{rank}I").pack, 8 * rank, 8 * (2 * rank - 1)

    @functools.lru_cache(maxsize=512)  # the weights of every layer, and as many activations
    def encode(address: int, *sizes: int) -> bytes:
        buffer, packed = _MapBuffer(), pack(*sizes)
        skip = -ctypes.addressof(buffer) % 64
        axes = packed, packed[strides:], packed[box:], every_element
        arguments = byref(buffer, skip), kind, rank, c_void_p.from_param(address), *axes, *options
        if (status := encode_tiled(*arguments)) == no_context:
            with in_context():
                status = encode_tiled(*arguments)
        if status:
            raise failure("cuTensorMapEncodeTiled", status)
        return buffer.raw[skip : skip + 128]

    return encode
