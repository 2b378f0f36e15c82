"""The work that an op derives from one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._runtime.plan import Gpu, Plan

Reference: TypeAlias = Callable[[Callable[[Layout], NDArray[Any]]], None]


class Job(NamedTuple):
    """A call that has passed the checks."""

    reference: Reference
    plans: Callable[[Gpu], Sequence[Plan]]
    """The launches, in order."""
    new: tuple[Layout, ...] = ()
    """The arrays to allocate and return."""
    main: int | str = -1
    """The plan that `op.plan` returns: either its position, or the name of its kernel."""
    alternatives: Callable[[Gpu], Sequence[Plan]] = lambda gpu: ()
    """For `op.warm_up`: a plan of each further module that another token or sequence count could need."""


def on_host(function: Callable[..., None], *arguments: object, **options: object) -> Reference:
    """A later call of `function`, in which each `Layout` has become a NumPy array, also inside a named tuple."""

    def viewed(view: Callable[[Layout], NDArray[Any]], value: Any) -> Any:
        if hasattr(value, "_fields"):
            return type(value)(*[viewed(view, member) for member in value])
        return view(value) if isinstance(value, Layout) else value

    return lambda view: function(*[viewed(view, argument) for argument in arguments], **options)
