"""The kernels' arguments for a FlashMask, and the launches that summarise it. The host's side of flashmask.cuh."""

from __future__ import annotations

from cuops._arrays import Layout
from cuops._ops.attention.problem import Problem
from cuops._runtime.fields import Fields, Int, ints
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_THREADS, _SUMMARY_INTS = 128, 8
_MOST_AT_TOP = 128
"""The most summaries in the top level. Scanning this many is faster than launching a kernel for another level."""


def flashmask_parts(gpu: Gpu, problem: Problem, tile_keys: int) -> tuple[Constants, Fields, tuple[Plan, ...]]:
    mask, keys = problem.flashmask or Layout.null("int32", 4), problem.batch.keys
    constants: Constants = {
        "MaskIndex": mask.dtype,
        "MASK_COLUMNS": mask.shape[3],
        "MASK_ENDS": problem.mask_has_ends,
        "TILE_KEYS": tile_keys,
    }
    counts = [ceil_div(keys, tile_keys)] if problem.flashmask else []
    while counts and counts[-1] > _MOST_AT_TOP:
        counts.append(ceil_div(counts[-1], 32))
    sequences, heads = mask.shape[:2]
    summaries = Layout.new("summaries", "int32", (sequences, heads, sum(counts), _SUMMARY_INTS)) if counts else mask
    fields: Fields = {
        "columns": _shared_where_single(mask).elements(),
        "summaries": _shared_where_single(summaries),
        "tiles": Int(counts[0] if counts else 0),
        "levels": Int(len(counts)),
    }

    def summarize(level: int, count: int) -> Plan:
        sizes = {"sequences": sequences, "heads": heads, "keys": keys, "level": level}
        return plan_launch(
            gpu,
            "attention/summarize.cu",
            "summarize",
            constants,
            {"mask": fields, **ints(sizes)},
            thread_blocks=ceil_div(32 * sequences * heads * count, _THREADS),
            threads=_THREADS,
            scratch=(summaries,),
        )

    return constants, fields, tuple([summarize(level, count) for level, count in enumerate(counts)])


def _shared_where_single(array: Layout) -> Layout:
    """Gives the axis of sequences or of heads a stride of 0 if it has one entry, so that all share that entry."""
    strides = [0 if length == 1 else stride for length, stride in zip(array.shape[:2], array.strides, strict=False)]
    return array.view(array.shape, (*strides, *array.strides[2:]))
