"""What cuops needs from an array library."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuops._arrays.layout import Layout

Array: TypeAlias = Any
"""A NumPy, CuPy or PyTorch array, or anything else with `__dlpack__`."""

HOST = -1
"""The device number of host memory. GPUs count from 0."""


class Description(NamedTuple):
    layout: Layout
    device: int
    writable: bool = True
    requires_grad: bool = False


class Library(ABC):
    @staticmethod
    @abstractmethod
    def probe(array: Array) -> tuple[Hashable, int]:
        """A key that determines the array's description, and its address. Runs on every call, so it has to be quick."""

    @abstractmethod
    def describe(self, name: str, array: Array) -> Description: ...

    @abstractmethod
    def empty(self, layout: Layout, device: int) -> Array: ...

    def stream(self, device: int) -> int:
        """The handle of the stream on which the library now queues work for this GPU."""
        raise NotImplementedError

    mark_written: Callable[[Iterable[Array]], None] | None = None
    """Tells the library that these arrays changed behind its back."""

    def is_recording(self) -> bool:
        """Whether autograd would record an operation on an array that requires a gradient."""
        return False

    graphs_own_memory = False
    """Whether memory that is freed during graph capture stays reserved for the graph."""


@functools.lru_cache(maxsize=64)
def _dtype_name(dtype: np.dtype[Any]) -> str:
    return dtype.name  # a microsecond each time, uncached


def numpy_like_layout(name: str, array: Array, address: int) -> Layout:
    """The layout of a NumPy or CuPy array, whose strides count bytes."""
    dtype, itemsize = array.dtype, array.itemsize
    if dtype.hasobject or not dtype.isnative or dtype.fields or dtype.kind in "SUMm" or itemsize == 0:
        raise TypeError(f"{name} has dtype {dtype}, but needs numbers in this machine's byte order")
    if any(stride % itemsize for stride in array.strides):
        raise ValueError(
            f"{name} has strides of {array.strides} bytes, but needs multiples of its item size {itemsize}"
        )
    strides = tuple([stride // itemsize for stride in array.strides])
    return Layout(name, _dtype_name(dtype), itemsize, array.shape, strides, address & 15)
