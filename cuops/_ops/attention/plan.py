"""Which loops run over separate keys and values, and whether in shares."""

from __future__ import annotations

from cuops._ops.attention.hopper_loop import hopper_loop
from cuops._ops.attention.key_value import with_keys
from cuops._ops.attention.portable_loop import portable_loop
from cuops._ops.attention.problem import LIMIT, Batch, Problem
from cuops._ops.attention.schedule import Schedule, check_dtype
from cuops._runtime.plan import Gpu, Plan, ceil_div

_DECODE_ROWS = 16
"""A sequence of at most so many rows is one for the decode shape."""
_LEAST_PREFILL_SHARE = 256
"""Keys. A piece of 128 rows is as large as so many."""
_SHORT_DECODE, _SHORT_PREFILL = 256, 1024
"""Keys. Items that are no longer than this gain less from being cut than the second kernel costs."""


class _Launches:
    """The launches of one problem."""

    def __init__(self, gpu: Gpu, problem: Problem, portable: bool) -> None:
        check_dtype(gpu, problem.query)
        self.gpu, self.problem, self.portable = gpu, problem, portable
        right = problem.scoring.right if problem.tree is None else problem.scoring.tree_right
        self.longest = min(problem.batch.keys, problem.scoring.left + right + problem.batch.queries)

    def decode(self, most_queries: int = LIMIT) -> list[Plan]:
        gpu, problem, batch = self.gpu, self.problem, self.problem.batch
        # Only for a paged batch without offsets is the number of rows the same in every call.
        one_each = batch.table and not batch.query_offsets and batch.queries == 1
        rows = 8 if one_each and problem.group <= 8 else _DECODE_ROWS
        schedule = Schedule(gpu, problem, with_keys(portable_loop(gpu, problem, rows), problem))
        is_short = self.longest <= _SHORT_DECODE and batch.sequences * schedule.lanes >= 2 * gpu.multiprocessors
        return schedule.plans(0 if is_short else schedule.shares(), queries=(1, most_queries))

    def prefill(self, fewest_queries: int = 1, *, whole_items: bool = False) -> list[Plan]:
        gpu, problem, batch = self.gpu, self.problem, self.problem.batch
        loop = with_keys((None if self.portable else hopper_loop(gpu, problem)) or portable_loop(gpu, problem), problem)
        schedule = Schedule(gpu, problem, loop)
        # Whole items keep neighbouring blocks on the same keys, so they are best wherever there are enough of them.
        few = schedule.rows * schedule.lanes <= 2 * loop.rows * loop.blocks * gpu.multiprocessors
        # Unless one is far longer than the rest, as that of a short chunk over a long context is.
        may_be_uneven = batch.sequences > 1 and (bool(batch.lengths) or not _has_few_keys(batch))
        shares = 0
        if not whole_items and self.longest > _SHORT_PREFILL and (few or may_be_uneven):
            shares = schedule.shares()
        least_share = ceil_div(_LEAST_PREFILL_SHARE, loop.tile)
        return schedule.plans(shares, least_share, queries=(fewest_queries, LIMIT), chooses=bool(shares) and not few)


def _has_few_keys(batch: Batch) -> bool:
    """Where there are about as many queries as keys, as in a packed prefill, a short sequence has few keys too."""
    return not batch.table and (not batch.key_offsets or batch.keys <= 2 * batch.queries)


def plan_attention(gpu: Gpu, problem: Problem, most_queries: int | None, invariant: bool, portable: bool) -> list[Plan]:
    """`most_queries` is what the longest sequence is expected to have. Either shape takes any sequence."""
    launches, batch = _Launches(gpu, problem, portable), problem.batch
    if invariant:  # one shape, and no cut that other sequences could move
        return launches.prefill(whole_items=True)
    few = 0 if problem.flashmask else _DECODE_ROWS // problem.group
    if few and (batch.queries <= few or (most_queries is not None and most_queries <= few)):
        return launches.decode()
    all_alike = not batch.query_offsets or batch.sequences == 1
    if not few or all_alike or _has_few_keys(batch):
        return launches.prefill()
    return [*launches.decode(few), *launches.prefill(few + 1)]


def plan_both_shapes(gpu: Gpu, problem: Problem, invariant: bool, portable: bool) -> list[Plan]:
    launches = _Launches(gpu, problem, portable)
    decodes = problem.group <= _DECODE_ROWS and not invariant and not problem.flashmask
    return launches.prefill() + (launches.decode() if decodes else [])
