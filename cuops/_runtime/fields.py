"""A kernel's `Params` struct as the host packs it, and the assertions that hold the compiler to the same layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple, TypeAlias

from cuops._arrays import Layout
from cuops._runtime.faults import IndexRule


class TensorMap(NamedTuple):
    """Lets the TMA fetch boxes of `array`. A box has a length for each axis, and rows of 128 bytes."""

    array: Layout
    box: tuple[int, ...]


class Int(NamedTuple):
    """A field of 32 bits, for a kernel in which every instruction counts."""

    number: int


Value: TypeAlias = "int | Int | float | Layout | IndexRule | TensorMap | tuple[int, ...] | Fields"
Fields: TypeAlias = Mapping[str, Value]
"""The fields of a struct, by name and in order. In the kernel, the values stand for these types:

    int    i64       Layout     View, or with one axis a pointer      tuple   an array of i64
    Int    int       IndexRule  Fault                                 Fields  a struct
    float  float
"""

FAULT_RECORD, PDL_SWITCH = object(), object()
"""The values of the fields that the launch fills in."""


class Field(NamedTuple):
    """A member that has no members itself."""

    path: str
    format: str
    """Its format for the struct module, including any padding before it."""
    value: object
    offset: int


def ints(numbers: Mapping[str, int]) -> Fields:
    return {name: Int(number) for name, number in numbers.items()}


def indices(array: Layout) -> Fields:
    """The fields of the kernels' `Indices` struct."""
    return {"bytes": array.elements().as_bytes(), "width": array.itemsize}


def _members(path: str, value: Value) -> Iterator[tuple[str, str, object]]:
    if isinstance(value, Mapping):
        for name, member in value.items():
            yield from _members(f"{path}.{name}", member)
    elif isinstance(value, Layout):
        yield f"{path}.data" if value.ndim > 1 else path, "Q", value
        yield from _members(f"{path}.stride", value.strides[:-1])
    elif isinstance(value, IndexRule):
        yield f"{path}.record", "Q", FAULT_RECORD
        yield f"{path}.rule", "q", value.number
    elif isinstance(value, TensorMap):
        yield f"{path}.opaque[0]", "128s", value
    elif isinstance(value, Int):
        yield path, "i", value.number
    elif isinstance(value, tuple):
        yield from [(f"{path}[{index}]", "q", item) for index, item in enumerate(value)]
    else:
        yield path, "f" if isinstance(getattr(value, "value", value), float) else "q", value  # it may be a symbol


_SIZE_AND_ALIGNMENT = {"q": (8, 8), "Q": (8, 8), "i": (4, 4), "f": (4, 4), "128s": (128, 64)}


def lay_out(fields: Fields) -> tuple[list[Field], int]:
    """The members of `Params`, which ends with the PDL switch, and its size."""
    members = [member for name, value in fields.items() for member in _members(name, value)]
    placed, end, widest = [], 0, 8
    for path, code, value in [*members, ("pdl.release", "q", PDL_SWITCH)]:
        size, alignment = _SIZE_AND_ALIGNMENT[code]
        padding = -end % alignment
        placed.append(Field(path, f"{padding}x{code}" if padding else code, value, end + padding))
        end, widest = end + padding + size, max(widest, alignment)
    return placed, end + -end % widest


def field_checks(fields: Fields) -> str:
    members, size = lay_out(fields)
    lines = []
    for path, code, value, offset in members:
        if isinstance(value, Layout) or value is FAULT_RECORD:
            lines.append(f"CHECK_POINTER({path}, {offset}, {value.itemsize if isinstance(value, Layout) else 16});")
        else:
            lines.append(f"CHECK_FIELD({path}, {offset}, {dict(q='i64', i='int', f='float', s='u64')[code[-1]]});")
    return "\n".join([*lines, f"static_assert(sizeof(Params) == {size});"])
