"""Many small conditions as one generated expression, for the checks that every call of a patched module makes.

Python caches the lookup of an attribute whose name is written out, which makes this several times as fast as a loop.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

Condition = tuple[Any, ...]
"""Source text about `holder`, with a `{}` for each of the objects that follow it."""

_SOURCE = """
def all_hold(holder=None):
    try:
        return {}
    except AttributeError:
        return False
"""


def all_of(conditions: Iterable[Condition]) -> Callable[..., bool]:
    space: dict[str, Any] = {}
    terms = ["True"]
    for text, *things in conditions:
        names = [f"_{len(space) + place}" for place in range(len(things))]
        space.update(zip(names, things, strict=True))
        terms.append(text.format(*names))
    exec(_SOURCE.format(" and ".join(terms)), space)
    return space["all_hold"]  # type: ignore[no-any-return]
