"""Typed access to one JSON object of a config."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Collection, Iterator, Mapping
from numbers import Real
from typing import Any

# The most keys in an object, entries in a list, layers in a model and elements in a head. Far above any model's, it
# keeps a mistyped size from filling the memory.
MAX_ENTRIES = 1 << 16

_BRIEF = reprlib.Repr()
_BRIEF.maxstring, _BRIEF.maxlevel = 60, 2
short = _BRIEF.repr


class Keys:
    """One object of a config. Its errors name the key, and it remembers which keys were read.

    A key that is absent or null takes the model's default, then the caller's; with neither it is an error.

    >>> block = Keys({"factor": 8}, notes=[], path="rope_scaling.")
    >>> block.number("factor"), block.number("beta_fast", default=32.0)
    (8.0, 32.0)
    """

    def __init__(self, values: Mapping[str, Any], notes: list[str], path: str = "") -> None:
        if len(values) > MAX_ENTRIES:
            raise ValueError(f"{path[:-1] or 'config'} has {len(values)} keys, and the limit is {MAX_ENTRIES}")
        self.values = values
        self.notes = notes  # Warnings for the user, shared by all objects of one config.
        self.path = path
        self.defaults: Mapping[str, Any] = {}  # Values, or functions of this object.
        self.spellings: Mapping[str, tuple[str, ...]] = {}  # The names under which a key may be written here.
        self.nullable: Collection[str] = ()  # Keys for which null means "none" rather than "the default".
        self.read: set[str] = set()

    def spelling(self, key: str) -> str:
        """The name under which the config has a key, or should have it. Empty if the model takes no such key."""
        names = self.spellings.get(key)
        return key if names is None else next((name for name in names if self.gives(name)), names[0] if names else "")

    def name(self, key: str) -> str:
        """The key as a user would look for it: ``text_config.rope_scaling.factor``."""
        return f"{self.path}{self.spelling(key) or key!s:.80}"

    def gives(self, name: str) -> bool:
        """Whether the config itself has a value under exactly this name. This does not count as reading it."""
        return self.values.get(name) is not None

    def is_null(self, name: str, block: str = "") -> bool:
        """Whether the config says null, as opposed to nothing. What ``block`` says comes first."""
        places = [self.values.get(block), self.values]
        return next((each[name] is None for each in places if isinstance(each, Mapping) and name in each), False)

    def is_nested(self) -> bool:
        return any(isinstance(value, Mapping) for value in self.values.values())

    def get(self, key: str) -> Any:
        """The unchecked value, else the model's default, else None."""
        name = self.spelling(key)
        self.read.add(name)
        if self.gives(name) or (name in self.values and key in self.nullable):
            return self.values[name]
        default = self.defaults.get(key)
        return default(self) if callable(default) else default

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

    def size(self, key: str) -> int:
        return self.integer(key, high=MAX_ENTRIES)

    def numbers(self, key: str, *, length: int | None = None, at_least: int = 0) -> tuple[float, ...]:
        values = self._list(key, "numbers, none negative", lambda value: _is_number(value) and value >= 0)
        if length not in (None, len(values)):
            raise ValueError(f"{self.name(key)} must have {length} entries, got {len(values)}")
        if len(values) < at_least:
            raise ValueError(f"{self.name(key)} has {len(values)} entries, but there are {at_least} layers")
        return tuple(float(value) for value in values)

    def flag(self, key: str, *, default: bool) -> bool:
        value = self.get(key)
        if value is None and default and self.is_null(key):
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
        return self._list(key, "strings", lambda value: isinstance(value, str))

    def sections(self, key: str) -> list[Keys]:
        values = self._list(key, "objects", lambda value: isinstance(value, Mapping)) if self.has(key) else []
        return [self.child(f"{key}.{index}", value) for index, value in enumerate(values)]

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
        return ValueError(f"{self.name(key)} must be {needed}, got {short(self.get(key))}")

    def note_ignored(self, name: str, reason: str) -> None:
        self.notes.append(f"{self.path}{name!s:.80} = {short(self.values.get(name))} is ignored: {reason}")

    def _list(self, key: str, of: str, is_entry: Callable[[Any], bool]) -> list[Any]:
        values = self._require(key)
        if not isinstance(values, list | tuple) or len(values) > MAX_ENTRIES or not all(map(is_entry, values)):
            raise self.invalid(key, f"a list of up to {MAX_ENTRIES} {of}")
        return list(values)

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
        if keys.gives(keys.spelling(key)) and keys.get(key) != value:
            keys.note_ignored(keys.spelling(key), f"{winner.name(winning_key)} = {short(value)} takes precedence")
    return found[0]


def _is_number(value: Any) -> bool:
    # The bounds reject NaN, infinities and sizes that would overflow a formula.
    is_real = isinstance(value, Real) and not isinstance(value, bool)
    return is_real and bool(value == 0 or 1e-30 <= abs(value) <= 1e30)
