"""The shapes of the two latent loops, and their constants and fields."""

from __future__ import annotations

import functools
from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops.attention.latent.cache import LatentCache
from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import KeyList, Problem
from cuops._ops.cache.reference import BAD_SCALES
from cuops._ops.fp8.static_scale import static_scale_fields
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, ceil_div

_SMALL_BYTES = 1024
"""For barriers, and for which rows are keys."""
_PREFETCHED = 128
"""Keys, for each multiprocessor."""
_PIECE_KEYS = 7
"""For each row of a piece: the keys that take about as long as writing and joining it."""


class Shape(NamedTuple):
    """A configuration of latent/portable.cu or latent/wide.cu."""

    rows: int
    tile: int
    stages: int
    blocks: int
    """On a multiprocessor."""

    @property
    def is_wide(self) -> bool:
        return self.rows == 64

    def shared_bytes(self, head_size: int) -> int:
        row_bytes = 128 * ceil_div(head_size, 64)
        # The queries, the weights and their softmax; or two halves of the scores.
        exchange = 64 * (row_bytes + 2 * self.tile) + 2048 if self.is_wide else self.rows * self.tile * 8
        return self.stages * self.tile * row_bytes + exchange + _SMALL_BYTES


WIDE = Shape(64, 64, 2, 1)


@functools.cache
def portable_shape(gpu: Gpu, head_size: int, rows: int, memory_bound: bool) -> Shape:
    """With up to so many rows. Registers hold two slabs of 16, in one block or in two."""
    shapes = [Shape(32, 32, stages, 1) for stages in (3, 2) if rows > 16]
    # One slab keeps up with device memory, and makes half as many pieces.
    shapes += [Shape(16, 32, stages, 1) for stages in (5, 4) if memory_bound]
    shapes += [Shape(16, tile, stages, blocks) for tile in (32, 16) for blocks in (2, 1) for stages in (3, 2)]
    # Each block takes 1 KiB more than it asks for.
    return next(s for s in shapes if s.blocks * (s.shared_bytes(head_size) + 1024) <= gpu.shared_bytes + 1024)


def latent_loop(gpu: Gpu, problem: Problem, shape: Shape) -> Loop:
    cache, batch, extra = problem.key, problem.batch, problem.extra
    threads = 3 * 128 if shape.is_wide else 8 * shape.rows
    main = problem.listed or KeyList(cache, batch.table.broadcast(1), batch.bad_page)
    caches = [cache, extra.cache] if extra else [cache]
    constants: Constants = {
        **cache.constants(problem.query),
        "LISTED": problem.listed is not None,
        "REPORTS": main.bad_slot is not None,
        "Page": main.slots.dtype,
        "ExtraSlot": (extra or main).slots.dtype,
        "EXTRA_PAGE_SIZE": extra.cache.shape[1] if extra else 1,
        "MAX_LOGITS": problem.max_logits is not None,
        "WARP_ROWS": 16,
        "TEAM_WARPS": shape.rows // 16,
        "STAGES": shape.stages,
        "BLOCKS": shape.blocks,
        "LOADERS": 128 if shape.is_wide else threads,
        "CODE_WIDTH": min(each.first.width for each in caches) if cache.codes else 16,
        # Keys that are read again are those of several items, and those of a prefill's lists, whose cache is plain.
        "READ_ONCE": problem.key_heads == 1 and not shape.is_wide and not (problem.listed and cache.codes == 0),
        "PREFETCH": _PREFETCHED // shape.blocks,
        "ITEM_COST": 0,
        "PIECE_COST": _PIECE_KEYS * shape.rows // shape.tile,
        # A tile that has to be widened first takes the portable loop twice as long.
        "PIECE_RATE": 48 if cache.codes and not shape.is_wide else 24,
    }
    nothing = KeyList(LatentCache(Layout.null("uint8", 3), None, 0), Layout.null(main.slots.dtype, 3), None)
    fields: Fields = {
        "keys": {
            "main": _source(main, cache.capacity if problem.listed else cache.shape[0]),
            "extra": _source(extra or nothing, extra.cache.capacity if extra else 0),
            "scale": static_scale_fields(problem.key_scale, BAD_SCALES[0]),
        },
        "query": {"latent": problem.query, "rotary": problem.rotary_query or problem.query},
        "max_logits": (problem.max_logits or Layout.null("float32", 3)).elements(),
    }
    # Blocks that start early would crowd onto some multiprocessors, unless each has room for just its part.
    shared_bytes = max(shape.shared_bytes(cache.head_size), (gpu.shared_bytes + 1024) // (shape.blocks + 1))
    return Loop(
        "attention/latent/wide.cu" if shape.is_wide else "attention/latent/portable.cu",
        constants,
        fields,
        rows=problem.group if problem.listed else shape.rows,  # with lists, an item is one query
        tile=shape.tile,
        slice=problem.out.shape[3],
        threads=threads,
        shared_bytes=shared_bytes,
        blocks=shape.blocks,
        on_hopper=shape.is_wide,
        join_warps=24 if shape.rows > 16 else 12,  # as many as can all run at once
    )


def _source(listed: KeyList, limit: int) -> Fields:
    """A `KeySource`."""
    return {
        **listed.cache.fields(),
        "indices": listed.slots.elements(),
        "width": listed.slots.shape[2],
        "limit": limit,
        "bad_index": listed.bad_slot or BAD_SCALES[0],  # without a rule, nothing is reported
    }
