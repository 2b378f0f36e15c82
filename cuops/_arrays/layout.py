"""An array without its data, which is all that checks and plans may depend on."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field

import ml_dtypes  # noqa: F401  (teaches NumPy the names "bfloat16" and "float8_e4m3fn")
import numpy as np

WIDEST_ACCESS = 16
"""The most bytes that a GPU thread moves with one instruction."""


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in range(len(shape) - 1, 0, -1):
        strides[axis - 1] = strides[axis] * shape[axis]
    return tuple(strides)


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The memory for a new array, in the unit of its strides."""
    return max(map(operator.mul, shape, strides))  # type: ignore[no-any-return]


@dataclass(slots=True)
class Layout:
    """The shape, strides and dtype of an argument, or of a view of one.

    The methods make views as NumPy's do. An op uses them to bring each accepted form of an argument into one shape,
    which the reference then receives as a NumPy array and the kernel as a pointer with strides.
    """

    name: str
    """The argument that holds the data."""
    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements."""
    address: int = field(default=0, compare=False)
    """Where the argument starts. 0 for an array that is yet to be allocated, and will be aligned."""
    offset: int = 0
    """Bytes from the argument's address to this view's."""

    @staticmethod
    def new(name: str, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...] | None = None) -> Layout:
        """An array that the call has to allocate, contiguous unless `strides` permutes or pads its axes."""
        return Layout(name, dtype, np.dtype(dtype).itemsize, shape, strides or dense_strides(shape))

    @staticmethod
    def null(dtype: str, ndim: int = 1) -> Layout:
        """What a kernel gets for an array that is absent: a null pointer."""
        return Layout.new("", dtype, (0,) * ndim)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def width(self) -> int:
        """The most elements that one access may take at the start of every row."""
        width, steps = max(WIDEST_ACCESS // self.itemsize, 1), (self.offset // self.itemsize, *self.strides[:-1])
        while width > 1 and (self.address % (width * self.itemsize) or any(step % width for step in steps)):
            width //= 2
        return width

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], skip: int = 0) -> Layout:
        offset = self.offset + skip * self.itemsize
        return Layout(self.name, self.dtype, self.itemsize, shape, strides, self.address, offset)

    def narrow(self, axis: int, start: int, length: int) -> Layout:
        shape = (*self.shape[:axis], length, *self.shape[axis + 1 :])
        return self.view(shape, self.strides, start * self.strides[axis])

    def select(self, axis: int, index: int = 0) -> Layout:
        shape, strides = self.shape[:axis] + self.shape[axis + 1 :], self.strides[:axis] + self.strides[axis + 1 :]
        return self.view(shape, strides, index * self.strides[axis])

    def broadcast(self, axis: int, length: int = 1) -> Layout:
        """Inserts an axis along which the array repeats."""
        shape = (*self.shape[:axis], length, *self.shape[axis:])
        return self.view(shape, (*self.strides[:axis], 0, *self.strides[axis:]))

    def split(self, axis: int, outer: int, inner: int) -> Layout:
        shape = (*self.shape[:axis], outer, inner, *self.shape[axis + 1 :])
        return self.view(shape, (*self.strides[:axis], self.strides[axis] * inner, *self.strides[axis:]))

    def permute(self, *axes: int) -> Layout:
        return self.view(tuple(self.shape[axis] for axis in axes), tuple(self.strides[axis] for axis in axes))

    def elements(self) -> Layout:
        """Each element as a row of its own, for a kernel that takes any stride on the last axis too."""
        return self.view((*self.shape, 1), (*self.strides, 1))

    def as_bytes(self) -> Layout:
        shape = (*self.shape[:-1], self.shape[-1] * self.itemsize)
        strides = (*[stride * self.itemsize for stride in self.strides[:-1]], 1)
        return Layout(self.name, "uint8", 1, shape, strides, self.address, self.offset)

    def overlaps_itself(self) -> bool:
        """False if each axis steps over all that the finer axes span, as in any slice or transpose of an array."""
        if self.size == 0:
            return False
        span = 1
        for stride, length in sorted([(abs(s), n) for s, n in zip(self.strides, self.shape, strict=True) if n > 1]):
            if stride < span:
                return True
            span += stride * (length - 1)
        return False
