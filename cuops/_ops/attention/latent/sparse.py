"""The `SparseAttention` op, in which each query has its own list of keys."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Argument, Example, Inputs, Job, index, read
from cuops._ops import checks
from cuops._ops.attention.base import RESULT_ARGUMENTS
from cuops._ops.attention.latent.base import QUERY_ARGUMENTS, LatentBase
from cuops._ops.attention.latent.cache import LatentCache, halves_of
from cuops._ops.attention.problem import LIMIT, Batch, KeyList, Problem
from cuops._ops.fp8.formats import FP8
from cuops._runtime.faults import IndexRule


class ListRules(NamedTuple):
    bad_slot: IndexRule | None
    """None if a slot past the end of the cache is skipped, and not reported."""
    bad_length: IndexRule

    @staticmethod
    def naming(slots: str, lengths: str, unit: str) -> ListRules:
        return ListRules(
            IndexRule(slots, "element", "a slot needs to be less than its cache's pages times their page size"),
            IndexRule(lengths, unit, f"a length needs to be from 0 to the slots in a row of {slots}"),
        )


class ListArguments(NamedTuple):
    """A cache `[pages, page_size, row]`, its slots `[sequence, query, entry]`, and a length for each sequence."""

    cache: Layout
    slots: Layout
    lengths: Layout | None
    rules: ListRules


_RULES, _EXTRA_RULES = ListRules.naming("slots", "lengths", "query"), ListRules.naming("extra[1]", "extra[2]", "query")


@dataclass(frozen=True)
class SparseAttention(LatentBase):
    """Latent attention in which each query has a list of keys of its own (DeepSeek-V3.2 and V4).

    The settings are `LatentAttention`'s. Choosing the keys is up to the caller, and so is the causal rule.

    Example:
        >>> import numpy as np
        >>> cache = np.arange(8.0).repeat(64).reshape(2, 4, 64)  # slot j holds j
        >>> SparseAttention(0.1, value_size=64)(np.zeros((1, 8, 64)), cache, [[1, -1, 6]])[0, 0, 0].item()
        3.5
    """

    _ARGUMENTS: ClassVar[tuple[Argument, ...]] = (
        *QUERY_ARGUMENTS,
        read("cache"),
        index("slots"),
        index("lengths", optional=True),
        read("extra[0]", optional=True),
        index("extra[1]", optional=True),
        index("extra[2]", optional=True),
        read("k_scale", optional=True, or_number=True),
        *RESULT_ARGUMENTS,
    )

    def __call__(
        self,
        query: Array | tuple[Array, Array],
        cache: Array,
        slots: Array,
        lengths: Array | None = None,
        *,
        extra: tuple[Array, ...] | None = None,
        sinks: Array | None = None,
        k_scale: Array | float | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Returns `[T, H, value_size]`, or with `return_lse`, that and float32 `[T, H]`.

        Args:
            query: `[T, H, D]`, or a pair (latent part, rotary part). D is a multiple of 32, up to 576.
            cache: In any of `LatentAppend`'s formats.
            slots: `[T, K]`, each `page * page_size + row`. Negative slots are skipped, and a repeat counts each time.
            lengths: `[T]`: how many of a row's slots are read.
            extra: `(cache, slots)` or `(cache, slots, lengths)`: more keys, from a second cache of the same format.
            sinks: `[H]`: a further logit for each head, whose value is zero.
            k_scale: Plain FP8 means `stored * k_scale`, in both caches. A float, or float32 with one element.
        """
        keys = (cache, slots, lengths, *_three_of(extra), k_scale)
        return self._attend(*halves_of("query", query), *keys, sinks, out, return_lse)

    def _prepare(self, query: Layout, rotary: Layout | None, *others: Any) -> Job:
        cache, slots, lengths, extra_cache, extra_slots, extra_lengths, k_scale, sinks, out, return_lse = others
        checks.shape(query, "T", "H", "D")
        query, rotary, head_size = self._queries(query, rotary)
        result, lse, new = self._results(query, self.value_size, sinks, out, return_lse)

        def as_sequences(slots: Layout) -> Layout:
            checks.shape(slots, query.shape[0], "K")
            return slots.broadcast(1)

        main = ListArguments(cache, as_sequences(slots), lengths, _RULES)
        extra = extra_cache and ListArguments(extra_cache, as_sequences(extra_slots), extra_lengths, _EXTRA_RULES)
        arrays = {"query": query, "rotary_query": rotary, "out": result, "lse": lse}
        rows: dict[str, Any] = {name: array.broadcast(1) for name, array in arrays.items() if array}
        return self._job(self._listed_problem(head_size, main, extra, k_scale, sinks=sinks, **rows), new)

    def _key_list(self, given: ListArguments, query: Layout, head_size: int) -> KeyList:
        checks.dtype(given.slots, checks.INTEGERS)
        checks.token_count(given.slots, given.slots.size)
        checks.within(f"the number of {given.slots.name} for a query", given.slots.shape[2], 0, LIMIT // 2)
        if given.lengths:
            checks.index_vector(given.lengths, query.shape[0])
        return KeyList(self._cache(given.cache, query, head_size), given.slots, given.rules.bad_slot)

    def _listed_problem(
        self, head_size: int, main: ListArguments, extra: ListArguments | None, k_scale: Any, query: Layout, **rest: Any
    ) -> Problem:
        """Builds the `Problem`. The first axes of `query` and of the other arrays of rows are `[sequence, query]`."""
        listed, (sequences, queries) = self._key_list(main, query, head_size), query.shape[:2]
        cache: LatentCache = listed.cache
        batch = Batch(sequences, sequences, queries, main.slots.shape[2])
        batch = batch._replace(lengths=main.lengths, bad_length=main.rules.bad_length)
        if extra:
            rest["extra"] = self._key_list(extra, query, head_size)
            if rest["extra"].cache.codes != cache.codes:
                rows = f"rows of {extra.cache.shape[2]} {extra.cache.dtype}"
                raise ValueError(f"{extra.cache.name} has {rows}, but needs the format of {main.cache.name}")
            batch = batch._replace(
                extra_keys=extra.slots.shape[2], extra_lengths=extra.lengths, bad_extra_length=extra.rules.bad_length
            )
        rest |= {"key_scale": cache.checked_scale(k_scale), "empty_lse": self._empty_lse}
        return Problem(batch, self._scoring(False), query, cache, None, listed=listed, **rest)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens, rng = inputs.tokens, inputs.rng
        query, slots = inputs.normal(tokens, 17, 128, dtype="float16"), rng.integers(-1, 48, (tokens, 9), np.int32)
        keys = {"cache": inputs.normal(3, 16, 128, dtype=FP8), "slots": slots, "lengths": rng.integers(0, 10, tokens)}
        rest = {"sinks": inputs.normal(17), "k_scale": 0.5, "out": np.ones_like(query), "return_lse": True}
        yield Example(
            "sparse_fp8",
            SparseAttention(0.1, value_size=128),
            {"query": query, **keys, **rest},
            written=("out",),
            aligned=("query", "cache", "out"),
            bad=("lengths", 1, 10),
            tolerance=2e-3,
        )


def _three_of(extra: Any) -> tuple[Any, Any, Any]:
    if extra is None:
        return None, None, None
    if not isinstance(extra, (tuple, list)) or len(extra) not in (2, 3) or extra[0] is None or extra[1] is None:
        raise TypeError("extra needs to be (cache, slots) or (cache, slots, lengths)")
    return extra[0], extra[1], extra[2] if len(extra) == 3 else None
