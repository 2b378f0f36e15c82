"""Reports bad index values. The host raises at once, and a GPU writes a record that is read later."""

from __future__ import annotations

import ctypes
import os
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

RECORD_BYTES = 16

_RULES: list[IndexRule] = []
_RECORDS: list[FaultRecord] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_RECORDS.clear)  # a child shares their memory, but the faults are its parent's


@dataclass
class IndexRule:
    """What the values of an index argument have to satisfy. Define rules once, at module level."""

    argument: str
    unit: str
    requirement: str
    holds_floats: bool = False
    """Whether a reported value is the bits of a float32."""
    number: int = field(init=False)

    def __post_init__(self) -> None:
        _RULES.append(self)
        self.number = len(_RULES)  # from 1: 0 is an empty record

    def error(self, index: int, value: int) -> IndexError:
        shown = np.uint32(value).view(np.float32) if self.holds_floats else value
        return IndexError(f"{self.argument} holds {shown!s} at {self.unit} {index}, but {self.requirement}")

    def enforce(self, values: NDArray[Any], bad: NDArray[np.bool_]) -> None:
        """Raises for the first of `values` that is `bad`."""
        if bad.any():
            index = int(bad.argmax())
            raise self.error(index, int(values.flat[index]))


class FaultRecord:
    """Host memory that a GPU's kernels write to, so that reading it never waits. It holds the latest fault."""

    def __init__(self, host_address: int, device_address: int) -> None:
        self.device_address = device_address
        # The rule in the low half of word 0 and the index in its high half; the value in word 1.
        self.words = memoryview((ctypes.c_char * RECORD_BYTES).from_address(host_address)).cast("B").cast("q")
        self.words[0] = 0
        self._warned = False
        self._lock = threading.Lock()
        _RECORDS.append(self)

    def _error(self) -> IndexError | None:
        index, rule = divmod(self.words[0], 2**32)
        return _RULES[rule - 1].error(index, self.words[1]) if rule else None

    def take(self) -> IndexError | None:
        with self._lock:
            error = self._error()
            if error:
                self.words[0], self._warned = 0, False
        return error

    def warn_once(self) -> None:
        with self._lock:
            error = None if self._warned else self._error()
            self._warned = self._warned or error is not None
        if error:
            _warn_unread(error)


def _warn_unread(error: IndexError) -> None:
    message = f"an earlier cuops call skipped a bad index: {error}. cuops.synchronize() raises this as an IndexError"
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def check_faults() -> None:
    """Raises `IndexError`, once, if a kernel that has already run met a bad index. Does not wait for the GPU."""
    for record in _RECORDS:
        if error := record.take():
            raise error


def warn_of_all_unread() -> None:
    for record in _RECORDS:
        if error := record.take():
            _warn_unread(error)
