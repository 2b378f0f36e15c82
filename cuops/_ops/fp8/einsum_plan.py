"""Which einsum kernel runs, and in what configuration."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.fp8 import formats
from cuops._ops.fp8.quant_reference import BLOCK
from cuops._runtime.fields import Fields, TensorMap, ints
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch


class Operands(NamedTuple):
    a: Layout
    """`[T, G, R]`."""
    a_scales: Layout
    w: Layout
    """`[G, N, R]`."""
    w_scales: Layout
    w_block_rows: int = BLOCK
    """The rows of `w` that share their scales: 128, or 1."""


class Tiling(NamedTuple):
    """A configuration of einsum_hopper.cu, which explains the fields."""

    rows: int
    columns: int
    split: int = 1
    paired: bool = False
    prefetch: int = 0

    def tiles(self, tokens: int, groups: int, columns: int) -> int:
        """The tiles, or pairs of them, that cover a result."""
        return groups * ceil_div(tokens, self.rows * (1 + self.paired)) * ceil_div(columns, self.columns)


_SMALL, _LARGE = Tiling(64, 64, prefetch=4), Tiling(128, 256)
_WAVE_TIMES = {_SMALL: 6.2, Tiling(128, 64, prefetch=2): 10, Tiling(128, 128, prefetch=2): 14.3, _LARGE: 27}
"""Microseconds for a tile on each multiprocessor, measured on an H100 at R = 4096. Only their ratios matter."""
_MOST_UNPAIRED_TOKENS = 1024
"""Up to here, pairs of the smaller tiles are 2% to 7% slower on an H200, unless their start is overlapped."""


def choose_tiling(
    tokens: int, groups: int, columns: int, k_tiles: int, multiprocessors: int, overlapped: bool = False
) -> Tiling:
    tiles = _SMALL.tiles(tokens, groups, columns)
    # With few tiles, blocks split each tile's sum, so that more multiprocessors read the weights.
    if tiles <= multiprocessors // 8 and k_tiles >= 4:
        return _SMALL._replace(split=4)
    if tiles <= multiprocessors // 4 and k_tiles >= 2:
        return Tiling(64, 32, split=2)
    if tokens <= 64:
        return _SMALL

    times = {}
    for tiling, wave_time in _WAVE_TIMES.items():
        if tiling != _LARGE or tokens > 256:  # below that, the time goes into reading the weights
            pairs_pay = overlapped or tiling == _LARGE or tokens > _MOST_UNPAIRED_TOKENS
            tiling = tiling._replace(paired=pairs_pay and tokens > tiling.rows)
            thread_blocks = tiling.tiles(tokens, groups, columns) * (1 + tiling.paired)
            times[tiling] = ceil_div(thread_blocks, multiprocessors) * wave_time
    return min(times, key=times.__getitem__)


def all_tilings(groups: int, columns: int, k_tiles: int, multiprocessors: int, overlapped: bool) -> set[Tiling]:
    """Those that `choose_tiling` may pick. Past the token counts that are tried, all are paired."""
    counts = range(32, max(16 * multiprocessors + 256, _MOST_UNPAIRED_TOKENS) + 1, 32)
    few = {choose_tiling(tokens, groups, columns, k_tiles, multiprocessors, overlapped) for tokens in counts}
    return few | {tiling._replace(paired=True) for tiling in _WAVE_TIMES}


def _common(operands: Operands, out: Layout) -> tuple[Constants, Fields]:
    """The constants and the `Einsum` struct of einsum.cuh."""
    a, a_scales, w, w_scales, _ = operands
    tokens, groups, columns = out.shape
    checks.row_size(a, groups, a.shape[2])
    checks.row_size(w, groups, columns)
    constants: Constants = {
        "AFormat": formats.scale_format(a_scales),
        "WFormat": formats.scale_format(w_scales),
        "Out": out.dtype,
        "OUT_WIDTH": out.width,
    }
    return constants, {
        "a_scales": formats.scale_fields(a_scales.permute(1, 0, 2)),
        "w_scales": formats.scale_fields(w_scales),
        "out": out.permute(1, 0, 2),
        "tokens": tokens,
        "groups": groups,
        "columns": columns,
        "k_tiles": a.shape[2] // BLOCK,
    }


def _plan_hopper(gpu: Gpu, operands: Operands, out: Layout, tiling: Tiling, scratch: tuple[Layout, ...]) -> Plan:
    tokens, groups, columns = out.shape
    rows, width, split, paired, prefetch = tiling

    # The stages take what the inbox leaves. See `Shared`.
    inbox_bytes = ceil_div(rows // 16, split) * ((split - 1) * 16 * width * 4 + 8) + 32
    stage_bytes = (rows + width) * BLOCK + rows * 4 + 32
    stages = min((gpu.shared_bytes - inbox_bytes) // stage_bytes, 16)
    shared_bytes = stages * stage_bytes + inbox_bytes

    cluster = 2 if paired else split
    tiles = tiling.tiles(tokens, groups, columns)
    clusters = tiles if split > 1 else min(tiles, max(gpu.multiprocessors // cluster, 1))

    common, einsum = _common(operands, out)
    constants = {
        **common,
        "TILE_M": rows,
        "TILE_N": width,
        "SPLIT": split,
        "PAIRED": paired,
        "CLUSTER": cluster,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    fetched_rows = min(rows, 8 * ceil_div(tokens, 8))
    fields: Fields = {
        "a": TensorMap(operands.a.permute(1, 0, 2), (1, fetched_rows, BLOCK)),
        "w": TensorMap(operands.w, (1, width // 2 if paired else width, BLOCK)),
        "einsum": einsum,
        **ints({"a_tile_bytes": fetched_rows * BLOCK, "prefetch": prefetch}),
    }
    return plan_launch(
        gpu,
        "fp8/einsum_hopper.cu",
        "einsum_hopper",
        constants,
        fields,
        thread_blocks=clusters * cluster,
        threads=128 + 2 * rows,
        cluster=cluster,
        shared_bytes=shared_bytes,
        scratch=scratch,
        hopper_only=True,
    )


def _plan_portable(gpu: Gpu, operands: Operands, out: Layout, scratch: tuple[Layout, ...]) -> Plan:
    tokens, groups, columns = out.shape
    # Streaming reads the weights again for each 16 tokens. A wave of tiles takes as long as about two such passes.
    panels = groups * ceil_div(columns, 128)
    waves = ceil_div(panels * ceil_div(tokens, 128), gpu.multiprocessors)
    streaming = panels * ceil_div(tokens, 16) <= 2 * waves * gpu.multiprocessors
    kernel, rows, width = ("einsum_streaming", 16, 32) if streaming else ("einsum_tiled", 128, 128)
    constants, einsum = _common(operands, out)
    return plan_launch(
        gpu,
        "fp8/einsum_portable.cu",
        kernel,
        {**constants, "COLUMN_SCALES": operands.w_block_rows == 1},
        {"a": operands.a.permute(1, 0, 2), "w": operands.w, "einsum": einsum},
        thread_blocks=groups * ceil_div(tokens, rows) * ceil_div(columns, width),
        threads=256,
        shared_bytes=0 if streaming else 48 * 1024,
        scratch=scratch,
    )


def _suits_hopper(gpu: Gpu, operands: Operands, out: Layout) -> bool:
    # The TMA takes only positive strides below 2^40. The kernel counts rows and tiles in 32 bits, and scales the
    # columns of a wgmma alike.
    strides = operands.a.strides + operands.w.strides
    countable = out.shape[0] <= 2**31 - 256 and _SMALL.tiles(*out.shape) < 2**30
    return gpu.arch == 90 and operands.w_block_rows == BLOCK and all(0 < s < 2**40 for s in strides) and countable


def plan_einsum(
    gpu: Gpu,
    operands: Operands,
    out: Layout,
    portable: bool,
    scratch: tuple[Layout, ...] = (),
    overlapped: bool = False,
) -> Plan:
    """`overlapped` says that the kernel follows another of the same call, so that its start overlaps that one."""
    if portable or not _suits_hopper(gpu, operands, out):
        return _plan_portable(gpu, operands, out, scratch)
    (tokens, groups, columns), k_tiles = out.shape, operands.a.shape[2] // BLOCK
    tiling = choose_tiling(tokens, groups, columns, k_tiles, gpu.multiprocessors, overlapped)
    return _plan_hopper(gpu, operands, out, tiling, scratch)


def plan_every_tiling(
    gpu: Gpu, operands: Operands, out: Layout, portable: bool, overlapped: bool = False
) -> list[Plan]:
    if portable or not _suits_hopper(gpu, operands, out):
        return []
    (_, groups, columns), k_tiles = out.shape, operands.a.shape[2] // BLOCK
    tilings = all_tilings(groups, columns, k_tiles, gpu.multiprocessors, overlapped)
    return [_plan_hopper(gpu, operands, out, tiling, ()) for tiling in tilings]
