"""The FP8 cache of the indexer's keys, as vLLM and DeepGEMM have it: a page is its rows of codes, then their scales."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows
from cuops._ops.attention.problem import LIMIT
from cuops._ops.fp8.formats import FP8_DTYPES
from cuops._ops.fp8.quant_reference import decode_fp8

KEY_SIZE = 128
KEY_BYTES = KEY_SIZE + 4
"""The codes of a key and its float32 scale."""


class IndexCache(NamedTuple):
    """Two views of one array: `Layout`s, or for the reference NumPy arrays."""

    codes: Any
    """uint8 `[pages, page_size, 128]`."""
    scales: Any
    """float32 `[pages, page_size]`."""

    @staticmethod
    def checked(cache: Layout, alignment: int = 16, key_size: int = KEY_SIZE, has_head: bool = False) -> IndexCache:
        """Each page has to start on `alignment` bytes, at least 4, and its scales have to fill a multiple of that.

        With `has_head`, the cache has an axis of one head before its last, as in DeepGEMM.
        """
        checks.dtype(cache, FP8_DTYPES)
        key_bytes = key_size + 4
        checks.shape(cache, "pages", "page_size", *([1] if has_head else []), key_bytes)
        checks.token_count(cache, cache.shape[0])
        count, page_size = cache.shape[0], checks.within(f"the page size of {cache.name}", cache.shape[1], 1, LIMIT)
        if page_size * 4 % alignment:
            raise checks.wrong_shape(cache, f"a page size that is a multiple of {alignment // 4}")
        cache = checks.contiguous_rows(cache)
        if page_size > 1 and cache.strides[1] != key_bytes and cache.size:
            raise ValueError(f"{cache.name} has strides {cache.strides}, but needs each page contiguous")
        page_stride = aligned_rows(cache.narrow(1, 0, 1), alignment, "page").strides[0]
        pages = cache.as_bytes().view((count, page_size * key_bytes), (page_stride, 1))
        codes, start = pages.narrow(1, 0, page_size * key_size), pages.offset + page_size * key_size
        scales = Layout(cache.name, "float32", 4, (count, page_size), (pages.strides[0] // 4, 1), cache.address, start)
        return IndexCache(codes.split(1, page_size, key_size), scales)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of pages, and the page size."""
        return self.scales.shape[0], self.scales.shape[1]

    def read(self, place: Any) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """The unscaled keys `[..., 128]` and their scales `[...]`, at an index of pages or a pair (pages, rows)."""
        return decode_fp8(self.codes[place]), self.scales[place]
