"""What the code of a model's method refers to, and a copy of it in which one global name means something else."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from typing import Any


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _codes(constant)


def names_in(function: Any) -> set[str]:
    """The globals and the attributes that a function uses, under its decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return {name for each in _codes(code) for name in each.co_names} if code else set()


def globals_of(function: Any) -> dict[str, Any]:
    """Those that it uses."""
    space = getattr(inspect.unwrap(function), "__globals__", {})
    return {name: space[name] for name in sorted(names_in(function)) if name in space}


def asks_for_implementation(kind: type) -> bool:
    """Whether a class treats eager or SDPA attention specially, and so would take another path under another name."""
    for base in kind.__mro__:
        for name, method in vars(base).items() if base.__module__ != "transformers.modeling_utils" else ():
            if name != "__init__" and inspect.isfunction(method) and "_attn_implementation" in names_in(method):
                constants = [each for code in _codes(inspect.unwrap(method).__code__) for each in code.co_consts]
                words = [
                    word for each in constants for word in (each if isinstance(each, (tuple, frozenset)) else [each])
                ]
                if "eager" in words or "sdpa" in words:
                    return True
    return False


def with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of a function and its decorators. None if a decorator keeps it anywhere but in its closure."""
    if not inspect.isfunction(function):
        return None
    space, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        # Without a module's name, or else torch.compile would look the globals up in that module.
        space = {name: value for name, value in space.items() if name != "__name__"} | replacements
    else:
        changed = with_globals(inner, replacements)
        if changed is None or not any(cell.cell_contents is inner for cell in cells):
            return None
        cells = tuple([types.CellType(changed) if cell.cell_contents is inner else cell for cell in cells])
    copy = types.FunctionType(function.__code__, space, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(vars(function))
    return copy
