"""What an op declares about an argument: its name and its role. Shapes and dtypes are left to its checks."""

from __future__ import annotations

import numbers
import re
from typing import Any, Literal, NamedTuple

import numpy as np

_NEEDED = {int: "an integer", float: "a number", bool: "True or False"}


class Argument(NamedTuple):
    name: str
    """A member of a pair is named like `out[1]`."""
    role: Literal["read", "written", "index", "scales", "number"]
    optional: bool = False
    number_type: type | None = None
    """The type of a number argument, or of the number that may be passed in place of an array."""
    may_be: tuple[str, ...] = ()
    """For a written argument, the others that it may alias exactly."""

    @property
    def identifier(self) -> str:
        """Its name in generated source. It never starts with an underscore, as a matcher's own variables do."""
        return re.sub(r"\W+", "_", self.name).strip("_")

    def is_number(self, value: object) -> bool:
        if self.role == "number":
            return value is not None or not self.optional
        return self.number_type is not None and isinstance(value, numbers.Real)

    def as_number(self, value: object) -> Any:
        assert self.number_type is not None
        return plain_number(self.name, value, self.number_type)


def read(name: str, *, optional: bool = False, or_number: bool = False) -> Argument:
    return Argument(name, "read", optional, float if or_number else None)


def written(name: str, *, optional: bool = False, may_be: tuple[str, ...] = ()) -> Argument:
    return Argument(name, "written", optional, None, may_be)


def index(name: str, *, optional: bool = False) -> Argument:
    """An array of integers that is read, and may be a Python list."""
    return Argument(name, "index", optional)


def scales(name: str) -> Argument:
    """Block scales that are read, in which UE8M0 and uint8 mean the same."""
    return Argument(name, "scales")


def number(name: str, kind: type, *, optional: bool = False) -> Argument:
    """An int, a float or a bool."""
    return Argument(name, "number", optional, kind)


def plain_number(name: str, value: Any, kind: type) -> Any:
    """`value` as exactly an int, a float or a bool."""
    if type(value) is kind:
        return value
    if kind is bool or isinstance(value, (bool, np.bool_)):
        fits = kind is bool and isinstance(value, np.bool_)
    elif kind is int:
        fits = hasattr(value, "__index__") and not hasattr(value, "__dlpack__")
    else:
        fits = isinstance(value, numbers.Real)
    if not fits:
        raise TypeError(f"{name} is {value!r}, but needs to be {_NEEDED[kind]}")
    try:
        return kind(value)
    except OverflowError:
        raise ValueError(f"{name} is too large for a float, but needs to be finite") from None
