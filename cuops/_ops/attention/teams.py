"""Decides whether a call uses teams, and of what size. kernels_cu/attention/scheduler.cuh explains the terms."""

from __future__ import annotations

from cuops._ops.attention.loop import Loop
from cuops._runtime.plan import Gpu, ceil_div

SIZES = (1, 2, 3, 4, 5, 8)
"""The sizes of a team in blocks, up to the largest portable cluster.

There are few, since each size that a token count picks makes the call be traced again.
"""
_BARRIER_BYTES = 2048
"""The bytes at the end of a block's shared memory that hold its barriers, and that partials must not overwrite."""


def most_team_blocks(gpu: Gpu, loop: Loop) -> int:
    """The most blocks in a team, or 0 if the loop has no teams.

    The shapes for long prefills have none, since such calls fill the GPU anyway.
    """
    shape, partial_bytes = loop.shape, 16 * ceil_div(loop.rows * (loop.slice + 9), 4)  # sizeof(SharedPartial)
    is_small = shape.is_thin if shape.file == "portable/attend.cu" else shape.rows <= 64
    if not is_small or shape.workers * partial_bytes > loop.shared_bytes - _BARRIER_BYTES:
        return 0
    return SIZES[-1] if gpu.arch >= 90 else int(shape.workers > 1)  # older GPUs have no clusters


def clusters_at_once(gpu: Gpu, size: int) -> int:
    """Estimates how many clusters of `size` blocks run at once, with one block per multiprocessor.

    A cluster of more than two blocks has to lie within one GPC (graphics processing cluster) of about 16
    multiprocessors. 12 of an H100's multiprocessors lie outside such groups.
    """
    if size <= 2:
        return gpu.multiprocessors // size
    return gpu.multiprocessors * 10 // 11 * (16 // size) // 16


def team_blocks(gpu: Gpu, loop: Loop, longest: int, are_alike: bool, sharing: int) -> int:
    """The size of a team in blocks, or 0 for no teams.

    There are no teams if equal shares among `sharing` workers would be faster for some lengths up to `longest`.
    """
    shape, tiles, steps = loop.shape, loop.tiles * loop.head_slices, ceil_div(longest, loop.shape.keys)
    # Teams do worst if one sequence has all the keys, which shares would spread over the whole GPU.
    long_tiles = tiles if are_alike and not loop.problem.batch.query_offsets else loop.head_slices
    saturating = ceil_div(gpu.multiprocessors * loop.costs.saturating_percent, 100)
    workers = min(saturating, sharing)
    saved = min(loop.costs.join_steps, tiles * steps // workers + 1)  # a tiny call has few partials to join
    most_steps = long_tiles * steps // workers + saved
    best = 0
    for size in SIZES:
        members = size * shape.workers
        if size > most_team_blocks(gpu, loop) or tiles > shape.blocks * clusters_at_once(gpu, size):
            break
        if members > 1 and (own_steps := ceil_div(steps, members)) <= most_steps:
            best, most_steps = size, own_steps - 1
            if tiles * members >= 2 * saturating:
                break
    return best
