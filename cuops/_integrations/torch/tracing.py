"""A call that PyTorch has to see: it becomes one operator, or is refused with the reason.

Under torch.compile, Dynamo interprets this code on symbolic values. It runs only the `assume_constant_result` functions
for real, and they take and give plain constants. Every other tracer and mode runs the code as it stands.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.utils._python_dispatch import _disable_current_modes

from cuops._arrays import Array
from cuops._arrays.torch_arrays import holds_own_data, is_recording_a_graph, is_watched
from cuops._core import OPS, Argument, Op
from cuops._core.intake import LISTS, last_value
from cuops._integrations.torch import autograd, operators

_run_outside_graph = torch.compiler.disable(Op._run_eagerly)
_read_outside_graph = torch.compiler.disable(last_value)


def run(op: Op, values: tuple[Any, ...]) -> Sequence[Array]:
    """`Op._run` under a tracer or a mode, or while autograd records."""
    compiling = torch.compiler.is_dynamo_compiling()
    recording = autograd.is_recording(values)
    if not compiling and (not recording or is_watched()):  # the recorded call comes here again if it has to
        _refuse_untraceable(op._ARGUMENTS, values)
    if recording:
        return autograd.run(op, (_for_operator(op._ARGUMENTS, values) if compiling else None) or values)
    if not (compiling or _is_dispatched(values)):
        with torch._C._DisableFuncTorch():  # none of the values is of a transform, and so no result has to be
            return op._run_eagerly(values, True)

    _require_version()
    if (converted := _for_operator(op._ARGUMENTS, values)) is not None:
        return _call_operator(op, converted)
    if compiling:
        return _run_outside_graph(op, values)  # type: ignore[no-any-return]
    if is_recording_a_graph():
        raise TypeError(f"{type(op).__name__} is being traced, so each of its arrays needs to be a PyTorch tensor")
    with _disable_current_modes():
        return op._run_eagerly(values, True)


def last_offset(arguments: Sequence[Argument], arrays: Sequence[Array], purpose: str, most: int) -> int | None:
    """`Op._last_offset` in a graph, where it is a symbol that is known to be from 0 to `most`."""
    offsets = arrays[-1]
    if isinstance(offsets, LISTS) and len(offsets) and _is_integer(offsets[-1]):
        return offsets[-1]
    if not torch.compiler.is_dynamo_compiling():
        _refuse_untraceable(arguments, arrays)
        if not is_recording_a_graph():
            return last_value(arguments, arrays, purpose)
    if not isinstance(offsets, torch.Tensor):
        return _read_outside_graph(arguments, arrays, purpose)  # type: ignore[no-any-return]
    if offsets.ndim != 1 or offsets.numel() == 0 or offsets.dtype not in (torch.int32, torch.int64):
        return None
    _require_version()
    value: int = offsets[-1].item()
    torch._check(value >= 0)
    torch._check(value <= most)
    return value


def _require_version() -> None:
    if not operators.SUPPORTED:
        raise RuntimeError(f"cuops needs PyTorch {operators.OLDEST} or later to be compiled, traced or run in a mode")


def _is_dispatched(values: Sequence[Any]) -> bool:
    """Whether a mode or a fake tensor would take an operator."""
    has_mode = torch._C._len_torch_dispatch_stack() > 0 or is_recording_a_graph()
    return has_mode or any(isinstance(value, torch._subclasses.FakeTensor) for value in values)


def _refuse_untraceable(arguments: Sequence[Argument], values: Sequence[Any]) -> None:
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot record a cuops op: use torch.export or torch.compile")
    fake_mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
    for argument, value in zip(arguments, values, strict=True):
        if not isinstance(value, torch.Tensor):
            continue
        if torch._C._functorch.is_functorch_wrapped_tensor(value) or torch._is_functional_tensor(value):
            raise _TransformError(f"{argument.name} belongs to a transform of torch.func, but needs to hold its values")
        if fake_mode is not None and not fake_mode.allow_non_fake_inputs and holds_own_data(type(value)):
            raise TypeError(f"{argument.name} is a real tensor under FakeTensorMode: convert it with from_tensor()")


class _TransformError(TypeError, ValueError):
    """A tensor of a transform is a wrong type, but a view of one is a wrong value, so callers may catch either."""


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool)


def _for_operator(arguments: Sequence[Argument], values: Sequence[Any]) -> tuple[Any, ...] | None:
    """The values, with lists as tensors. None if one is of another library or is wrong, which an eager call reports."""
    devices = [value.device for value in values if isinstance(value, torch.Tensor)]
    converted = []
    for argument, value in zip(arguments, values, strict=True):
        if argument.number_type is int and _is_integer(value):
            converted.append(value)
        elif argument.is_number(value):
            converted.append(argument.as_number(value))
        elif devices and argument.role == "index" and isinstance(value, LISTS):
            # The dtype is inferred so that the op refuses floats, which a cast would truncate.
            converted.append(torch.tensor(list(value), dtype=None if len(value) else torch.int64, device=devices[0]))
        elif isinstance(value, torch.Tensor):
            # Inductor fails on a call that writes and has a UE8M0 argument.
            is_ue8m0 = argument.role == "scales" and value.dtype == torch.float8_e8m0fnu
            converted.append(value.view(torch.uint8) if is_ue8m0 else value)
        elif value is None and argument.optional:
            converted.append(None)
        else:
            return None
    return tuple(converted)


def _call_operator(op: Op, values: tuple[Any, ...]) -> Sequence[Array]:
    tensors, numbers, integers = [], [], []
    for argument, value in zip(op._ARGUMENTS, values, strict=True):
        is_tensor = isinstance(value, torch.Tensor)
        if argument.role != "number":
            tensors.append(value if is_tensor else None)
        if value is not None and argument.number_type is int and not is_tensor:
            integers.append(value)
            numbers.append((argument.name, operators.IN_INTEGERS))
        elif value is not None and not is_tensor:
            numbers.append((argument.name, guard_scalar(value)))
    name, fields = _constants(op)
    writes = any([values[slot] is not None for slot in op._written(values)])
    operator = getattr(torch.ops.cuops, f"{name}_" if writes else name)
    new = operator(_as_settings(fields, tuple(numbers)), integers, *tensors)
    return (new,) if writes else new


def _constants(value: Any) -> Any:
    """An op as nested tuples of constants: its name, then its fields. The graph is guarded on each of them."""
    if isinstance(value, Op):
        name, fields = _name_and_fields(type(value))
        return name, tuple([(field, _constants(getattr(value, field))) for field in fields])
    if isinstance(value, tuple):
        return tuple([_constants(member) for member in value])
    return guard_scalar(value) if isinstance(value, (int, float)) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _name_and_fields(kind: type[Op]) -> tuple[str, tuple[str, ...]]:
    """A user's subclass runs as the op that it derives from."""
    own = next(base for base in kind.__mro__ if OPS.get(base.__name__) is base)
    return own.__name__, tuple([field.name for field in dataclasses.fields(own)])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _as_settings(fields: Any, numbers: Any) -> str:
    return operators.as_settings(fields, numbers)
