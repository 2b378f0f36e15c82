"""The offsets of a packed batch. The counterpart of offsets.cuh."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._runtime.faults import IndexRule


def checked_offsets(offsets: NDArray[Any], limit: int, rule: IndexRule, any_start: bool = False) -> NDArray[np.int64]:
    offsets = offsets.astype(np.int64)
    starts_badly = offsets[0] < 0 if any_start else offsets[0] != 0
    rule.enforce(offsets, np.append(starts_badly, offsets[1:] < offsets[:-1]) | (offsets > limit))
    return offsets
