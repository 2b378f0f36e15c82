"""Describes a main loop for one problem to the planner. kernels_cu/attention/scheduler.cuh explains the terms."""

from __future__ import annotations

import operator
from typing import NamedTuple

from cuops._ops.attention.problem import Problem
from cuops._ops.attention.shapes import Shape
from cuops._runtime.fields import Fields
from cuops._runtime.plan import MAX_INT, Constants, Plan, ceil_div


class Costs(NamedTuple):
    """The estimates that decide where keys are cut, and in which order they are taken."""

    short_keys: int
    """For work tiles with at most this many keys, a cut saves less time than the kernel that joins the splits takes."""
    least_keys: int
    """The fewest keys of a KV split."""
    join_steps: int
    """The time, in steps, that a team saves by joining its partials in shared memory."""
    saturating_percent: int = 200
    """The number of workers that saturate memory, as a percentage of the multiprocessors."""
    start_steps: int = 0
    """scheduler.cuh explains this field and the next three, under their names in capitals."""
    partial_steps: int = 0
    partial_rate: int = 0
    cached_keys: int = MAX_INT


class Loop(NamedTuple):
    problem: Problem
    shape: Shape
    rows: int
    """The rows of a work tile, which may be fewer than the shape has."""
    slice: int
    """The columns of the result that one worker computes."""
    shared_bytes: int
    costs: Costs
    constants: Constants
    fields: Fields
    """The fields of the kernel's `Params` that follow those of its base struct, `Problem`."""
    before: tuple[Plan, ...] = ()
    """The launches that have to run before the loop."""

    @property
    def head_slices(self) -> int:
        return self.problem.key_heads * ceil_div(operator.index(self.problem.out.shape[3]), self.slice)

    @property
    def tiles(self) -> int:
        """The most work tiles that one head slice can have, whatever the lengths are."""
        batch, rows = self.problem.batch, self.problem.group * self.problem.batch.queries
        if batch.query_offsets:
            return (rows + (self.rows - 1) * batch.entries) // self.rows
        return batch.entries * ceil_div(rows, self.rows)
