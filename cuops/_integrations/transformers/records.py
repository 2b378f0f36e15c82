"""The patch's state for one module. It is stored on the instance, and so is copied and pickled with it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from torch.compiler import is_dynamo_compiling

RECORD = "_cuops"
"""The attribute that holds the record. A module without it runs its own code, whatever its class is."""


@dataclass(eq=False)
class Record:
    left: dict[str, str] = field(default_factory=dict)
    """Why each kind of work in the module was not replaced."""
    weights_reader: str | None = None
    """The class of a module that may use the weights of this one's eager attention, without saying so in the call."""
    generates: bool = True
    """Whether a model's `generate` is to run in cuops."""
    refusals: list[tuple[int, Any]] = field(default_factory=list)
    """The history of its reasons for a fallback, which `as_in_the_forward_pass` keeps."""
    calls: dict[tuple[str, str | None], int] = field(default_factory=lambda: defaultdict(int))
    """The number of calls, by kind and by the reason for a fallback. The reason is None for a call in cuops."""

    def count(self, kind: str, reason: str | None = None) -> None:
        # A graph would be guarded on the count. Threads need no lock, as Python does not switch within this statement.
        if not is_dynamo_compiling():
            self.calls[kind, reason] += 1


def record_of(module: Any) -> Record | None:
    return getattr(module, RECORD, None)


def eager_record_of(module: Any) -> Record | None:
    """The record, or None under torch.compile, for work whose own code the compiler fuses well.

    On a GPU its kernels take about as long as cuops', and it calls them in less host time than an operator.
    """
    return None if is_dynamo_compiling() else record_of(module)
