"""What `cuops.patch` and `cuops.report` return."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from cuops._integrations.transformers.classes import OWN_FORWARD, part_of, runs_class_forward
from cuops._integrations.transformers.patch import modules_of
from cuops._integrations.transformers.records import Record, record_of
from cuops._integrations.transformers.tensors import products_take

KINDS = ("attention", "rotary", "norm", "activation")
"""The keys of the public dicts. The other kinds, the loss and adapters, appear in the text alone."""


def _no_calls() -> dict[str, int]:
    return dict.fromkeys((*KINDS, "generate"), 0)


@dataclass(repr=False)
class Report:
    """A patched model at one moment. Printing it also says what was left, what fell back, and why.

    Attributes:
        replaced: The number of modules that can use cuops, under "attention", "rotary", "norm" and "activation".
        ran: The eager calls of each kind that have run in cuops since the patch, with "generate" as a further kind.
        fell_back: The eager calls for which a replaced module ran its own code.
    """

    replaced: dict[str, int] = field(default_factory=lambda: dict.fromkeys(KINDS, 0))
    ran: dict[str, int] = field(default_factory=_no_calls)
    fell_back: dict[str, int] = field(default_factory=_no_calls)
    _also_replaced: Counter[str] = field(default_factory=Counter)
    _also_ran: Counter[str] = field(default_factory=Counter)
    """The same counts for the other kinds."""
    _left: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The number of modules that were left, by kind, class and reason."""
    _fallbacks: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    """The number of calls that fell back, by kind, class and reason."""
    _idle: Counter[tuple[str, str]] = field(default_factory=Counter)
    """Replaced modules without a call, by kind and class."""
    _notes: list[str] = field(default_factory=list)

    def __repr__(self) -> str:
        lines = [f"cuops replaced {_listed(self.replaced | self._also_replaced)}."]
        lines += [f"Left the {kind} of {count} {name}: {why}." for (kind, name, why), count in self._left.items()]
        if self._fallbacks or self._also_ran or any(self.ran.values()):
            lines.append(f"Eager calls that ran in cuops: {_listed(self.ran | self._also_ran)}.")
            for (kind, name, why), count in self._fallbacks.items():
                lines.append(f"The {kind} of {name} fell back in {count} call{'s' * (count > 1)}: {why}.")
            for (kind, name), count in self._idle.items():
                lines.append(f"No eager call has reached the {kind} of {count} {name}.")
        return "\n".join(lines + self._notes)

    def _add(self, module: Any, record: Record) -> None:
        name, calls, part = type(module).__name__, record.calls.copy(), part_of(module)
        for (kind, reason), count in calls.items():
            if kind in self.ran:
                (self.fell_back if reason else self.ran)[kind] += count
            elif not reason:
                self._also_ran[kind] += count
            if reason:
                self._fallbacks[kind, name, reason] += count
        standing = part.standing(module) if part else {}
        if not runs_class_forward(module):
            standing |= dict.fromkeys(standing.keys() - {"loss"}, OWN_FORWARD)
        for kind, reason in {**record.left, **standing}.items():
            if reason:
                self._left[kind, name, reason] += 1
            elif kind not in KINDS:
                self._also_replaced[kind] += 1
            else:
                self.replaced[kind] += 1
                if not any(kind == called for called, _ in calls):
                    self._idle[kind, name] += 1


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {kind}" for kind, count in counts.items())


def report_on(models: list[Any]) -> Report:
    records = [(module, record) for module in modules_of(models) if (record := record_of(module))]
    if not records:
        raise ValueError("model is not patched, so there is nothing to report: call cuops.patch(model) first")
    report = Report()
    for module, record in records:
        report._add(module, record)
    weight = next((each for model in models for each in model.parameters() if each.is_floating_point()), None)
    if weight is not None and any(report.replaced.values()):
        if weight.is_cpu:
            report._notes.append("On the CPU the ops run in NumPy, which is slower than PyTorch: move it to a GPU.")
        elif weight.dtype == torch.float64 or (weight.is_cuda and not products_take(weight)):
            report._notes.append(f"In {weight.dtype} on this GPU, the model's own attention runs: use 16 bits.")
    return report
