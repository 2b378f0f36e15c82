"""vLLM's rotary embeddings, alone and fused with a norm or a quantisation."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.cache.norm_rotary import NormRotary
from cuops._ops.fp8.inverse_rope_by_group import InverseRopeByGroup
from cuops._ops.rotary.fused import FusedRotary
from cuops.compat._shared import _op


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """`FusedRotary` in place."""
    rotary = _op(FusedRotary, head_size=head_size, is_neox=is_neox, rotary_offset=rope_dim_offset, inverse=inverse)
    rotary(query, key, positions, cos_sin_cache)


def fused_qk_norm_rope(
    qkv: Array,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_dim: int,
    eps: float,
    q_weight: Array,
    k_weight: Array,
    cos_sin_cache: Array,
    is_neox: bool,
    position_ids: Array,
    forced_token_heads_per_warp: int = -1,
) -> None:
    """The norm and rotation of `RotaryAppend`, in place on the query and key heads of `qkv` `[T, heads * head_dim]`.

    The result is rounded once. `forced_token_heads_per_warp` tunes vLLM's kernel, and is ignored.
    """
    op = _op(
        NormRotary,
        num_heads_q=num_heads_q,
        num_heads_k=num_heads_k,
        num_heads_v=num_heads_v,
        head_dim=head_dim,
        eps=eps,
        is_neox=is_neox,
    )
    op._run((qkv, q_weight, k_weight, position_ids, cos_sin_cache))


def fused_inv_rope_fp8_quant(
    o: Array,
    positions: Array,
    cos_sin_cache: Array,
    n_groups: int,
    heads_per_group: int,
    nope_dim: int = 448,
    rope_dim: int = 64,
    quant_group_size: int = 128,
    tma_aligned_scales: bool = False,
    quantize: bool = True,
) -> tuple[Array, Array]:
    """`InverseRopeQuant` with vLLM's strides: values `[T, G, R]` and scales `[T, G, R/128]`, each group in one piece.

    With `tma_aligned_scales`, the scales are int32 of four exponent bytes each. Without `quantize`, the values have the
    dtype of `o`, and the scales are empty.
    """
    if quantize and quant_group_size != 128:
        raise NotImplementedError(f"quant_group_size is {quant_group_size}, but cuops has only 128")
    op = _op(
        InverseRopeByGroup,
        n_groups=n_groups,
        heads_per_group=heads_per_group,
        nope_dim=nope_dim,
        rope_dim=rope_dim,
        tma_aligned_scales=tma_aligned_scales,
        quantize=quantize,
    )
    values, scales = op._run((o, positions, cos_sin_cache))
    return values, scales
