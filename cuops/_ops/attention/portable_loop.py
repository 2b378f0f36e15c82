"""The shapes of the loop on mma.sync, for decode and for prefill, within a GPU's shared memory."""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import Problem
from cuops._runtime.plan import Gpu, ceil_div

_PREFETCHED = 2
"""Tiles, for each decoding warp. Memory delivers about that many while the previous call's pieces are joined."""
_DECODE_ITEM_COST = 3
"""Tiles. Starting an item takes a warp as long, and without this, one with many short items would finish last."""


class Sizes(NamedTuple):
    """Of one key and value as a team holds them."""

    depth: int
    slice: int
    stage_row_bytes: int

    @staticmethod
    def of(head_size: int, value_size: int, key_itemsize: int, value_itemsize: int) -> Sizes:
        depth, step = 32 * ceil_div(head_size, 32), 32 // value_itemsize
        # Sums of more than 256 columns do not fit the registers, so two teams each take half, and repeat the scores.
        columns = step * ceil_div(value_size, step * ceil_div(value_size, 256))
        panels = ceil_div(depth * key_itemsize, 128) + ceil_div(columns * value_itemsize, 128)
        return Sizes(depth, columns, 128 * panels)


class Shape(NamedTuple):
    """A configuration of portable/attend.cu, which explains the fields."""

    warp_rows: int
    team_warps: int
    teams: int
    """In a block."""
    tile: int
    stages: int
    blocks: int
    """On a multiprocessor."""

    @property
    def rows(self) -> int:
        return self.warp_rows * self.team_warps

    @property
    def threads(self) -> int:
        return 32 * self.team_warps * self.teams

    def queries_in_shared(self, sizes: Sizes) -> bool:
        return self.warp_rows * sizes.depth > 2048  # 32 registers

    def shared_bytes(self, sizes: Sizes) -> int:
        queries = self.threads * ceil_div(self.warp_rows, 16) * sizes.depth * self.queries_in_shared(sizes)
        return self.teams * self.stages * self.tile * sizes.stage_row_bytes + queries

    def filling(self, gpu: Gpu, sizes: Sizes) -> Shape:
        """With as many blocks as fit, up to its own number. Each takes 1 KiB more than it asks for."""
        return self._replace(blocks=min((gpu.shared_bytes + 1024) // (self.shared_bytes(sizes) + 1024), self.blocks))


@functools.cache
def decode_shape(gpu: Gpu, sizes: Sizes, rows: int) -> Shape:
    tile = 32 if sizes.stage_row_bytes <= 256 else 16  # of about 8 KiB
    # Four warps with two tiles in flight each keep memory busy. More would only make more pieces.
    shapes = [Shape(rows, 1, teams, tile, stages, 1) for teams in (4, 2, 1) for stages in (3, 2)]
    return next(shape for each in shapes if (shape := each.filling(gpu, sizes)).blocks)


@functools.cache
def prefill_shape(gpu: Gpu, sizes: Sizes) -> Shape:
    # Two slabs to a warp halve its reads of shared memory, where its sums leave the registers for that.
    rows = 32 if sizes.slice <= 128 else 16
    shapes = [Shape(rows, 4, 1, 64, 2, 2), Shape(rows, 4, 1, 32, 2, 2)]
    shapes += [Shape(16, warps, 1, tile, 2, 2) for warps in (4, 2, 1) for tile in (32, 16)]
    fitting = [shape for each in shapes if (shape := each.filling(gpu, sizes)).blocks]
    return max(fitting, key=lambda shape: shape.rows * shape.blocks)


def portable_loop(gpu: Gpu, problem: Problem, decode_rows: int = 0) -> Loop:
    """For decode with so many rows, or else for prefill."""
    key, value = problem.key, problem.value
    sizes = Sizes.of(operator.index(key.shape[3]), operator.index(value.shape[3]), key.itemsize, value.itemsize)
    shape = decode_shape(gpu, sizes, decode_rows) if decode_rows else prefill_shape(gpu, sizes)
    narrow, alone = [array for array in (key, value) if array.itemsize == 1], bool(decode_rows)
    constants = {
        "COPY_BYTES": 16 if all(array.width == 16 and array.shape[3] % 16 == 0 for array in narrow) else 8,
        "WARP_ROWS": shape.warp_rows,
        "TEAM_WARPS": shape.team_warps,
        "STAGES": shape.stages,
        "BLOCKS": shape.blocks,
        "QUERIES_IN_SHARED": shape.queries_in_shared(sizes),
        "ITEM_COST": _DECODE_ITEM_COST * alone,
        "PREFETCH": _PREFETCHED * shape.tile * alone,
        "READ_ONCE": alone,
    }
    # Blocks that start early would crowd onto some multiprocessors, unless each has room for just its part.
    shared_bytes = max(shape.shared_bytes(sizes), (gpu.shared_bytes + 1024) // (shape.blocks + 1))
    return Loop(
        "attention/portable/attend.cu",
        constants,
        {"query": problem.query},
        rows=shape.rows,
        tile=shape.tile,
        slice=sizes.slice,
        threads=shape.threads,
        shared_bytes=shared_bytes,
        teams=shape.teams,
        blocks=shape.blocks,
    )
