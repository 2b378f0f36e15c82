"""The `LatentAttention` op, over a paged latent cache."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Argument, Example, Inputs, Job, index, number, read, written
from cuops._ops import checks
from cuops._ops.attention.base import by_sequence
from cuops._ops.attention.latent.base import QUERY_ARGUMENTS, LatentBase
from cuops._ops.attention.latent.cache import LatentCache, halves_of
from cuops._ops.attention.problem import Batch, Problem


@dataclass(frozen=True, kw_only=True)
class LatentAttention(LatentBase):
    """Multi-head latent attention (DeepSeek-V2 and V3, Kimi) over a paged cache, for decodes, chunks and prefills.

    All heads read the same keys, and a key's first `value_size` elements are its value.

    Args:
        scale: The factor of the scores. It follows from the model's head size before absorption, so it has no default.
        value_size: A multiple of 64, up to 512.
        causal: Whether a query sees only the keys up to its own position.
        batch_invariant: Makes a sequence's result bitwise independent of the other sequences, at some cost in speed.
        portable: Runs the portable kernel, which all other GPUs use, on Hopper too.

    Example:
        >>> import numpy as np
        >>> cache = np.arange(4.0).repeat(96).reshape(2, 2, 96)  # two pages of two rows
        >>> out = LatentAttention(0.1, value_size=64)(np.zeros((1, 8, 96)), cache, [[1, 0]], [3])  # 2, 3 and 0
        >>> out.shape, out[0, 0, 0].round(2).item()
        ((1, 8, 64), 1.67)
    """

    causal: bool = True

    _ARGUMENTS: ClassVar[tuple[Argument, ...]] = (
        *QUERY_ARGUMENTS,
        read("cache"),
        index("block_table"),
        index("seq_lens"),
        index("cu_seqlens_q", optional=True),
        read("k_scale", optional=True, or_number=True),
        number("max_query_len", int, optional=True),
        written("out", optional=True),
        number("return_lse", bool),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(causal=checks.flag("causal", self.causal))

    def __call__(
        self,
        query: Array | tuple[Array, Array],
        cache: Array,
        block_table: Array,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        *,
        k_scale: Array | float | None = None,
        max_query_len: int | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Returns `[T, H, value_size]`, or with `return_lse`, that and float32 `[T, H]`.

        The other arguments are as for `PagedAttention`.

        Args:
            query: `[T, H, D]`, or a pair (latent part, rotary part). D is a multiple of 32, up to 576.
            cache: In any of `LatentAppend`'s formats.
            k_scale: Plain FP8 means `stored * k_scale`. A float, or float32 with one element.
        """
        keys = (cache, block_table, seq_lens, cu_seqlens_q, k_scale, max_query_len)
        return self._attend(*halves_of("query", query), *keys, out, return_lse)

    def _prepare(self, query: Layout, rotary: Layout | None, stored: Layout, *others: Any) -> Job:
        table, lengths, offsets, *rest = others
        checks.shape(query, "T", "H", "D")
        query, rotary, head_size = self._queries(query, rotary)
        cache = self._cache(stored, query, head_size)
        batch = Batch.paged(table, lengths, offsets, cache.shape[1], query.shape[0])
        return self._paged_job(batch, query, rotary, cache, *rest)

    def _paged_job(
        self,
        batch: Batch,
        query: Layout,
        rotary: Layout | None,
        cache: LatentCache,
        k_scale: Layout | float | None,
        most_queries: int | None,
        out: Layout | None,
        return_lse: bool,
    ) -> Job:
        result, lse, new = self._results(query, self.value_size, None, out, return_lse)
        arrays = {"query": query, "rotary_query": rotary, "out": result, "lse": lse}
        rows: dict[str, Any] = {name: by_sequence(array, query, batch) for name, array in arrays.items() if array}
        scoring, scale = self._scoring(self.causal), cache.checked_scale(k_scale)
        problem = Problem(batch, scoring, key=cache, value=None, key_scale=scale, empty_lse=self._empty_lse, **rows)
        return self._job(problem, new, most_queries)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens, rng = inputs.tokens, inputs.rng
        arguments = {
            "query": inputs.normal(tokens, 2, 96, dtype="float16"),
            "cache": inputs.normal(9, 16, 96, dtype="float16"),
            "block_table": rng.integers(0, 9, (tokens, 5), np.int32),
            "seq_lens": rng.integers(1, 81, tokens, np.int32),
        }
        op, bad = LatentAttention(0.1, value_size=64), ("block_table", 0, 9)
        yield Example("latent_decode", op, arguments, aligned=("query", "cache"), bad=bad, tolerance=2e-3)
