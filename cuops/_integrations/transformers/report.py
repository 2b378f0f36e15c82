"""What `cuops.patch` returns."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

KINDS = ("attention", "rotary", "norm", "activation")


@dataclass(repr=False)
class Report:
    """Printing it also says what was left, and why.

    Attributes:
        replaced: The number of modules that use cuops, under "attention", "rotary", "norm" and "activation".
    """

    replaced: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    _left: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """By kind, class and reason."""
    _notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        counts = ", ".join(f"{count} {kind}" for kind, count in self.replaced.items())
        left = [f"Left the {kind} of {count} {name}: {why}." for (kind, name, why), count in self._left.items()]
        return "\n".join([f"cuops replaced {counts}.", *left, *self._notes])
