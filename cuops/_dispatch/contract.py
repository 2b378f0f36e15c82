"""What an op declares about its arguments, and what it makes of one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._runtime.plan import Gpu, Plan

Options: TypeAlias = tuple[int | float, ...]
"""The arguments of a call that are not arrays."""

Reference: TypeAlias = Callable[[Callable[[Layout], NDArray[Any]]], None]


class Input(NamedTuple):
    """An array argument."""

    name: str
    optional: bool = False
    integers: bool = False
    """Holds indices, and so may be a Python list."""
    may_be: tuple[str, ...] = ()
    """The arguments that this one, if written, may be the very same view as."""


class Job(NamedTuple):
    """A call that has passed the checks."""

    reference: Reference
    plans: Callable[[Gpu], Sequence[Plan]]
    new: tuple[Layout, ...] = ()
    """The arrays to allocate and return."""
    main: int = -1
    """Which of the plans `op.plan` shows."""


def on_host(function: Callable[..., None], *arguments: object, **options: object) -> Reference:
    """A later call of `function`, in which each positional `Layout` has become a NumPy array."""
    return lambda view: function(*[view(a) if isinstance(a, Layout) else a for a in arguments], **options)
