"""Typed access to one JSON object of a config."""

from __future__ import annotations

import reprlib
from collections.abc import Collection, Iterator, Mapping
from numbers import Real
from typing import Any


class Keys:
    """One object of a config. Its errors name the key, and it remembers which keys were read.

    A key that is absent or null takes the model's default, then the caller's; with neither it is an error.

    >>> block = Keys({"factor": 8}, notes=[], path="rope_scaling.")
    >>> block.number("factor"), block.number("beta_fast", default=32.0)
    (8.0, 32.0)
    """

    def __init__(self, values: Mapping[str, Any], notes: list[str], path: str = "") -> None:
        self.values = values
        self.notes = notes  # Warnings for the user, shared by all objects of one config.
        self.path = path
        self.defaults: Mapping[str, Any] = {}
        self.nullable: Collection[str] = ()  # Keys for which null means "none" rather than "the default".
        self.read: set[str] = set()

    def name(self, key: str) -> str:
        """The key as a user would look for it: ``text_config.rope_scaling.factor``."""
        return f"{self.path}{key}"

    def gives(self, key: str) -> bool:
        """Whether the config itself has a value for the key. This does not count as reading it."""
        return self.values.get(key) is not None

    def get(self, key: str) -> Any:
        """The unchecked value, else the model's default, else None."""
        self.read.add(key)
        if self.gives(key) or (key in self.values and key in self.nullable):
            return self.values[key]
        return self.defaults.get(key)

    def has(self, key: str) -> bool:
        """Whether the config or the model's defaults have a value for the key."""
        return self.get(key) is not None

    def number(self, key: str, *, default: float | None = None, allow_zero: bool = False) -> float:
        value = self._require(key, default)
        if not _is_number(value) or value < 0 or (value == 0 and not allow_zero):
            raise self.invalid(key, "a number, 0 or more" if allow_zero else "a positive number")
        return float(value)

    def integer(self, key: str, *, default: int | None = None, low: int = 1, high: int = 2**53) -> int:
        value = self._require(key, default)
        if not _is_number(value) or value != int(value) or not low <= value <= high:
            raise self.invalid(key, f"a whole number from {low} " + ("up" if high == 2**53 else f"to {high}"))
        return int(value)

    def numbers(self, key: str, *, length: int | None = None) -> tuple[float, ...]:
        values = self._require(key)
        if not isinstance(values, list | tuple) or not all(_is_number(value) and value >= 0 for value in values):
            raise self.invalid(key, "a list of numbers, none negative")
        if length is not None and len(values) != length:
            raise ValueError(f"{self.name(key)} must have {length} entries, got {len(values)}")
        return tuple(float(value) for value in values)

    def flag(self, key: str, *, default: bool) -> bool:
        value = self.get(key)
        if value is None and default and key in self.values:
            self.notes.append(f"{self.name(key)} is null, which transformers takes as false; left out, it is true")
            return False
        if value not in (None, False, True):
            raise self.invalid(key, "true or false")
        return default if value is None else bool(value)

    def text(self, key: str, *, default: str | None = None) -> str:
        value = self._require(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        values = self._require(key)
        if not isinstance(values, list | tuple) or not all(isinstance(value, str) for value in values):
            raise self.invalid(key, "a list of strings")
        return list(values)

    def section(self, key: str) -> Keys | None:
        """The object under a key, or None if there is none."""
        value = self.get(key)
        if value is None:
            return None
        if not isinstance(value, Mapping):
            raise self.invalid(key, "an object or null")
        return self.child(key, value)

    def child(self, key: str, values: Mapping[str, Any]) -> Keys:
        """``values``, as if they were the object under ``key``."""
        return Keys(values, self.notes, f"{self.name(key)}.")

    def unread(self) -> Iterator[str]:
        return (key for key in self.values if key not in self.read and self.gives(key))

    def invalid(self, key: str, needed: str) -> ValueError:
        return ValueError(f"{self.name(key)} must be {needed}, got {reprlib.repr(self.get(key))}")

    def note_ignored(self, key: str, reason: str) -> None:
        self.notes.append(f"{self.name(key)} = {reprlib.repr(self.get(key))} is ignored: {reason}")

    def _require(self, key: str, default: Any = None) -> Any:
        value = self.get(key)
        if value is None and default is None:
            raise ValueError(f"config has no value for {self.name(key)}, and there is no default")
        return default if value is None else value


def first_given(*places: tuple[Keys, str]) -> tuple[Keys, str] | None:
    """Of the places where one setting may be written, the first that has it. Later ones that disagree are noted."""
    found = [(keys, key) for keys, key in places if keys.has(key)]
    if not found:
        return None
    winner, winning_key = found[0]
    value = winner.get(winning_key)
    for keys, key in found[1:]:
        if keys.gives(key) and keys.get(key) != value:
            keys.note_ignored(key, f"{winner.name(winning_key)} = {reprlib.repr(value)} takes precedence")
    return found[0]


def _is_number(value: Any) -> bool:
    # The bounds turn away NaN, infinities and sizes that would overflow a formula.
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(value == 0 or 1e-30 <= abs(value) <= 1e30)
