"""What cuops needs from an array library."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuops._arrays.layout import Layout

Array: TypeAlias = Any
"""A NumPy, CuPy or PyTorch array, or anything else with `__dlpack__`."""

HOST = -1
"""The device number of host memory. GPUs count from 0."""

Allocator: TypeAlias = Callable[[tuple[int, ...], tuple[int, ...]], Array]
"""Makes an array of a shape and strides, which count elements and may pad an axis."""

Bind: TypeAlias = Callable[[object], str]
"""Gives the name under which generated source can use an object."""


class NoGradientError(ValueError):
    """A gradient is asked of a call that has none."""


class Description(NamedTuple):
    layout: Layout
    device: int
    writable: bool = True
    requires_grad: bool = False


class Expected(NamedTuple):
    """The arrays that generated source accepts in `variable`: those like `example`, with this shape and strides."""

    variable: str
    example: Array
    shape: tuple[int | str, ...]
    """Here and in the strides, which count elements, a string names the variable for a size that may vary."""
    strides: tuple[int | str, ...]


class Library(ABC):
    @abstractmethod
    def describe(self, name: str, array: Array) -> Description: ...

    def allocator(self, dtype: str, device: int) -> Allocator:
        raise NotImplementedError

    def kind(self, array: Array) -> Hashable:
        """Everything that the description of a GPU array depends on besides its shape, strides and address."""
        raise NotImplementedError

    def stream(self, device: int) -> int:
        """The handle of the stream on which the library now queues work for this GPU."""
        raise NotImplementedError

    @property
    def home(self) -> Library:
        """The library that owns `stream`. It allocates scratch memory and uploaded lists."""
        return self

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        """Returns an owner and an address. Once the owner is dropped, the memory is reused in stream order."""
        array = self.allocator("uint8", device)((size,), (1,))
        return array, self.describe("scratch", array).layout.address

    mark_written: Callable[[Iterable[Array]], None] | None = None
    """Tells the library that cuops has written to these arrays."""

    def is_recording(self) -> bool:
        """Whether autograd would record an operation on an array that requires a gradient."""
        return False

    def is_tracing(self) -> bool:
        """Whether new arrays are being recorded in a graph, which would miss what is written to their addresses."""
        return False

    # A call on a GPU reads its arrays in generated source (see _core/specialise.py), for which these give expressions.

    address_source = "{}.address"
    stride_source = "{}.strides[{}]"

    def conditions(self, arrays: Sequence[Expected], bind: Bind) -> list[str]:
        """Source for conditions that all hold only if the arrays are as expected and `describe` would accept them."""
        return [
            f"{bind(self.kind)}({a.variable}) == {bind(self.kind(a.example))} and {self._sizes_condition(a)}"
            for a in arrays
        ]

    def _sizes_condition(self, array: Expected) -> str:
        name = array.variable
        return f"{name}.shape == {tuple_source(array.shape)} and {name}.strides == {tuple_source(array.strides)}"


class Place(NamedTuple):
    """Where a call runs: with the library and on the device of its first array."""

    library: Library
    device: int

    def stream(self) -> int:
        return self.library.stream(self.device)


def tuple_source(items: Iterable[object]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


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
    return Layout(name, _dtype_name(dtype), itemsize, array.shape, strides, address)
