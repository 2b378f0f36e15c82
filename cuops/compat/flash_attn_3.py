"""FlashAttention-3. `cuops.compat.provide("flash_attn_interface")` gives it its usual name.

`num_splits`, `pack_gqa`, `sm_margin`, `scheduler_metadata` and the longest lengths change no result. Descales count
only for FP8, as in FlashAttention-3, and cuops has FP8 only in a cache.
"""

from __future__ import annotations

import functools
import numbers
from typing import Any

from cuops._arrays import Array
from cuops._ops.attention.packed import Attention
from cuops.compat._arrays import count, lengths_of
from cuops.compat._attention import _flash_op, _last_length, _rules
from cuops.compat._shared import _refuse, _refuse_with
from cuops.compat.flash_attn._calls import (
    _attend,
    _forward_only,
    _over_cache,
    _over_latent_pages,
    _over_pages,
    _rows_of,
    _with_gaps,
)

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


def flash_attn_func(
    q: Array,
    k: Array,
    v: Array,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`Attention` on `[B, S, H, D]`. With `return_attn_probs`, also the LSE `[B, H, S]`."""
    rules = softmax_scale, causal, window_size, softcap
    return _attention(q, k, v, (None, None), rules, qv, attention_chunk, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`Attention` on `[T, H, D]`, with the LSE `[H, T]`. Rows past `seqused_q` and `seqused_k` are padding."""
    rules, offsets = (softmax_scale, causal, window_size, softcap), (cu_seqlens_q, cu_seqlens_k)
    if seqused_q is not None or seqused_k is not None:
        if cu_seqlens_q is None or cu_seqlens_k is None:
            raise NotImplementedError("seqused_q or seqused_k is given, but cuops has them only with both offsets")
        offsets = _with_gaps(q, k, offsets, seqused_q, seqused_k, None)
    return _attention(q, k, v, offsets, rules, qv, attention_chunk, deterministic, return_attn_probs)


def _attention(
    q: Array,
    k: Array,
    v: Array,
    offsets: tuple[Any, Any],
    rules: tuple[Any, Any, Any, Any],
    qv: Array | None,
    attention_chunk: int,
    deterministic: bool,
    with_lse: bool,
) -> Any:
    _refuse(qv=qv, attention_chunk=attention_chunk or None)
    op = _flash_op(Attention, *_rules(3, q, *rules), deterministic=bool(deterministic))
    out, lse = _attend(op, q, k, v, *offsets, None, None, bool(with_lse), None, None)
    return (out, lse) if with_lse else out


def flash_attn_with_kvcache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    k: Array | None = None,
    v: Array | None = None,
    qv: Array | None = None,
    rotary_cos: Array | None = None,
    rotary_sin: Array | None = None,
    cache_seqlens: Array | int | None = None,
    cache_batch_idx: Array | None = None,
    cache_leftpad: Array | None = None,
    page_table: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k_new: Array | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Array | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Like FlashAttention-2's. With `cu_seqlens_q`, `q` is `[T, H, D]`, and the new keys have to be in the caches.

    `return_softmax_lse` gives `(out, lse, None, None)`, where FlashAttention-3 ends with the partials of its splits.
    """
    _refuse(
        attention_chunk=attention_chunk or None,
        rotary_seqlens=None if rotary_seqlens is cache_seqlens else rotary_seqlens,
    )
    if qv is not None and softmax_scale is None:
        softmax_scale = (_last_length(q) + _last_length(qv)) ** -0.5
    rules, with_lse = _rules(3, q, softmax_scale, causal, window_size, softcap), bool(return_softmax_lse)
    if cu_seqlens_q is None:
        _refuse_with("a batch of queries", qv=qv, cu_seqlens_k_new=None if k is None else cu_seqlens_k_new)
        indices = cache_seqlens, cache_batch_idx, cache_leftpad, page_table
        attend = functools.partial(
            _over_cache, rules, (rotary_cos, rotary_sin, rotary_interleaved), indices, None, with_lse
        )
        out, lse = _forward_only(attend, q, k_cache, v_cache, k, v)
    else:
        _refuse_with(
            "cu_seqlens_q", k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin, cache_leftpad=cache_leftpad
        )
        pages = *_as_pages(k_cache, page_table, cache_batch_idx, cache_seqlens, cu_seqlens_q), cu_seqlens_q

        def over_pages(q: Array, k: Array, v: Array, qv: Array | None) -> tuple[Array, Array | None]:
            if qv is None:
                return _over_pages(rules, q, k, v, *pages, max_seqlen_q, with_lse, descales=(k_descale, v_descale))
            return _over_latent_pages(rules, qv, q, k, v, pages, max_seqlen_q, with_lse)

        out, lse = _forward_only(over_pages, q, k_cache, v_cache, qv)
    return (out, lse, None, None) if with_lse else out


def get_scheduler_metadata(*arguments: Any, **options: Any) -> None:
    """cuops has no plan step, and None is a valid `scheduler_metadata`."""


def _as_pages(cache: Array, table: Any, entries: Any, lengths: Any, offsets: Array) -> tuple[Array, Array]:
    """The block table and the lengths. In a cache without pages, each sequence's entry counts as one page."""
    if table is None:
        table = count(offsets, len(offsets) - 1)[:, None] if entries is None else entries[:, None]
    elif entries is not None:
        table = _rows_of(table, entries)
    if lengths is None or isinstance(lengths, numbers.Integral):
        each = table.shape[1] * cache.shape[1] if lengths is None else lengths
        lengths = 0 * lengths_of("cu_seqlens_q", offsets) + each
    return table, lengths
