"""vLLM's attention, and the merge of its results."""

from __future__ import annotations

from typing import Any

from cuops._arrays import Array
from cuops._ops.attention.packed import Attention
from cuops._ops.merge.states import MergeStates
from cuops.compat._attention import _chance, _flash_op, _rules
from cuops.compat._shared import _op, _refuse, _require
from cuops.compat.flash_attn._calls import _attend, _over_latent_pages, _over_pages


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
