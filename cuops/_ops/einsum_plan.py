"""Which einsum kernel runs, and in what configuration."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops import fp8
from cuops._reference.quant import BLOCK
from cuops._runtime.plan import Argument, Constants, Gpu, Plan, TensorMap, ceil_div, plan_launch


class Operands(NamedTuple):
    a: Layout
    """`[T, G, R]`."""
    a_scales: Layout
    w: Layout
    """`[G, N, R]`."""
    w_scales: Layout


class Tiling(NamedTuple):
    """A configuration of einsum_hopper.cu, which explains the fields."""

    rows: int
    columns: int
    split: int = 1
    paired: bool = False
    resident: int = 1
    prefetch: int = 0
    overlap: int = 0
    batch: int = 0
    late_start: bool = False
    max_stages: int = 16


def choose_tiling(tokens: int, groups: int, columns: int, blocks: int, multiprocessors: int) -> Tiling:
    def tiles(rows: int, width: int) -> int:
        return groups * ceil_div(tokens, rows) * ceil_div(columns, width)

    if tokens > 128 and tiles(128, 256) > 0.75 * multiprocessors:
        return Tiling(128, 256, paired=True)
    if tokens > 64 and tiles(128, 128) > 0.75 * multiprocessors:
        return Tiling(128, 128, paired=tokens > 128)
    if tiles(64, 128) > 0.75 * multiprocessors:
        return Tiling(64, 128, resident=2)
    split = next((s for s in (4, 2) if s * tiles(64, 64) <= multiprocessors and s <= blocks), 1)
    return Tiling(64, 64, split=split, resident=2)


def _common(operands: Operands, out: Layout) -> tuple[Constants, tuple[Argument, ...]]:
    """The constants and the `Einsum` struct of einsum.cuh."""
    a, a_scales, _, w_scales = operands
    constants: Constants = {
        "AFormat": fp8.scale_format(a_scales),
        "WFormat": fp8.scale_format(w_scales),
        "Out": out.dtype,
        "OUT_WIDTH": out.width,
    }
    views = a_scales.permute(1, 0, 2).elements(), w_scales.elements(), out.permute(1, 0, 2)
    return constants, (*views, *out.shape, a.shape[2] // BLOCK)


def _plan_hopper(gpu: Gpu, operands: Operands, out: Layout, scratch: tuple[Layout, ...]) -> Plan:
    tokens, groups, columns = out.shape
    tiling = choose_tiling(tokens, groups, columns, operands.a.shape[2] // BLOCK, gpu.multiprocessors)
    rows, width, split, paired, resident, prefetch = tiling[:6]

    # A multiprocessor has 228 KiB of shared memory, and keeps 1 KiB of that for each block.
    inbox_bytes = ceil_div(rows // 16, split) * (split - 1) * 16 * width * 4 + 16
    stage_bytes = (rows + width) * BLOCK + rows * 4 + 32
    stages = min(((228 // resident - 1) * 1024 - inbox_bytes) // stage_bytes, tiling.max_stages)
    shared_bytes = stages * stage_bytes + inbox_bytes

    cluster = 2 if paired else split
    tiles = groups * ceil_div(tokens, 2 * rows if paired else rows) * ceil_div(columns, width)
    clusters = tiles if split > 1 else min(tiles, resident * gpu.multiprocessors // cluster)

    common, einsum = _common(operands, out)
    constants = {
        **common,
        "TILE_M": rows,
        "TILE_N": width,
        "SPLIT": split,
        "PAIRED": paired,
        "RESIDENT": resident,
        "BATCH": tiling.batch or 8,
        "ASYNC": not tiling.batch,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
        "OVERLAP": tiling.overlap,
        "LATE_START": tiling.late_start,
    }
    fetched_rows = min(rows, 8 * ceil_div(tokens, 8))
    maps = TensorMap(operands.a.permute(1, 0, 2), fetched_rows), TensorMap(operands.w, width // 2 if paired else width)
    return plan_launch(
        gpu,
        "einsum_hopper.cu",
        "einsum_hopper",
        constants,
        (*maps, *einsum, fetched_rows * BLOCK, prefetch),
        blocks=clusters * cluster,
        threads=128 + 2 * rows,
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
        "einsum_portable.cu",
        kernel,
        constants,
        (operands.a.permute(1, 0, 2), operands.w, *einsum),
        blocks=groups * ceil_div(tokens, rows) * ceil_div(columns, width),
        threads=256,
        shared_bytes=0 if streaming else 64 * 1024,
        scratch=scratch,
    )


def plan_einsum(gpu: Gpu, operands: Operands, out: Layout, portable: bool, scratch: tuple[Layout, ...] = ()) -> Plan:
    # The copy engine takes no zero or negative strides, and a tile's last row has to be a signed 32-bit number.
    copyable = min(operands.a.strides + operands.w.strides) > 0 and out.shape[0] <= 2**31 - 256
    hopper = gpu.arch == 90 and copyable and not portable
    return (_plan_hopper if hopper else _plan_portable)(gpu, operands, out, scratch)
