"""Rotations in place under autograd. Importing this module imports PyTorch.

FlashAttention writes without telling autograd. Programs rely on that: they rotate leaves, and the views that `unbind`
and `split` give, to which autograd would refuse a write.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

if TYPE_CHECKING:
    from cuops.compat.flash_attn._rotation import Turn


class TurnInPlace(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, array: Tensor, turns: Sequence[Turn]) -> Tensor:
        ctx.turns = turns
        for turn in turns:
            turn.apply_to(array.data)
        return array

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        turns = [turn._replace(conjugate=not turn.conjugate) for turn in ctx.turns]
        if not turns[0].parts:
            return turns[0].rotated(gradient), None
        # A copy, since other nodes may have been given the same gradient.
        return TurnInPlace.apply(gradient.clone(memory_format=torch.contiguous_format), turns), None


def in_a_graph(array: Tensor, turns: Sequence[Turn]) -> Tensor:
    """The same for torch.compile, which takes no autograd function that writes to its input."""
    result = array.clone() if turns[0].parts else turns[0].rotated(array)
    for turn in turns:
        for part in turn.parts:
            result[:, :, part] = turn.rotated(array[:, :, part])
    array.data.copy_(result.detach())
    return result
