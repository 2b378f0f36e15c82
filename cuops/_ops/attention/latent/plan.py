"""Which latent loop runs, and whether in shares."""

from __future__ import annotations

import operator

from cuops._ops.attention.latent.loops import WIDE, Shape, latent_loop, portable_shape
from cuops._ops.attention.problem import Problem
from cuops._ops.attention.schedule import Schedule, check_dtype
from cuops._runtime.plan import Gpu, Plan, ceil_div

_SHORT = 128
"""Keys. Items that are no longer than this gain less from being cut than the second kernel costs."""


def _shape(gpu: Gpu, problem: Problem, rows: int, portable: bool) -> Shape:
    """For sequences of so many rows."""
    if rows > 16 and gpu.arch == 90 and not portable and problem.out.shape[3] % 128 == 0:
        return WIDE
    memory_bound = problem.key.codes == 0 and not problem.listed
    return portable_shape(gpu, problem.key.head_size, 32 if rows > 16 else 16, memory_bound)


def _schedule(gpu: Gpu, problem: Problem, shape: Shape) -> Schedule:
    check_dtype(gpu, problem.query)
    heads = operator.index(problem.query.shape[2])
    fewest = ceil_div(heads, shape.rows)
    groups = next(count for count in range(fewest, heads + 1) if heads % count == 0)
    # Without lists, heads that do not divide well can just as well be several items.
    problem = problem._replace(head_groups=groups if problem.listed or groups == fewest else 1)
    return Schedule(gpu, problem, latent_loop(gpu, problem, shape))


def plan_latent(gpu: Gpu, problem: Problem, most_queries: int | None, invariant: bool, portable: bool) -> list[Plan]:
    """`most_queries` is what the longest sequence is expected to have. Either loop takes any sequence."""
    batch, queries = problem.batch, problem.batch.queries
    if invariant or problem.listed:
        queries = 1
    elif batch.query_offsets:
        queries = ceil_div(queries, max(batch.sequences, 1)) if most_queries is None else most_queries
    shape = _shape(gpu, problem, problem.query.shape[2] * queries, portable)
    schedule = _schedule(gpu, problem, shape)
    if invariant or problem.max_logits or batch.most_keys <= _SHORT:
        return schedule.plans(0)
    items, room = ceil_div(schedule.rows, schedule.loop.rows) * schedule.lanes, schedule.room
    if problem.listed:
        # Lists are mostly full, so whole items are even. They beat shares over many waves, or in waves 7/8 full.
        is_filled = items >= 4 * room or 8 * items >= 7 * room * ceil_div(items, room)
        shares = 0 if is_filled else schedule.shares()
        if items * ceil_div(batch.most_keys, shape.tile) <= 4 * gpu.multiprocessors:  # further teams would stay idle
            shares = min(shares, max(gpu.multiprocessors // schedule.lanes, 2))
        return schedule.plans(shares)
    # The items of a prefill are best taken whole, since neighbours then read the same keys.
    is_prefill = items >= 2 * room and schedule.rows >= 2 * batch.entries * schedule.loop.rows
    shares = 0 if is_prefill and batch.sequences == 1 else schedule.shares()
    return schedule.plans(shares, chooses=bool(shares) and is_prefill)


def plan_every_shape(gpu: Gpu, problem: Problem, invariant: bool, portable: bool) -> list[Plan]:
    heads = operator.index(problem.query.shape[2])
    counts = (heads,) if invariant or problem.listed else (heads, heads + 16)
    shapes = dict.fromkeys(_shape(gpu, problem, rows, portable) for rows in counts)
    return [plan for shape in shapes for plan in _schedule(gpu, problem, shape).plans(0)]
