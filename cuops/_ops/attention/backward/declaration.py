"""The gradient that the attention ops declare to autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuops._arrays import Array
from cuops._core import Backward, Gradient, Op
from cuops._ops.attention.backward.base import AttentionBackwardBase, Differentiable


class WithGradient(Differentiable):
    """The base of an op whose arguments are a query, keys, values, indices and sinks, and later `return_lse`.

    The arguments after `return_lse` are passed on to the backward op.
    """

    _GRADIENT = Gradient(("query", "key", "value", "sinks"))

    def _for_autograd(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return *values[: self._RETURN_LSE_AT], True, *values[self._RETURN_LSE_AT :][1:]

    def _new_backward_op(self) -> Op:
        kind = self._backward_kind()
        return kind._from_settings({name: getattr(self, name) for name in kind._SETTINGS})

    @staticmethod
    def _backward_kind() -> type[AttentionBackwardBase]:
        raise NotImplementedError

    def _differentiate(self, *values: Any) -> tuple[Array, ...]:
        """Runs the backward op. Its last arguments may be left out."""
        backward = self._backward_op()
        return tuple(backward._run(values + (None,) * (len(backward._ARGUMENTS) - len(values))))

    def _backward(self, given: Backward) -> Sequence[Array]:
        (d_out, d_lse), values = given.gradients, given.values
        end = self._GRADIENT_SLOTS[-1] + 1  # after the sinks
        return self._differentiate(
            d_out, *values[:3], *given.new, *values[3:end], d_lse, *values[self._RETURN_LSE_AT :][1:]
        )
