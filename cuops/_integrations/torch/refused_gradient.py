"""A result that has no gradient, and raises only if a backward pass asks for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def with_refused_gradient(result: Tensor, sources: Sequence[Tensor], message: str) -> Tensor:
    """Ties `result` to the tensors that it was computed from. Otherwise autograd would take it for a constant."""
    return _Refusal.apply(message, [result], *sources)


class _Refusal(torch.autograd.Function):  # type: ignore[misc]
    """The result comes in a list, so that autograd does not take it for an input."""

    @staticmethod
    def forward(ctx: Any, message: str, held: list[Tensor], *sources: Tensor) -> Tensor:
        ctx.message = message
        return held[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError(ctx.message)
