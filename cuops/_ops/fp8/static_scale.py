"""Quantisation to FP8 by a scale that the caller gives. The counterpart of static_scale.cuh."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._ops.fp8.quant_reference import encode_fp8
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields

SMALLEST_SCALE = 2.0**-126


def scale_rule(name: str) -> IndexRule:
    return IndexRule(name, "entry", "a scale needs to be finite, and not zero or subnormal", holds_floats=True)


def static_scale_fields(scale: Layout | float, rule: IndexRule) -> Fields:
    """A `StaticScale`."""
    in_memory, by_value = (scale, 1.0) if isinstance(scale, Layout) else (Layout.null("float32"), scale)
    return {"in_memory": in_memory.elements(), "by_value": by_value, "bad_scale": rule}


def check_scale_values(rule: IndexRule, scale: NDArray[np.float32]) -> None:
    rule.enforce(scale.view(np.uint32), ~(np.isfinite(scale) & (abs(scale) >= SMALLEST_SCALE)))


def quantize(heads: NDArray[Any], scale: NDArray[np.float32] | float) -> NDArray[np.uint8]:
    """`[..., H, D]` by one scale, or by one for each head."""
    return encode_fp8(heads.astype(np.float32) / np.asarray(scale, np.float32).reshape(-1, 1))
