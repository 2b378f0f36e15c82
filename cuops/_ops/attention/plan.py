"""Chooses a call's tile shape, and how its work is handed out. kernels_cu/attention/scheduler.cuh explains the terms.

The host knows only the sizes of the arrays. From those it picks the shape that suits the longest expected sequence, and
decides whether the call is small. Every choice gives the right result for any lengths, since the GPU divides the work.
"""

from __future__ import annotations

import dataclasses

from cuops._ops.attention.arguments import check_gpu_dtype
from cuops._ops.attention.key_value import key_value_loop, key_value_sizes
from cuops._ops.attention.latent.loops import latent_loop, latent_sizes
from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import LIMIT, Problem
from cuops._ops.attention.schedule import OnePass, Thin, by_work_lists, in_one_pass, in_teams, most_cuts
from cuops._ops.attention.shapes import Shape, shapes_for
from cuops._ops.attention.teams import team_blocks
from cuops._runtime.plan import Gpu, Plan, ceil_div

ONE_PASS_SEQUENCES = 256
"""With more sequences, each warp would take longer to add up their lengths than a kernel takes to write a work list."""
ONE_PASS_WAVES = 2
"""With more work tiles per worker, whole tiles balance the load, and neighbours share their keys in the L2 cache."""
CUTS_PER_WORKER = 2
"""The cuts that a work list may have per worker. With two, no KV split is longer than half of a worker's load."""
TINY_ROWS, TINY_KEYS = 64, 128
"""A sequence within both limits is tiny: it would leave most of a wide work tile's matrix products unused."""
TINY_QUERIES = 48
"""If sequences have more queries than this on average, too few of them are tiny to need a loop of their own."""
THIN_FILL = 8
"""The fewest thin work tiles per multiprocessor that pay for a loop of their own."""
FEW_LISTED_STEPS = 6
"""The most steps per multiprocessor for which sparse attention takes tiles of 16 heads.

With more, it pays to read each key once for 64 heads.
"""


@dataclasses.dataclass
class _Planner:
    gpu: Gpu
    problem: Problem
    invariant: bool
    portable: bool

    def __post_init__(self) -> None:
        gpu, problem = self.gpu, self.problem
        check_gpu_dtype(gpu, problem.query)
        sizes_of = latent_sizes if problem.value is None else key_value_sizes
        self.sizes = sizes_of(problem, gpu.arch == 90 and not self.portable)
        self.shapes, self.batch = shapes_for(gpu, self.sizes), problem.batch

    def loop(self, shape: Shape) -> Loop:
        return (latent_loop if self.sizes.latent else key_value_loop)(self.gpu, self.problem, self.sizes, shape)

    def shape_for(self, queries: int) -> Shape:
        # The bits of a result depend on the shape, so a batch-invariant call always takes the same one. In sparse
        # attention, a work tile holds only one query anyway.
        if self.invariant or self.sizes.listed:
            queries = 1 if self.sizes.latent else LIMIT
        rows = self.problem.group * queries
        return next(shape for most, shape in self.shapes.items() if most == LIMIT or rows <= most)

    def shape_for_lists(self) -> Shape:
        """The shape for sparse attention.

        For a few queries, small work tiles spread over more of the GPU, and leave smaller partials to join.
        """
        small, batch = self.shapes[16], self.batch
        tiles = batch.entries * batch.queries * ceil_div(self.problem.group, small.rows)
        is_few = tiles * ceil_div(batch.most_keys, small.keys) <= FEW_LISTED_STEPS * self.gpu.multiprocessors
        return small if is_few and not self.invariant else self.shape_for(1)

    def room(self, loop: Loop, blocks: int = 0) -> int:
        """The number of workers that the GPU runs at once."""
        return self.gpu.multiprocessors * (blocks or loop.shape.blocks) * loop.shape.workers

    @property
    def longest(self) -> int:
        """The most keys that a work tile can see."""
        scoring = self.problem.scoring
        return min(self.batch.most_keys, scoring.left + scoring.right + self.batch.queries)

    def is_short(self, loop: Loop) -> bool:
        """Whether all work tiles are too short to be worth cutting.

        If thin work tiles are too few to fill the GPU, cutting pays at any length.
        """
        is_crowded = not loop.shape.is_thin or self.batch.sequences * loop.head_slices >= 2 * self.gpu.multiprocessors
        return self.longest <= loop.costs.short_keys and is_crowded

    def may_cut(self, loop: Loop) -> bool:
        return not (self.invariant or self.problem.max_logits or self.is_short(loop))

    def plans(self, most_queries: int) -> list[Plan]:
        if self.sizes.listed:  # key lists are mostly full, so the load is already balanced
            return self.one_pass(self.loop(self.shape_for_lists()), are_alike=True)
        batch, loop = self.batch, self.loop(self.shape_for(most_queries))
        is_few = loop.tiles * loop.head_slices <= ONE_PASS_WAVES * self.room(loop, 1 if loop.shape.is_thin else 0)
        if thin := self.thin_beside(loop, most_queries, is_few):
            wide, loop = loop, self.loop(self.thinnest())
            if most_queries > thin.most_queries:
                return by_work_lists(self.gpu, [self.for_work_list(loop), self.for_work_list(wide)], thin)

        # With one work tile per sequence, no two tiles read the same keys, so their order does not matter to the L2
        # cache and equal shares are as good as a work list.
        one_tile_each = most_queries * loop.problem.group <= loop.rows
        most_steps = loop.tiles * (batch.most_keys // loop.shape.keys + 1 + loop.costs.start_steps)
        is_countable = batch.entries <= ONE_PASS_SEQUENCES and most_steps < 2**31  # one pass adds them up in 32 bits
        needs_no_count = one_tile_each and not batch.query_offsets and self.is_short(loop)
        if needs_no_count or (is_countable and (is_few or (one_tile_each and self.may_cut(loop)))):
            are_alike = batch.sequences == 1 or not (batch.lengths or batch.left_pads or batch.query_offsets)
            return self.one_pass(loop, are_alike, is_few)
        return by_work_lists(self.gpu, [self.for_work_list(loop)], Thin())

    def thinnest(self) -> Shape:
        """The shape for the sequences of a mixed batch that have few queries."""
        shapes = shapes_for(self.gpu, self.sizes._replace(wgmma=False))
        return next(shape for most, shape in reversed(shapes.items()) if most <= 32)

    def thin_beside(self, loop: Loop, most_queries: int, is_few: bool) -> Thin | None:
        """Says which sequences get a thin loop of their own, or returns None if that is not worth its launches."""
        batch, group, rows = self.batch, self.problem.group, self.thinnest().rows
        if self.invariant or not batch.query_offsets or batch.sequences == 1 or loop.shape.rows <= rows or group > rows:
            return None
        fewest_rows = group * (batch.queries - (batch.sequences - 1) * most_queries)
        are_many = not is_few and batch.queries <= min(TINY_ROWS // group, TINY_QUERIES) * batch.sequences
        if not batch.may_have_long_past:
            return Thin(0, TINY_KEYS, TINY_ROWS // group) if are_many else None
        # On wgmma, even a work tile that is nearly empty goes through its keys as fast as memory delivers them.
        is_slow = not loop.shape.on_wgmma or (self.sizes.has_fp8 and not self.sizes.latent)
        fill_gpu = are_many and batch.sequences * loop.head_slices >= THIN_FILL * self.gpu.multiprocessors
        is_worth = fill_gpu or (is_slow and fewest_rows <= rows)
        return Thin(rows // group, TINY_KEYS, TINY_ROWS // group) if is_worth else None

    def one_pass(self, loop: Loop, are_alike: bool, is_few: bool = False) -> list[Plan]:
        heads, room, tiles, shape = loop.head_slices, self.room(loop), loop.tiles * loop.head_slices, loop.shape
        steps, workers = tiles * ceil_div(self.longest, shape.keys), self.gpu.multiprocessors * shape.workers
        # Extra workers would only make more partials, if thin ones already saturate memory or if the steps are few.
        sharing = self.room(loop, 1) if steps <= 4 * workers or (shape.is_thin and shape.stages > 2) else room
        shares = min(sharing // heads, most_cuts(loop))
        # Whole work tiles are as good as shares if they make at least four waves, or fill 7/8 of their waves.
        is_even = are_alike and (tiles >= 4 * sharing or 8 * tiles >= 7 * sharing * ceil_div(tiles, sharing))
        if shares < 2 or is_even or not self.may_cut(loop):
            return in_one_pass(self.gpu, loop, min(tiles, room), OnePass())
        if blocks := team_blocks(self.gpu, loop, self.longest, are_alike, sharing):
            return in_teams(self.gpu, loop, blocks)
        least, short = ceil_div(loop.costs.least_keys, shape.keys), loop.costs.short_keys // shape.keys
        return in_one_pass(self.gpu, loop, sharing, OnePass(shares, least, short * is_few))

    def for_work_list(self, loop: Loop) -> tuple[Loop, int, int]:
        """Returns the loop, the number of its workers, and the most cuts per head."""
        batch, room = self.batch, self.room(loop)
        may_be_uneven = batch.sequences > 1 and batch.may_have_long_past and self.may_cut(loop)
        cuts = min(CUTS_PER_WORKER * room // loop.head_slices, most_cuts(loop)) if may_be_uneven else 0
        return loop, min((loop.tiles + cuts) * loop.head_slices, room), cuts


def plan_attention(gpu: Gpu, problem: Problem, most_queries: int | None, invariant: bool, portable: bool) -> list[Plan]:
    """Returns a call's launches. `most_queries` is the expected number of queries in the longest sequence."""
    planner, batch = _Planner(gpu, problem, invariant, portable), problem.batch
    if problem.out.size == 0:
        return in_one_pass(gpu, planner.loop(planner.shape_for(1)), 0, OnePass())[-1:]
    if not batch.query_offsets:
        most_queries = batch.queries
    elif most_queries is None:
        # One sequence may have all the queries. Latent attention mostly gets draft tokens, so it assumes the mean.
        most_queries = ceil_div(batch.queries, max(batch.sequences, 1)) if planner.sizes.latent else batch.queries
    return planner.plans(max(min(most_queries, batch.queries), 1))


def plan_every_shape(gpu: Gpu, problem: Problem, invariant: bool, portable: bool) -> list[Plan]:
    """Returns a plan for each kernel that this kind of call could need at any token count, for `warm_up`."""
    planner = _Planner(gpu, problem, invariant, portable)
    counts = [1] if planner.sizes.one_query else [max(most // problem.group, 1) for most in planner.shapes]
    may_mix = problem.batch.query_offsets is not None and not invariant
    shapes = dict.fromkeys([*map(planner.shape_for, counts), *[planner.thinnest()] * may_mix])
    if planner.sizes.listed and not invariant:
        shapes[planner.shapes[16]] = None
    return [plan for shape in shapes for plan in by_work_lists(gpu, [(planner.loop(shape), 1, 1)], Thin())]
