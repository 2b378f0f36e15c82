"""FlashAttention's rotary embedding."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._core import read
from cuops._core.intake import layout_of
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT
from cuops._ops.attention.slots import PagedSlots
from cuops._ops.rotary.fused import FusedRotary
from cuops.compat._attention import _without_gradient
from cuops.compat._shared import _op
from cuops.compat.flash_attn._arrays import count

__all__ = ["apply_rotary_emb", "apply_rotary_emb_func"]


def apply_rotary_emb(
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Array | int = 0,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
) -> Array:
    """`FusedRotary` on `[B, S, H, D]`, or with `cu_seqlens` on `[T, H, D]`, by tables `[positions, rotary_dim / 2]`.

    Each sequence's positions count from `seqlen_offsets`, a number or `[B]`.
    """
    if len(x.shape) != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {list(x.shape)}, but needs [B, S, H, D], or with cu_seqlens [T, H, D]")
    if cu_seqlens is None:
        offsets = seqlen_offsets if isinstance(seqlen_offsets, int) else seqlen_offsets.reshape((-1, 1))
        positions = count(x, x.shape[1])[None] + offsets
    else:
        # As if each sequence ended a cache of one long page. Any index will do for that page.
        pages, ends = cu_seqlens[:-1, None], cu_seqlens[1:] - cu_seqlens[:-1] + seqlen_offsets
        ends = ends | (seqlen_offsets >> 31)  # a negative offset becomes a length of -1, which is reported
        positions, _ = _op(PagedSlots)(pages, ends, cu_seqlens, page_size=LIMIT, token_num=x.shape[0])
    rotary = _op(FusedRotary, head_size=x.shape[-1], is_neox=not interleaved)
    try:
        return _without_gradient(rotary, x, None, positions, (cos, sin), inplace=inplace)[0]
    except ValueError:
        with checks.as_not_implemented():
            checks.contiguous_rows(layout_of(read("x"), x))  # FlashAttention takes any strides
        raise


apply_rotary_emb_func = apply_rotary_emb
