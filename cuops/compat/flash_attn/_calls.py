"""The calls behind the functions of FlashAttention 2 and 3, and of vLLM's fork. Each returns the result and the LSE.

Without `with_lse`, the LSE is None.
"""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

from cuops._arrays import Array, is_tensor
from cuops._core import is_traced
from cuops._ops.attention.kvcache import AppendToCache, AttentionOverCache
from cuops._ops.attention.latent.flash import FlashLatent
from cuops._ops.attention.paged import PagedAttention
from cuops.compat._arrays import module_of
from cuops.compat._attention import Rules, _flash_op, _hint, _last_length, _latent_op
from cuops.compat._shared import _refuse
from cuops.compat.flash_attn._leniency import _detached, _leniently, _trimmed


def _attend(op: Any, q: Array, k: Array, v: Array, *rest: Any) -> tuple[Array, Array | None]:
    """`rest` are the op's further values."""
    out, lse = _pair(_leniently(lambda *heads: op._attend(*heads, *rest), q=q, k=k, v=v))
    return _trimmed(out, v), lse


def _pair(result: Any) -> tuple[Array, Array | None]:
    return result if isinstance(result, tuple) else (result, None)


def _forward_only(attend: Callable[..., tuple[Array, Any]], *heads: Any) -> tuple[Array, Array | None]:
    """`attend(*heads)`, also for heads that need a gradient, as in a model that is run without `torch.no_grad()`."""
    sources = [array for array in heads if getattr(array, "requires_grad", False)]
    if not sources or is_traced() or not is_tensor(heads[0]):
        return attend(*heads)
    from cuops.compat.flash_attn._no_gradient import NoGradient

    out, lse = attend(*map(_detached, heads))
    return NoGradient.apply([out], *sources), lse


def _over_pages(
    rules: Rules,
    q: Array,
    k: Array,
    v: Array,
    table: Array,
    lengths: Array,
    offsets: Array,
    max_seqlen_q: object,
    with_lse: bool,
    *,
    slopes: Array | None = None,
    descales: tuple[Any, Any] = (None, None),
    sinks: Array | None = None,
    out: Array | None = None,
    invariant: bool = False,
) -> tuple[Array, Array | None]:
    op = _flash_op(PagedAttention, *rules, batch_invariant=invariant)
    pages = table, lengths, offsets, *descales
    return _attend(op, q, k, v, *pages, None, _hint(max_seqlen_q), sinks, out, with_lse, _detached(slopes))


def _over_latent_pages(
    rules: Rules,
    q_v: Array,
    q: Array,
    k: Array,
    v: Array,
    pages: tuple[Any, ...],
    max_seqlen_q: object,
    with_lse: bool,
    *,
    out: Array | None = None,
    invariant: bool = False,
) -> tuple[Array, Array | None]:
    """`pages` are the table, the lengths and the offsets."""
    _refuse(softcap=rules.softcap or None, window_size=None if rules.window in (None, (-1, -1)) else rules.window)
    options = {"causal": rules.causal, "batch_invariant": invariant, "_flash_version": max(rules.version, 3)}
    op = _latent_op(FlashLatent, _last_length(q_v), scale=rules.scale, **options)
    return _pair(op._attend(q_v, q, v, k, *pages, _hint(max_seqlen_q), out, with_lse))


def _lengths_of(name: str, offsets: Any) -> Array:
    if not hasattr(offsets, "shape"):
        raise TypeError(f"{name} is a {type(offsets).__name__}, but with these options needs to be an array")
    return offsets[1:] - offsets[:-1]


def _with_gaps(offsets_q: Array, offsets_k: Array, used_q: Any, used_k: Any, pads: Any) -> tuple[Array, Array]:
    """Offsets for sequences that use only a part of their rows.

    Each becomes four: its left padding, itself, its unused queries and its unused keys. All but the second lack either
    queries or keys, and so give zeros.
    """
    module, bounds = module_of(offsets_q), []
    lengths_q, lengths_k = _lengths_of("cu_seqlens_q", offsets_q), _lengths_of("cu_seqlens_k", offsets_k)
    for name, array in (("seqused_q", used_q), ("seqused_k", used_k), ("leftpad_k", pads)):
        if array is not None and tuple(getattr(array, "shape", ())) != tuple(lengths_q.shape):
            raise ValueError(f"{name} needs to be an array {list(lengths_q.shape)}, with an entry for each sequence")
    used_q, used_k = lengths_q if used_q is None else used_q, lengths_k if used_k is None else used_k
    zero = 0 * lengths_q
    parts = (zero, zero, used_q, lengths_q), (zero, zero if pads is None else pads, used_k, used_k)
    for offsets, starts in zip((offsets_q, offsets_k), parts, strict=True):
        inner = module.stack([offsets[:-1] + start for start in starts], 1).reshape((-1,))
        bounds.append(module.concatenate([inner, offsets[-1:]]))
    return bounds[0], bounds[1]


def _rows_of(table: Array, entries: Array) -> Array:
    """An entry that is no row gives pages of -1, which the op reports."""
    if not (hasattr(table, "shape") and hasattr(entries, "shape")):
        raise TypeError("cache_batch_idx is given with a table of pages, so both need to be arrays")
    rows = entries.clip(0, len(table) - 1)
    return table[rows] | (rows != entries)[:, None] * -1


def _over_cache(
    rules: Rules,
    rotary: tuple[Any, Any, bool],
    indices: tuple[Any, Any, Any, Any],
    slopes: Array | None,
    with_lse: bool,
    *heads: Any,
) -> tuple[Array, Array | None]:
    """`heads` are q, the two caches, k and v, and `rotary` the two tables and whether pairs are interleaved."""
    (q, k_cache, v_cache, k, v), (cos, sin, interleaved) = heads, rotary
    (lengths, entries, pads, table), slopes = indices, _detached(slopes)
    _needs("k", k, v=v, cache_seqlens=lengths)
    _needs("v", v, k=k)
    _needs("rotary_cos", cos, rotary_sin=sin, k=k)
    _needs("rotary_sin", sin, rotary_cos=cos)
    if table is not None and entries is not None:
        table, entries = _rows_of(table, entries), None
    sequences = *((None, lengths) if isinstance(lengths, numbers.Integral) else (lengths, None)), entries, pads, table
    attend = _flash_op(AttentionOverCache, *rules)
    if k is None:
        return _attend(attend, q, k_cache, v_cache, 0, *sequences, None, None, with_lse, slopes)

    if cos is not None and 2 * _last_length(cos) > _last_length(q):  # which padding could hide
        raise ValueError(f"rotary_cos has shape {list(cos.shape)}, but needs at most half as many columns as a head")
    append = _flash_op(AppendToCache, *rules, interleaved=bool(interleaved))
    caches, rest = {"k_cache": k_cache, "v_cache": v_cache}, (_detached(cos), _detached(sin), *sequences, slopes)
    rotated = _leniently(lambda *own: append._run((*own, *rest)), tuple(caches), q=q, **caches, k=k, v=v)
    q = q if cos is None else _trimmed(rotated[0], q)
    return _attend(attend, q, k_cache, v_cache, k.shape[1], *sequences, None, None, with_lse, slopes)


def _needs(name: str, value: object, **others: object) -> None:
    for other, given in others.items() if value is not None else ():
        if given is None:
            raise ValueError(f"{name} is given, but needs {other} as well")
