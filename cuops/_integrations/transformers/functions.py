"""What the code of a model's method refers to, and a copy of it in which some global names mean something else."""

from __future__ import annotations

import builtins
import dis
import functools
import inspect
import keyword
import types
from collections.abc import Iterator
from typing import Any

import torch

from cuops._integrations.transformers.internals import IMPLEMENTATION


def _nested(code: object) -> Iterator[types.CodeType]:
    """Some code, and that of the functions and comprehensions in it."""
    if isinstance(code, types.CodeType):
        yield code
        for constant in code.co_consts:
            yield from _nested(constant)


def _codes(function: Any) -> Iterator[types.CodeType]:
    """The code objects of the function under its decorators."""
    return _nested(getattr(inspect.unwrap(function), "__code__", None))


def names_in(function: Any) -> set[str]:
    """The globals and the attributes that it uses."""
    return {name for code in _codes(function) for name in code.co_names}


def variables_in(function: Any) -> set[str]:
    """Its parameters and its other local variables."""
    return {name for code in _codes(function) for name in code.co_varnames + code.co_cellvars}


def strings_in(function: Any) -> set[str]:
    """Its literals, and the keywords of its calls."""
    constants = [constant for code in _codes(function) for constant in code.co_consts]
    members = [member for each in constants if isinstance(each, (tuple, frozenset)) for member in each]
    return {each for each in constants + members if isinstance(each, str)}


def attributes_in(function: Any) -> set[str]:
    """The attributes that it may read from any object."""
    return names_in(function) | optional_attributes_in(function)


def optional_attributes_in(function: Any) -> set[str]:
    """The attributes that it asks for by `getattr` or `hasattr`."""
    return {name for code in _codes(function) for name in _asked_names(code)}


@functools.lru_cache(maxsize=1024)
def _asked_names(code: types.CodeType) -> tuple[str, ...]:
    names, is_asking = list[str](), False
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL" and step.argval in ("getattr", "hasattr"):
            is_asking = True
        elif is_asking and step.opname == "LOAD_CONST" and isinstance(step.argval, str):
            names += [step.argval] * (step.argval.isidentifier() and not keyword.iskeyword(step.argval))
            is_asking = False
    return tuple(names)


@functools.lru_cache(maxsize=1024)
def outer_names(outermost: types.CodeType) -> tuple[tuple[str, ...], ...]:
    """Each variable that is not its own, with the attributes that follow it: `("nn", "functional", "silu")`."""
    paths: list[list[str]] = []
    for code in _nested(outermost):
        path: list[str] = []
        for step in dis.get_instructions(code):
            if step.opname == "LOAD_GLOBAL" or (step.opname == "LOAD_DEREF" and step.argval in outermost.co_freevars):
                paths.append(path := [step.argval])
            elif step.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(step.argval)
            elif step.opname != "EXTENDED_ARG":
                path = []
    return tuple(dict.fromkeys(map(tuple, paths)))


_STORES = {"STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_GLOBAL", "DELETE_SUBSCR"}
_STORING_NAMES = {"register_buffer", "register_parameter", "add_module", "__dict__", "__setattr__"}
_PLAIN_BUILTINS = {"super", "getattr", "hasattr", "isinstance", "int", "float", "tuple"}
"""Other builtins have side effects, as `print` does, or hide a branch, as `min` does."""
_PARTS_OF_A_SETTING = {"LOAD_CONST", "LOAD_SMALL_INT", "LOAD_GLOBAL", "LOAD_ATTR", "TO_BOOL", "EXTENDED_ARG"}
_PARTS_OF_A_SETTING |= {"COMPARE_OP", "IS_OP", "CONTAINS_OP"}


@functools.lru_cache(maxsize=1024)
def hidden_from_probes(outermost: types.CodeType) -> str | None:
    """What some code does that the result of a small probe would not show, if anything."""
    for code in _nested(outermost):
        steps = list(dis.get_instructions(code))
        for place, step in enumerate(steps):
            is_outer_cell = step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in outermost.co_freevars
            if step.opname in _STORES or is_outer_cell or _STORING_NAMES.intersection(code.co_names):
                return "stores a value"
            if step.opname == "LOAD_GLOBAL" and step.argval in vars(builtins) and step.argval not in _PLAIN_BUILTINS:
                return f"uses {step.argval}"
            if step.opname == "FOR_ITER" or ("_IF_" in step.opname and not _is_setting(steps[: place + 1], outermost)):
                return "branches or loops on more than its settings"
    return None


def _is_setting(steps: list[dis.Instruction], code: types.CodeType) -> bool:
    """Whether the jump that ends these steps goes only by constants, outer variables and the attributes of `self`."""
    missing = 1  # values on the stack
    for step, following in zip(steps[-2::-1], steps[::-1], strict=False):
        is_variable = step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and step.argval in ("self", *code.co_freevars)
        if following.is_jump_target or not (is_variable or step.opname in _PARTS_OF_A_SETTING):
            return False
        if (missing := missing - dis.stack_effect(step.opcode, step.arg)) <= 0:
            return True
    return False


def globals_of(function: Any) -> dict[str, Any]:
    """The globals that it uses, with their values."""
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return {}
    space, code = function.__globals__, function.__code__
    return {name: space[name] for name, *_ in outer_names(code) if name in space and name not in code.co_freevars}


def own_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if base not in torch.nn.Module.__mro__]


def asks_for_implementation(kind: type) -> bool:
    """Whether a class treats eager or SDPA attention specially, and so would take another path under another name."""
    bases = [base for base in kind.__mro__ if base.__module__ != "transformers.modeling_utils"]
    methods = [method for base in bases for name, method in vars(base).items() if name != "__init__"]
    return any(
        inspect.isfunction(each) and IMPLEMENTATION in names_in(each) and strings_in(each) & {"eager", "sdpa"}
        for each in methods
    )


def with_globals(function: Any, replacements: dict[str, Any]) -> Any:
    """A copy of a function and its decorators.

    None if a decorator keeps it anywhere but in its closure, or if it assigns to a global.
    """
    if not inspect.isfunction(function):
        return None
    space, cells = function.__globals__, function.__closure__ or ()
    if (inner := getattr(function, "__wrapped__", None)) is None:
        if any(dis.opmap["STORE_GLOBAL"] in code.co_code[::2] for code in _codes(function)):
            return None
        # Without a module's name, or else torch.compile would look the globals up in that module.
        space = {name: value for name, value in space.items() if name != "__name__"} | replacements
    else:
        changed = with_globals(inner, replacements)
        if changed is None or not any(contents_of(cell) is inner for cell in cells):
            return None
        cells = tuple([types.CellType(changed) if contents_of(cell) is inner else cell for cell in cells])
    code = function.__code__.replace()  # torch.compile keeps its graphs on the code, which so must not be shared
    copy = types.FunctionType(code, space, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__module__ = function.__kwdefaults__, function.__module__
    vars(copy).update(vars(function))
    return copy


def contents_of(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that has not been assigned
        return None
