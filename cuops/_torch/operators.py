"""Any op as a `torch.library` operator, which is how a compiled graph holds it.

An operator is defined on first use, for an op class and the arguments that the call writes:

    cuops::FusedRotary(Tensor? query, Tensor? key, ..., str call, SymInt[] integers) -> Tensor[]
    cuops::FusedRotary_query_key(Tensor(a0!)? query, Tensor(a1!)? key, ..., str call, SymInt[] integers) -> ()

`call` stands for the op's settings and for those options that a graph fixes. Integer options come apart from it,
since they are often token counts, which must stay symbolic.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch._subclasses.functional_tensor import FunctionalTensorMode

import cuops
from cuops._arrays import Array
from cuops._arrays.torch_arrays import tensor_layout
from cuops._dispatch import Op, Options

FixedOptions: TypeAlias = tuple[float | bool | None, ...]
"""A call's options, with None in place of each integer."""

_LIBRARY = torch.library.Library("cuops", "FRAGMENT")
_DEFINED: set[str] = set()
_CALLS: dict[str, tuple[Op, FixedOptions]] = {}


def register(op: Op, options: FixedOptions, written: Sequence[str]) -> tuple[str, str]:
    """The name of the operator in `torch.ops.cuops`, and its `call` argument."""
    name = _identifier("_".join([type(op).__name__, *written]))
    if name not in _DEFINED:
        _define(name, op, written)
        _DEFINED.add(name)
    # PyTorch's disk cache is keyed by the graph. Another version may lay its results out differently.
    call = f"{op!r} with {options} in cuops {cuops.__version__}"
    _CALLS.setdefault(call, (op, options))
    return name, call


def _identifier(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def _define(name: str, op: Op, written: Sequence[str]) -> None:
    tensors = [
        f"Tensor{f'(a{slot}!)' if argument.name in written else ''}? {_identifier(argument.name)}"
        for slot, argument in enumerate(op._INPUTS)
    ]
    schema = f"{name}({', '.join(tensors)}, str call, SymInt[] integers) -> {'()' if written else 'Tensor[]'}"
    # Left to itself, the compiler might hand over a tensor whose last axis is no longer contiguous.
    _LIBRARY.define(schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _LIBRARY.impl(name, _write if written else _compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"cuops::{name}", _write_nothing if written else _empty_results, lib=_LIBRARY)
    if written:
        from cuops._torch import views  # only now, since importing Inductor takes a second

        views.supply_storage_offset_rule()
        slots = [slot for slot, argument in enumerate(op._INPUTS) if argument.name in written]
        rule = functools.partial(views.functionalize, slots)
        torch.library.register_torch_dispatch(f"cuops::{name}", FunctionalTensorMode, rule, lib=_LIBRARY)


def _unpack(arguments: tuple[Any, ...]) -> tuple[Op, tuple[Array, ...], Options]:
    op, fixed = _CALLS[arguments[-2]]
    integers = iter(arguments[-1])
    return op, arguments[:-2], tuple([next(integers) if option is None else option for option in fixed])


def _compute(*arguments: Any) -> list[Array]:
    op, tensors, options = _unpack(arguments)
    return list(op._run_eagerly(tensors, options))


def _write(*arguments: Any) -> None:
    _compute(*arguments)


def _empty_results(*arguments: Any) -> list[Array]:
    """The op's own checks give the shapes and strides of its results, for symbolic sizes too."""
    op, tensors, options = _unpack(arguments)
    layouts = [
        None if tensor is None else tensor_layout(argument.name, tensor)
        for argument, tensor in zip(op._INPUTS, tensors, strict=True)
    ]
    first = next(tensor for tensor in tensors if tensor is not None)
    return [
        first.new_empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype))
        for layout in op._prepare(*layouts, *options).new
    ]


def _write_nothing(*arguments: Any) -> None:
    """With no result to describe, the checks can wait for the real call, and so put no guards on the graph."""
