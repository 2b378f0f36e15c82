"""Checks that the ops share. Every message names the argument, what came and what is needed."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from cuops._arrays import Layout
from cuops._core.arguments import plain_number

FLOATS_TO_32_BITS = ("float16", "bfloat16", "float32")
FLOATS = (*FLOATS_TO_32_BITS, "float64")
INTEGERS = ("int32", "int64")
MAX_TOKENS = 2**31 - 1
MAX_ROW_BYTES = 2**30

_T = TypeVar("_T")


@contextlib.contextmanager
def as_not_implemented() -> Iterator[None]:
    """`cuops.compat` puts this around the checks of limits that cuops has and the other library does not."""
    try:
        yield
    except ValueError as error:
        raise NotImplementedError(str(error)) from None


def within(name: str, value: int, minimum: int, maximum: int = MAX_TOKENS) -> int:
    if not minimum <= value <= maximum:
        raise ValueError(f"{name} is {value}, but needs to be from {minimum} to {maximum}")
    return value


def integer(name: str, value: object, minimum: int, maximum: int = MAX_TOKENS) -> int:
    return within(name, plain_number(name, value, int), minimum, maximum)


def finite(name: str, value: float, minimum: float) -> float:
    if not minimum <= value <= 3.4e38:
        raise ValueError(f"{name} is {value}, but needs to be a finite float32 of at least {minimum:g}")
    return value


def float32(name: str, value: object, minimum: float) -> float:
    return finite(name, plain_number(name, value, float), minimum)


def flag(name: str, value: object) -> bool:
    return plain_number(name, value, bool)  # type: ignore[no-any-return]


def one_of(name: str, value: Any, choices: Sequence[_T]) -> _T:
    if type(value) is int:
        value = operator.index(value)  # a constant, even in a dynamic graph
    if hasattr(value, "__dlpack__") or value not in choices:
        raise ValueError(f"{name} is {value!r}, but needs to be {' or '.join(map(repr, choices))}")
    return choices[choices.index(value)]


def dtype_name(name: str, value: object, choices: Sequence[str]) -> str:
    """The name of a dtype that is given by name, or as a dtype object of any library."""
    text = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.").removeprefix("paddle.")
    return one_of(name, text, choices)


def pair(name: str, value: Any, members: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        length = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
        raise TypeError(f"{name} is a {type(value).__name__}{length}, but needs to be a pair ({members})")
    return value[0], value[1]


def array_pair(name: str, value: Any, members: str) -> tuple[Any, Any]:
    """A pair that fills two optional arguments. It may not hold None, which the op would take as an absent argument."""
    first, second = pair(name, value, members)
    if first is None or second is None:
        raise TypeError(f"{name} holds None, but needs two arrays ({members})")
    return first, second


def dtype(array: Layout, allowed: Sequence[str]) -> None:
    if array.dtype not in allowed:
        raise TypeError(f"{array.name} has dtype {array.dtype}, but needs {' or '.join(allowed)}")


def same_dtype(array: Layout, other: Layout) -> None:
    if array.dtype != other.dtype:
        raise TypeError(f"{array.name} has dtype {array.dtype}, but needs {other.dtype}, like {other.name}")


def wrong_shape(array: Layout, needed: str) -> ValueError:
    return ValueError(f"{array.name} has shape {list(array.shape)}, but needs {needed}")


def shape(array: Layout, *needed: int | str) -> None:
    """A string stands for an axis of any length."""
    if array.ndim != len(needed) or any(
        not isinstance(want, str) and want != have for want, have in zip(needed, array.shape, strict=True)
    ):
        raise wrong_shape(array, f"[{', '.join(map(str, needed))}]")


def contiguous_rows(array: Layout) -> Layout:
    """The array, with a stride of 1 on its last axis even where that has no second element."""
    if array.strides[-1] == 1:
        return array
    if array.shape[-1] > 1 and array.size:
        raise ValueError(
            f"{array.name} has a stride of {array.strides[-1]} elements on its last axis, but needs it contiguous"
        )
    return array.view(array.shape, (*array.strides[:-1], 1))


def token_count(array: Layout, count: int) -> None:
    if count > MAX_TOKENS:
        raise ValueError(f"{array.name} has {count} tokens, but the most is {MAX_TOKENS}")


def row_size(array: Layout, *lengths: int) -> None:
    """Plans call this, since kernels index a row, such as a token's heads, with an int."""
    if math.prod(lengths) * array.itemsize > MAX_ROW_BYTES:
        raise wrong_shape(array, "rows of at most 2^30 bytes on a GPU")


def heads(array: Layout, tokens: Sequence[int | str], head_size: int, count: int | None = None) -> Layout:
    """`[*tokens, H, D]` from that shape or from `[*tokens, H*D]`."""
    axis = len(tokens)
    view = array
    if array.ndim == axis + 1 and array.shape[axis] % head_size == 0:
        view = contiguous_rows(array).split(axis, array.shape[axis] // head_size, head_size)
    if (
        view.ndim != axis + 2
        or view.shape[-1] != head_size
        or (count is not None and view.shape[axis] != count)
        or any(not isinstance(want, str) and want != have for want, have in zip(tokens, view.shape, strict=False))
    ):
        leading, h = ", ".join(map(str, tokens)), "H" if count is None else count
        raise wrong_shape(array, f"[{leading}, {h}, {head_size}] or [{leading}, {h}*{head_size}]")
    token_count(array, math.prod(view.shape[:axis]))
    return contiguous_rows(view)


def column(array: Layout) -> Layout:
    """`[n, 1]` as `[n]`, and any other shape as it is."""
    return array.select(1) if array.ndim == 2 and array.shape[1] == 1 else array


def joined_rows(array: Layout) -> Layout:
    """`[B, n, ...]` as `[B * n, ...]`."""
    (outer, inner, *shape), (outer_stride, inner_stride, *strides) = array.shape, array.strides
    if outer > 1 and inner > 1 and outer_stride != inner * inner_stride:
        raise ValueError(f"{array.name} has strides {array.strides}, but needs no gap between its first two axes")
    return array.view((outer * inner, *shape), (inner_stride if inner > 1 else outer_stride, *strides))


def first_entries(array: Layout, count: int, reason: str) -> Layout:
    """The first `count` entries of an index vector or column."""
    vector = column(array)
    index_vector(vector, "n")
    if vector.size < count:
        raise wrong_shape(array, f"at least {count} entries, {reason}")
    return vector.narrow(0, 0, count)


def block_table(table: Layout, sequences: int | str = "B") -> None:
    dtype(table, INTEGERS)
    shape(table, sequences, "max_pages")
    token_count(table, table.size)


def index_vector(array: Layout, length: int | str) -> None:
    dtype(array, INTEGERS)
    shape(array, length)
    token_count(array, array.size)
