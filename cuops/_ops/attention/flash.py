"""Handles the inputs in which FlashAttention differs from the ops, for `cuops.compat`."""

from __future__ import annotations

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.arguments import MAX_HEAD_SIZE, check_rows
from cuops._ops.fp8.formats import FP8


def refuse_unsupported(*arrays: Layout, most_elements: int = MAX_HEAD_SIZE, may_be_fp8: bool = False) -> None:
    """Raises `NotImplementedError` for arrays `[..., H, D]` that FlashAttention takes, and no kernel here does.

    An array of another form is left to the op's own checks.
    """
    for array in arrays:
        if array.dtype.startswith("float8") and not (may_be_fp8 and array.dtype == FP8):
            raise NotImplementedError(
                f"{array.name} is {array.dtype}, but cuops has FP8 only as {FP8} in a paged cache, never for a query"
            )
        if array.ndim >= 3 and 0 not in array.shape[-2:]:
            with checks.as_not_implemented():
                check_rows(array, most_elements)


def scale_from_descale(name: str, descale: Layout | float | None, cache: Layout) -> Layout | float | None:
    """Converts a descale `[B, Hk]` to the op's scale. It is ignored unless the cache is FP8."""
    if cache.itemsize != 1:
        return None
    if not isinstance(descale, Layout) or descale.ndim != 2:
        return descale
    if descale.shape[0] > 1 and descale.strides[0] != 0:
        raise NotImplementedError(f"{name} has a row for each sequence, but cuops takes one for all: use `expand`")
    return descale.select(0) if descale.shape[0] else None
