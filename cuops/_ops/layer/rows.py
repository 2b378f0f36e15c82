"""Arrays of any leading axes, which the ops of this family take row by row."""

from __future__ import annotations

import math

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._runtime.fields import Fields


def as_rows(array: Layout) -> Layout:
    """Checks a call's first array. A single row gains a leading axis."""
    checks.dtype(array, checks.FLOATS_TO_32_BITS)
    if array.ndim == 0:
        raise checks.wrong_shape(array, "at least one axis")
    checks.token_count(array, math.prod(array.shape[:-1]))
    rows = checks.contiguous_rows(array)
    return rows if rows.ndim > 1 else rows.broadcast(0)


def rows_like(array: Layout, first: Layout, shape: tuple[int, ...]) -> Layout:
    """Checks a further array."""
    checks.same_dtype(array, first)
    checks.shape(array, *shape)
    return as_rows(array)


def as_weight(weight: Layout, x: Layout) -> Layout:
    """Checks a factor for each column."""
    checks.dtype(weight, checks.FLOATS_TO_32_BITS)
    checks.shape(weight, x.shape[-1])
    return checks.contiguous_rows(weight)


def row_fields(rows: Layout) -> Fields:
    """What a kernel needs to find a row by its flat number."""
    return {"axes": {"length": rows.shape[:-1]}, "rows": math.prod(rows.shape[:-1])}
