"""The shapes of the loop on wgmma, and the tensor maps that feed it."""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import Problem
from cuops._runtime.fields import Fields, TensorMap
from cuops._runtime.plan import Gpu, ceil_div

_WIDTHS = (32, 64, 80, 96, 128, 192, 256)
"""Of the sums, as the products in wgmma.cuh can make them up."""
_CACHED_BYTES = 20 * 2**20
"""The keys and values that stay in the L2 cache, of which each half of the GPU has 25 MB."""
_BARRIER_BYTES = 1024
"""For the barriers and the ring of steps."""
_LEAST_BOX = 8
"""Keys. A copy of the TMA has to lie in one page, and to start a group of 8 rows in shared memory."""
_LEAST_PLAIN_SCALE = 1e-30
"""A smaller one could be flushed to 0, and would then turn a masked score into NaN."""


class Shape(NamedTuple):
    """A configuration of hopper/attend.cu, whose headers explain the fields."""

    consumers: int
    tile: int
    stages: int
    query_stages: int

    def shared_bytes(self, head_size: int, width: int) -> int:
        queries, keys = 64 * self.consumers * self.query_stages, self.tile * self.stages
        return 128 * ((queries + keys) * ceil_div(head_size, 64) + keys * ceil_div(width, 64)) + _BARRIER_BYTES


@functools.cache
def hopper_shape(gpu: Gpu, head_size: int, width: int, by_tma: bool) -> Shape:
    # With small heads, the softmax is as long as the products. A third consumer gains 20%, and there is room for it and
    # for a deeper ring, unless the producer needs the registers to copy with.
    if max(head_size, width) <= 64 and by_tma:
        return Shape(3, 128, 4, 2)
    # Sums wider than 128 leave neither registers nor shared memory for 128 keys, and 80 is 5% faster than 64.
    shapes = [Shape(2, tile, 2, query_stages) for tile in (128, 80) for query_stages in (2, 1)]
    return next(
        shape
        for shape in shapes
        if shape.shared_bytes(head_size, width) <= gpu.shared_bytes and (shape.tile < 128 or width <= 128)
    )


def _mapped(array: Layout) -> Layout | None:
    """As a tensor map takes it: not empty, and with positive strides, also on axes of one entry."""
    strides = [stride if length > 1 else 8 for length, stride in zip(array.shape, array.strides, strict=True)][:-1]
    fits = array.itemsize == 2 and array.size and all(0 < stride < 2**39 for stride in strides)
    return array.view(array.shape, (*strides, 1)) if fits else None


def hopper_loop(gpu: Gpu, problem: Problem) -> Loop | None:
    """None if the problem is one for the portable loop."""
    batch, group = problem.batch, problem.group
    head_size, value_size = operator.index(problem.key.shape[3]), operator.index(problem.value.shape[3])
    has_fp8 = min(problem.key.itemsize, problem.value.itemsize) == 1
    # FP8 is widened in the producer's registers. Wider heads overflow those, and take twice the portable loop's time.
    if gpu.arch != 90 or max(head_size, value_size) > (128 if has_fp8 else _WIDTHS[-1]) or group > 128:
        return None
    if not (query := _mapped(problem.query.split(2, problem.key_heads, group))):
        return None
    width = next(width for width in _WIDTHS if width >= value_size)
    key, value = _mapped(problem.key), _mapped(problem.value)
    by_tma = bool(key and value) and batch.page_size % _LEAST_BOX == 0
    shape = hopper_shape(gpu, head_size, width, by_tma)
    box_keys, queries = math.gcd(batch.page_size, shape.tile) * by_tma, 64 * shape.consumers // group

    query_map = TensorMap(query, (1, queries, 1, group, 64))
    fields: Fields = {
        "query_map": query_map,
        "key_map": TensorMap(key, (1, box_keys, 1, 64)) if key and by_tma else query_map,
        "value_map": TensorMap(value, (1, box_keys, 1, 64)) if value and by_tma else query_map,
        "section_heads": _section_heads(problem),
    }
    scoring = problem.scoring
    constants = {
        "WARP_ROWS": 16,
        "TEAM_WARPS": 4 * shape.consumers,
        "STAGES": shape.stages,
        "QUERY_STAGES": shape.query_stages,
        "BOX_KEYS": box_keys,
        "PLAIN_SCALE": scoring.softcap is None and problem.key.itemsize == 2 and scoring.scale > _LEAST_PLAIN_SCALE,
        "PRODUCER_REGISTERS": _producer_registers(shape, width, by_tma, has_fp8),
        "ITEM_COST": 0,
        "PRODUCER_WARPS": 1 if box_keys == shape.tile else 4,
    }
    return Loop(
        "attention/hopper/attend.cu",
        constants,
        fields,
        rows=queries * group,
        tile=shape.tile,
        slice=width,
        threads=128 * (shape.consumers + 1),
        shared_bytes=shape.shared_bytes(head_size, width),
        on_hopper=True,
        draws=True,
    )


def _producer_registers(shape: Shape, width: int, by_tma: bool, has_fp8: bool) -> int:
    """What the consumers can spare. A spill costs the producer little, since it works ahead."""
    if shape.consumers == 3:
        return 32  # which leaves them 160
    if width > 128:
        return 24 if by_tma else 40  # their sums alone take up to 128
    # Threads that copy hold addresses, and for FP8 the tiles too. The consumers keep at least 200.
    return 56 if by_tma else 104 if has_fp8 else 88


def _section_heads(problem: Problem) -> int:
    """The most key heads, among the divisors of all, whose keys of an average sequence fit the L2 cache."""
    batch, heads = problem.batch, problem.key_heads
    row_bytes = sum(array.shape[3] * array.itemsize for array in (problem.key, problem.value))
    room = _CACHED_BYTES * (batch.sequences if batch.key_offsets else 1) * (heads // problem.key.shape[2])
    return next(n for n in range(heads, 0, -1) if heads % n == 0 and (n == 1 or n * batch.keys * row_bytes <= room))
