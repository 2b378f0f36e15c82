"""What the code of a model's method refers to, and a copy of it in which one global name means something else."""

from __future__ import annotations

import inspect
import types
from collections.abc import Iterator
from typing import Any

import torch


def _codes(function: Any) -> Iterator[types.CodeType]:
    """That of a function under its decorators, and that of the functions and comprehensions in it."""
    pending = [getattr(inspect.unwrap(function), "__code__", None)]
    while pending:
        if isinstance(code := pending.pop(), types.CodeType):
            pending += code.co_consts
            yield code


def names_in(function: Any) -> set[str]:
    """The globals and the attributes that it uses."""
    return {name for code in _codes(function) for name in code.co_names}


def strings_in(function: Any) -> set[str]:
    """Its literals, and the keywords of its calls."""
    constants = [constant for code in _codes(function) for constant in code.co_consts]
    members = [member for each in constants if isinstance(each, (tuple, frozenset)) for member in each]
    return {each for each in constants + members if isinstance(each, str)}


def reached_from(kind: type, method: str) -> set[str]:
    """The names and literals in a method, and in the other methods of its class that it uses."""
    bases = [base for base in kind.__mro__ if base not in torch.nn.Module.__mro__]
    found, pending = set(), {method}
    while pending:
        found |= pending
        members = [vars(base).get(name) for base in bases for name in pending]
        pending = {name for each in members if callable(each) for name in names_in(each) | strings_in(each)} - found
    return found


def globals_of(function: Any) -> dict[str, Any]:
    """Those that it uses."""
    space = getattr(inspect.unwrap(function), "__globals__", {})
    return {name: space[name] for name in sorted(names_in(function)) if name in space}


def asks_for_implementation(kind: type) -> bool:
    """Whether a class treats eager or SDPA attention specially, and so would take another path under another name."""
    bases = [base for base in kind.__mro__ if base.__module__ != "transformers.modeling_utils"]
    methods = [method for base in bases for name, method in vars(base).items() if name != "__init__"]
    return any(
        inspect.isfunction(each) and "_attn_implementation" in names_in(each) and strings_in(each) & {"eager", "sdpa"}
        for each in methods
    )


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
