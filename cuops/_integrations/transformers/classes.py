"""How a module is replaced: it becomes an instance of a subclass of its own class, and keeps all that it holds.

So its parameters, hooks and name stay, other instances are untouched, and a copy of it is patched as it is. A function
stored on the instance would instead tie it into a reference cycle, which keeps a deleted model's memory in use.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Protocol

from cuops._integrations.transformers.internals import WRAPPED_FORWARD
from cuops._integrations.transformers.records import record_of

_BOUND_FORWARDS = ("forward", WRAPPED_FORWARD)
"""Where an instance may hold its class's forward."""


class Part(Hashable, Protocol):
    """What was recognised in a module. Layers with equal parts share a subclass, and so a compiled graph."""

    def members(self, base: Any) -> dict[str, Any]:
        """Those of the subclass."""

    def standing(self, module: Any) -> dict[str, str | None]:
        """The kinds of work that it does, each with None or the reason why the module's own code does it for now."""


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
    """Also if something else has since put a subclass of its own on top, as `torch.nn.utils.parametrize` does."""
    origin: _Origin | None = getattr(type(module), "_cuops_origin", None)
    return None if origin is None else origin.part


def _is_bound(module: Any, name: str) -> bool:
    return getattr(vars(module).get(name), "__func__", None) is type(module).forward


def runs_class_forward(module: Any) -> bool:
    return "forward" not in vars(module) or any(_is_bound(module, name) for name in _BOUND_FORWARDS)


def _set_class(module: Any, kind: Any) -> None:
    for name in _BOUND_FORWARDS:
        if _is_bound(module, name):
            vars(module)[name] = types.MethodType(kind.forward, module)
    module.__class__ = kind


def replace(module: Any, part: Part) -> None:
    _set_class(module, _subclass(_Origin(type(module), part)))


def put_back(module: Any) -> None:
    if origin := vars(type(module)).get("_cuops_origin"):
        _set_class(module, origin.base)


def _derive(base: Any, members: dict[str, Any]) -> Any:
    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), names | members)


@functools.lru_cache(maxsize=256)
def _subclass(origin: _Origin) -> Any:
    base = origin.base

    def reduce(module: Any, protocol: int) -> Any:
        if type(module) is not subclass:
            return base.__reduce_ex__(module, protocol)
        if record_of(module) is None:  # as after `type(model)(config)`
            return object.__new__, (base,), module.__getstate__()
        return _blank, (base, origin), module.__getstate__()

    subclass = _derive(base, {**origin.part.members(base), "__reduce_ex__": reduce, "_cuops_origin": origin})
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
