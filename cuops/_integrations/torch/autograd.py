"""The gradient of FusedRotary.

A pair is multiplied by [[cos, -sin], [sin, cos]]. The transpose of that is the same matrix with the sine negated,
whatever gain the table carries, so the backward pass is the inverse op. That has a gradient in turn, to any order.
"""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from cuops._arrays import Array
from cuops._arrays.library import NoGradientError
from cuops._core import Op
from cuops._ops.rotary.fused import FusedRotary


def is_recording(values: Sequence[Any]) -> bool:
    return torch.is_grad_enabled() and any([isinstance(v, torch.Tensor) and v.requires_grad for v in values])


def run(op: Op, values: tuple[Any, ...]) -> Sequence[Array]:
    """`op._run`, recorded by autograd."""
    name = next(iter([a.name for a, value in zip(op._ARGUMENTS, values, strict=True) if is_recording([value])]))
    advice = "detach it, or call under torch.no_grad()"
    if not isinstance(op, FusedRotary):
        raise NoGradientError(f"{name} requires a gradient, but this call has none: {advice}")
    *arrays, inplace = values
    if op._ARGUMENTS[-1].as_number(inplace):
        raise NoGradientError(f"{name} requires a gradient, but a call in place has none: pass inplace=False, {advice}")
    if is_recording(arrays[2:]):
        raise NoGradientError("cos_sin_cache requires a gradient, but only query and key have one: detach it")
    for name, heads in (("query", arrays[0]), ("key", arrays[1])):
        if heads is not None and not isinstance(heads, torch.Tensor):
            raise TypeError(f"{name} is of another library, but needs to be a PyTorch tensor when autograd records")
    return _Rotate.apply(op, *arrays)  # type: ignore[no-any-return]


def _with_contiguous_rows(gradient: Array) -> Array:
    """The gradient of a sum, for one, is a single broadcast element. A graph does not know the strides yet."""
    return gradient.contiguous() if torch.compiler.is_dynamo_compiling() or gradient.stride(-1) != 1 else gradient


class _Rotate(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, op: FusedRotary, query: Array, key: Array, positions: Array, table: Array, sines: Array
    ) -> tuple[Array, ...]:
        angles = (positions, table, sines)
        ctx.op = op
        # Autograd notices if a saved tensor is overwritten before the backward pass. Other arrays have to be copied.
        ctx.save_for_backward(*[array if isinstance(array, torch.Tensor) else None for array in angles])
        ctx.foreign = [
            None if array is None or isinstance(array, torch.Tensor) else copy.deepcopy(array) for array in angles
        ]
        new = op._run((query, key, *angles, False))
        if key is not None and query.requires_grad != key.requires_grad:
            ctx.mark_non_differentiable(new[1] if query.requires_grad else new[0])
        return tuple(new)

    @staticmethod
    def backward(ctx: Any, query: Array, key: Array = None) -> tuple[Array, ...]:
        opposite = dataclasses.replace(ctx.op, inverse=not ctx.op.inverse)
        angles = [
            other if saved is None else saved for saved, other in zip(ctx.saved_tensors, ctx.foreign, strict=True)
        ]
        heads = [None if gradient is None else _with_contiguous_rows(gradient) for gradient in (query, key)]
        new = opposite._run((*heads, *angles, False))
        return None, new[0], None if key is None else new[1], None, None, None
