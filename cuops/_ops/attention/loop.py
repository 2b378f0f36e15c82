"""A main loop as a schedule sees it."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Layout
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants


class Loop(NamedTuple):
    """kernels_cu/attention/work.cuh explains the terms."""

    file: str
    constants: Constants
    fields: Fields
    """Those after the `Problem` struct."""
    rows: int
    """Of an item."""
    tile: int
    slice: int
    threads: int
    shared_bytes: int
    teams: int = 1
    """In a block."""
    blocks: int = 1
    """On a multiprocessor."""
    on_hopper: bool = False
    """Then a block takes one item after another."""
    draws: bool = False
    """Whether it can take those from a counter."""
    summaries: Layout | None = None
    """Scratch that a kernel before the loop fills, with a warp for each row."""
    join_warps: int = 0
    """For each share. By default, as many as give a lane 8 sums of a piece."""
