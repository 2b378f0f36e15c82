"""The gradient that the rotary ops declare to autograd."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuops._arrays import Array
from cuops._core import Backward, Gradient, Op


class Rotation(Op):
    """An op that is linear in its first two arguments, a query and a key. Its backward op is its transpose."""

    _GRADIENT = Gradient(("query", "key"), linear=True)

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        return (None, None, *values[2:]), ()

    def _backward(self, given: Backward) -> Sequence[Array]:
        query, key = (*given.gradients, None)[:2]
        return self._backward_op()._run((query, key, *given.values[2:]))
