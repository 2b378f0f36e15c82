"""CacheAppend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Job, Op, Options, on_host
from cuops._ops import checks, fp8
from cuops._ops.cache import CACHE_INPUTS, Append, check_skip_slot, with_scales
from cuops._reference.cache import cache_append
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS = 128


@dataclass(frozen=True, kw_only=True)
class CacheAppend(Op):
    """Writes each token's key and value to its slot of a paged cache.

    Args:
        skip_slot: A slot that stands for padding, as negative ones always do.

    Example:
        >>> import numpy as np
        >>> keys, values = np.zeros((2, 2, 2, 1, 1))  # each has two pages of two slots
        >>> new = np.array([7.0, 9.0]).reshape(2, 1, 1)
        >>> CacheAppend()(new, new, keys, values, [3, -1])
        >>> keys.ravel().tolist()
        [0.0, 0.0, 0.0, 7.0]
    """

    skip_slot: int | None = None

    _INPUTS = (Input("key"), Input("value"), *CACHE_INPUTS)

    def __post_init__(self) -> None:
        self._set(skip_slot=check_skip_slot(self.skip_slot))

    def __call__(
        self,
        key: Array,
        value: Array,
        key_cache: Array,
        value_cache: Array,
        slot_mapping: Array,
        *,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
    ) -> None:
        """Token t goes to `cache[slot // page_size, slot % page_size]`, for the slot `slot_mapping[t]`.

        Args:
            key: `[T, H, D]` or `[T, H*D]`, like value, which may have another D. Rows past `slot_mapping` are ignored.
            key_cache: `[pages, page_size, H, D]` with any strides, like value_cache. Of the input's dtype, or FP8.
            slot_mapping: `[T]`.
            k_scale: An FP8 cache stores `key / k_scale`, saturated. A float or a one-element float32 array.
        """
        self._run(*with_scales((key, value, key_cache, value_cache, slot_mapping), k_scale, v_scale))

    def plan(
        self,
        key: Array,
        value: Array,
        key_cache: Array,
        value_cache: Array,
        slot_mapping: Array,
        *,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
    ) -> Plan:
        """The launch that this call would make."""
        return self._plan(*with_scales((key, value, key_cache, value_cache, slot_mapping), k_scale, v_scale))

    def _written(self, options: Options) -> tuple[str, ...]:
        return ("key_cache", "value_cache")

    def _prepare(
        self, key: Layout, value: Layout, key_cache: Layout, value_cache: Layout, slots: Layout, *scales: Any
    ) -> Job:
        checks.dtype(key, (*checks.FLOATS, *fp8.FP8_DTYPES))
        checks.index_vector(slots, "T")
        append = Append.checked(
            key, value, key_cache, value_cache, slots, *scales, skip_slot=self.skip_slot, tokens=slots.size
        )
        return Job(on_host(cache_append, *append), lambda gpu: [_plan(gpu, append)])


@dataclass(frozen=True, kw_only=True)
class CacheCopy(CacheAppend):
    """The append for a caller who has said that the caches are not quantised."""

    def _prepare(
        self, key: Layout, value: Layout, key_cache: Layout, value_cache: Layout, slots: Layout, *scales: Any
    ) -> Job:
        checks.same_dtype(key_cache, key)
        checks.same_dtype(value_cache, value)
        return super()._prepare(key, value, key_cache, value_cache, slots, *scales)


def _plan(gpu: Gpu, append: Append) -> Plan:
    vec, value_vec = append.vec()
    threads = max(append.key.size // vec, append.value.size // value_vec)
    constants, arguments = append.constants(vec, value_vec), (append.key, append.value, *append.arguments())
    blocks = ceil_div(threads, _THREADS)
    return plan_launch(gpu, "cache_append.cu", "cache_append", constants, arguments, blocks=blocks, threads=_THREADS)
