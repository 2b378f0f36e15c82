"""The tile shapes of every main loop, in one table. kernels_cu/attention/scheduler.cuh explains the terms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

from cuops._ops.attention.problem import LIMIT
from cuops._runtime.plan import Gpu, ceil_div


class Sizes(NamedTuple):
    """What the choice of a shape depends on, besides the GPU and the rows of a sequence."""

    head_size: int
    value_size: int
    key_itemsize: int
    value_itemsize: int
    one_query: bool
    """Whether each sequence has one query, in every call of this kind."""
    wgmma: bool
    """Whether a loop on wgmma can take the problem."""
    by_tma: bool = False
    latent: bool = False
    listed: bool = False
    masked: bool = False
    """Whether the call has a FlashMask."""

    @property
    def has_fp8(self) -> bool:
        return min(self.key_itemsize, self.value_itemsize) == 1

    @property
    def depth(self) -> int:
        """The head size, padded to the multiple that the mma loop works in."""
        return 32 * ceil_div(self.head_size, 32)

    @property
    def slice(self) -> int:
        """The result's columns per worker on mma.

        More than 256 do not fit in registers, so two workers then take half each, and both compute the scores.
        """
        step = 32 // self.value_itemsize
        return step * ceil_div(self.value_size, step * ceil_div(self.value_size, 256))

    @property
    def row_bytes(self) -> int:
        """The bytes of a key and its value in the portable loop's shared memory."""
        return 128 * (ceil_div(self.depth * self.key_itemsize, 128) + ceil_div(self.slice * self.value_itemsize, 128))

    @property
    def width(self) -> int:
        """The value size, padded to a width for which the wgmma loop has instructions."""
        return next(width for width in (32, 64, 80, 96, 128, 192, 256) if width >= self.value_size)


class Shape(NamedTuple):
    file: Literal["portable/attend.cu", "hopper/attend.cu", "latent/portable.cu", "latent/wide.cu"]
    rows: int
    """The rows of a work tile."""
    keys: int
    """The keys of a step."""
    stages: int
    blocks: int = 1
    """The blocks that run on one multiprocessor."""
    warp_rows: int = 16
    workers: int = 1
    """The workers in a block."""
    query_stages: int = 1

    @property
    def row_warps(self) -> int:
        return self.rows // self.warp_rows

    @property
    def is_thin(self) -> bool:
        """Whether a worker is one warp."""
        return self.file == "portable/attend.cu" and self.row_warps == 1

    @property
    def on_wgmma(self) -> bool:
        return self.file in ("hopper/attend.cu", "latent/wide.cu")

    @property
    def threads(self) -> int:
        threads = 32 * self.row_warps
        others = {"hopper/attend.cu": threads + 128, "latent/portable.cu": 4 * threads, "latent/wide.cu": 3 * threads}
        return others.get(self.file, threads * self.workers)

    def queries_in_shared(self, sizes: Sizes) -> bool:
        return self.warp_rows * sizes.depth > 2048  # 32 registers

    def shared_bytes(self, sizes: Sizes) -> int:
        keys, key_bytes, barriers = self.stages * self.keys, 128 * ceil_div(sizes.head_size, 64), 1024
        if self.file == "portable/attend.cu":
            queries = self.threads * ceil_div(self.warp_rows, 16) * sizes.depth * self.queries_in_shared(sizes)
            return self.workers * keys * sizes.row_bytes + queries
        if self.file == "hopper/attend.cu":
            values, mask = keys * 128 * ceil_div(sizes.width, 64), 1024 * ceil_div(keys, 256) * sizes.masked
            return (self.rows * self.query_stages + keys) * key_bytes + values + mask + barriers
        # The wide loop keeps its queries, probabilities and softmax state here, and the portable one two halves of the
        # scores.
        exchange = self.rows * (key_bytes + 2 * self.keys + 32) if self.on_wgmma else self.rows * self.keys * 8
        return keys * key_bytes + exchange + barriers

    def fits(self, gpu: Gpu, sizes: Sizes) -> bool:
        """Each block takes 1 KiB more than it asks for."""
        return self.blocks * (self.shared_bytes(sizes) + 1024) <= gpu.shared_bytes + 1024


def _thin(rows: int, keys: int) -> list[Shape]:
    """Four warps with two steps of 8 KiB in flight each keep memory busy. Short work tiles need a second block."""
    depths = ((3, 2), (2, 2), (3, 1), (2, 1)) if rows > 16 else ((3, 2), (3, 1), (2, 2), (2, 1))
    return [Shape("portable/attend.cu", rows, keys, *depth, rows, workers) for workers in (4, 2, 1) for depth in depths]


def _wide(warp_rows: int, warps: int, *keys: int) -> list[Shape]:
    return [Shape("portable/attend.cu", warps * warp_rows, n, 2, blocks, warp_rows) for blocks in (2, 1) for n in keys]


def _hopper(rows: int, keys: int, stages: int) -> list[Shape]:
    return [Shape("hopper/attend.cu", rows, keys, stages, query_stages=query_stages) for query_stages in (2, 1)]


def _latent(rows: int, keys: int, blocks: int, *stages: int) -> list[Shape]:
    return [Shape("latent/portable.cu", rows, keys, each, blocks) for each in stages]


class Choice(NamedTuple):
    most_rows: int
    """The choice is for sequences with at most this many rows per key head."""
    suits: Callable[[Sizes], bool]
    shapes: list[Shape]


_ONE_CONSUMER = _hopper(64, 128, 3) + _hopper(64, 128, 2)
KEY_VALUE_SHAPES = (
    Choice(8, lambda s: s.one_query and s.row_bytes <= 256, _thin(8, 32)),
    Choice(8, lambda s: s.one_query, _thin(8, 16)),
    Choice(16, lambda s: s.row_bytes <= 256, _thin(16, 32)),
    Choice(16, lambda s: True, _thin(16, 16)),
    # Hopper's producer widens FP8 more slowly than memory delivers it.
    Choice(32, lambda s: s.wgmma and s.width <= 128 and not s.has_fp8, _ONE_CONSUMER),
    Choice(32, lambda s: s.slice <= 128 and s.row_bytes <= 256, _thin(32, 32)),
    Choice(32, lambda s: s.slice <= 128, _thin(32, 16)),
    Choice(64, lambda s: s.has_fp8 or not s.wgmma, _wide(16, 4, 64, 32)),
    Choice(64, lambda s: s.wgmma and s.width <= 128, _ONE_CONSUMER),
    # With small heads, the softmax takes as long as the products, and a third consumer gains 20%. There is room for it
    # and for a deeper ring, unless the producer needs the registers because it copies without the TMA.
    Choice(LIMIT, lambda s: s.wgmma and s.by_tma and max(s.head_size, s.width) <= 64, _hopper(192, 128, 4)),
    Choice(LIMIT, lambda s: s.wgmma and s.by_tma and max(s.head_size, s.width) <= 96, _hopper(192, 96, 2)),
    Choice(LIMIT, lambda s: s.wgmma and s.width <= 128, _hopper(128, 128, 2)),
    # A wider output leaves neither registers nor shared memory for 128 keys, and 80 is 5% faster than 64.
    Choice(LIMIT, lambda s: s.wgmma, _hopper(128, 80, 2)),
    # Two slabs of 16 rows per warp halve the reads of shared memory, if the output leaves enough registers for that.
    Choice(LIMIT, lambda s: s.slice <= 64, _wide(32, 4, 64, 32)),
    # With wider heads, 64 keys spill a few words. Where two blocks fit, that is still 5% faster than 32 keys.
    Choice(LIMIT, lambda s: s.slice <= 128 and not s.has_fp8, _wide(32, 4, 64)[:1]),
    Choice(LIMIT, lambda s: s.slice <= 128, _wide(32, 4, 32)),
    *(Choice(LIMIT, lambda s: True, _wide(16, warps, *keys)) for warps, keys in ((4, (64, 32, 16)), (2, (32, 16)))),
    Choice(LIMIT, lambda s: True, _thin(16, 16)),
)

_ONE_SLAB = [shape for keys in (32, 16) for blocks in (2, 1) for shape in _latent(16, keys, blocks, 3, 2)]
LATENT_SHAPES = (
    # A single slab of 16 rows keeps up with device memory, and makes half as many partials.
    Choice(16, lambda s: not s.has_fp8 and not s.listed, _latent(16, 32, 1, 5, 4)),
    Choice(16, lambda s: True, _ONE_SLAB),
    Choice(LIMIT, lambda s: s.wgmma, [Shape("latent/wide.cu", 64, 64, 2)]),
    # Registers hold two slabs, in one block or in two.
    Choice(LIMIT, lambda s: True, _latent(32, 32, 1, 3, 2) + _ONE_SLAB),
)


@functools.cache
def shapes_for(gpu: Gpu, sizes: Sizes) -> dict[int, Shape]:
    """Maps each limit on a sequence's rows, in rising order, to the first shape in the table that suits and fits."""
    found: dict[int, Shape] = {}
    for most_rows, suits, shapes in LATENT_SHAPES if sizes.latent else KEY_VALUE_SHAPES:
        for shape in shapes if most_rows not in found and suits(sizes) else ():
            if shape.fits(gpu, sizes):
                found.setdefault(most_rows, shape)
    return found
