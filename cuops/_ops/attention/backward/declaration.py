"""The gradient that the attention ops declare to autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuops._arrays import Array
from cuops._core import Backward, Gradient
from cuops._ops.attention.backward.base import Differentiable


class WithGradient(Differentiable):
    """Of an op whose arguments are a query, keys and values, indices, sinks, and at the end `return_lse`."""

    _GRADIENT = Gradient(("query", "key", "value", "sinks"))

    def _for_autograd(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return *values[:-1], True

    def _backward(self, given: Backward) -> Sequence[Array]:
        (d_out, d_lse), values = given.gradients, given.values
        end = 4 + len([argument for argument in self._ARGUMENTS if argument.role == "index"])
        return self._backward_op()._run((d_out, *values[:3], *given.new, *values[3:end], d_lse))
