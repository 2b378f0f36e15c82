"""The launch of the top-k kernel."""

from __future__ import annotations

import operator
from typing import NamedTuple

from cuops._arrays import Layout
from cuops._core import Job, on_host
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.indexer.selection import BAD_LENGTH, BAD_PAGE, BAD_START, MAX_K, SHORT_TABLE, Selection, select
from cuops._runtime.fields import Fields, Int, indices
from cuops._runtime.plan import MAX_INT, Constants, Gpu, Plan, plan_launch


class Team(NamedTuple):
    """The blocks that share a row, and the threads of each."""

    blocks: int
    threads: int
    prefetch: int = 8192
    """The number of scores that are prefetched before a row's length is known."""


_FOR_SHORT_ROWS, _LONGEST_SHORT = Team(1, 128, prefetch=0), 10240
"""Small blocks keep more rows in flight. Longer rows would then leave the L2 cache before their second pass."""


def _teams(gpu: Gpu) -> list[tuple[int, Team]]:
    """Each team with the most rows that it is used for. That many clusters of eight or four fit an H100 at once."""
    count = gpu.multiprocessors
    if gpu.arch < 90:
        return [(count, Team(1, 1024)), (MAX_INT, Team(1, 512))]
    return [
        (count // 5, Team(8, 512, prefetch=0)),  # so few rows are mostly in the L2 cache
        (2 * count // 5, Team(4, 512)),
        (count, Team(2, 512)),
        (MAX_INT, Team(1, 512)),
    ]


def selection_job(selection: Selection, new: tuple[Layout, ...] = ()) -> Job:
    return Job(
        on_host(select, selection),
        lambda gpu: [plan_selection(gpu, selection)],
        new,
        alternatives=lambda gpu: selection_alternatives(gpu, selection),
    )


def plan_selection(gpu: Gpu, selection: Selection) -> Plan:
    rows, columns = selection.scores.shape
    if rows > 2 * gpu.multiprocessors and columns <= _LONGEST_SHORT:
        return _plan(gpu, selection, _FOR_SHORT_ROWS)
    return _plan(gpu, selection, next(team for most, team in _teams(gpu) if rows <= most))


def selection_alternatives(gpu: Gpu, selection: Selection) -> list[Plan]:
    """A plan for each module that some number or length of rows needs."""
    return [_plan(gpu, selection, team) for team in [_FOR_SHORT_ROWS, *(team for _, team in _teams(gpu))]]


def _plan(gpu: Gpu, selection: Selection, team: Team) -> Plan:
    scores, out, lengths, slots, starts, drafts, bad_length = selection
    (rows, columns), k = scores.shape, operator.index(out.shape[1])
    if columns > LIMIT:
        raise checks.wrong_shape(scores, "rows of at most 2^30 scores on a GPU")
    table, page_size, sequences = slots or (None, 0, None)
    batch = Batch(rows, rows, 1, columns, lengths=lengths, table=table, page_size=page_size, bad_page=BAD_PAGE)
    window = min(128 * team.threads, 2**16)
    shared_bytes = 4 * k + window // 4 + 14 * 1024 + team.blocks * team.threads
    constants: Constants = {
        **batch.constants(),
        "Score": scores.dtype,
        "K": k,
        "DRAFTS": drafts,
        "CLAMPS": bad_length is None,
        "STARTS": starts is not None,
        "SEQUENCES": sequences is not None,
        "WINDOW": window,
        "LONGEST_ALONE": MAX_K,
        "CLUSTER": team.blocks,
        "SHARED_BYTES": shared_bytes,
        "PREFETCH": team.prefetch,
    }
    absent = Layout.null("int32")
    fields: Fields = {
        "scores": scores,
        "out": out,
        "lengths": (lengths or absent).elements(),
        "rows": Int(rows),
        "columns": Int(columns),
        "starts": indices(starts or absent),
        "sequences": indices(sequences or absent),
        "table": batch.table_fields(slots.pages if slots else 0),
        "bad_length": bad_length or BAD_LENGTH,
        "bad_start": BAD_START,
        "short_table": SHORT_TABLE,
    }
    return plan_launch(
        gpu,
        "indexer/top_k/select.cu",
        "top_k",
        constants,
        fields,
        thread_blocks=rows * team.blocks,
        threads=team.threads,
        cluster=team.blocks,
        shared_bytes=shared_bytes,
    )
