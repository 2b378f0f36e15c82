"""How a module is replaced: it becomes an instance of a subclass of its own class, and keeps all that it holds.

So its parameters, hooks and name stay, other instances are untouched, and a copy of it is patched as it is. A function
stored on the instance would instead tie it into a reference cycle, which keeps a deleted model's memory in use.
"""

from __future__ import annotations

import abc
import copyreg
import functools
import inspect
import operator
import types
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from cuops._integrations.transformers.internals import WRAPPED_FORWARD
from cuops._integrations.transformers.records import record_of

_BOUND_FORWARDS = ("forward", WRAPPED_FORWARD)
"""The attributes in which an instance may hold its class's forward as a bound method."""
OWN_FORWARD = "its forward has been replaced on the instance"


class Part(Hashable, Protocol):
    """What was recognised in a module. Layers with equal parts share a subclass, and so a compiled graph."""

    def members(self, base: Any) -> dict[str, Any]:
        """The attributes that the subclass of `base` defines."""

    def standing(self, module: Any) -> dict[str, str | None]:
        """The kinds of work that it does, each with None or the reason why the module's own code does it for now."""


@dataclass(frozen=True)
class Several:
    """The parts of one module, such as a model's masks, its loss and its `generate`."""

    parts: tuple[Part, ...]

    def members(self, base: Any) -> dict[str, Any]:
        return {name: member for part in self.parts for name, member in part.members(base).items()}

    def standing(self, module: Any) -> dict[str, str | None]:
        return {kind: reason for part in self.parts for kind, reason in part.standing(module).items()}


@dataclass(frozen=True)
class _Origin:
    """What a subclass was made from. A deep copy shares it, but it holds only in this process."""

    base: Any
    part: Part

    def __deepcopy__(self, memo: object) -> _Origin:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


def part_of(module: Any) -> Part | None:
    """The part that a module runs, even under a further subclass such as `torch.nn.utils.parametrize` makes."""
    origin: _Origin | None = getattr(type(module), "_cuops_origin", None)
    return None if origin is None else origin.part


def own_class(kind: type) -> Any:
    """The class that a subclass was made from. Any other class is its own."""
    return origin.base if (origin := vars(kind).get("_cuops_origin")) else kind


def _is_bound(module: Any, name: str) -> bool:
    return getattr(vars(module).get(name), "__func__", None) is type(module).forward


def runs_class_forward(module: Any) -> bool:
    return "forward" not in module.__dict__ or any([_is_bound(module, name) for name in _BOUND_FORWARDS])


def set_class(module: Any, kind: Any) -> None:
    for name in _BOUND_FORWARDS:
        if _is_bound(module, name):
            vars(module)[name] = types.MethodType(kind.forward, module)
    module.__class__ = kind


def replace(module: Any, part: Part) -> None:
    set_class(module, _subclass(_Origin(type(module), part)))


def put_back(module: Any) -> None:
    if (kind := own_class(type(module))) is not type(module):
        set_class(module, kind)


def _derive(base: Any, members: dict[str, Any], metaclass: Any = type) -> Any:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return metaclass(base.__name__, (base,), names | members)


class _Members:
    """Keeps a subclass's members in step with what is assigned to its base through it.

    Code that wraps `type(module).forward` calls the member that it has read, and later assigns it back. From the first
    assignment on, that member has to stand for the function that the base had then, so the subclass gets a new one.
    """

    def __init__(self, origin: _Origin) -> None:
        self._base, self._part = origin.base, origin.part
        names = [name for name in origin.part.members(origin.base) if hasattr(origin.base, name)]
        self.probed = {name: inspect.getattr_static(origin.base, name) for name in names}
        self._retired: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def install(self, subclass: Any) -> None:
        """Builds the members from the probed functions. Their fallback is a view class, which follows the base."""
        self._view = _derive(self._base, self.probed)
        for name, member in self._part.members(self._view).items():
            type.__setattr__(subclass, name, member)
        for name in self.probed:
            delattr(self._view, name)

    def renew(self, subclass: Any) -> None:
        for name in self.probed:
            own = self._retired[getattr(subclass, name)] = inspect.getattr_static(self._base, name)
            setattr(self._view, name, own)
        self.install(subclass)

    def meaning_of(self, value: Any) -> Any:
        function = value.__func__ if isinstance(value, staticmethod) else value
        return self._retired.get(function, value) if inspect.isfunction(function) else value


class _Patched(abc.ABCMeta):
    """The metaclass of the subclasses. It passes what is assigned to `type(module)` on to the module's own class."""

    def __setattr__(cls, name: str, value: Any) -> None:
        if (members := vars(cls).get("_cuops_members")) is None:  # it is being made, or derives from such a class
            return super().__setattr__(name, value)
        if name in members.probed:
            members.renew(cls)
        elif name in vars(cls) or name in ("__name__", "__qualname__"):
            super().__setattr__(name, value)
        setattr(cls.__base__, name, members.meaning_of(value))

    def __delattr__(cls, name: str) -> None:
        if (members := vars(cls).get("_cuops_members")) is None:
            return super().__delattr__(name)
        if name in members.probed:
            members.renew(cls)
        delattr(cls.__base__, name)


def _reduce_class(kind: Any) -> Any:
    """A subclass is pickled as its base, whose name it has."""
    return (operator.getitem, ([kind.__base__], 0)) if "_cuops_origin" in vars(kind) else kind.__qualname__


@functools.lru_cache(maxsize=16)
def _metaclass(own: Any) -> Any:
    """The metaclass for the subclass of a class whose metaclass is `own`."""
    metaclass = _Patched if issubclass(_Patched, own) else type(own.__name__, (_Patched, own), {})
    copyreg.pickle(metaclass, _reduce_class)
    return metaclass


@functools.lru_cache(maxsize=256)
def _subclass(origin: _Origin) -> Any:
    base = origin.base

    def reduce(module: Any, protocol: int) -> Any:
        if type(module) is not subclass:
            return base.__reduce_ex__(module, protocol)
        if record_of(module) is None:  # as after `type(model)(config)`
            return object.__new__, (base,), module.__getstate__()
        return _blank, (base, origin), module.__getstate__()

    subclass = _derive(base, {"__reduce_ex__": reduce, "_cuops_origin": origin}, _metaclass(base.__class__))
    members = _Members(origin)
    members.install(subclass)
    subclass._cuops_members = members
    return subclass


def _blank(base: Any, origin: object) -> Any:
    """A module for a copy or a pickle to fill. Pickles name this function."""
    return object.__new__(_subclass(origin) if isinstance(origin, _Origin) else _loading(base))


@functools.lru_cache(maxsize=256)
def _loading(base: Any) -> Any:
    """A module from a pickle is probed again, since the code of its class may differ in this process."""

    def set_state(module: Any, state: dict[str, Any]) -> None:
        from cuops._integrations.transformers.patch import apply_again

        module.__class__ = base
        module.__setstate__(state)
        apply_again(module)

    return _derive(base, {"__setstate__": set_state})
