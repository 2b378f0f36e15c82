"""What the patch has to say about one module. It lies on the instance, and so is copied and pickled with it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch.compiler import is_dynamo_compiling

RECORD = "_cuops"
"""The attribute. A module without it runs its own code, whatever its class is."""


@dataclass(eq=False)
class Record:
    left: dict[str, str] = field(default_factory=dict)
    """Why each kind of work in the module was not replaced."""
    weights_reader: str | None = None
    """The class of a module that may use the weights of this one's eager attention, without saying so in the call."""
    generates: bool = True
    """Whether a model's `generate` is to run in cuops."""
    refusals: list[tuple[int, Any]] = field(default_factory=list)
    """The changes in why it ran its own code, for `as_in_the_forward_pass`."""
    calls: dict[tuple[str, str | None], int] = field(default_factory=lambda: defaultdict(int))
    """By kind, and by the reason for a fallback or None."""

    def count(self, kind: str, reason: str | None = None) -> None:
        # A graph would be guarded on the count. Threads need no lock, as Python does not switch within this statement.
        if not is_dynamo_compiling():
            self.calls[kind, reason] += 1


def record_of(module: Any) -> Record | None:
    return getattr(module, RECORD, None)
