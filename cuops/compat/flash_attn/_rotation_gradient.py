"""Rotations in place under autograd. Importing this module imports PyTorch.

Programs for FlashAttention rotate leaves, and the views that `unbind` and `split` give. Autograd refuses a write to
either, so the write is hidden from it. Autograd is then told two things: that the gradient has to be rotated back, and
that a step which saved the old values can no longer use them.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._autograd import CreationMeta, _get_creation_meta, _set_creation_meta, _unsafe_set_version_counter

from cuops.compat.flash_attn._rotation import Turn, turn_in_place


def turn_recorded(array: Tensor, turns: Sequence[Turn]) -> Tensor:
    """`turn_in_place` for a tensor that requires a gradient."""
    if not torch.is_grad_enabled():
        turn_in_place(array.detach(), turns)
        return array
    turn_in_place(array.data, turns)
    return _record(array, [tuple(turn) for turn in turns])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _record(array: Tensor, fields: Sequence[tuple[Any, ...]]) -> Tensor:
    """Tells autograd that `array` has been rotated, and returns an alias. Dynamo needs each turn as a plain tuple."""
    turns = [Turn(*each) for each in fields]
    origin = _get_creation_meta(array) if array._is_view() else CreationMeta.DEFAULT
    has_siblings = origin == CreationMeta.MULTI_OUTPUT_NODE
    is_of_leaf = array.is_leaf or (array._is_view() and array._base.is_leaf)
    result = _Turned.apply(array, turns, has_siblings, False)

    # The caller may ignore the result, so the tensor's own history has to show the rotation too. The result does not
    # go through that history, whose backward pass copies the whole base of a view several times.
    if has_siblings and not is_of_leaf:
        _set_creation_meta(array, CreationMeta.DEFAULT)
        with torch.autograd._unsafe_preserve_version_counter(array):
            _Turned.apply(array, turns, True, True)
    elif origin == CreationMeta.DEFAULT and not is_of_leaf:
        _Turned.apply(array, turns, False, True)
    elif not has_siblings:
        torch.autograd.graph.increment_version(array)
    return result


class _Turned(torch.autograd.Function):  # type: ignore[misc]
    """Records a rotation that has been made: in the history of the array itself, or in that of a new alias."""

    @staticmethod
    def forward(ctx: Any, array: Tensor, turns: Sequence[Turn], has_siblings: bool, in_own_history: bool) -> Tensor:
        ctx.turns, ctx.version = turns, _LateVersion(array) if has_siblings else None
        ctx.is_refused = has_siblings and in_own_history  # autograd may mistake such a view for its first sibling
        if in_own_history:
            ctx.mark_dirty(array)
        return array if in_own_history else array.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_refused:
            raise NotImplementedError(
                "a gradient is asked of a view from unbind or split that was rotated in place, but only the tensor "
                "that the rotation returned has one: use that"
            )
        if ctx.version:
            ctx.version.advance()
        backwards = [turn._replace(conjugate=not turn.conjugate) for turn in ctx.turns]
        if not backwards[0].parts:
            return backwards[0].rotated(gradient), None, None, None
        # A copy, since other nodes may have been given the same gradient.
        return turn_in_place(gradient.clone(memory_format=torch.contiguous_format), backwards), None, None, None


class _LateVersion:
    """The version counter of a view from `unbind` or `split`, which counts the write only during a backward pass.

    The sibling views share the counter, and autograd would refuse any use of them once it has changed. A backward pass
    reaches the rotation after all later steps, so from there on only the steps that saved the old values notice.
    """

    def __init__(self, view: Tensor) -> None:
        self._holder = view.detach()
        self._holder.data = view.new_empty(0)  # it keeps the counter, and lets go of the memory

    def advance(self) -> None:
        torch.autograd.graph.increment_version(self._holder)
        torch.autograd.Variable._execution_engine.queue_callback(self._take_back)

    def _take_back(self) -> None:
        _unsafe_set_version_counter((self._holder,), (self._holder._version - 1,))
