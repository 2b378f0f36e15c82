"""Describes the two main loops over separate keys and values. It is the host's side of key_value.cuh."""

from __future__ import annotations

import operator

from cuops._ops.attention.flashmask import flashmask_parts
from cuops._ops.attention.hopper import hopper_parts, on_hopper
from cuops._ops.attention.loop import Costs, Loop
from cuops._ops.attention.problem import Problem
from cuops._ops.attention.shapes import Shape, Sizes
from cuops._ops.cache.reference import BAD_SCALES
from cuops._ops.fp8.formats import FP8
from cuops._ops.fp8.static_scale import static_scale_fields
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu

_THIN = Costs(short_keys=256, least_keys=16, join_steps=5, saturating_percent=205, start_steps=3)
"""Starting a work tile has a cost, or else a warp with many short work tiles would finish last."""
_WIDE = Costs(short_keys=1024, least_keys=256, join_steps=3, partial_steps=3)
"""A partial of 128 rows is as large as 128 keys and their values, and is written and read again."""
_MIDDLE = Costs(short_keys=512, least_keys=128, join_steps=2, saturating_percent=50, partial_steps=2)
_PREFETCHED = 2
"""The steps that each thin worker prefetches. Memory delivers about that many while the previous kernel ends."""
_CACHED_BYTES = 20 * 2**20
"""The bytes of keys and values that stay in the L2 cache. Each half of an H100's L2 cache has 25 MB."""


def key_value_sizes(problem: Problem, wgmma: bool) -> Sizes:
    key, value = problem.key, problem.value
    head_size, value_size = operator.index(key.shape[3]), operator.index(value.shape[3])
    one_query, masked = problem.batch.has_one_query_each, problem.flashmask is not None
    sizes = Sizes(head_size, value_size, key.itemsize, value.itemsize, one_query, wgmma=False, masked=masked)
    return on_hopper(problem, sizes) if wgmma else sizes


def key_value_loop(gpu: Gpu, problem: Problem, sizes: Sizes, shape: Shape) -> Loop:
    key, value, scoring, copies = problem.key, problem.value, problem.scoring, problem.key_heads // problem.key.shape[2]
    mask_constants, mask_fields, summarize = flashmask_parts(gpu, problem, shape.keys)
    own_constants, own_fields = (hopper_parts if shape.on_wgmma else _portable_parts)(problem, sizes, shape)
    row_bytes = sizes.head_size * sizes.key_itemsize + sizes.value_size * sizes.value_itemsize
    constants = {
        "KeyStored": FP8 if key.itemsize == 1 else key.dtype,
        "ValueStored": FP8 if value.itemsize == 1 else value.dtype,
        "HEAD_SIZE": sizes.head_size,
        "HEAD_COPIES": copies,
        "FUSES_SCALE": scoring.softcap is None and problem.slopes is None and shape.on_wgmma,
        **mask_constants,
        **own_constants,
    }
    fields: Fields = {
        "query": problem.query,
        "keys": {"rows": key, "scales": static_scale_fields(problem.key_scale, BAD_SCALES[0])},
        "values": {"rows": value, "scales": static_scale_fields(problem.value_scale, BAD_SCALES[1])},
        "table": problem.batch.table_fields(key.shape[0]),
        "flashmask": mask_fields,
        **own_fields,
    }
    rows, columns = shape.rows, sizes.slice
    if shape.on_wgmma:  # the TMA fetches whole queries
        rows, columns = rows // problem.group * problem.group, sizes.width
    costs = _THIN if shape.is_thin else _WIDE if shape.rows > 64 else _MIDDLE
    costs = costs._replace(cached_keys=_CACHED_BYTES * copies // row_bytes)
    return Loop(problem, shape, rows, columns, shape.shared_bytes(sizes), costs, constants, fields, summarize)


def _portable_parts(problem: Problem, sizes: Sizes, shape: Shape) -> tuple[Constants, Fields]:
    narrow = [array for array in (problem.key, problem.value) if array.itemsize == 1]
    constants = {
        "COPY_BYTES": 16 if all(array.width == 16 and array.shape[3] % 16 == 0 for array in narrow) else 8,
        "QUERIES_IN_SHARED": shape.queries_in_shared(sizes),
        "PREFETCH": _PREFETCHED * shape.keys * shape.is_thin,
        "READ_ONCE": shape.is_thin,
    }
    return constants, {}
