"""The `PagedAttention` op, over a paged KV cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, index, number, read
from cuops._ops import checks
from cuops._ops.attention.arguments import check_heads, check_rows, checked_page_size, checked_slopes
from cuops._ops.attention.base import RESULT_ARGUMENTS, SLOPES, AttentionBase
from cuops._ops.attention.flash import refuse_unsupported, scale_from_descale
from cuops._ops.attention.problem import Batch
from cuops._ops.cache.caches import check_scale
from cuops._ops.fp8.formats import FP8, FP8_DTYPES


def _scale_of_each_head(name: str, scale: Layout | float | None, cache: Layout) -> Layout | float:
    scale = check_scale(name, scale, cache.itemsize == 1, cache)
    return scale.select(0).broadcast(0, cache.shape[2]) if isinstance(scale, Layout) and scale.size == 1 else scale


@dataclass(frozen=True, kw_only=True)
class PagedAttention(AttentionBase):
    """Attention over a paged cache, for any mix of prefills, chunks and decodes.

    The settings are `Attention`'s, without dropout. Lengths are read on the GPU, so a captured graph can be replayed
    with other ones.

    Example:
        >>> import numpy as np
        >>> keys, values = np.zeros((2, 2, 1, 8)), np.arange(4.0).repeat(8).reshape(2, 2, 1, 8)  # two pages of two
        >>> PagedAttention()(np.ones((1, 1, 8)), keys, values, [[1, 0]], [3])[0, 0, 0].round(2).item()  # 2, 3 and 0
        1.67
    """

    _ARGUMENTS = (
        read("query"),
        read("key_cache"),
        read("value_cache"),
        index("block_table"),
        index("seq_lens"),
        index("cu_seqlens_q", optional=True),
        read("k_scale", optional=True, or_number=True),
        read("v_scale", optional=True, or_number=True),
        read("tree_mask", optional=True),
        number("max_query_len", int, optional=True),
        *RESULT_ARGUMENTS,
        SLOPES,
    )
    _RETURN_LSE_AT = -2

    def __call__(
        self,
        query: Array,
        key_cache: Array,
        value_cache: Array,
        block_table: Array,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        *,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
        tree_mask: Array | None = None,
        max_query_len: int | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Returns `[T, H, Dv]`, or with `return_lse`, that and float32 `[T, H]`.

        `sinks`, `alibi_slopes`, `out` and `return_lse` are as for `Attention`.

        Args:
            query: `[T, H, D]`.
            key_cache: `[pages, page_size, Hk, D]` with any strides, like value_cache. Of the query's dtype, or FP8.
            block_table: `[B, max_pages]`: each sequence's pages. Entries that no query needs are not read.
            seq_lens: `[B]`: each sequence's keys, the new ones included.
            cu_seqlens_q: `[B + 1]`. Without it, each sequence has one query, and rows from B on are padding.
            sinks: `[H]`.
            alibi_slopes: float32 `[H]` or `[B, H]`. Not with a tree mask.
            k_scale: An FP8 cache means `stored * k_scale`. A float, or a float32 array of one or of Hk elements.
            tree_mask: `[T, M]`, bool or uint8. For a sequence of at most M queries, it replaces the causal rule among
                the last keys: query i sees key nk - nq + j where entry j of its row is set. A window counts depth in
                the tree.
            max_query_len: The most queries that a sequence is expected to have. It only helps to choose kernels, so
                a sequence may have more.
        """
        keys = (key_cache, value_cache, block_table, seq_lens, cu_seqlens_q, k_scale, v_scale)
        return self._attend(query, *keys, tree_mask, max_query_len, sinks, out, return_lse, alibi_slopes)

    def _prepare(
        self,
        query: Layout,
        key_cache: Layout,
        value_cache: Layout,
        table: Layout,
        lengths: Layout,
        offsets: Layout | None,
        k_scale: Layout | float | None,
        v_scale: Layout | float | None,
        tree: Layout | None,
        most_queries: int | None,
        *rest: Any,
    ) -> Job:
        sinks, out, return_lse, slopes = rest
        if self._flash_version:
            refuse_unsupported(query)
            refuse_unsupported(key_cache, value_cache, may_be_fp8=True)
            k_scale = scale_from_descale("k_descale", k_scale, key_cache)
            v_scale = scale_from_descale("v_descale", v_scale, value_cache)
        checks.dtype(query, checks.FLOATS)
        checks.shape(query, "T", "H", "D")
        for cache in (key_cache, value_cache):
            checks.dtype(cache, (query.dtype, *FP8_DTYPES))
            checks.shape(cache, "pages", "page_size", "Hk", "D")
        key, value = check_rows(key_cache), check_rows(value_cache)
        check_heads(query, key, value)
        page_size = checked_page_size(key)
        batch = Batch.paged(table, lengths, offsets, page_size, query.shape[0])
        batch = batch.with_any_start() if self._flash_version else batch
        if tree:
            if not self.causal:
                raise ValueError("tree_mask is given, but needs an op that is causal")
            if slopes:
                raise ValueError("tree_mask is given, so alibi_slopes needs to be None")
            checks.dtype(tree, ("bool", "uint8"))
            checks.shape(tree, query.shape[0], "M")
        extras: dict[str, Any] = {
            "tree": tree,
            "slopes": checked_slopes(slopes, batch, query),
            "key_scale": _scale_of_each_head("k_scale", k_scale, key),
            "value_scale": _scale_of_each_head("v_scale", v_scale, value),
        }
        return self._job(batch, query, key, value, sinks, out, return_lse, most_queries=most_queries, **extras)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens, rng, aligned = inputs.tokens, inputs.rng, ("query", "key_cache", "value_cache", "out")
        query, bad = inputs.normal(tokens, 2, 64, dtype="float16"), ("block_table", 0, 9)

        def caches(dtype: str) -> dict[str, Array]:
            return {name: inputs.normal(9, 16, 1, 64, dtype=dtype) for name in ("key_cache", "value_cache")}

        pages = {
            "block_table": rng.integers(0, 9, (tokens, 3), np.int32),
            "seq_lens": rng.integers(1, 49, tokens, np.int32),
        }
        arguments = {"query": query, **caches("float16"), **pages}
        yield Example("paged_decode", PagedAttention(), arguments, aligned=aligned, bad=bad, tolerance=2e-3)

        pages = {  # a decode, and a chunk of the other tokens
            "block_table": rng.integers(0, 9, (2, 70), np.int32),
            "seq_lens": np.array([60, 90], np.int32),
            "cu_seqlens_q": np.array([0, min(tokens, 1), tokens], np.int32),
        }
        rest = {"sinks": inputs.normal(2), "k_scale": 0.5, "out": np.ones_like(query), "return_lse": True}
        rest["tree_mask"] = np.tri(tokens, 8, -1, dtype=np.uint8)
        arguments, op = {"query": query, **caches(FP8), **pages, **rest}, PagedAttention(softcap=5.0, window=2000)
        yield Example("paged_mixed_fp8", op, arguments, written=("out",), aligned=aligned, bad=bad, tolerance=2e-3)
