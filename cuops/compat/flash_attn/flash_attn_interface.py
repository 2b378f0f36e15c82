"""FlashAttention's functions. `num_splits` and the longest lengths change no result."""

from __future__ import annotations

import functools
from typing import Any

from cuops._arrays import Array
from cuops.compat._arrays import with_plain_rows
from cuops.compat._attention import _rules
from cuops.compat.flash_attn import _passes
from cuops.compat.flash_attn._calls import _forward_only, _over_cache

_flash_attn_forward = _wrapped_flash_attn_forward = _passes._flash_attn_forward
_flash_attn_backward = _wrapped_flash_attn_backward = _passes._flash_attn_backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _passes._flash_attn_varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _passes._flash_attn_varlen_backward


def maybe_contiguous(x: Array | None) -> Array | None:
    """The array itself, or a copy if its last axis is not contiguous."""
    return None if x is None else with_plain_rows(x)


def _as_asked(out: Array, lse: Array | None, matrix: Array | None, rng_state: Array | None) -> Any:
    return out if lse is None else (out, lse, _passes._or_empty(matrix, out))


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
    """`Attention` on `[B, S, H, D]`.

    With `return_attn_probs`, also the LSE `[B, H, S]`, and under dropout the probabilities, negative where dropped.
    """
    rules = _rules(2, q, softmax_scale, causal, window_size, softcap)
    options = _passes.Options(dropout_p, alibi_slopes, deterministic, return_attn_probs, return_attn_probs)
    return _as_asked(*_passes._forward(rules, options, (q, k, v)))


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
    rules = _rules(2, q, softmax_scale, causal, window_size, softcap)
    batch = (q, k, v), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    options = _passes.Options(dropout_p, alibi_slopes, deterministic, return_attn_probs, return_attn_probs)
    return _as_asked(*_passes._varlen_forward(rules, options, *batch, block_table))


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
    rules = _rules(2, q, softmax_scale, causal, window_size, softcap)
    rotary = rotary_cos, rotary_sin, rotary_interleaved
    indices = cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    attend = functools.partial(_over_cache, rules, rotary, indices, alibi_slopes, bool(return_softmax_lse))
    out, lse = _forward_only(attend, q, k_cache, v_cache, k, v)
    return (out, lse) if return_softmax_lse else out
