"""CacheAppend."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read
from cuops._ops import checks
from cuops._ops.cache.caches import CACHE_ARGUMENTS, Append, check_skip_slot, example_caches
from cuops._ops.cache.reference import cache_append
from cuops._ops.fp8 import formats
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
    _unquantized: bool = field(default=False, init=False, repr=False)
    """The caller has said that the caches have the input's dtype."""

    _ARGUMENTS = (read("key"), read("value"), *CACHE_ARGUMENTS)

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
            k_scale: An FP8 cache stores `key / k_scale`, saturated. A float, or float32 with one element or `[H]`.
        """
        self._run((key, value, key_cache, value_cache, slot_mapping, k_scale, v_scale))

    def _prepare(
        self, key: Layout, value: Layout, key_cache: Layout, value_cache: Layout, slots: Layout, *scales: Any
    ) -> Job:
        checks.dtype(key, (*checks.FLOATS, *formats.FP8_DTYPES))
        if self._unquantized:
            checks.same_dtype(key_cache, key)
            checks.same_dtype(value_cache, value)
        checks.index_vector(slots, "T")
        append = Append.checked(
            key, value, key_cache, value_cache, slots, *scales, skip_slot=self.skip_slot, tokens=slots.size
        )
        return Job(on_host(cache_append, *append), lambda gpu: [_launch(gpu, append)])

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        scales = {"k_scale": np.array([0.3], np.float32), "v_scale": 0.005}
        for name, dtype, extra in (("cache_append", "bfloat16", {}), ("cache_append_fp8", formats.FP8, scales)):
            caches, bad = example_caches(inputs, dtype)
            arguments = {**inputs.heads(key=2, value=2), **caches, **extra}
            yield Example(name, CacheAppend(), arguments, written=("key_cache", "value_cache"), bad=bad)


def _launch(gpu: Gpu, append: Append) -> Plan:
    vec, value_vec = append.vec()
    lanes = max(math.prod(append.key.shape[1:]) // vec, math.prod(append.value.shape[1:]) // value_vec)
    return plan_launch(
        gpu,
        "cache/append.cu",
        "cache_append",
        append.constants(vec, value_vec),
        {"key": append.key, "value": append.value, "caches": append.fields()},
        thread_blocks=ceil_div(append.slots.size * lanes, _THREADS),
        threads=_THREADS,
    )
