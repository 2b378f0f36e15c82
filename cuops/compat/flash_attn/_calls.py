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
from cuops._ops.attention.used_rows import UsedRows
from cuops.compat._arrays import detached
from cuops.compat._attention import Rules, _flash_op, _hint, _last_length, _latent_op
from cuops.compat._shared import _op, _refuse
from cuops.compat.flash_attn._leniency import _leniently, _trimmed


def _attend(op: Any, q: Array, k: Array, v: Array, *rest: Any) -> tuple[Array, Array | None]:
    """`rest` are the op's remaining arguments."""
    out, lse = _pair(_leniently(lambda *heads: op._attend(*heads, *rest), q=q, k=k, v=v))
    return _trimmed(out, v), lse


def _pair(result: Any) -> tuple[Array, Array | None]:
    return result if isinstance(result, tuple) else (result, None)


def _forward_only(attend: Callable[..., tuple[Array, Any]], *heads: Any) -> tuple[Array, Array | None]:
    """Runs `attend(*heads)` even if they require a gradient, as in a model that is run without `torch.no_grad()`."""
    sources = [array for array in heads if getattr(array, "requires_grad", False)]
    if not sources or is_traced() or not is_tensor(heads[0]):
        return attend(*heads)
    from cuops._integrations.torch.refused_gradient import with_refused_gradient

    out, lse = attend(*map(detached, heads))
    message = "a gradient is asked of attention over a cache, but cuops has none, like FlashAttention"
    return with_refused_gradient(out, sources, message), lse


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
    return _attend(op, q, k, v, *pages, None, _hint(max_seqlen_q), sinks, out, with_lse, detached(slopes))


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


def _with_gaps(q: Array, k: Array, offsets: tuple[Any, Any], used_q: Any, used_k: Any, pads: Any) -> tuple[Any, Any]:
    """The offsets for sequences that use only a part of their rows, as `UsedRows` makes them."""
    new = _op(UsedRows)._run((*offsets, used_q, used_k, pads, q.shape[0], k.shape[0]))
    return new[0], new[1]


def _rows_of(table: Array, entries: Array) -> Array:
    """The rows of the table that `entries` name. An entry out of range gives pages of -1, which the op reports."""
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
    (lengths, entries, pads, table), slopes = indices, detached(slopes)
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

    if cos is not None and 2 * _last_length(cos) > _last_length(q):  # the op would see the padded head size
        raise ValueError(f"rotary_cos has shape {list(cos.shape)}, but needs at most half as many columns as a head")
    append = _flash_op(AppendToCache, *rules, interleaved=bool(interleaved))

    def append_and_attend(q: Array, k_cache: Array, v_cache: Array, k: Array, v: Array) -> Any:
        rotated = append._run((q, k_cache, v_cache, k, v, detached(cos), detached(sin), *sequences, slopes))
        q = q if cos is None else rotated[0]
        return attend._attend(q, k_cache, v_cache, k.shape[1], *sequences, None, None, with_lse, slopes)

    caches = {"k_cache": k_cache, "v_cache": v_cache}
    out, lse = _pair(_leniently(append_and_attend, tuple(caches), q=q, **caches, k=k, v=v))
    return _trimmed(out, v_cache), lse


def _needs(name: str, value: object, **others: object) -> None:
    for other, given in others.items() if value is not None else ():
        if given is None:
            raise ValueError(f"{name} is given, but needs {other} as well")
