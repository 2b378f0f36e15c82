"""Every op as two `torch.library` operators, which is how a graph holds it. The second is for calls that write:

    cuops::FusedRotary(str settings, SymInt[] integers, Tensor? query=None, ...) -> Tensor[]
    cuops::FusedRotary_(str settings, SymInt[] integers, Tensor(a0!)? query=None, ...) -> ()

`settings` is JSON with the op's fields and the call's numbers. Integers come apart from it, since they are often token
counts, which must stay symbolic. Saved programs hold all of this, so a new argument goes last, and is optional.
An op that is folded into another leaves its operators behind, in migration.py.
"""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

import cuops
from cuops._arrays import Array
from cuops._arrays.layout import WIDEST_ACCESS
from cuops._arrays.torch_arrays import tensor_layout
from cuops._core import OPS, Argument, Op
from cuops._integrations.torch import views
from cuops._integrations.torch.migration import MIGRATIONS, RENAMED_SETTINGS

OLDEST = "2.11"
"""Earlier releases fail to trace the operators, or misplace the views that they write."""
SUPPORTED = bool(torch.__version__ >= OLDEST)

IN_INTEGERS = "integers"
"""Stands in `settings` for a number whose value is the next of `integers`."""

_LIBRARY = torch.library.Library("cuops", "FRAGMENT")


def as_settings(fields: Sequence[tuple[str, Any]], numbers: Sequence[tuple[str, Any]]) -> str:
    """A field that holds an op is stored as that op's name and fields."""
    # The version is for PyTorch's disk cache, which is keyed by the graph: another release may use other strides.
    return json.dumps({"fields": fields, "numbers": numbers, "version": cuops.__version__})


def _kind_of(name: str) -> type[Op]:
    return OPS[MIGRATIONS[name].op if name in MIGRATIONS else name]


@functools.cache
def _arguments_of(name: str) -> tuple[Argument, ...]:
    names = dict(enumerate(MIGRATIONS[name].arguments if name in MIGRATIONS else ()))
    return tuple(
        [each._replace(name=names.get(slot, each.name)) for slot, each in enumerate(_kind_of(name)._ARGUMENTS)]
    )


def _build(name: str, fields: list[list[Any]]) -> Op:
    kind, settings = _kind_of(name), dict(MIGRATIONS[name].settings if name in MIGRATIONS else {})
    nested = {field.name for field in dataclasses.fields(kind) if str(field.type).removesuffix(" | None") in OPS}
    for field, value in fields:
        settings[RENAMED_SETTINGS.get(field, field)] = _build(*value) if field in nested and value else value
    return kind._from_settings(settings)


@functools.lru_cache(maxsize=1024)
def _parse(name: str, settings: str) -> tuple[Op, list[tuple[int, Any]]]:
    """The op, and its numbers with their places among the arguments."""
    parsed, names = json.loads(settings), [argument.name for argument in _arguments_of(name)]
    return _build(name, parsed["fields"]), [(names.index(number), value) for number, value in parsed["numbers"]]


def _tensor_slots(arguments: Sequence[Argument]) -> list[int]:
    return [slot for slot, argument in enumerate(arguments) if argument.role != "number"]


def _unpack(name: str, settings: str, integers: Sequence[int], *tensors: Array) -> tuple[Op, list[Any]]:
    op, numbers = _parse(name, settings)
    values: list[Any] = [None] * len(op._ARGUMENTS)
    for slot, tensor in zip(_tensor_slots(op._ARGUMENTS), tensors, strict=False):  # trailing Nones are left out
        values[slot] = tensor
    remaining = iter(integers)
    for slot, number in numbers:
        values[slot] = next(remaining) if number == IN_INTEGERS else number
    return op, values


def _run(op: Op, values: tuple[Any, ...]) -> Sequence[Array]:
    """Runs the op, on aligned copies if it refuses a tensor that does not start on 16 bytes.

    `cuops.compat` makes such copies itself in an eager call, but cannot see a tensor's address while it is traced.
    """
    try:
        return op._run_eagerly(values, from_pytorch=True)
    except NotImplementedError:
        unaligned = [
            slot for slot, each in enumerate(values) if torch.is_tensor(each) and each.data_ptr() % WIDEST_ACCESS
        ]
        if not unaligned:
            raise
    copies = tuple([value.clone() if slot in unaligned else value for slot, value in enumerate(values)])
    new = op._run_eagerly(copies, from_pytorch=True)
    for slot in op._written(values):
        if slot in unaligned:
            values[slot].copy_(copies[slot])
    return new


def _compute(name: str, *arguments: Any) -> list[Array]:
    op, values = _unpack(name, *arguments)
    return list(_run(op, tuple(values)))


def _only(kind: type[Op], new: Sequence[Array], arguments: Sequence[Any]) -> Array:
    """An operator that writes can return one tensor, but neither a list nor None in a tensor's place."""
    if not kind._WRITES_AND_RETURNS:
        return None
    return new[0] if new else next(filter(torch.is_tensor, arguments)).new_empty(0)


def _write(name: str, *arguments: Any) -> Array:
    op, values = _unpack(name, *arguments)
    return _only(type(op), _run(op, views.with_reads_apart(op, values)), arguments)


def _empty_results(name: str, *arguments: Any) -> list[Array]:
    """The op's own checks give the shapes and strides of its results, for symbolic sizes too."""
    op, values = _unpack(name, *arguments)
    first = next(filter(torch.is_tensor, values))
    described = [
        tensor_layout(argument.name, value) if torch.is_tensor(value) else value
        for argument, value in zip(op._ARGUMENTS, values, strict=True)
    ]
    return [
        first.new_empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype))
        for layout in op._prepare(*described).new
    ]


def _write_nothing(name: str, *arguments: Any) -> Array:
    """With no result to describe, the checks can wait for the real call, and so put no guards on the graph."""
    kind = _kind_of(name)
    return _only(kind, _empty_results(name, *arguments) if kind._WRITES_AND_RETURNS else (), arguments)


def _define(name: str, writes: bool) -> None:
    arguments = [argument for argument in _arguments_of(name) if argument.role != "number"]
    written = [place for place, argument in enumerate(arguments) if writes and argument.role == "written"]
    tensors = [
        f"Tensor{f'(a{place}!)' if place in written else ''}? {argument.identifier}=None"
        for place, argument in enumerate(arguments)
    ]
    operator = f"{name}_" if writes else name
    returns = "Tensor[]" if not writes else "Tensor" if _kind_of(name)._WRITES_AND_RETURNS else "()"
    schema = f"{operator}(str settings, SymInt[] integers, {', '.join(tensors)}) -> {returns}"
    # Left to itself, the compiler might hand over a tensor whose last axis is no longer contiguous.
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    real, fake = (_write, _write_nothing) if writes else (_compute, _empty_results)
    _LIBRARY.impl(operator, functools.partial(real, name), "CompositeExplicitAutograd")
    torch.library.register_fake(f"cuops::{operator}", functools.partial(fake, name), lib=_LIBRARY)
    if writes:
        rule = functools.partial(views.functionalize, [2 + place for place in written])
        torch.library.register_torch_dispatch(f"cuops::{operator}", FunctionalTensorMode, rule, lib=_LIBRARY)


for _name in (*OPS, *MIGRATIONS) if SUPPORTED else ():
    _define(_name, writes=False)
    if any(argument.role == "written" for argument in _arguments_of(_name)):
        _define(_name, writes=True)
