"""The constants and fields of both loops over separate keys and values. The counterpart of key_value.cuh."""

from __future__ import annotations

from cuops._arrays import Layout
from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import Problem
from cuops._ops.cache.reference import BAD_SCALES
from cuops._ops.fp8.formats import FP8
from cuops._ops.fp8.static_scale import static_scale_fields
from cuops._runtime.fields import Fields, Int
from cuops._runtime.plan import ceil_div

_SUMMARY_INTS = 8
"""Of a `TileSummary`."""


def with_keys(loop: Loop, problem: Problem) -> Loop:
    batch, key, value, mask = problem.batch, problem.key, problem.value, problem.flashmask
    constants = {
        "KeyStored": FP8 if key.itemsize == 1 else key.dtype,
        "ValueStored": FP8 if value.itemsize == 1 else value.dtype,
        "MaskIndex": mask.dtype if mask else "int32",
        "HEAD_COPIES": problem.key_heads // key.shape[2],
        "MASK_COLUMNS": mask.shape[3] if mask else 0,
        "MASK_ENDS": problem.mask_has_ends,
        "PIECE_COST": 0,
        "PIECE_RATE": 1,
    }
    summaries = Layout.null("int32", 4)
    if mask:
        summaries = Layout.new("summaries", "int32", (*mask.shape[:2], ceil_div(batch.keys, loop.tile), _SUMMARY_INTS))
    fields: Fields = {
        "keys": {
            "keys": {"rows": key, "scales": static_scale_fields(problem.key_scale, BAD_SCALES[0])},
            "values": {"rows": value, "scales": static_scale_fields(problem.value_scale, BAD_SCALES[1])},
            "table": (batch.table or Layout.null("int32", 2)).elements(),
            "table_width": Int(batch.table.shape[1] if batch.table else 0),
            "pages": Int(key.shape[0]),
            "bad_page": batch.bad_page,
        },
        "flashmask": {
            "columns": _shared_where_single(mask or Layout.null("int32", 4)).elements(),
            "summaries": _shared_where_single(summaries),
            **dict(zip(("sequences", "heads", "tiles"), map(Int, summaries.shape), strict=False)),
        },
    }
    return loop._replace(
        constants={**constants, **loop.constants},
        fields={**fields, **loop.fields},
        summaries=summaries if mask else None,
    )


def _shared_where_single(array: Layout) -> Layout:
    """With a stride of 0 for one sequence or one head."""
    strides = [0 if length == 1 else stride for length, stride in zip(array.shape[:2], array.strides, strict=False)]
    return array.view(array.shape, (*strides, *array.strides[2:]))
