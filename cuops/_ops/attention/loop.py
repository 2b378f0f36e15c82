"""A main loop on one problem, as the planner sees it. kernels_cu/attention/scheduler.cuh explains the terms."""

from __future__ import annotations

import operator
from typing import NamedTuple

from cuops._ops.attention.problem import Problem
from cuops._ops.attention.shapes import Shape
from cuops._runtime.fields import Fields
from cuops._runtime.plan import MAX_INT, Constants, Plan, ceil_div


class Costs(NamedTuple):
    """What decides where keys are cut, and in which order they are taken."""

    short_keys: int
    """Work tiles with no more gain less from a cut than the kernel that joins them costs."""
    least_keys: int
    """Of a KV split."""
    join_steps: int
    """What a team saves by joining its partials on the chip."""
    saturating_percent: int = 200
    """The workers that keep memory busy, in percent of the multiprocessors."""
    start_steps: int = 0
    partial_steps: int = 0
    partial_rate: int = 0
    cached_keys: int = MAX_INT


class Loop(NamedTuple):
    problem: Problem
    shape: Shape
    rows: int
    """Of a work tile, which may leave some of the shape's unused."""
    slice: int
    shared_bytes: int
    costs: Costs
    constants: Constants
    fields: Fields
    """Those after the `Problem` struct."""
    before: tuple[Plan, ...] = ()
    """The launches that it needs first."""

    @property
    def head_slices(self) -> int:
        return self.problem.key_heads * ceil_div(operator.index(self.problem.out.shape[3]), self.slice)

    @property
    def tiles(self) -> int:
        """The most work tiles of one head."""
        batch, rows = self.problem.batch, self.problem.group * self.problem.batch.queries
        if batch.query_offsets:
            return (rows + (self.rows - 1) * batch.entries) // self.rows
        return batch.entries * ceil_div(rows, self.rows)
