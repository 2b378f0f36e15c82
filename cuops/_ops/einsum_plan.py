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
    prefetch: int = 0

    def tiles(self, tokens: int, groups: int, columns: int) -> int:
        """The tiles, or pairs of them, that cover a result."""
        return groups * ceil_div(tokens, self.rows * (1 + self.paired)) * ceil_div(columns, self.columns)


_SMALL, _LARGE = Tiling(64, 64, prefetch=4), Tiling(128, 256)
_WAVE_TIMES = {_SMALL: 6.2, Tiling(128, 64): 10, Tiling(128, 128): 14.3, _LARGE: 27}
"""Microseconds for a tile on each multiprocessor, measured on an H100 at R = 4096. Only their ratios matter."""


def choose_tiling(tokens: int, groups: int, columns: int, blocks: int, multiprocessors: int) -> Tiling:
    share = multiprocessors // max(_SMALL.tiles(tokens, groups, columns), 1)
    # Half of the multiprocessors can take all that memory delivers. Splitting further only adds to the gathering.
    if share >= 8 and blocks >= 4:
        return _SMALL._replace(split=4)
    if share >= 4 and blocks >= 2:
        # A split has more to gather the more tokens there are. Narrower tiles have nothing, but read `a` more often.
        return Tiling(64, 32) if 32 < tokens <= 64 else _SMALL._replace(split=2)
    if tokens <= 64:
        return _SMALL

    times = {}
    for tiling, wave_time in _WAVE_TIMES.items():
        if tiling != _LARGE or tokens > 256:  # below that, the time goes into reading the weights
            tiling = tiling._replace(paired=tokens > tiling.rows)
            thread_blocks = tiling.tiles(tokens, groups, columns) * (1 + tiling.paired)
            times[tiling] = ceil_div(thread_blocks, multiprocessors) * wave_time
    return min(times, key=times.__getitem__)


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
    rows, width, split, paired, prefetch = tiling

    # The stages take what the inbox leaves of the 227 KiB that a block may have. See `Shared`.
    inbox_bytes = ceil_div(rows // 16, split) * (split - 1) * 16 * width * 4 + 16
    stage_bytes = (rows + width) * BLOCK + rows * 4 + 32
    stages = min((227 * 1024 - inbox_bytes) // stage_bytes, 16)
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
        "PREFETCH": prefetch,
        "STAGES": stages,
        "SHARED_BYTES": shared_bytes,
    }
    fetched_rows = min(rows, 8 * ceil_div(tokens, 8))
    maps = TensorMap(operands.a.permute(1, 0, 2), fetched_rows), TensorMap(operands.w, width // 2 if paired else width)
    return plan_launch(
        gpu,
        "einsum_hopper.cu",
        "einsum_hopper",
        constants,
        (*maps, *einsum, fetched_rows * BLOCK),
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
        shared_bytes=0 if streaming else 48 * 1024,
        scratch=scratch,
    )


def plan_einsum(gpu: Gpu, operands: Operands, out: Layout, portable: bool, scratch: tuple[Layout, ...] = ()) -> Plan:
    # The copy engine takes no zero or negative strides, and a tile's last row has to be a signed 32-bit number.
    copyable = min(operands.a.strides + operands.w.strides) > 0 and out.shape[0] <= 2**31 - 256
    hopper = gpu.arch == 90 and copyable and not portable
    return (_plan_hopper if hopper else _plan_portable)(gpu, operands, out, scratch)
