"""Records a call for autograd, by the gradient that its op declares."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.compiler import is_dynamo_compiling

from cuops._arrays import Array
from cuops._arrays.layout import WIDEST_ACCESS
from cuops._arrays.library import NoGradientError
from cuops._core import Backward, Op
from cuops._integrations.torch.refused_gradient import with_refused_gradient

Formula: TypeAlias = Callable[..., Array]
"""An op's first result, or a list of all of them, in PyTorch's own operations, from the op and its values."""


def is_recording(values: Sequence[Any]) -> bool:
    for value in values if torch.is_grad_enabled() else ():
        if isinstance(value, Tensor) and value.requires_grad:
            return True
    return False


def run(op: Op, values: tuple[Any, ...], formula: Formula | None = None) -> Sequence[Array]:
    """`op._run`, recorded by autograd. With a formula, the gradient can be differentiated in turn."""
    recorded = [slot for slot, v in enumerate(values) if v is not None and isinstance(v, Tensor) and v.requires_grad]
    _refuse_without_gradient(op, values, recorded)
    needed = tuple([getattr(values[slot], "requires_grad", False) for slot in op._GRADIENT_SLOTS])
    values = op._for_autograd(values)
    if is_dynamo_compiling():  # Dynamo refuses an autograd function that is given the same tensor twice
        values = tuple([_apart(value, values[:slot]) for slot, value in enumerate(values)])
    elif not torch._C._are_functorch_transforms_active():
        return _apply_directly(op, needed, formula, *values)  # type: ignore[no-any-return]
    return _Recorded.apply(op, needed, formula, *values)  # type: ignore[no-any-return]


def _apart(value: Any, others: Sequence[Any]) -> Any:
    return value.view_as(value) if isinstance(value, Tensor) and any([value is other for other in others]) else value


def _refuse_without_gradient(op: Op, values: tuple[Any, ...], recorded: list[int]) -> None:
    if op._GRADIENT is None:
        raise _no_gradient(op, recorded[0], "this call has none:")
    for slot in op._written(values):
        if values[slot] is not None:
            name = _name(op, slot)
            advice = "do not pass out" if name == "out" else "pass inplace=False"
            raise _no_gradient(op, recorded[0], f"a call that writes to {name} has none: {advice},")
    for slot in recorded:
        if op._ARGUMENTS[slot].name not in op._GRADIENT.of:
            raise _no_gradient(op, slot, f"this call has one only for {', '.join(op._GRADIENT.of)}:")
    first = values[0]  # whose library the results have
    if not isinstance(first, Tensor) and hasattr(first, "__dlpack__"):
        raise TypeError(f"{_name(op, 0)} is of another library, but needs to be a PyTorch tensor when autograd records")


def _name(op: Op, slot: int) -> str:
    return op._ARGUMENTS[slot].name.partition("[")[0]


def _no_gradient(op: Op, slot: int, reason: str) -> NoGradientError:
    advice = "detach it, or call under torch.no_grad()"
    return NoGradientError(f"{_name(op, slot)} requires a gradient, but {reason} {advice}")


def _with_plain_rows(gradient: Array) -> Array:
    """Makes the rows contiguous and aligned. The gradient of a sum, for example, is a single broadcast element."""
    if is_dynamo_compiling() or type(gradient) is not Tensor:  # a graph does not know the strides yet
        return gradient.contiguous()
    if gradient._is_zerotensor():  # which has no memory
        return torch.zeros(gradient.shape, dtype=gradient.dtype, device=gradient.device)
    if gradient.layout != torch.strided or gradient.is_neg():
        gradient = gradient.to_dense().resolve_neg()
    if gradient.data_ptr() % WIDEST_ACCESS:
        return gradient.clone(memory_format=torch.contiguous_format)
    *outer, last = gradient.stride()
    width = WIDEST_ACCESS // gradient.itemsize
    return gradient if last == 1 and not any([stride % width for stride in outer]) else gradient.contiguous()


def _is_batched(gradient: Array) -> bool:
    """Whether this is a batch of gradients, as `vectorize=True` and `torch.vmap` make."""
    return gradient is not None and (is_legacy_batchedtensor(gradient) or is_batchedtensor(gradient))


class _Recorded(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, op: Op, needed: tuple[bool, ...], formula: Formula | None, *values: Any) -> tuple[Array, ...]:
        new = tuple(op._run(values))
        kept_values, kept_new = op._saved(values, new)
        # Autograd notices if a saved tensor is overwritten before the backward pass. Other arrays have to be copied.
        tensors = [value if value is not None and isinstance(value, Tensor) else None for value in kept_values]
        ctx.save_for_backward(*tensors, *kept_new)
        others = [
            None if value is tensor else _copied(value) for value, tensor in zip(kept_values, tensors, strict=True)
        ]
        ctx.call = op, needed, formula, others
        if not is_dynamo_compiling():
            ctx.set_materialize_grads(False)
            ctx.first = new[0].shape, new[0].dtype, new[0].device
        if _is_linear(op) and not all(needed[: len(new)]):
            ctx.mark_non_differentiable(*[result for result, wanted in zip(new, needed, strict=False) if not wanted])
        return new

    @staticmethod
    def backward(ctx: Any, first: Array, *further: Array) -> tuple[Array, ...]:
        (op, needed, formula, others), saved = ctx.call, ctx.saved_tensors
        count = len(others)
        values = tuple([other if tensor is None else tensor for tensor, other in zip(saved, others, strict=False)])
        if first is None:
            shape, dtype, device = ctx.first
            first = torch.zeros(shape, dtype=dtype, device=device)
        incoming = first, *further
        is_batched = not is_dynamo_compiling() and any(map(_is_batched, incoming))
        if not is_batched:
            incoming = tuple([None if each is None else _with_plain_rows(each) for each in incoming])
        given = Backward(values, tuple(saved[count:]), incoming, needed)
        if is_batched:
            if not formula:
                raise NotImplementedError(f"{type(op).__name__} is given a batch of gradients, but takes one at a time")
            gradients = _by_formula(op, given, formula)
        elif is_dynamo_compiling() or not torch.is_grad_enabled() or _is_linear(op):
            gradients = op._backward(given)
        else:  # create_graph=True
            gradients = _by_formula(op, given, formula) if formula else _only_once(op, given)
        results = [None] * (3 + count)
        for slot, gradient, wanted in zip(op._GRADIENT_SLOTS, gradients, needed, strict=False):
            results[3 + slot] = gradient if wanted else None
        return tuple(results)


_apply_directly = super(torch.autograd.Function, _Recorded).apply
"""`_Recorded.apply` without its Python wrapper, which only serves torch.func and takes several microseconds."""


def _is_linear(op: Op) -> bool:
    return op._GRADIENT is not None and op._GRADIENT.linear


def _copied(value: Any) -> Any:
    return value if value is None or isinstance(value, (int, float, torch.SymInt)) else copy.deepcopy(value)


def _by_formula(op: Op, given: Backward, formula: Formula) -> Sequence[Array]:
    slots, is_recorded = op._GRADIENT_SLOTS, torch.is_grad_enabled()
    with torch.enable_grad():
        # Views keep the gradient of one argument from including the path through another that is computed from it.
        values = [value.view_as(value) if isinstance(value, Tensor) else value for value in given.values]
        incoming = [each for each in given.gradients if each is not None]
        for slot, each in zip(slots, incoming if _is_linear(op) else (), strict=False):  # it has not saved them
            values[slot] = torch.zeros(each.shape, dtype=each.dtype, device=each.device, requires_grad=True)
        inputs = {slot: values[slot] for slot, wanted in zip(slots, given.needed, strict=True) if wanted}
        inputs = {slot: value for slot, value in inputs.items() if value is not None}
        results = formula(op, *values)
        pairs = zip(results if isinstance(results, list) else [results], given.gradients, strict=False)
        results, weights = zip(*[pair for pair in pairs if pair[1] is not None], strict=True)
        found = torch.autograd.grad(results, list(inputs.values()), weights, create_graph=is_recorded)
    return [dict(zip(inputs, found, strict=True)).get(slot) for slot in slots]


def _only_once(op: Op, given: Backward) -> Sequence[Array]:
    """Gradients that raise if they are differentiated. Autograd would otherwise take them for constants."""
    with torch.no_grad():
        gradients = op._backward(given)
    sources = [each for each in (*given.values, *given.new, *given.gradients) if isinstance(each, Tensor)]
    message = f"a second derivative is asked of {type(op).__name__}, but cuops has only its first"
    return [None if each is None else with_refused_gradient(each, sources, message) for each in gradients]
