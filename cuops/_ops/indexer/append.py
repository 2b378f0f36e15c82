"""IndexAppend."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, on_host, read, written
from cuops._ops import checks
from cuops._ops.cache.caches import check_skip_slot, slot_fields
from cuops._ops.cache.reference import check_append
from cuops._ops.fp8.formats import QUANTIZABLE
from cuops._ops.fp8.quant_reference import block_quant
from cuops._ops.indexer.cache import KEY_BYTES, KEY_SIZE, IndexCache
from cuops._ops.pieces import pieces
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_THREADS, _KEY_LANES = 128, 8
_LEAST_AMAX = 1e-4
"""The least magnitude from which a scale is computed, so that a key of zeros gets one too."""


@dataclass(frozen=True, kw_only=True)
class IndexAppend(Op):
    """Quantises the keys of DeepSeek's indexer to FP8, and writes each to its slot of the cache that `Indexer` reads.

    A page holds all its rows of 128 e4m3, and then a float32 scale for each, as vLLM and DeepGEMM have it. The scale is
    `max(amax, 1e-4) / 448`, rounded up to a power of two.

    Args:
        skip_slot: A slot that stands for padding, as negative ones always do.

    Example:
        >>> import numpy as np
        >>> cache = np.zeros((2, 4, 132), np.uint8)  # two pages of four keys
        >>> IndexAppend()(np.full((1, 128), 896, "bfloat16"), cache, [0])
        >>> int(cache[0, 0, 0]), cache[0].ravel()[4 * 128 :].view(np.float32).tolist()  # the code of 448, and scales
        (126, [2.0, 0.0, 0.0, 0.0])
    """

    skip_slot: int | None = None

    _ARGUMENTS = (read("keys"), written("cache"), index("slot_mapping"))

    def __post_init__(self) -> None:
        self._set(skip_slot=check_skip_slot(self.skip_slot))

    def __call__(self, keys: Array, cache: Array, slot_mapping: Array) -> None:
        """Token t goes to row `slot % page_size` of page `slot // page_size`, for the slot `slot_mapping[t]`.

        Args:
            keys: `[T, 128]` in float16, bfloat16 or float32. Rows past `slot_mapping` are ignored.
            cache: FP8 `[pages, page_size, 132]`, with each page contiguous.
            slot_mapping: `[T]`.
        """
        self._run((keys, cache, slot_mapping))

    def _prepare(self, keys: Layout, stored: Layout, slots: Layout) -> Job:
        cache = _checked_cache(keys, stored, slots)
        if keys.shape[0] < slots.size:
            raise checks.wrong_shape(keys, f"at least {slots.size} rows, one for each entry of slot_mapping")
        return _job(keys, cache, slots, -1 if self.skip_slot is None else self.skip_slot, exact=False)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        pages = inputs.tokens // 4 + 2
        arguments = {
            "keys": inputs.normal(inputs.tokens, KEY_SIZE),
            "cache": np.ones((pages, 4, KEY_BYTES), np.uint8),
            "slot_mapping": inputs.rng.permutation(4 * pages)[: inputs.tokens],
        }
        bad = "slot_mapping", 1, 4 * pages
        yield Example("index_append", IndexAppend(), arguments, written=("cache",), aligned=("cache",), bad=bad)


@dataclass(frozen=True)
class QuantAndCache(Op):
    """`IndexAppend` with vLLM's arguments, in which there may be more slots than keys."""

    exact_scales: bool
    """Whether scales are left as they are, and not rounded up to powers of two."""

    _ARGUMENTS = (read("k"), written("kv_cache"), index("slot_mapping"))

    def _prepare(self, keys: Layout, stored: Layout, slots: Layout) -> Job:
        cache = _checked_cache(keys, stored, slots)
        return _job(keys, cache, slots.narrow(0, 0, min(slots.size, keys.shape[0])), -1, self.exact_scales)


def _checked_cache(keys: Layout, stored: Layout, slots: Layout) -> IndexCache:
    checks.dtype(keys, QUANTIZABLE)
    checks.shape(keys, "T", KEY_SIZE)
    checks.index_vector(slots, "T")
    return IndexCache.checked(stored, alignment=4)


def _job(keys: Layout, cache: IndexCache, slots: Layout, skipped: int, exact: bool) -> Job:
    arguments = checks.contiguous_rows(keys).narrow(0, 0, slots.size), cache, slots, skipped, exact
    return Job(on_host(_append, *arguments), lambda gpu: [_launch(gpu, *arguments)])


def _append(keys: NDArray[Any], cache: IndexCache, slots: NDArray[Any], skipped: int, exact: bool) -> None:
    check_append(slots, cache, (), skipped)
    for piece in pieces(slots.shape, KEY_SIZE):
        stored = (slots[piece] >= 0) & (slots[piece] != skipped)
        rows, place = keys[piece][stored], np.divmod(slots[piece][stored].astype(np.int64), cache.shape[1])
        codes, scales = np.empty(rows.shape, np.uint8), np.empty((len(rows), 1), np.float32)
        block_quant(codes, scales, rows, 1, exact, _LEAST_AMAX)
        cache.codes[place], cache.scales[place] = codes, scales[:, 0]


def _launch(gpu: Gpu, keys: Layout, cache: IndexCache, slots: Layout, skipped: int, exact: bool) -> Plan:
    constants: Constants = {
        "Data": keys.dtype,
        "EXACT": exact,
        "VEC": math.gcd(8, keys.width),
        "OUT_VEC": math.gcd(8, cache.codes.width),
        "PAGE_SIZE": cache.shape[1],
    }
    fields: Fields = {
        "keys": keys,
        "codes": cache.codes,
        "scales": cache.scales,
        "slots": slot_fields(slots, math.prod(cache.shape), skipped),
        "least_amax": _LEAST_AMAX,
    }
    count = ceil_div(slots.size * _KEY_LANES, _THREADS)
    return plan_launch(
        gpu, "indexer/append.cu", "index_append", constants, fields, thread_blocks=count, threads=_THREADS
    )
