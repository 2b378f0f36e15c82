"""The formats of a latent cache, and the rows that go with it. The counterpart of latent/format.cuh."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows, checked_page_size
from cuops._ops.cache.caches import check_scale
from cuops._ops.fp8.formats import FP8_DTYPES
from cuops._ops.fp8.quant_reference import block_quant, decode_fp8, decode_scales
from cuops._ops.fp8.static_scale import quantize
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants

MAX_HEAD_SIZE = 576
V32_BYTES, V4_BYTES = 656, 584
_SCALED_FORMATS = ((V32_BYTES, 576), (V4_BYTES, 512))
"""The bytes and the elements of a row."""
_TAIL_BYTES = 128
"""The 64 bfloat16 that end a row with scales."""


class LatentCache(NamedTuple):
    """A checked cache.

    Its arrays are `[page, row, ...]`, and are `Layout`s, or NumPy arrays when the reference runs. In the formats with
    block scales, their elements are bytes.
    """

    first: Any
    second: Any
    """The block scales, or the rest of each plain row if that is in a separate array, or None."""
    head_size: int
    codes: int = 0
    """The elements at the start of a row that are FP8."""
    scale_block: int = 0

    @staticmethod
    def checked(cache: Layout, rows: Layout, head_size: int, may_lack_tail: bool = False) -> LatentCache:
        """`rows` is the query, or what is appended. With `may_lack_tail`, V3.2's rows may end after their scales."""
        checks.dtype(cache, (rows.dtype, *FP8_DTYPES))
        checks.shape(cache, "pages", "page_size", "row")
        page_size = checked_page_size(cache)
        cache, size = checks.contiguous_rows(cache), cache.shape[2]
        if size == head_size:
            return LatentCache(cache, None, head_size, head_size * (cache.itemsize == 1))
        lacks_tail = may_lack_tail and (size, head_size) == (V32_BYTES - _TAIL_BYTES, 512)
        if cache.itemsize > 1 or not (lacks_tail or (size, head_size) in _SCALED_FORMATS):
            raise ValueError(
                f"{cache.name} has rows of {size} {cache.dtype}, which matches no format for the {head_size} "
                f"elements of {rows.name}. A cache needs plain rows of {head_size}, or FP8 rows of {V32_BYTES} bytes "
                f"for 576 elements (DeepSeek-V3.2) or of {V4_BYTES} bytes for 512 (V4)"
            )
        if rows.dtype != "bfloat16":
            raise TypeError(f"{rows.name} has dtype {rows.dtype}, but a cache with rows of {size} bytes needs bfloat16")
        if page_size > 1 and cache.strides[1] != size and cache.size:
            raise ValueError(f"{cache.name} has strides {cache.strides}, but needs each page contiguous")
        if cache.shape[0] > 1 and cache.strides[0] % 16 and cache.size:
            raise ValueError(
                f"{cache.name} has pages that lie {cache.strides[0]} bytes apart, but needs a multiple of 16: use an "
                "even page size, or leave a gap after each page"
            )
        pages = cache.as_bytes()
        pages = aligned_rows(pages.view((pages.shape[0], page_size * size), (pages.strides[0], 1)), 16, "page")
        if size != V4_BYTES:
            whole = pages.split(1, page_size, size)
            return LatentCache(whole, whole.narrow(2, 512, 16), head_size, 512, 128)
        first = pages.narrow(1, 0, page_size * 576).split(1, page_size, 576)
        return LatentCache(first, pages.narrow(1, page_size * 576, page_size * 8).split(1, page_size, 8), 512, 448, 64)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """The shape of the keys, `[pages, page_size, 1, D]`."""
        return self.first.shape[0], self.first.shape[1], 1, self.head_size

    @property
    def capacity(self) -> int:
        return self.shape[0] * self.shape[1]

    def checked_scale(self, scale: Layout | float | None) -> Layout | float:
        if scale is not None and self.scale_block:
            raise ValueError(f"k_scale is given, but the rows of {self.first.name} have scales of their own")
        if isinstance(scale, Layout) and scale.size != 1:
            raise checks.wrong_shape(scale, "one element")
        return check_scale("k_scale", scale, self.codes > 0, self.first)

    def constants(self, rows: Layout) -> Constants:
        """The constants of format.cuh, given the first array of the query or of the new rows."""
        return {
            "Data": rows.dtype,
            "HEAD_SIZE": self.head_size,
            "QUERY_SPLIT": rows.shape[-1],
            "CODES": self.codes,
            "SCALE_BLOCK": self.scale_block,
            "FIRST_SIZE": self.head_size if self.codes else self.first.shape[2],
            "PAGE_SIZE": self.shape[1],
        }

    def fields(self) -> Fields:
        return {"first": self.first.as_bytes(), "second": (self.second or Layout.null("uint8", 3)).as_bytes()}

    def read(self, place: Any) -> NDArray[Any]:
        """Returns the rows at `place` as `[n, 1, D]`. Block scales are applied, but plain FP8 is not decoded."""
        parts = [part[place] for part in (self.first, self.second) if part is not None]
        if self.scale_block:
            row, scales = parts[0], parts[1].view(np.float32 if self.scale_block == 128 else np.uint8)
            factors = decode_scales(scales, (slice(None), slice(self.codes // self.scale_block)))
            values = decode_fp8(row[:, : self.codes]) * factors.repeat(self.scale_block, axis=1)
            parts = [values, row[:, -_TAIL_BYTES:].view("bfloat16").astype(np.float32)]
        return np.concatenate(parts, axis=1)[:, None]

    def write(self, place: Any, rows: NDArray[Any], scale: NDArray[np.float32] | float, least_amax: float) -> None:
        if not self.scale_block:
            self.first[place] = quantize(rows, scale).view(self.first.dtype) if self.codes else rows
            return
        blocks = rows[:, : self.codes].reshape(-1, self.scale_block)
        codes = np.empty(blocks.shape, np.uint8)
        scales = np.empty((len(blocks), 1), np.float32 if self.scale_block == 128 else np.uint8)
        block_quant(codes, scales, blocks, 1, False, least_amax)
        scales = scales.reshape(len(rows), -1).view(np.uint8)
        self.first[(*place, slice(self.codes))] = codes.reshape(len(rows), -1)
        if self.head_size > self.codes:
            self.first[(*place, slice(-_TAIL_BYTES, None))] = rows[:, self.codes :].view(np.uint8)
        self.second[place] = np.pad(scales, ((0, 0), (0, self.second.shape[2] - scales.shape[1])))


def halves_of(name: str, rows: Array | tuple[Array, Array]) -> tuple[Array, Array | None]:
    return (
        checks.array_pair(name, rows, "latent part, rotary part") if isinstance(rows, (tuple, list)) else (rows, None)
    )


def joined_size(latent: Layout, rotary: Layout | None) -> int:
    """Checks rows that come in one array or two, and returns their total size D."""
    if rotary:
        checks.same_dtype(rotary, latent)
        checks.shape(rotary, *latent.shape[:-1], "rotary elements")
    size = operator.index(latent.shape[-1] + (rotary.shape[-1] if rotary else 0))
    if size % 32 or not 0 < size <= MAX_HEAD_SIZE or latent.shape[-1] % 8 or latent.shape[-1] == 0:
        needed = f"rows of a multiple of 32 elements up to {MAX_HEAD_SIZE}"
        raise checks.wrong_shape(
            latent, f"a multiple of 8 elements, and with {rotary.name} {needed}" if rotary else needed
        )
    return size
