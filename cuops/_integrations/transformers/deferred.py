"""The tensors of a decode step that is being recorded, whose kernels may not have been launched yet.

The model's own code runs on them. They have real memory, shapes and strides, but a norm, a product or a rotation only
notes what it has to do, so that it can become part of the kernel that uses its result. Anything else first launches all
that is outstanding, and then runs as usual. So what is fused follows from what a model computes, and from no name.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_METADATA = "shape ndim dtype device requires_grad is_cuda is_cpu is_nested size dim numel stride get_device"
_VIEWS = {Tensor.view, Tensor.transpose, Tensor.unsqueeze, Tensor.squeeze}
_VIEWS_IF_CONTIGUOUS = {Tensor.reshape, Tensor.flatten, Tensor.contiguous}
_SUMS = {Tensor.add, Tensor.__add__, torch.add}


@dataclass(eq=False)
class Pending:
    """A launch that has been put off."""

    out: Tensor
    is_done: bool = field(default=False, init=False)

    def launch(self) -> None:
        raise NotImplementedError


class Value(NamedTuple):
    plain: Tensor
    pending: Pending | None
    """What fills the memory of which it is a view."""

    def ready(self) -> Tensor:
        if self.pending and not self.pending.is_done:
            self.pending.is_done = True
            self.pending.launch()
        return self.plain


class Deferred(Tensor):  # type: ignore[misc]
    value: Value
    step: Any
    """The `Step` of generation/fusion.py."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if type(first) is Deferred:
            if _is_view(function, first, args[1:], kwargs):
                return first.step.wrap(function(first.value.plain, *args[1:], **kwargs), first.value.pending)
            if function is functional.linear and not kwargs and (new := first.step.linear(*args)) is not None:
                return new
            if function in _SUMS and not kwargs and (new := first.step.add(*args)) is not None:
                return new
        return _run(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For code that bypasses `__torch_function__`, as TorchScript does."""
        return _run(function, args, kwargs or {})


for _name in _METADATA.split():
    setattr(Deferred, _name, property(operator.attrgetter(f"value.plain.{_name}")))


def _is_view(function: Any, tensor: Deferred, args: Any, kwargs: dict[str, Any]) -> bool:
    if function is Tensor.__getitem__:
        indices = args[0] if type(args[0]) is tuple else args
        return all(type(index) in (int, slice, type(...), type(None)) for index in indices)
    if function is functional.dropout:
        return not (kwargs["training"] and kwargs["p"])
    if function is Tensor.to:
        return not kwargs and args in ((tensor.dtype,), (tensor.device,))
    return function in _VIEWS or (
        function in _VIEWS_IF_CONTIGUOUS and not kwargs and tensor.value.plain.is_contiguous()
    )


def _mapped(function: Any, kind: type, thing: Any) -> Any:
    if isinstance(thing, (tuple, list)):
        members = [_mapped(function, kind, member) for member in thing]
        return thing if all(map(operator.is_, members, thing)) else type(thing)(members)
    return function(thing) if type(thing) is kind else thing


def _run(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs any other operation. It may write to any tensor, so all pending launches come first."""
    steps = set()

    def plain(tensor: Deferred) -> Tensor:
        steps.add(tensor.step)
        return tensor.value.ready()

    args, values = _mapped(plain, Deferred, (args, tuple(kwargs.values())))
    (step,) = steps
    step.flush()
    return _mapped(step.wrap, Tensor, function(*args, **dict(zip(kwargs, values, strict=True))))
