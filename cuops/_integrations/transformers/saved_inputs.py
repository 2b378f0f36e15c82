"""Keeps a norm's input for the backward pass, in a model that may overwrite it, as `x += mlp(norm(x))` does.

A model's own norm saves a float32 copy, and so allows that. The op saves the input itself, and a copy for each call
would be a further pass over memory. So a norm copies until a backward pass has shown that its caller writes nothing.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cuops._core import Op
from cuops._integrations.torch import autograd
from cuops._integrations.transformers import internals
from cuops._integrations.transformers.callers import calling_code
from cuops._integrations.transformers.records import Record

_LOST = (
    "a patched norm's input was changed in place after the call, but cuops had kept no copy, since earlier passes left "
    "it alone. It keeps one from now on: clear the gradients, and run the forward and backward pass again"
)


@dataclass
class _History:
    harmless_caller: CodeType | None = None
    was_overwritten: bool = False
    changes: list[tuple[int, Any]] = field(default_factory=list)
    """In whether it copied, for `as_in_the_forward_pass`."""


_HISTORIES: weakref.WeakKeyDictionary[Record, _History] = weakref.WeakKeyDictionary()
"""Not in the records, since code cannot be pickled."""


def run_norm(record: Record, op: Op, values: tuple[Any, ...], formula: autograd.Formula | None) -> Sequence[Any]:
    """As `autograd.run`."""
    x, *others = values
    # A compiler drops a needless copy, and autograd cannot save a tensor from inference mode.
    if is_dynamo_compiling() or x.is_inference():
        return autograd.run(op, (x.clone(), *others), formula)
    history, caller = _HISTORIES.get(record) or _HISTORIES.setdefault(record, _History()), calling_code()
    is_harmless = caller is history.harmless_caller and not history.was_overwritten
    copies = internals.as_in_the_forward_pass(not is_harmless, history.changes)
    new = autograd.run(op, (x.clone() if copies else x, *others), formula)
    is_overwritten = internals.watch_for_writes(x)

    def before_backward(gradients: Sequence[torch.Tensor]) -> None:
        if not is_overwritten():
            history.harmless_caller = caller
            return
        history.was_overwritten = True
        if not copies:  # under a checkpoint, autograd itself would not notice
            for each in list(_HISTORIES.values()):  # or else every layer would raise in turn
                each.harmless_caller = None
            raise RuntimeError(_LOST)

    new[0].grad_fn.register_prehook(before_backward)
    return new
