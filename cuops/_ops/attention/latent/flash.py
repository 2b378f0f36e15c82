"""The latent ops with the shapes and conventions of FlashMLA and vLLM, for `cuops.compat`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cuops._arrays import Layout
from cuops._core import Job, index, number, read, written
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows, checked_page_size
from cuops._ops.attention.flash import refuse_unsupported
from cuops._ops.attention.latent.cache import MAX_HEAD_SIZE, LatentCache
from cuops._ops.attention.latent.dense import LatentAttention
from cuops._ops.attention.latent.sparse import ListArguments, ListRules, SparseAttention
from cuops._ops.attention.problem import BAD_LENGTH, Batch
from cuops._runtime.faults import IndexRule

_INFINITY = float("inf")

_BAD_LENGTH = IndexRule("cache_seqlens", "sequence", BAD_LENGTH.requirement)
_RULES = ListRules.naming("indices", "topk_length", "entry")
_EXTRA_RULES = ListRules.naming("extra_indices_in_kvcache", "extra_topk_length", "entry")
_OTHER_FORMATS = {528: "DeepSeek-V4.1's FP8", 288: "DeepSeek-V4.1's FP4", 352: "NVFP4"}
"""The formats that cuops does not support, by the bytes of a row."""


def _refuse_query(latent: Layout, rotary: Layout | None = None) -> None:
    """Raises `NotImplementedError` for a query that is beyond the limits of the latent ops."""
    parts = [part for part in (latent, rotary) if part and part.ndim]
    refuse_unsupported(*parts, most_elements=MAX_HEAD_SIZE)
    if (size := sum(part.shape[-1] for part in parts)) % 32 or size > MAX_HEAD_SIZE:
        raise NotImplementedError(
            f"q has a total head size of {size}, but cuops supports multiples of 32 up to {MAX_HEAD_SIZE}"
        )


def _one_head(array: Layout, *axes: int | str) -> Layout:
    """Returns a cache without its axis of key heads, which is the second to last."""
    checks.shape(array, *axes[:-1], "Hk", axes[-1])
    if array.shape[-2] != 1:
        raise NotImplementedError(f"{array.name} has {array.shape[-2]} heads, but a latent cache of cuops has one")
    for size, name in _OTHER_FORMATS.items() if array.itemsize == 1 else ():
        if array.shape[-1] == size:
            raise NotImplementedError(f"{array.name} has rows of {size} bytes, but cuops does not have {name}")
    return array.select(array.ndim - 2)


def _refuse_plain_fp8(cache: LatentCache) -> None:
    if cache.codes and not cache.scale_block:
        raise NotImplementedError(
            "k_cache has plain FP8 rows, whose scale this function cannot take: use cuops.LatentAttention or "
            "cuops.SparseAttention, with k_scale"
        )


@dataclass(frozen=True, kw_only=True)
class MlaDense(LatentAttention):
    """FlashMLA's dense decode, in which each sequence has the same number of queries."""

    _lse_by_head, _empty_lse = True, _INFINITY
    _ARGUMENTS = (
        read("q"),
        read("k_cache"),
        index("block_table"),
        index("cache_seqlens"),
        written("out", optional=True),
    )

    def _prepare(self, query: Layout, stored: Layout, table: Layout, lengths: Layout, out: Layout | None) -> Job:  # type: ignore[override]
        _refuse_query(query)
        checks.shape(query, "B", "S", "H", "D")
        query, _, head_size = self._queries(query, None)
        cache = self._cache(_one_head(stored, "pages", "page_size", "row"), query, head_size)
        _refuse_plain_fp8(cache)
        checks.shape(table, query.shape[0], "max_pages")
        batch = Batch.paged(table, lengths, None, cache.shape[1], query.shape[0])
        batch = batch._replace(queries=query.shape[1], bad_length=_BAD_LENGTH)
        return self._paged_job(batch, query, None, cache, None, None, out, True)


@dataclass(frozen=True)
class MlaSparseDecode(SparseAttention):
    """FlashMLA's sparse decode, in which the queries of a sequence share its list lengths."""

    _lse_by_head, _empty_lse = True, _INFINITY
    _ARGUMENTS = (
        read("q"),
        read("k_cache"),
        index("indices"),
        index("topk_length", optional=True),
        read("extra_k_cache", optional=True),
        index("extra_indices_in_kvcache", optional=True),
        index("extra_topk_length", optional=True),
        read("attn_sink", optional=True),
        written("out", optional=True),
    )

    def _prepare(self, query: Layout, *others: Any) -> Job:
        cache, slots, lengths, extra_cache, extra_slots, extra_lengths, sinks, out = others
        _refuse_query(query)
        checks.shape(query, "B", "S", "H", "D")
        query, _, head_size = self._queries(query, None)
        result, lse, new = self._results(query, self.value_size, sinks, out, True)
        if (extra_cache is None) != (extra_slots is None) or (extra_lengths and not extra_cache):
            raise ValueError(
                "extra_k_cache and extra_indices_in_kvcache have to be given together, and extra_topk_length needs both"
            )

        def listed(cache: Layout, slots: Layout, lengths: Layout | None, rules: ListRules) -> ListArguments:
            checks.shape(slots, *query.shape[:2], "topk")
            return ListArguments(_one_head(cache, "pages", "page_size", "row"), slots, lengths, rules)

        main = listed(cache, slots, lengths, _RULES)
        extra = extra_cache and listed(extra_cache, extra_slots, extra_lengths, _EXTRA_RULES)
        rest = {"out": result, "lse": lse, "sinks": sinks, "sink_in_lse": False}
        problem = self._listed_problem(head_size, main, extra, None, query, **rest)
        _refuse_plain_fp8(problem.key)
        return self._job(problem, new)


@dataclass(frozen=True)
class MlaSparsePrefill(SparseAttention):
    """FlashMLA's sparse prefill.

    One result holds both the largest logits and the LSEs, since a call that writes to `out` can return only one array.
    """

    _empty_lse = _INFINITY
    _ARGUMENTS = (
        read("q"),
        read("kv"),
        index("indices"),
        index("topk_length", optional=True),
        read("attn_sink", optional=True),
        written("out", optional=True),
    )

    def _prepare(self, query: Layout, rows: Layout, slots: Layout, *others: Any) -> Job:  # type: ignore[override]
        lengths, sinks, out = others
        checks.shape(query, "T", "H", "D")
        query, _, head_size = self._queries(query, None)
        checks.same_dtype(rows, query)
        checks.shape(rows, "rows", 1, head_size)  # as pages of one row
        checks.shape(slots, query.shape[0], 1, "topk")
        result, _, new = self._results(query, self.value_size, sinks, out, False)
        both = Layout.new("max_logits and lse", "float32", (2, *query.shape[:2]))
        arrays = {"query": query, "out": result, "max_logits": both.select(0), "lse": both.select(0, 1)}
        rest: dict[str, Any] = {name: array.broadcast(1) for name, array in arrays.items()}
        main = ListArguments(rows, slots, lengths, _RULES._replace(bad_slot=None))
        problem = self._listed_problem(head_size, main, None, None, sinks=sinks, sink_in_lse=False, **rest)
        return self._job(problem, (*new, both))


@dataclass(frozen=True, kw_only=True)
class FlashLatent(LatentAttention):
    """FlashAttention's latent attention. A score is `q . k + q_v . v`, so a row of the cache is v followed by k."""

    _ARGUMENTS = (
        read("q_v"),
        read("q"),
        read("v"),
        read("k"),
        index("block_table"),
        index("seqused_k"),
        index("cu_seqlens_q"),
        number("max_seqlen_q", int, optional=True),
        written("out", optional=True),
        number("return_softmax_lse", bool),
    )

    @property
    def _lse_by_head(self) -> bool:
        return self._flash_version != 4

    def _prepare(self, latent: Layout, rotary: Layout, values: Layout, keys: Layout, *others: Any) -> Job:  # type: ignore[override]
        table, lengths, offsets, *rest = others
        _refuse_query(latent, rotary)
        if values.itemsize == 1:
            raise NotImplementedError(
                "v is FP8, which is not supported with q_v: use cuops.LatentAttention, with k_scale"
            )
        refuse_unsupported(values, keys)
        checks.shape(latent, "T", "H", self.value_size)
        query, query_rest, head_size = self._queries(latent, rotary)
        first = _one_head(values, "pages", "page_size", self.value_size)
        second = _one_head(keys, *first.shape[:2], rotary.shape[2])
        page_size = checked_page_size(first)
        for part in (first, second):
            checks.same_dtype(part, query)
        cache = LatentCache(aligned_rows(first, 16), aligned_rows(second, 16) if query_rest else None, head_size)
        batch = Batch.paged(table, lengths, offsets, page_size, query.shape[0])
        return self._paged_job(batch, query, query_rest, cache, None, *rest)
