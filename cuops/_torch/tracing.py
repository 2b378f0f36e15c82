"""What a call does while torch.compile traces it: it becomes one node of the graph.

Dynamo, the tracer, interprets this code on symbolic values. It runs only the `assume_constant_result` functions for
real, and they take and give plain constants.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from cuops._arrays import Array
from cuops._dispatch import Input, Op, Options, last_value
from cuops._dispatch.intake import LISTS
from cuops._torch import operators

_run_outside_graph = torch.compiler.disable(Op._run_eagerly, reason="cuops compiles calls on PyTorch tensors only")
_read_outside_graph = torch.compiler.disable(last_value, reason="cuops compiles calls on PyTorch tensors only")


def run(op: Op, arrays: tuple[Array, ...], options: Options) -> Sequence[Array]:
    """`Op._run` in a graph."""
    tensors = _as_tensors(op, arrays)
    if tensors is None:
        return _run_outside_graph(op, arrays, options)  # type: ignore[no-any-return]

    present = [(argument.name, t) for argument, t in zip(op._INPUTS, tensors, strict=True) if t is not None]
    for name, tensor in present:
        if tensor.requires_grad and torch.is_grad_enabled():
            return op._run_recorded(name, tensors, options)

    written = tuple([name for name, _ in present if name in op._written(options)])
    fixed = tuple([None if _is_integer(option) else guard_scalar(option) for option in options])
    operator, call = _register(_settings(op), fixed, written)
    new = getattr(torch.ops.cuops, operator)(*tensors, call, [option for option in options if _is_integer(option)])
    return () if written else new


def last_offset(inputs: Sequence[Input], arrays: Sequence[Array], purpose: str, limit: int) -> int | None:
    """`last_value` in a graph, where it is a symbol that is known to be from 0 to `limit`."""
    offsets = arrays[-1]
    if isinstance(offsets, LISTS) and len(offsets) and _is_integer(offsets[-1]):
        return offsets[-1]
    if not isinstance(offsets, torch.Tensor):
        return _read_outside_graph(inputs, arrays, purpose)  # type: ignore[no-any-return]
    if offsets.ndim != 1 or offsets.numel() == 0 or offsets.dtype not in (torch.int32, torch.int64):
        return None
    value: int = offsets[-1].item()
    torch._check(value >= 0)
    torch._check(value <= limit)
    return value


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _as_tensors(op: Op, arrays: tuple[Array, ...]) -> tuple[Array, ...] | None:
    """The arguments with lists made tensors. None if one is of another library, or wrong in a way that eager names."""
    devices = [array.device for array in arrays if isinstance(array, torch.Tensor)]
    tensors = []
    for argument, array in zip(op._INPUTS, arrays, strict=True):
        if devices and argument.integers and isinstance(array, LISTS):
            # The dtype is inferred so that the op refuses floats, which a cast would truncate.
            tensors.append(torch.tensor(list(array), dtype=None if len(array) else torch.int64, device=devices[0]))
        elif isinstance(array, torch.Tensor):
            # Inductor fails on a call that writes and has a UE8M0 argument. As scales, the bytes mean the same.
            is_ue8m0 = array.dtype == torch.float8_e8m0fnu and argument.name.endswith("scales")
            tensors.append(array.view(torch.uint8) if is_ue8m0 else array)
        elif array is None and argument.optional:
            tensors.append(None)
        else:
            return None
    return tuple(tensors)


def _settings(value: Any) -> Any:
    """An op as nested tuples of constants: its class, then its fields. The graph is guarded on each of them."""
    if isinstance(value, Op):
        return (type(value), *[(name, _settings(getattr(value, name))) for name in _field_names(type(value))])
    if isinstance(value, tuple):
        return tuple([_settings(member) for member in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _from_settings(value: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], type):
        return value[0](**{name: _from_settings(field) for name, field in value[1:]})
    return value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _field_names(kind: type[Op]) -> tuple[str, ...]:
    return tuple([field.name for field in dataclasses.fields(kind) if field.init])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _register(settings: Any, options: operators.FixedOptions, written: tuple[str, ...]) -> tuple[str, str]:
    return operators.register(_from_settings(settings), options, written)
