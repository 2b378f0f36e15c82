"""Paged caches, slots and scales, as both appending ops take them. The counterpart of cache.cuh."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from cuops._arrays import Layout
from cuops._core import Inputs, index, read, written
from cuops._ops import checks
from cuops._ops.cache.reference import BAD_SCALES, BAD_SLOT
from cuops._ops.fp8 import formats
from cuops._ops.fp8.static_scale import SMALLEST_SCALE, static_scale_fields
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields, indices
from cuops._runtime.plan import Constants

CACHE_ARGUMENTS = (
    written("key_cache"),
    written("value_cache"),
    index("slot_mapping"),
    read("k_scale", optional=True, or_number=True),
    read("v_scale", optional=True, or_number=True),
)


def check_skip_slot(skip_slot: object) -> int | None:
    return None if skip_slot is None else checks.integer("skip_slot", skip_slot, -(2**63), 2**63 - 1)


def check_scale(name: str, scale: Layout | float | None, quantizes: bool, cache: Layout) -> Layout | float:
    if scale is None:
        return 1.0
    if not isinstance(scale, Layout):
        checks.finite(name, scale, SMALLEST_SCALE)
    if not quantizes:
        raise ValueError(
            f"{name} is given, but {cache.name} has the input's dtype; only quantising to FP8 takes a scale"
        )
    if not isinstance(scale, Layout):
        return scale
    checks.dtype(scale, ("float32",))
    if scale.size == 1:
        return scale.view((1,), (1,))
    if scale.shape != cache.shape[2:3]:
        raise checks.wrong_shape(scale, f"one element, or [{cache.shape[2]}]: one for each head of {cache.name}")
    return scale


class Append(NamedTuple):
    """A checked append. The fields are the arguments of the reference."""

    key: Layout
    """`[T, H, D]`, like value."""
    value: Layout
    key_cache: Layout
    value_cache: Layout
    slots: Layout
    key_scale: Layout | float
    value_scale: Layout | float
    skipped: int

    @staticmethod
    def checked(
        key: Layout,
        value: Layout,
        key_cache: Layout,
        value_cache: Layout,
        slots: Layout,
        k_scale: Layout | float | None,
        v_scale: Layout | float | None,
        *,
        skip_slot: int | None,
        tokens: int,
    ) -> Append:
        checks.same_dtype(value, key)
        checks.shape(key_cache, "pages", "page_size", "H", "D")
        checks.shape(value_cache, *key_cache.shape[:2], "H", "D")
        heads, scales = [], []
        for data, cache, name, scale in (
            (key, key_cache, "k_scale", k_scale),
            (value, value_cache, "v_scale", v_scale),
        ):
            checks.dtype(cache, formats.FP8_DTYPES if data.itemsize == 1 else (data.dtype, *formats.FP8_DTYPES))
            if 0 in cache.shape[1:]:
                raise checks.wrong_shape(cache, "[pages, page_size, H, D] with no zero after the first")
            heads.append(first_rows(data, tokens, cache.shape[3], cache))
            scales.append(check_scale(name, scale, cache.itemsize != data.itemsize, cache))
        caches = checks.contiguous_rows(key_cache), checks.contiguous_rows(value_cache)
        return Append(heads[0], heads[1], *caches, slots, scales[0], scales[1], -1 if skip_slot is None else skip_slot)

    @staticmethod
    def nothing(key: Layout) -> Append:
        """An append of these keys that stores nothing: it has no values, no slots and no pages."""
        cache = Layout.new("", key.dtype, (0, 1, *key.shape[1:]))
        return Append(key, key.narrow(1, 0, 0), cache, cache, Layout.null("int32"), 1.0, 1.0, -1)

    def vec(self, *divisors: int) -> tuple[int, int]:
        """The elements per access for keys and for values. The first also divides each of `divisors`."""
        key = math.gcd(self.key.width, self.key_cache.width, self.key.shape[2], *divisors)
        return key, math.gcd(self.value.width, self.value_cache.width, self.value.shape[2])

    def constants(self, vec: int, value_vec: int) -> Constants:
        for array in (self.key, self.value):
            checks.row_size(array, *array.shape[1:])
        if self.key_cache.shape[1] > checks.MAX_TOKENS:
            raise checks.wrong_shape(self.key_cache, f"pages of at most {checks.MAX_TOKENS} slots on a GPU")
        data, key, value = (
            formats.FP8 if a.itemsize == 1 else a.dtype for a in (self.key, self.key_cache, self.value_cache)
        )
        return {
            "Data": data,
            "KeyStored": key,
            "ValueStored": value,
            "KEY_HEADS": self.key.shape[1],
            "HEAD_SIZE": self.key.shape[2],
            "VALUE_HEADS": self.value.shape[1],
            "VALUE_SIZE": self.value.shape[2],
            "PAGE_SIZE": self.key_cache.shape[1],
            "KEY_SCALES": self.key_scale.size if isinstance(self.key_scale, Layout) else 1,
            "VALUE_SCALES": self.value_scale.size if isinstance(self.value_scale, Layout) else 1,
            "VEC": vec,
            "VALUE_VEC": value_vec,
        }

    def fields(self) -> Fields:
        """The `Caches` struct."""
        keys = _cache_fields(self.key_cache, self.key_scale, BAD_SCALES[0])
        return {
            "keys": keys,
            "values": _cache_fields(self.value_cache, self.value_scale, BAD_SCALES[1]),
            "slots": slot_fields(self.slots, self.key_cache.shape[0] * self.key_cache.shape[1], self.skipped),
        }


def slot_fields(slots: Layout, capacity: int, skipped: int) -> Fields:
    """The `Slots` struct."""
    return {
        "mapping": indices(slots),
        "count": slots.size,
        "capacity": capacity,
        "skipped": skipped,
        "bad_slot": BAD_SLOT,
    }


def _cache_fields(cache: Layout, scale: Layout | float, rule: IndexRule) -> Fields:
    return {**static_scale_fields(scale, rule), "pages": cache}


def first_rows(array: Layout, tokens: int, head_size: int, cache: Layout | None = None) -> Layout:
    """The first `tokens` rows, as `[tokens, H, D]`. With a cache, the heads have to be those of the cache."""
    try:
        view = checks.heads(array, ("T",), head_size, cache.shape[2] if cache else None)
    except ValueError as error:
        raise ValueError(f"{error} ({cache.name} has shape {list(cache.shape)})" if cache else str(error)) from None
    if view.shape[0] < tokens:
        raise checks.wrong_shape(array, f"at least {tokens} rows, one for each entry of slot_mapping or position_ids")
    return view.narrow(0, 0, tokens)


def example_caches(inputs: Inputs, dtype: str) -> tuple[dict[str, Any], tuple[str, int, int]]:
    """Returns caches for two heads with the tokens' slots, and an example's `bad`."""
    pages = inputs.tokens // 4 + 2
    caches = {name: np.ones((pages, 4, 2, 128), dtype) for name in ("key_cache", "value_cache")}
    slots = inputs.rng.permutation(4 * pages)[: inputs.tokens]
    return {**caches, "slot_mapping": slots}, ("slot_mapping", 1, 4 * pages)
