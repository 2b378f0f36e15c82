"""How a module is replaced: it becomes an instance of a subclass of its own class, and keeps all that it holds.

So its parameters, hooks and name stay, other instances are untouched, and a copy of it is patched as it is. A function
stored on the instance would instead tie it into a reference cycle, which keeps a deleted model's memory in use.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Hashable
from typing import Any, Protocol

from cuops._integrations.transformers.functions import globals_of

_BOUND_FORWARDS = ("forward", "_old_forward")
"""Where an instance may hold its class's forward. The hooks that spread a model over devices use the second."""


class Part(Hashable, Protocol):
    """What was recognised in a module, as a value that can be hashed and pickled."""

    def members(self, base: Any) -> dict[str, Any]:
        """Those of the subclass."""


def base_of(module: Any) -> Any:
    return vars(type(module)).get("_cuops_base", type(module))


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
    _set_class(module, _subclass(type(module), part))


def put_back(module: Any) -> None:
    if base_of(module) is not type(module):
        _set_class(module, base_of(module))


def _subclass(base: Any, part: Part) -> Any:
    """All layers share one, and so one compiled graph, until the forward or a global that it uses is reassigned."""
    return _make_subclass(base, part, base.forward, *map(id, globals_of(base.forward).values()))


@functools.lru_cache(maxsize=256)
def _make_subclass(base: Any, part: Part, *context: Any) -> Any:
    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        return _blank, (base, part), self.__getstate__()

    names = {"__module__": base.__module__, "__qualname__": base.__qualname__, "__doc__": base.__doc__}
    return type(base.__name__, (base,), {**names, **part.members(base), "__reduce_ex__": reduce, "_cuops_base": base})


def _blank(base: Any, part: Part) -> Any:
    return object.__new__(_subclass(base, part))
