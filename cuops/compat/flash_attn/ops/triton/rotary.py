"""The function beneath FlashAttention's rotary embedding."""

from __future__ import annotations

from cuops._arrays import Array
from cuops.compat.flash_attn._rotation import Turn, positions_of, turn_in_place

__all__ = ["apply_rotary"]


def apply_rotary(
    x: Array,
    cos: Array,
    sin: Array,
    seqlen_offsets: Array | int = 0,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Array:
    """`FusedRotary` on `[B, S, H, D]`, or with `cu_seqlens` on `[T, H, D]`, by tables `[positions, rotary_dim / 2]`.

    Each sequence's positions count from `seqlen_offsets`, a number or `[B]`. `conjugate` rotates backwards.
    """
    if len(x.shape) != (4 if cu_seqlens is None else 3):
        raise ValueError(f"x has shape {list(x.shape)}, but needs [B, S, H, D], or with cu_seqlens [T, H, D]")
    turn = Turn(cos, sin, positions_of(x, seqlen_offsets, cu_seqlens), interleaved, conjugate)
    return turn_in_place(x, [turn]) if inplace else turn.rotated(x)
