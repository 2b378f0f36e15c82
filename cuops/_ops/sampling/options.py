"""The sampler's options, each a number for all rows or an array with one for each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields, indices

_LARGEST = {"temperature": 3.4e38, "top_k": 2**63 - 1, "top_p": 1.0, "min_p": 1.0}
_RANGES = {
    "temperature": "finite and at least 0",
    "top_k": "at least 0",
    "top_p": "from 0 to 1",
    "min_p": "from 0 to 1",
}
_RULES = {name: IndexRule(name, "row", f"needs to be {needed}", name != "top_k") for name, needed in _RANGES.items()}


class Options(NamedTuple):
    """Each is a number or a `Layout`, and for the reference a number or a NumPy array."""

    temperature: Any
    top_k: Any
    top_p: Any
    min_p: Any

    def check(self, rows: int) -> None:
        """Checks the values of numbers, and the dtypes and shapes of arrays."""
        for name, option in zip(self._fields, self, strict=True):
            if isinstance(option, Layout):
                checks.dtype(option, checks.INTEGERS if name == "top_k" else ("float32",))
                checks.shape(option, rows)
            elif not 0 <= option <= _LARGEST[name]:
                raise ValueError(f"{name} is {option}, but needs to be {_RANGES[name]}")

    def by_row(self, rows: int) -> list[NDArray[Any]]:
        """Each option as an array `[B]`, for the reference. Raises for a value out of range."""
        arrays = []
        for name, option in zip(self._fields, self, strict=True):
            values = np.broadcast_to(np.asarray(option, np.int64 if name == "top_k" else np.float32), rows)
            shown = values if name == "top_k" else values.view(np.uint32)
            _RULES[name].enforce(shown, ~((values >= 0) & (values <= _LARGEST[name])))
            arrays.append(values)
        return arrays

    def fields(self) -> Fields:
        """The `Options` struct."""
        return {name: _option_fields(name, option) for name, option in zip(self._fields, self, strict=True)}


def _option_fields(name: str, option: Layout | float) -> Fields:
    dtype, unused = ("int64", 0) if name == "top_k" else ("float32", 0.0)
    array, number = (option, unused) if isinstance(option, Layout) else (Layout.null(dtype), option)
    return {"by_row": indices(array) if name == "top_k" else array.elements(), "for_all": number, "bad": _RULES[name]}
