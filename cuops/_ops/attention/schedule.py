"""Builds the launches of an attention call. kernels_cu/attention/scheduler.cuh explains the terms."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import LIMIT, Problem
from cuops._ops.attention.teams import clusters_at_once, most_team_blocks
from cuops._runtime.fields import Fields, Int, ints
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_PARTIAL_BYTES = 47 * 2**20
_ENTRY_INTS = 8
_SCHEDULE_THREADS, _DEPTH_THREADS = 1024, 128
_NO_LIST: Fields = {"memory": Layout.null("int32"), "most_cuts": Int(0), "most_entries": Int(0)}


class Thin(NamedTuple):
    """Which sequences the first of two work lists takes."""

    most_queries: int = LIMIT
    short_keys: int = 0
    most_short_queries: int = LIMIT
    """The limit that replaces `most_queries` for a sequence of at most `short_keys` keys."""


class OnePass(NamedTuple):
    """The fields of a `Schedule` for a call without a work list."""

    shares: int = 0
    least_share: int = 0
    short_steps: int = 0
    members: int = 0


def most_cuts(loop: Loop) -> int:
    """The most cuts per head slice for which scratch memory can hold two partials each."""
    return _PARTIAL_BYTES // (2 * loop.head_slices * loop.rows * (loop.slice + 1) * 4)


def in_one_pass(gpu: Gpu, loop: Loop, workers: int, one_pass: OnePass) -> list[Plan]:
    return [*_depths(gpu, loop.problem), *loop.before, *_main(gpu, loop, _NO_LIST, workers, one_pass.shares, one_pass)]


def in_teams(gpu: Gpu, loop: Loop, blocks: int) -> list[Plan]:
    """The launches of a call in which each work tile gets a team of `blocks` blocks."""
    members = blocks * loop.shape.workers
    return in_one_pass(gpu, loop, loop.tiles * loop.head_slices * members, OnePass(members=members))


def by_work_lists(gpu: Gpu, loops: Sequence[tuple[Loop, int, int]], thin: Thin) -> list[Plan]:
    """The launches of a call with work lists. Each of the one or two `loops` has its workers and its most cuts."""
    problem, sizes = loops[0][0].problem, [_ENTRY_INTS * (1 + 2 * cuts + loop.tiles) for loop, _, cuts in loops]
    memory = Layout.new("work lists", "int32", (sum(sizes),))
    lists: list[Fields] = []
    mains: list[Plan] = []
    for start, (loop, workers, cuts) in zip((0, sizes[0]), loops, strict=False):
        own: Fields = {
            "memory": memory.narrow(0, start, 1),
            "most_cuts": Int(cuts),
            "most_entries": Int(cuts + loop.tiles),
        }
        keys, costs = loop.shape.keys, loop.costs
        tiling = {"group": loop.problem.group, "rows": loop.rows, "keys": keys, "start_steps": costs.start_steps}
        least_split = ceil_div(costs.short_keys // 2, keys) + costs.start_steps
        lists.append({"list": own, "tiling": ints(tiling), "least_split": Int(least_split)})
        mains += _main(gpu, loop, own, workers, cuts, OnePass())
    schedule = plan_launch(
        gpu,
        "attention/schedule.cu",
        "schedule",
        mask_constants(problem),
        {**mask_fields(problem), "thin": ints(thin._asdict()), "first": lists[0], "second": lists[-1]},
        thread_blocks=len(loops),
        threads=_SCHEDULE_THREADS,
        scratch=(memory,),
        least_l1=True,
    )
    return [*_depths(gpu, problem), *[plan for loop, _, _ in loops for plan in loop.before], schedule, *mains]


def _main(gpu: Gpu, loop: Loop, work_list: Fields, workers: int, cuts: int, one_pass: OnePass) -> list[Plan]:
    """The loop itself, and if there may be cuts, the kernel that joins the partials."""
    problem, shape, costs = loop.problem, loop.shape, loop.costs
    blocks, rows = ceil_div(workers, shape.workers), 2 * cuts * loop.head_slices * loop.rows
    partials = Layout.new("partials", "float32", (rows * (loop.slice + 1),)) if cuts else Layout.null("float32")
    constants = {
        **mask_constants(problem),
        "Data": problem.query.dtype,
        "Sink": problem.sinks.dtype if problem.sinks else "float32",
        "SINK_IN_LSE": problem.sink_in_lse,
        "KEY_HEADS": problem.key_heads,
        "GROUP": problem.group,
        "VALUE_SIZE": problem.out.shape[3],
        "SLICE": loop.slice,
        "TILE_ROWS": loop.rows,
        "TILE_KEYS": shape.keys,
        "START_STEPS": costs.start_steps,
        "PARTIAL_STEPS": costs.partial_steps,
        "PARTIAL_RATE": costs.partial_rate,
        "CACHED_KEYS": costs.cached_keys,
        "TEAM_BLOCKS": most_team_blocks(gpu, loop),
    }
    numbers = {"workers": blocks * shape.workers, **one_pass._asdict()}
    fields: Fields = {
        "schedule": {**mask_fields(problem), "list": work_list, **ints(numbers)},
        "results": {
            "out": problem.out,
            "lse": (problem.lse or Layout.null("float32", 3)).elements(),
            "sinks": (problem.sinks or Layout.null("float32")).elements(),
            "empty_lse": problem.empty_lse,
            "partials": partials,
            "partial_lses": partials.narrow(0, rows * loop.slice, rows),
        },
    }
    own_constants = {
        **problem.scoring_constants(),
        "HIDES_KEYS": problem.hides_keys,
        "WARP_ROWS": shape.warp_rows,
        "ROW_WARPS": shape.row_warps,
        "WORKERS": shape.workers,
        "STAGES": shape.stages,
        "BLOCKS": shape.blocks,
        "SHARED_BYTES": loop.shared_bytes,
    }
    # Blocks that start early under PDL would crowd onto a few multiprocessors. So each block asks for enough shared
    # memory that only `each` of them fit on one. Teams are as fast without that, and leave the room to the next kernel.
    cluster = max(one_pass.members // shape.workers, 1)
    each = 1 if blocks <= cluster * clusters_at_once(gpu, cluster) else shape.blocks
    least_bytes = 0 if one_pass.members else (gpu.shared_bytes + 1024) // (each + 1)
    attend = plan_launch(
        gpu,
        f"attention/{shape.file}",
        "attend",
        {**constants, **own_constants, **loop.constants},
        {**fields, "scoring": problem.scoring_fields(), **loop.fields},
        thread_blocks=blocks,
        threads=shape.threads,
        cluster=cluster,
        shared_bytes=max(loop.shared_bytes, least_bytes),
        scratch=(partials,) if cuts else (),
        hopper_only=shape.on_wgmma,
        least_l1=True,
    )
    if not cuts:
        return [attend]
    # A cut gets enough warps that a lane has 8 elements of a partial. They are limited to the warps whose registers fit
    # beside the main loop's. If none fit, they start after that loop, and the limit is what a multiprocessor holds.
    room = 32 if shape.on_wgmma or (each > 1 and not shape.is_thin) else 16
    cut_warps = max(
        min(ceil_div(loop.rows * loop.slice, 256), room * gpu.multiprocessors // (cuts * loop.head_slices)), 1
    )
    threads = 128 if shape.is_thin else 256
    combine = plan_launch(
        gpu,
        "attention/combine.cu",
        "combine",
        constants,
        {**fields, "cut_warps": Int(cut_warps)},
        thread_blocks=cuts * ceil_div(32 * cut_warps * loop.head_slices, threads),
        threads=threads,
        read_early=("schedule",),
        least_l1=True,
    )
    return [attend, combine]


def mask_constants(problem: Problem) -> Constants:
    return {**problem.batch.constants(), "TREE": problem.tree is not None}


def _tree_depths(problem: Problem) -> Layout:
    has_window = min(problem.scoring.left, problem.scoring.tree_right) < LIMIT
    is_needed = problem.tree and problem.batch.query_offsets and has_window
    return Layout.new("depths", "int32", (problem.batch.queries,)) if is_needed else Layout.null("int32")


def mask_fields(problem: Problem) -> Fields:
    """The fields of the `Batch` and `Mask` structs."""
    scoring, tree = problem.scoring, problem.tree or Layout.null("uint8", 3)
    sides = {"left": scoring.left, "right": scoring.right, "tree_right": scoring.tree_right}
    mask = {**ints({**sides, "tree_width": min(tree.shape[2], LIMIT)}), "tree": tree.elements()}
    return {"batch": problem.batch.fields(), "mask": {**mask, "depths": _tree_depths(problem)}}


def _depths(gpu: Gpu, problem: Problem) -> list[Plan]:
    if not (depths := _tree_depths(problem)).name:
        return []
    count = ceil_div(32 * depths.size, _DEPTH_THREADS)
    return [
        plan_launch(
            gpu,
            "attention/tree_depths.cu",
            "tree_depths",
            mask_constants(problem),
            mask_fields(problem),
            thread_blocks=count,
            threads=_DEPTH_THREADS,
            scratch=(depths,),
        )
    ]
