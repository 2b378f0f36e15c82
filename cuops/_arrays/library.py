"""What cuops needs from an array library."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuops._arrays.layout import Layout

Array: TypeAlias = Any
"""A NumPy, CuPy or PyTorch array, or anything else with `__dlpack__`."""

HOST = -1
"""The device number of host memory. GPUs count from 0."""

Matcher: TypeAlias = Callable[[tuple[Array, ...]], list[int] | None]
"""Gives the addresses of a call's arrays, but only if they have the keys of the arrays that it was made from."""


class Description(NamedTuple):
    layout: Layout
    device: int
    writable: bool = True
    requires_grad: bool = False


class Library(ABC):
    @staticmethod
    @abstractmethod
    def probe(array: Array) -> tuple[Hashable, int]:
        """A key that determines the array's description, and its address. Runs often, so it has to be quick."""

    def address(self, array: Array) -> int:
        return self.probe(array)[1]

    def matcher(self, present: dict[int, Array], absent: Sequence[int]) -> Matcher | None:
        """A matcher that is quicker than probing, for these arrays and None at these places among the arguments."""
        return None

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


def picker(slots: Sequence[int]) -> Callable[[Sequence[Array]], Sequence[Array]]:
    """Takes these of a call's arrays, of which there is at least one."""
    return itemgetter(*slots) if len(slots) > 1 else itemgetter(slice(slots[0], slots[0] + 1))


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
