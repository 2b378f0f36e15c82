"""Paged caches, slots and scales, as both appending ops take them. The counterpart of cache.cuh."""

from __future__ import annotations

import math
import numbers
from typing import NamedTuple

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Options
from cuops._ops import checks, fp8
from cuops._reference.cache import BAD_SLOT
from cuops._runtime.plan import Argument, Constants, indices

CACHE_INPUTS = (
    Input("key_cache"),
    Input("value_cache"),
    Input("slot_mapping", integers=True),
    Input("k_scale", optional=True),
    Input("v_scale", optional=True),
)

_NO_NUMBER = 0.0
_SMALLEST_SCALE = 2.0**-126


def check_skip_slot(skip_slot: object) -> int | None:
    return None if skip_slot is None else checks.integer("skip_slot", skip_slot, -(2**63), 2**63 - 1)


def with_scales(arrays: tuple[Array, ...], k_scale: Array, v_scale: Array) -> tuple[tuple[Array, ...], Options]:
    """A call's arrays and options. Each scale has a place among both, and uses at most one."""
    (k_array, k_number), (v_array, v_number) = _split_scale("k_scale", k_scale), _split_scale("v_scale", v_scale)
    return (*arrays, k_array, v_array), (k_number, v_number)


def _split_scale(name: str, scale: Array) -> tuple[Array, float]:
    if isinstance(scale, (float, int, numbers.Real)):
        return None, checks.float32(name, scale, _SMALLEST_SCALE)
    return scale, _NO_NUMBER


def _check_scale(name: str, array: Layout | None, number: float, quantizes: bool, cache: Layout) -> Layout | float:
    if not quantizes and (array or number != _NO_NUMBER):
        raise ValueError(
            f"{name} is given, but {cache.name} has the input's dtype; only quantising to FP8 takes a scale"
        )
    if array is None:
        return number or 1.0
    checks.dtype(array, ("float32",))
    if array.size != 1:
        raise checks.wrong_shape(array, "one element")
    return array.view((1,), (1,))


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
        k_scale: Layout | None,
        v_scale: Layout | None,
        k_number: float,
        v_number: float,
        *,
        skip_slot: int | None,
        tokens: int,
    ) -> Append:
        checks.same_dtype(value, key)
        checks.shape(key_cache, "pages", "page_size", "H", "D")
        checks.shape(value_cache, *key_cache.shape[:2], "H", "D")
        heads, scales = [], []
        for data, cache, name, array, number in (
            (key, key_cache, "k_scale", k_scale, k_number),
            (value, value_cache, "v_scale", v_scale, v_number),
        ):
            checks.dtype(cache, fp8.FP8_DTYPES if data.itemsize == 1 else (data.dtype, *fp8.FP8_DTYPES))
            if 0 in cache.shape[1:]:
                raise checks.wrong_shape(cache, "[pages, page_size, H, D] with no zero after the first")
            heads.append(first_rows(data, tokens, cache.shape[3], cache))
            scales.append(_check_scale(name, array, number, cache.itemsize != data.itemsize, cache))
        caches = checks.contiguous_rows(key_cache), checks.contiguous_rows(value_cache)
        return Append(heads[0], heads[1], *caches, slots, scales[0], scales[1], -1 if skip_slot is None else skip_slot)

    def vec(self, *divisors: int) -> tuple[int, int]:
        """The elements per access of keys, which also divide `divisors`, and of values."""
        key = math.gcd(self.key.width, self.key_cache.width, self.key.shape[2], *divisors)
        return key, math.gcd(self.value.width, self.value_cache.width, self.value.shape[2])

    def constants(self, vec: int, value_vec: int) -> Constants:
        data, key, value = (
            fp8.FP8 if a.itemsize == 1 else a.dtype for a in (self.key, self.key_cache, self.value_cache)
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
            "VEC": vec,
            "VALUE_VEC": value_vec,
        }

    def arguments(self) -> tuple[Argument, ...]:
        """The `Caches` struct."""
        fields: list[Argument] = []
        for cache, scale in ((self.key_cache, self.key_scale), (self.value_cache, self.value_scale)):
            fields += (cache, scale, 1.0) if isinstance(scale, Layout) else (cache, 0, scale)
        capacity = self.key_cache.shape[0] * self.key_cache.shape[1]
        return *fields, *indices(self.slots), self.slots.size, capacity, self.skipped, BAD_SLOT


def first_rows(array: Layout, tokens: int, head_size: int, cache: Layout | None = None) -> Layout:
    """The first `tokens` rows, as `[tokens, H, D]`. With a cache, the heads have to be those of the cache."""
    try:
        view = checks.heads(array, ("T",), head_size, cache.shape[2] if cache else None)
    except ValueError as error:
        raise ValueError(f"{error} ({cache.name} has shape {list(cache.shape)})" if cache else str(error)) from None
    if view.shape[0] < tokens:
        raise checks.wrong_shape(array, f"at least {tokens} rows, one for each entry of slot_mapping or position_ids")
    return view.narrow(0, 0, tokens)
