"""vLLM's kernels, from `vllm._custom_ops`, `vllm.vllm_flash_attn` and `vllm.models.deepseek_v4.common.ops`."""

from __future__ import annotations

from typing import Any

from cuops._arrays import Array
from cuops._ops.attention.latent.append import LatentAppend
from cuops._ops.attention.packed import Attention
from cuops._ops.cache.append import CacheAppend
from cuops._ops.cache.norm_rotary import NormRotary
from cuops._ops.fp8.inverse_rope_by_group import InverseRopeByGroup
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.rms_norm import RmsNorm
from cuops._ops.merge.states import MergeStates
from cuops._ops.rotary.fused import FusedRotary
from cuops.compat._attention import _chance, _flash_op, _rules
from cuops.compat._shared import _op, _refuse, _require
from cuops.compat._vllm_index_cache import cp_gather_indexer_k_quant_cache, indexer_k_quant_and_cache
from cuops.compat._vllm_top_k import persistent_topk, top_k_per_row_decode, top_k_per_row_prefill
from cuops.compat.flash_attn._calls import _attend, _over_latent_pages, _over_pages

__all__ = [
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "flash_attn_varlen_func",
    "fused_add_rms_norm",
    "fused_inv_rope_fp8_quant",
    "fused_qk_norm_rope",
    "indexer_k_quant_and_cache",
    "merge_attn_states",
    "persistent_topk",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
]

_MLA_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla")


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


def rms_norm(out: Array, input: Array, weight: Array | None, epsilon: float) -> None:
    """`RmsNorm` into `out`. A `weight` of two axes has a row for each entry of the first axis of `input`."""
    _require(out=out)
    norm = _op(RmsNorm, eps=epsilon)
    if hasattr(input, "stride") and not input.is_contiguous() and input.stride(-1) != 1:
        input = input.contiguous()  # as vLLM does
    if len(getattr(weight, "shape", ())) == 2:
        _norm_each(norm, out, input, weight)
    else:
        norm(input, weight, out=out)


def _norm_each(norm: RmsNorm, out: Array, input: Array, weights: Array) -> None:
    layers = weights.shape[0]
    for name, array in (("input", input), ("out", out)):
        if len(array.shape) < 2 or array.shape[0] != layers:
            raise ValueError(f"{name} has shape {list(array.shape)}, but needs [{layers}, ..., N], like weight")
    for layer in range(layers):
        norm(input[layer], weights[layer], out=out[layer])


def fused_add_rms_norm(input: Array, residual: Array, weight: Array | None, epsilon: float) -> None:
    """`RmsNorm` in place: `residual` becomes the sum of the two, and `input` the norm of that."""
    _require(residual=residual)
    _op(RmsNorm, eps=epsilon)(input, weight, residual=residual, out=input)


def silu_and_mul(out: Array, x: Array) -> None:
    """`GatedActivation` of the two halves of `x`, into `out`."""
    _require(out=out)
    _op(GatedActivation)(x, out=out)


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


def merge_attn_states(
    output: Array,
    prefix_output: Array,
    prefix_lse: Array,
    suffix_output: Array,
    suffix_lse: Array,
    output_lse: Array | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Array | None = None,
) -> None:
    """`MergeStates` into `output` and, if given, `output_lse`. An LSE is `[H, T]`, to base e.

    Tokens from `prefill_tokens_with_context` on get the suffix alone. With `output_scale`, a float32 array of one
    element, `output` is FP8 and gets the result divided by it.
    """
    _require(output=output)
    sides = (prefix_output, prefix_lse, suffix_output, suffix_lse)
    merge = _op(MergeStates, lse_layout="HT", lse_base="e", _any_lse_dtype=True)
    merge._run((*sides, output, output_lse, None, prefill_tokens_with_context, output_scale))


def reshape_and_cache_flash(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str,
    k_scale: Array,
    v_scale: Array,
) -> None:
    """`CacheAppend`. The scales count only if `kv_cache_dtype` is "fp8" or "fp8_e4m3"."""
    if kv_cache_dtype in ("auto", "float16", "bfloat16"):
        return _op(CacheAppend, _unquantized=True)(key, value, key_cache, value_cache, slot_mapping)
    if kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        raise NotImplementedError(f"kv_cache_dtype is {kv_cache_dtype!r}, but cuops has only 'auto' and 'fp8_e4m3'")
    _op(CacheAppend)(key, value, key_cache, value_cache, slot_mapping, k_scale=k_scale, v_scale=v_scale)


def concat_and_cache_mla(
    kv_c: Array,
    k_pe: Array,
    kv_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str,
    scale: Array,
    skip_scale: bool = False,
) -> None:
    """`LatentAppend` of the pair. `scale` counts only for "fp8" and "fp8_e4m3", and not with `skip_scale`.

    With "fp8_ds_mla" and an empty `k_pe`, a row of 656 bytes ends with zeros, and one of 528 with its scales.
    """
    if kv_cache_dtype not in _MLA_CACHE_DTYPES:
        raise NotImplementedError(
            f"kv_cache_dtype is {kv_cache_dtype!r}, but cuops has only {', '.join(_MLA_CACHE_DTYPES)}"
        )
    is_scaled = kv_cache_dtype in ("fp8", "fp8_e4m3") and not skip_scale
    _op(LatentAppend, _kv_cache_dtype=kv_cache_dtype)._run(
        (kv_c, k_pe, kv_cache, slot_mapping, scale if is_scaled else None)
    )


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


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    max_seqlen_q: int,
    cu_seqlens_q: Array,
    max_seqlen_k: int,
    cu_seqlens_k: Array | None = None,
    seqused_k: Array | None = None,
    q_v: Array | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: list[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
    return_softmax_lse: bool = False,
    out: Array | None = None,
    scheduler_metadata: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    num_splits: int = 0,
    output_scale: Array | None = None,
    fa_version: int = 2,
    s_aux: Array | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Array | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Any = None,
    aux_tensor_leading_dims: Any = None,
    dynamic_causal: Array | None = None,
    gather_kv_indices: Array | None = None,
    gather_kv_valid_length: Array | None = None,
) -> Any:
    """`PagedAttention` with `block_table` and `seqused_k`, or `Attention` with `cu_seqlens_k`. The LSE is `[H, T]`.

    `fa_version` decides the LSE of a row without keys: +inf for 2, and -inf for 3 and 4. `num_splits=1`, which
    vLLM passes for batch invariance, gives that. The descales count only for an FP8 cache.

    With `q_v` it is `LatentAttention`, which has pages, one key head, and no window, softcap or sinks. Its LSE is
    `[T, H]` if `fa_version` is 4.
    """
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version!r}, but needs to be 2, 3 or 4")
    if cp_world_size != 1:
        raise NotImplementedError(f"cp_world_size is {cp_world_size}, but cuops has no interleaved context parallelism")
    _refuse(
        dropout_p=_chance(dropout_p) or None,
        output_scale=output_scale,
        cp_tot_seqused_k=cp_tot_seqused_k,
        mask_mod=mask_mod,
        block_sparse_tensors=block_sparse_tensors,
        aux_tensors=aux_tensors,
        dynamic_causal=dynamic_causal,
        gather_kv_indices=gather_kv_indices,
        gather_kv_valid_length=gather_kv_valid_length,
    )
    if seqused_k is None and (cu_seqlens_k is None or block_table is not None):
        raise ValueError("the keys need either cu_seqlens_k, or both seqused_k and block_table")
    if seqused_k is not None and (cu_seqlens_k is not None or block_table is None):
        raise NotImplementedError("seqused_k is given, but cuops has it only with block_table and without cu_seqlens_k")
    rules = _rules(fa_version, q, softmax_scale, causal, window_size, softcap)  # its scale leaves q_v out, as in vLLM
    pages, with_lse, invariant = (block_table, seqused_k, cu_seqlens_q), return_softmax_lse, num_splits == 1
    if q_v is not None:
        _refuse(s_aux=s_aux, cu_seqlens_k=cu_seqlens_k, alibi_slopes=alibi_slopes)
        result = _over_latent_pages(rules, q_v, q, k, v, pages, max_seqlen_q, with_lse, out=out, invariant=invariant)
    elif block_table is None:
        op = _flash_op(Attention, *rules, batch_invariant=invariant)
        result = _attend(op, q, k, v, cu_seqlens_q, cu_seqlens_k, s_aux, out, with_lse, alibi_slopes, None)
    else:
        options: Any = {"slopes": alibi_slopes, "descales": (k_descale, v_descale), "sinks": s_aux, "out": out}
        result = _over_pages(rules, q, k, v, *pages, max_seqlen_q, with_lse, invariant=invariant, **options)
    return result if with_lse else result[0]
