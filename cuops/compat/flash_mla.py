"""FlashMLA's interface, as in `vllm.third_party.flashmla`. Any number of heads and any page size will do.

The LSE is to base e and leaves the sink out. That of a row without keys is +inf.
"""

from __future__ import annotations

from typing import Any

from cuops._arrays import Array
from cuops._ops.attention.latent.flash import MlaDense, MlaSparseDecode, MlaSparsePrefill
from cuops.compat._attention import _last_length, _latent_op

__all__ = ["FlashMLASchedMeta", "flash_mla_sparse_fwd", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """Holds nothing, since the kernels divide the work themselves. It serves calls of any shapes and lengths."""

    have_initialized = False
    config = tile_scheduler_metadata = num_splits = None


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """The arguments are ignored, as they are upstream."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Array,
    k_cache: Array,
    block_table: Array | None,
    cache_seqlens: Array | None,
    head_dim_v: int,
    tile_scheduler_metadata: Any,
    num_splits: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Array | None = None,
    attn_sink: Array | None = None,
    extra_k_cache: Array | None = None,
    extra_indices_in_kvcache: Array | None = None,
    topk_length: Array | None = None,
    extra_topk_length: Array | None = None,
    out: Array | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Array, Array]:
    """`LatentAttention`, or with `indices` `[B, S, topk]`, `SparseAttention`.

    `q` is `[B, S, H, D]` and a cache `[pages, page_size, 1, row]`, whose shape and dtype name its format. Returns
    `[B, S, H, head_dim_v]` and the LSE `[B, H, S]`.
    """
    scale = _last_length(q) ** -0.5 if softmax_scale is None else softmax_scale
    sparse = (indices, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length, attn_sink)
    if indices is not None:
        if causal:
            raise ValueError("causal is True, but with indices it needs to be False: they name a query's keys")
        op = _latent_op(MlaSparseDecode, head_dim_v, scale=scale, batch_invariant=enable_batch_invariant)
        new = op._run((q, k_cache, *sparse, out))
    elif any(array is not None for array in sparse):
        raise ValueError("attn_sink, topk_length and the extra cache are for sparse attention, and need indices")
    else:
        dense = _latent_op(MlaDense, head_dim_v, scale=scale, causal=causal, batch_invariant=enable_batch_invariant)
        new = dense._run((q, k_cache, block_table, cache_seqlens, out))
    return new[0] if out is None else out, new[-1]


def flash_mla_sparse_fwd(
    q: Array,
    kv: Array,
    indices: Array,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Array | None = None,
    topk_length: Array | None = None,
    out: Array | None = None,
) -> tuple[Array, Array, Array]:
    """`SparseAttention` of `q` `[T, H, D]` over `kv` `[rows, 1, D]`, by `indices` `[T, 1, topk]`.

    An index past the last row is skipped. Returns `[T, H, d_v]`, and each row's largest logit and LSE, `[T, H]`.
    """
    new = _latent_op(MlaSparsePrefill, d_v, scale=sm_scale)._run((q, kv, indices, topk_length, attn_sink, out))
    return new[0] if out is None else out, new[-1][0], new[-1][1]
