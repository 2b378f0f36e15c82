"""What the names in a model's code stood for when it was probed.

Libraries and users replace helpers such as `rotate_half`, and even `torch.nn.functional.silu`, at any time. So a
patched module looks each name up again before it stands in for that code.
"""

from __future__ import annotations

import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cuops._integrations.transformers.conditions import Condition, all_of
from cuops._integrations.transformers.functions import (
    contents_of,
    globals_of,
    hidden_from_probes,
    outer_names,
    strings_in,
    variables_in,
)
from cuops._integrations.transformers.probing import Unsuited

_KNOWN_PACKAGES = {"torch", "transformers", "kernels"}
"""Their code reads no state that the result of a norm, an activation, a rotation or attention depends on."""
_CONSTANTS = (type(None), int, float, str, bytes, torch.dtype, torch.device)
_CODE = "__code__"
"""Tools that reload a module keep its function objects, and assign this attribute."""

_Entry = tuple[Any, str, Any]
"""An owner, the name of its attribute, and the value."""


def is_constant(value: object) -> bool:
    return all(map(is_constant, value)) if isinstance(value, (tuple, frozenset)) else isinstance(value, _CONSTANTS)


class Bindings:
    """Attributes, with the objects that they held. Two `Bindings` are equal if they hold the very same objects."""

    def __init__(self, entries: Iterable[_Entry] = ()) -> None:
        distinct = {(id(owner), name, id(value)): (owner, name, value) for owner, name, value in entries}
        self.entries, self._key = tuple(distinct.values()), frozenset(distinct)
        self._change_now = torch.compiler.assume_constant_result(lambda: _first_change(distinct.values()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bindings) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    def __or__(self, other: Bindings) -> Bindings:
        return Bindings(self.entries + other.entries)

    @classmethod
    def of_attribute(cls, owner: Any, name: str) -> Bindings:
        value = getattr(owner, name, None)
        is_made_anew = getattr(owner, name, None) is not value  # as a class method is
        return cls([] if is_made_anew else [(owner, name, value)])

    @classmethod
    def of_globals(cls, function: Any) -> Bindings:
        """The function's code and globals, which a copy by `with_globals` freezes."""
        inner = inspect.unwrap(function)
        space = _owner_of_globals(inner)
        return cls([(inner, _CODE, inner.__code__), *[(space, *each) for each in globals_of(inner).items()]])

    @classmethod
    def of_code(cls, *functions: Any) -> Bindings:
        """Every name that the functions use, directly or through other functions.

        Raises if that includes state which could change unnoticed, such as a dict's, or code from elsewhere than
        transformers and PyTorch that does more than a probe shows.
        """
        walk = _Walk(functions)
        for function in walk.functions:
            if not is_stock(function) and (deed := hidden_from_probes(function.__code__)):
                raise Unsuited(f"{_name_of(function)} {deed}, which a probe does not show")
        return cls(walk.entries)

    @classmethod
    def of_stock_code(cls, function: Any) -> Bindings:
        """Like `of_code`, but refuses all code from elsewhere, whose effect might show only on a long sequence."""
        if other := next((each for each in functions_reached(function) if not is_stock(each)), None):
            raise Unsuited(f"it uses {_name_of(other)}, which is not transformers' own")
        return cls.of_code(function)

    def conditions(self) -> list[Condition]:
        return [(f"{{}}.{name} is {{}}", owner, value) for owner, name, value in self.entries]

    @functools.cached_property
    def _all_hold(self) -> Callable[[], bool]:
        return all_of(self.conditions())

    def change(self) -> str | None:
        """Says what has changed, if anything."""
        if not is_dynamo_compiling():
            return None if self._all_hold() else _first_change(self.entries)
        # Dynamo cannot apply `is` to every kind of object, so Python does. Reading a value guards the graph on it.
        for owner, name, _ in self.entries:
            callable(owner if name == _CODE else getattr(owner, name, None))
        return self._change_now()  # type: ignore[no-any-return]


def _first_change(entries: Iterable[_Entry]) -> str | None:
    for owner, name, value in entries:
        if getattr(owner, name, None) is not value:
            return f"{owner.__name__ if name == _CODE else name} has been replaced since the patch"
    return None


def functions_reached(function: Any) -> list[Any]:
    """A function and all the Python functions that it uses, except PyTorch's."""
    return _Walk([function]).functions


def options_read(function: Any) -> set[str]:
    """Every name that it may read as a keyword argument: the variables and strings of the functions that it reaches."""
    words = {word for each in functions_reached(function) for word in variables_in(each) | strings_in(each)}
    return {word for word in words if word.isidentifier()}


class _Namespace:
    """Has the globals of code that belongs to no module as its attributes."""

    def __init__(self, space: dict[str, Any]) -> None:
        self.__dict__ = space


def _owner_of_globals(function: Any) -> Any:
    module = sys.modules.get(function.__globals__.get("__name__"))
    return module if getattr(module, "__dict__", None) is function.__globals__ else _Namespace(function.__globals__)


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def package_of(function: Any) -> str:
    """A wrapper may have taken the `__module__` of what it wraps."""
    return _package(getattr(function, "__globals__", {}).get("__name__"))


def is_stock(function: Any) -> bool:
    """Whether transformers or PyTorch wrote it."""
    return package_of(function) in _KNOWN_PACKAGES


def _name_of(function: Any) -> str:
    return f"{function.__globals__.get('__name__')}.{function.__code__.co_name}"


def _is_utility(module_name: str | None) -> bool:
    """Whether a function of this module counts as one piece, whose own helpers nobody replaces."""
    package = _package(module_name)
    return package == "torch" or package in sys.stdlib_module_names or "transformers.utils" in (module_name or "")


def _is_function_as_module(value: Any) -> bool:
    """Whether it is a function that the package `kernels` has wrapped in a module, as it does the rotary ones."""
    forward = getattr(type(value), "forward", None)
    return isinstance(value, torch.nn.Module) and _package(getattr(forward, "__module__", None)) == "kernels"


class _Walk:
    """Follows functions through their globals, closures and defaults, and through the attributes of modules."""

    def __init__(self, functions: Iterable[Any]) -> None:
        self.entries: list[_Entry] = []
        self.functions: list[Any] = []
        self._seen: set[int] = set()
        for function in functions:
            self._follow(function, getattr(function, "__name__", "a function"), is_start=True)

    def _follow(self, value: Any, name: str, *, is_start: bool = False, is_in_known_code: bool = False) -> None:
        if is_constant(value) or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if inspect.isfunction(value) and not _is_utility(value.__globals__.get("__name__")):
            self._read(value)
        elif isinstance(value, functools.partial):
            for each in (value.func, *value.args, *value.keywords.values()):
                self._follow(each, name)
        elif inspect.ismethod(value):
            self._follow(value.__func__, name)
        elif inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, logging.Logger):
            pass
        elif hasattr(value, "__wrapped__") and _is_utility(type(value).__module__):
            self._follow(value.__wrapped__, name, is_start=is_start)
        elif inspect.isroutine(value):
            if is_start and inspect.isfunction(value):  # such as the forward of `nn.SiLU`
                self._read(value)
        elif _is_function_as_module(value):
            self._bind(type(value), "forward")
        elif not is_in_known_code or (callable(value) and _package(type(value).__module__) not in _KNOWN_PACKAGES):
            raise Unsuited(f"its code uses {name}, a {type(value).__name__} that could change unnoticed")

    def _read(self, function: Any) -> None:
        self.functions.append(function)
        code, is_known = function.__code__, is_stock(function)
        cells, space = dict(zip(code.co_freevars, function.__closure__ or (), strict=True)), _owner_of_globals(function)
        self.entries.append((function, _CODE, code))
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._follow(default, f"a default of {function.__name__}", is_in_known_code=is_known)
        for name, *attributes in outer_names(code):
            if name in cells:
                value = contents_of(cells[name])
                self._follow(value, name, is_in_known_code=is_known)
                if not is_known and name != "__class__":
                    self.entries.append((cells[name], "cell_contents", value))
            elif name in function.__globals__:
                value = self._bind(space, name, is_known)
            else:
                continue  # a builtin
            for attribute in attributes:
                if not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isfunction(value)):
                    break
                value = self._bind(value, attribute, is_known)

    def _bind(self, owner: Any, name: str, is_in_known_code: bool = False) -> Any:
        value = getattr(owner, name, None)
        is_fixture = inspect.ismodule(value) or isinstance(value, logging.Logger)  # such as `torch` itself
        if not (is_in_known_code and is_fixture):
            self.entries += Bindings.of_attribute(owner, name).entries
        self._follow(value, name, is_in_known_code=is_in_known_code)
        return value
