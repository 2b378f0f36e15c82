"""What an op declares about its gradient. The autograd integration uses only this and the op's methods."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Array


class Gradient(NamedTuple):
    of: tuple[str, ...]
    """The arguments that have a gradient, in the op's order."""
    linear: bool = False
    """Whether each result is a linear function of one of those, in their order.

    The backward op then has a gradient in turn, and the result of an argument that needs no gradient gets none.
    """


class Backward(NamedTuple):
    """The inputs of a backward pass."""

    values: tuple[Array, ...]
    """The arguments of the forward call. These and its new arrays are None unless the op has saved them."""
    new: tuple[Array, ...]
    gradients: tuple[Array, ...]
    """One for each new array. After the first, None means zero. Rows are contiguous, and aligned if possible."""
    needed: tuple[bool, ...]
    """For each of `Gradient.of`, whether its gradient is asked for."""
