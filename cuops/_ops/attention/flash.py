"""FlashAttention's inputs where they differ from those of the ops, for `cuops.compat`."""

from __future__ import annotations

from cuops._arrays import Layout


def refuse_fp8(query: Layout) -> None:
    if query.dtype.startswith("float8"):
        raise NotImplementedError("q is FP8, but cuops never rounds a query to FP8: pass float16 or bfloat16")


def scale_from_descale(name: str, descale: Layout | float | None, cache: Layout) -> Layout | float | None:
    """A descale is `[B, Hk]`, and counts only for an FP8 cache."""
    if cache.itemsize != 1:
        return None
    if not isinstance(descale, Layout) or descale.ndim != 2:
        return descale
    if descale.shape[0] > 1 and descale.strides[0] != 0:
        raise NotImplementedError(f"{name} has a row for each sequence, but cuops takes one for all: use `expand`")
    return descale.select(0) if descale.shape[0] else None
