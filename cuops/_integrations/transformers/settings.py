"""What a module's result depended on when it was probed. Once that has changed, its own code runs."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cuops._integrations.transformers.bindings import Bindings, functions_reached, is_constant
from cuops._integrations.transformers.conditions import Condition, all_of
from cuops._integrations.transformers.functions import attributes_in, optional_attributes_in, own_classes
from cuops._integrations.transformers.internals import members_of
from cuops._integrations.transformers.probing import Unsuited

_MOST_DEPTH = 3
_NO_SETTINGS = {"forward", "training"}
"""These are not watched: `classes.py` handles an instance's own forward, and the probes cover both modes."""


@dataclass(frozen=True)
class Settings:
    """The attributes that some code reads from an object. They go by value, so equal layers have equal settings."""

    values: tuple[tuple[str, type, Any], ...] = field(hash=False)
    """Numbers, strings, Nones and containers of them, with their types."""
    functions: tuple[tuple[str, Any, Any], ...] = field(hash=False)
    """Functions, methods and partials, as `_unbound` gives them."""
    inner: tuple[tuple[str, Settings], ...]
    """The settings of each attribute that has attributes itself, such as a config."""
    absent: tuple[str, ...] = ()
    """The attributes that the code asks for by `getattr` or `hasattr`, and that do not exist."""
    bindings: Bindings = field(default_factory=Bindings)

    @classmethod
    def of_method(cls, module: Any, method: str = "forward") -> Settings:
        """What a method reads, together with the other methods that it uses."""
        return _settings(module, *methods_reached(type(module), method), {method})

    @classmethod
    def of_function(cls, module: Any, function: Any, ignored: Iterable[str]) -> Settings:
        """What an attention function reads from the module that it is given."""
        return _settings(module, [function], Bindings.of_stock_code(function), set(ignored))

    @classmethod
    def of_all_data(cls, module: Any) -> Settings:
        """Every attribute that holds plain data, and the methods that `forward` names, for code with many branches."""
        kind, common = type(module), vars(torch.nn.Module())
        data = {name: value for name, value in vars(module).items() if name not in common and _is_data(value)}
        values = tuple([(name, type(value), copy.deepcopy(value)) for name, value in data.items()])
        methods = sorted({"forward", *attributes_in(kind.forward)}.intersection(dir(kind)))
        entries = [entry for name in methods for entry in Bindings.of_attribute(kind, name).entries]
        return cls(values, (), (), bindings=Bindings(entries))

    def _conditions(self, holder: str) -> Iterator[Condition]:
        for name, kind, value in self.values:
            yield f"type({holder}.{name}) is {{}} and {holder}.{name} == {{}}", kind, value
        for name, function, arguments in self.functions:
            if arguments is None:
                yield f"getattr({holder}.{name}, '__func__', {holder}.{name}) is {{}}", function
            else:
                for part, value in zip(("func", "args", "keywords"), (function, *arguments), strict=True):
                    yield f"{holder}.{name}.{part} == {{}}", value
        for name, settings in self.inner:
            yield from settings._conditions(f"{holder}.{name}")
        for name in self.absent:
            yield (f"not hasattr({holder}, {name!r})",)
        yield from self.bindings.conditions()

    @functools.cached_property
    def _all_hold(self) -> Callable[[Any], bool]:
        return all_of(self._conditions("holder"))

    def change(self, holder: Any) -> str | None:
        """Says what has changed, if anything."""
        if not is_dynamo_compiling() and self._all_hold(holder):
            return None
        for name, kind, value in self.values:
            now = getattr(holder, name, None)
            if not isinstance(now, kind) or now != value:
                return _changed(name)
        for name, function, arguments in self.functions:
            now, now_arguments = _unbound(getattr(holder, name, None))
            if not _is_same(now, function) or now_arguments != arguments:
                return _changed(name)
        for name, settings in self.inner:
            if settings.change(getattr(holder, name, None)):
                return _changed(name)
        for name in self.absent:
            if hasattr(holder, name):
                return _changed(name)
        return self.bindings.change()


def _unbound(value: Any) -> tuple[Any, Any]:
    """The function in a method or a partial, and a partial's arguments. Each layer has its own method or partial."""
    if isinstance(value, functools.partial):
        return value.func, (value.args, value.keywords)
    return value.__func__ if isinstance(value, types.MethodType) else value, None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_same(first: object, second: object) -> bool:
    """Dynamo cannot apply `is` to every kind of function."""
    return first is second


def _changed(name: str) -> str:
    return f"{name} has changed since the patch"


def methods_reached(kind: type, method: str) -> tuple[list[Any], Bindings]:
    """A method and the other methods that it uses, as functions, with what their names stand for."""
    bases, bindings = own_classes(kind), Bindings.of_attribute(kind, method)
    functions, done, pending = [], set(), {method}
    while pending:
        done |= pending
        for base, name in [(base, name) for base in bases for name in pending if name in vars(base)]:
            member = vars(base)[name]
            if inspect.isfunction(function := getattr(member, "fget", getattr(member, "__func__", member))):
                functions.append(function)
                bindings |= Bindings.of_attribute(base, name)
        pending = attributes_reached(functions) - done
    return functions, bindings


def attributes_reached(functions: list[Any]) -> set[str]:
    return {name for function in functions for each in functions_reached(function) for name in attributes_in(each)}


def _settings(module: Any, functions: list[Any], bindings: Bindings, ignored: set[str]) -> Settings:
    names = attributes_reached(functions) - ignored - _NO_SETTINGS
    optional = {
        name for function in functions for each in functions_reached(function) for name in optional_attributes_in(each)
    }
    members = {name for name, member in members_of(module).items() if member is not None}  # probes supply these
    own = names - members - set(dir(torch.nn.Module))
    called = list(functions)
    found = _read(module, own, names, optional, called, 0)
    return Settings(found.values, found.functions, found.inner, found.absent, bindings | Bindings.of_code(*called))


def _is_data(value: object) -> bool:
    if isinstance(value, (list, tuple, dict)):
        return all(map(_is_data, value.values() if isinstance(value, dict) else value))
    return is_constant(value)


def _is_function(value: Any, holder: Any) -> bool:
    function, arguments = _unbound(value)
    is_anothers = inspect.ismethod(value) and value.__self__ is not holder
    return (inspect.isfunction(function) or inspect.isbuiltin(function)) and _is_data(arguments) and not is_anothers


def _read(holder: Any, own: set[str], names: set[str], optional: set[str], called: list[Any], depth: int) -> Settings:
    """The attributes `own` of a holder, and the attributes `names` of those. Adds their functions to `called`."""
    values, functions, inner, absent = [], [], [], []
    for name in sorted(own):
        if not hasattr(holder, name):
            absent += [name] * (name in optional)
        elif _is_data(value := getattr(holder, name)):
            values.append((name, type(value), copy.deepcopy(value)))
        elif _is_function(value, holder):
            function, arguments = _unbound(value)
            functions.append((name, function, copy.deepcopy(arguments)))
            called.append(function)
        elif callable(value) or torch.is_tensor(value) or not hasattr(value, "__dict__") or depth == _MOST_DEPTH:
            raise Unsuited(f"its code uses {name}, a {type(value).__name__} that could change unnoticed")
        else:
            inner.append((name, _read(value, names, names, optional, called, depth + 1)))
    return Settings(tuple(values), tuple(functions), tuple(inner), tuple(absent))
