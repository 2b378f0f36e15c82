"""Runs `FusedRotary` with FlashAttention's offsets and tables."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cuops._arrays import Array, is_tensor
from cuops._ops.attention.problem import LIMIT
from cuops._ops.attention.slots import PagedSlots
from cuops._ops.rotary.fused import FusedRotary
from cuops.compat._arrays import after_zero, count, detached, lengths_of, with_plain_rows
from cuops.compat._attention import _without_gradient
from cuops.compat._shared import _op


def positions_of(x: Array, seqlen_offsets: Any, cu_seqlens: Array | None = None) -> Array:
    """`[B, S]` or `[1, S]` for an `x` of `[B, S, ...]`, and with `cu_seqlens`, `[T]`."""
    starts = int(seqlen_offsets) if isinstance(seqlen_offsets, np.integer) else seqlen_offsets
    lengths = None if cu_seqlens is None else lengths_of("cu_seqlens", cu_seqlens)
    batch = x.shape[0] if lengths is None else lengths.shape[0]
    if not isinstance(starts, int):
        if not hasattr(starts, "shape"):
            raise TypeError(f"seqlen_offsets is a {type(starts).__name__}, but needs to be an int or an array")
        if tuple(starts.shape) not in ((), (1,), (batch,), (batch, 1)):
            raise ValueError(f"seqlen_offsets has shape {list(starts.shape)}, but needs [{batch}]")
        starts = starts.reshape((-1,) if cu_seqlens is not None else (-1, 1)) if len(starts.shape) else starts
    if cu_seqlens is None:
        return count(x, x.shape[1], starts)[None] if isinstance(starts, int) else count(x, x.shape[1])[None] + starts

    ends: Array = lengths
    # A negative offset becomes a length of -1, which is reported.
    if not isinstance(starts, int):
        ends = (ends + starts) | (starts >> 31)
    elif starts:
        ends = ends + starts if starts > 0 else ends * 0 - 1
    # `PagedSlots` gives the positions. Its slots are not used, so any table of one long page per sequence will do.
    # The offsets need not start at 0, so one more sequence takes the rows before them.
    pages, offsets = cu_seqlens[:, None], after_zero(cu_seqlens)
    return _op(PagedSlots)(pages, after_zero(ends), offsets, page_size=LIMIT, token_num=x.shape[0])[0]


class Turn(NamedTuple):
    """A rotation of some heads of an array."""

    cos: Array
    sin: Array
    positions: Array
    interleaved: bool
    conjugate: bool = False
    parts: tuple[int | slice, ...] = ()
    """One or two indices into the third axis, each of which gives `[B, S, H, D]`. Without any, the whole array."""

    def rotated(self, heads: Array) -> Array:
        """Rotates all of `heads` into a new array."""
        return self._run([with_plain_rows(heads)], inplace=False)

    def apply_to(self, array: Array) -> None:
        """Rotates the parts in place, with one launch."""
        rows = with_plain_rows(array)
        self._run([rows[:, :, part] for part in self.parts] or [rows], inplace=True)
        if rows is not array:
            array[...] = rows

    def _run(self, heads: list[Array], inplace: bool) -> Array:
        query, key = (*heads, None)[:2]
        op = _op(FusedRotary, head_size=heads[0].shape[-1], is_neox=not self.interleaved, inverse=bool(self.conjugate))
        table = with_plain_rows(detached(self.cos)), with_plain_rows(detached(self.sin))  # they get no gradient
        return _without_gradient(op, query, key, self.positions, table, inplace=inplace)[0]


def turn_in_place(array: Array, turns: Sequence[Turn]) -> Array:
    """Returns the array, or if it requires a gradient, an alias whose history has the rotation."""
    if is_tensor(array) and array.requires_grad:
        from cuops.compat.flash_attn._rotation_gradient import turn_recorded

        return turn_recorded(array, turns)
    for turn in turns:
        turn.apply_to(array)
    return array
