"""FlashAttention's functions. `num_splits` and the longest lengths change no result."""

from __future__ import annotations

import numbers
from typing import Any

from cuops._arrays import Array
from cuops._ops.attention.kvcache import AppendToCache, AttentionOverCache
from cuops._ops.attention.packed import Attention
from cuops._ops.attention.paged import PagedAttention
from cuops.compat._attention import _flash_op, _hint, _refuse_dropout_and_alibi, _window, _without_gradient


def _with_probabilities(result: Any, return_attn_probs: bool) -> Any:
    """Without dropout, FlashAttention gives an empty array for them."""
    return (*result, result[0].reshape((-1,))[:0]) if return_attn_probs else result


def _unpacked(name: str, array: Array, count: int, ndim: int) -> list[Array]:
    if len(array.shape) != ndim or array.shape[-3] != count:
        needed = f"[{'B, S' if ndim == 5 else 'T'}, {count}, H, D]"
        raise ValueError(f"{name} has shape {list(array.shape)}, but needs {needed}")
    if getattr(array, "requires_grad", False):  # the gradient of each index would be a whole array of its own
        return list(array.unbind(-3))
    return [array[..., i, :, :] for i in range(count)]


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`Attention` on `[B, S, H, D]`. With `return_attn_probs`, also the LSE `[B, H, S]` and an empty array."""
    _refuse_dropout_and_alibi(dropout_p, alibi_slopes)
    op = _flash_op(
        Attention, 2, softmax_scale, causal, _window(window_size), softcap, deterministic=bool(deterministic)
    )
    return _with_probabilities(_without_gradient(op, q, k, v, return_lse=return_attn_probs), return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[B, S, 3, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 3, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_kvpacked_func(
    q: Array,
    kv: Array,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with keys and values `[B, S, 2, Hk, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 2, 5)
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Array | None = None,
) -> Any:
    """`Attention` on `[T, H, D]`, or with `block_table`, `PagedAttention`. The LSE is `[H, T]`."""
    _refuse_dropout_and_alibi(dropout_p, alibi_slopes)
    settings = softmax_scale, causal, _window(window_size), softcap
    if block_table is None:
        op = _flash_op(Attention, 2, *settings, deterministic=bool(deterministic))
        result = _without_gradient(op, q, k, v, cu_seqlens_q, cu_seqlens_k, return_lse=return_attn_probs)
    else:
        if not hasattr(cu_seqlens_k, "shape"):
            raise TypeError(
                f"cu_seqlens_k is a {type(cu_seqlens_k).__name__}, but with block_table needs to be an array"
            )
        pages = k, v, block_table, cu_seqlens_k[1:] - cu_seqlens_k[:-1]
        paged, hint = _flash_op(PagedAttention, 2, *settings), _hint(max_seqlen_q)
        result = _without_gradient(paged, q, *pages, cu_seqlens_q, max_query_len=hint, return_lse=return_attn_probs)
    return _with_probabilities(result, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Array,
    cu_seqlens: Array,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` on `[T, 3, H, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    q, k, v = _unpacked("qkv", qkv, 3, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


def flash_attn_varlen_kvpacked_func(
    q: Array,
    kv: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with keys and values `[T, 2, Hk, D]`."""
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    k, v = _unpacked("kv", kv, 2, 4)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Array | int | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    block_table: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Array | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Stores `k` and `v` `[B, Sn, Hk, D]` after each sequence's `cache_seqlens` keys, and attends to them all.

    The caches are `[B, slots, Hk, D]`, or pages of any size. With `rotary_cos` and `rotary_sin`, the new keys and the
    queries are rotated by their places in the cache, and `q` and `k` stay as they are. The LSE is `[B, H, S]`.
    """
    _refuse_dropout_and_alibi(0.0, alibi_slopes)
    settings = softmax_scale, causal, _window(window_size), softcap
    _needs("k", k, v=v, cache_seqlens=cache_seqlens)
    _needs("v", v, k=k)
    _needs("rotary_cos", rotary_cos, rotary_sin=rotary_sin, k=k)
    _needs("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    lengths = (None, cache_seqlens) if isinstance(cache_seqlens, numbers.Integral) else (cache_seqlens, None)
    sequences = *lengths, cache_batch_idx, cache_leftpad, block_table
    if k is not None:
        append = _flash_op(AppendToCache, 2, *settings, interleaved=rotary_interleaved)
        rotated = append._run((q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, *sequences))
        q = q if rotary_cos is None else rotated[0]
    attend, added = _flash_op(AttentionOverCache, 2, *settings), 0 if k is None else k.shape[1]
    return attend._attend(q, k_cache, v_cache, added, *sequences, None, None, return_softmax_lse)


def _needs(name: str, value: object, **others: object) -> None:
    for other, given in others.items() if value is not None else ():
        if given is None:
            raise ValueError(f"{name} is given, but needs {other} as well")
