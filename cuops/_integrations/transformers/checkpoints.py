"""Lets `patch` and `unpatch` come between a checkpointed forward pass and its backward pass.

The backward pass runs each layer again, which has to save the same tensors. So while a layer is recomputed, the modules
are put back as they were.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from cuops._integrations.transformers import classes, internals
from cuops._integrations.transformers.records import RECORD, Record, record_of

_LOCK = threading.RLock()
"""A backward pass has a thread for each GPU, and none of them may save another's temporary states as the real ones."""


class _State(NamedTuple):
    kind: type
    record: Record | None


def _states_of(modules: Iterable[Any]) -> dict[Any, _State]:
    return {module: _State(type(module), record_of(module)) for module in modules}


def _set(states: dict[Any, _State]) -> None:
    for module, (kind, record) in states.items():
        classes.set_class(module, kind)
        vars(module).pop(RECORD, None)
        if record:
            vars(module)[RECORD] = record


@contextlib.contextmanager
def _back_in(states: dict[Any, _State]) -> Iterator[None]:
    with _LOCK:
        present = _states_of(states)
        try:
            _set(states)
            yield
        finally:
            _set(present)


@contextlib.contextmanager
def sparing_checkpoints(modules: list[Any]) -> Iterator[None]:
    """What this block does to the modules is hidden from the checkpoints that exist already."""
    with _LOCK:
        before = _states_of(modules)
        try:
            yield
        finally:
            after = _states_of(modules)
            if changed := {module: state for module, state in before.items() if state != after[module]}:
                internals.wrap_recomputations(_back_in(changed))
