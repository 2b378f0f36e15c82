"""FlashInfer's rotary embedding and merges, from `flashinfer.rope` and `flashinfer.cascade`.

An LSE is `[T, H]`, to base 2, in float32, float16 or bfloat16. A new one is float32.
"""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.merge.states import MergeStack, MergeStates
from cuops._ops.rotary.fused import FusedRotary
from cuops.compat._shared import _op

__all__ = [
    "apply_rope_with_cos_sin_cache",
    "apply_rope_with_cos_sin_cache_inplace",
    "merge_state",
    "merge_state_in_place",
    "merge_states",
]


def apply_rope_with_cos_sin_cache(
    positions: Array, query: Array, key: Array, head_size: int, cos_sin_cache: Array, is_neox: bool = True
) -> tuple[Array, Array]:
    """`FusedRotary` into new arrays."""
    return _op(FusedRotary, head_size=head_size, is_neox=is_neox)(query, key, positions, cos_sin_cache, inplace=False)


def apply_rope_with_cos_sin_cache_inplace(
    positions: Array, query: Array, key: Array, head_size: int, cos_sin_cache: Array, is_neox: bool = True
) -> None:
    """`FusedRotary` in place."""
    _op(FusedRotary, head_size=head_size, is_neox=is_neox)(query, key, positions, cos_sin_cache)


def merge_state(v_a: Array, s_a: Array, v_b: Array, s_b: Array) -> tuple[Array, Array]:
    """`MergeStates` into new arrays."""
    return _op(MergeStates, lse_layout="TH", lse_base="2", _any_lse_dtype=True)(v_a, s_a, v_b, s_b)


def merge_state_in_place(v: Array, s: Array, v_other: Array, s_other: Array, mask: Array | None = None) -> None:
    """`MergeStates` into `v` and `s`. A token whose entry of the bool `mask` `[T]` is False stays as it is."""
    merge = _op(MergeStates, lse_layout="TH", lse_base="2", _any_lse_dtype=True)
    merge._run((v, s, v_other, s_other, v, s, mask, None, None))


def merge_states(v: Array, s: Array) -> tuple[Array, Array]:
    """`MergeStates.many` of values `[T, sides, H, D]` and LSEs `[T, sides, H]`."""
    merge = _op(MergeStack, lse_layout="TH", lse_base="2", _any_lse_dtype=True, _by_token=True)
    value, lse = merge._run((v, s, None, None))
    return value, lse
