"""The launches that take one loop through a problem. kernels_cu/attention/work.cuh explains the terms."""

from __future__ import annotations

import operator
from typing import Any

from cuops._arrays import Layout
from cuops._ops.attention.loop import Loop
from cuops._ops.attention.problem import LIMIT, Problem
from cuops._runtime.fields import Fields, Int
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_SCRATCH_BYTES = 48 * 2**20
_MOST_SCANNED = 8192
"""Sequences. Each warp reads all their lengths to find its share, and more of them fill the GPU without that."""


def check_dtype(gpu: Gpu, query: Layout) -> None:
    if query.dtype not in ("float16", "bfloat16") or (query.dtype == "bfloat16" and gpu.arch < 80):
        needed = "float16 or bfloat16 on a GPU" if gpu.arch >= 80 else f"float16 on sm_{gpu.arch}"
        raise TypeError(f"{query.name} has dtype {query.dtype}, but needs {needed}")


class Schedule:
    def __init__(self, gpu: Gpu, problem: Problem, loop: Loop) -> None:
        self.gpu, self.problem, self.loop, batch = gpu, problem, loop, problem.batch
        self.rows = problem.group * batch.queries * (1 if batch.query_offsets else batch.entries)
        """Of one key head, in all."""
        self.lanes = problem.key_heads * ceil_div(operator.index(problem.out.shape[3]), loop.slice)
        """Each of these has teams of its own."""
        self.places = batch.entries * ceil_div(problem.group * batch.queries, loop.rows)
        """The teams of a lane that whole items need, at most."""
        if batch.query_offsets:
            self.places = self.rows // loop.rows + batch.entries
        self._piece_floats = 2 * loop.rows * (loop.slice + 1)
        """A team's two pieces, with their LSEs."""
        self.room = min(gpu.multiprocessors * loop.blocks * loop.teams, _SCRATCH_BYTES // (4 * self._piece_floats))
        """The teams that run at once, as far as there is scratch for their pieces."""

    def shares(self) -> int:
        """Of a lane, or 0 if the items cannot be cut."""
        batch = self.problem.batch
        countable = batch.entries <= _MOST_SCANNED and self.places * (batch.most_keys // self.loop.tile + 8) < 2**31
        return self.room // self.lanes if self.room >= 2 * self.lanes and countable else 0

    def plans(
        self, shares: int, least_share: int = 1, *, queries: tuple[int, int] = (1, LIMIT), chooses: bool = False
    ) -> list[Plan]:
        """In so many shares, or else in whole items. With `chooses` it is both, of which the device lets one work.

        Sequences with fewer or more `queries` are left out.
        """
        gpu, loop, lanes, places, room = self.gpu, self.loop, self.lanes, self.places, self.room
        takes_whole = chooses or not shares
        # Drawing evens out the blocks' work, but the counter needs a kernel to clear it, which two items do not repay.
        draws = takes_whole and loop.draws and places * lanes > 2 * gpu.multiprocessors

        nothing = Layout.null("int32")
        pieces = Layout.new("pieces", "float32", (room * self._piece_floats,)) if shares else Layout.null("float32")
        taken = Layout.new("taken", "int32", (1,)) if draws else nothing
        in_shares = Layout.new("in_shares", "int32", (1,)) if chooses else nothing
        join_warps = loop.join_warps or ceil_div(loop.rows * loop.slice, 32 * 8)

        def launch(kernel: str, blocks: int, shares: int, taken: Layout = nothing, **options: Any) -> Plan:
            work: Fields = {
                "fewest_queries": Int(queries[0]),
                "most_queries": Int(queries[1]),
                "teams": Int(shares or places),
                "least_share": Int(least_share if shares else 0),
                "in_shares": in_shares,
            }
            return plan_launch(
                gpu,
                loop.file,
                kernel,
                {**self._constants(), **loop.constants, "JOIN_WARPS": join_warps},
                {**self._fields(work, pieces), "taken": taken, **loop.fields},
                thread_blocks=blocks if self.rows else 0,
                threads=loop.threads,
                hopper_only=loop.on_hopper,
                least_l1=True,
                scratch=tuple(array for array in (pieces, loop.summaries, taken, in_shares) if array and array.name),
                **options,
            )

        def attend(shares: int, taken: Layout = nothing) -> Plan:
            blocks = ceil_div((shares or places) * lanes, loop.teams)
            blocks = min(blocks, gpu.multiprocessors) if loop.on_hopper else blocks
            return launch("attend", blocks, shares, taken, shared_bytes=loop.shared_bytes)

        plans = []
        if draws or chooses or loop.summaries:
            warps = loop.summaries.size // loop.summaries.shape[3] if loop.summaries else 0
            plans.append(launch("prepare", 32 * warps // loop.threads + 1, shares, taken))
        if shares:
            blocks = (shares - 1) * ceil_div(32 * join_warps * lanes, loop.threads)
            plans += [attend(shares), launch("combine", blocks, shares, read_early=("work",))]
        return [*plans, attend(0, taken)] if takes_whole else plans

    def _constants(self) -> Constants:
        problem, loop = self.problem, self.loop
        return {
            **problem.batch.constants(),
            "Data": problem.query.dtype,
            "Sink": problem.sinks.dtype if problem.sinks else "float32",
            "KEY_HEADS": problem.key_heads,
            "GROUP": problem.group,
            "HEAD_SIZE": problem.key.shape[3],
            "VALUE_SIZE": problem.out.shape[3],
            "TREE": problem.tree is not None,
            "SOFTCAP": problem.scoring.softcap is not None,
            "SINK_IN_LSE": problem.sink_in_lse,
            "ROWS": loop.rows,
            "TILE": loop.tile,
            "SLICE": loop.slice,
            "SHARED_BYTES": loop.shared_bytes,
        }

    def _fields(self, work: Fields, pieces: Layout) -> Fields:
        """Of the `Problem` struct."""
        problem, scoring, piece_rows = self.problem, self.problem.scoring, self.room * 2 * self.loop.rows
        mask: Fields = {
            "left": Int(scoring.left),
            "right": Int(scoring.right),
            "tree_right": Int(scoring.tree_right),
            "tree_width": Int(min(problem.tree.shape[2], LIMIT) if problem.tree else 0),
            "tree": (problem.tree or Layout.null("uint8", 3)).elements(),
        }
        return {
            "work": {"batch": problem.batch.fields(), "mask": mask, **work},
            "scoring": {"scale": scoring.scale, "cap": scoring.softcap or 0.0},
            "results": {
                "out": problem.out,
                "lse": (problem.lse or Layout.null("float32", 3)).elements(),
                "sinks": (problem.sinks or Layout.null("float32")).elements(),
                "empty_lse": problem.empty_lse,
                "pieces": pieces,
                "piece_lses": pieces.narrow(0, piece_rows * self.loop.slice, piece_rows),
            },
        }
