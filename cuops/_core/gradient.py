"""What an op declares about its gradient. Autograd goes by this and by the op's methods, and knows no op itself."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Array


class Gradient(NamedTuple):
    of: tuple[str, ...]
    """The arguments that have one, in the op's order."""
    linear: bool = False
    """Whether each result is a linear function of one of those, in their order.

    The backward op then has a gradient in turn, and the result of an argument that needs no gradient gets none.
    """


class Backward(NamedTuple):
    """What a backward pass has to go by."""

    values: tuple[Array, ...]
    """The call's. Like its new arrays, they are None unless the op has saved them."""
    new: tuple[Array, ...]
    gradients: tuple[Array, ...]
    """Of the new arrays. Any but the first is None if it is zero. Rows are contiguous, and aligned if they can be."""
    needed: tuple[bool, ...]
    """For each of `Gradient.of`, whether its gradient is asked for."""
