"""Whether OutputProjection runs as the quantiser and the einsum, or as one kernel that does both."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops.fp8.einsum_plan import (
    Operands,
    einsum_struct,
    plan_einsum,
    plan_every_tiling,
    suits_hopper,
    tiling_times,
)
from cuops._ops.fp8.inverse_rope_quant import Unrotation
from cuops._ops.fp8.quant_reference import BLOCK
from cuops._runtime.fields import Fields, TensorMap
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_ROWS, _ABREAST = 128, 4
_SMALL_BYTES = 3 * 1024
"""Of shared memory, for scales and barriers."""
_WAVE_TIMES = {128: 20.0, 256: 30.0}
"""By the columns of a fused tile, as those of einsum_plan.py are measured."""
_QUANTISER_TIME = 0.0043
"""In the same units, for each token and group."""


class Projection(NamedTuple):
    """A checked call."""

    step: Unrotation
    operands: Operands
    """With the results of `step`."""
    out: Layout
    portable: bool

    def plans(self, gpu: Gpu) -> list[Plan]:
        tokens, groups, columns = self.out.shape
        times = {width: self._waves(gpu, width) * _WAVE_TIMES[width] for width in self._fused_widths(gpu)}
        if times and tokens > 64:
            width = min(times, key=times.__getitem__)
            einsum_time = min(tiling_times(tokens, groups, columns, gpu.multiprocessors).values())
            if times[width] < einsum_time + tokens * groups * _QUANTISER_TIME and not self._may_overwrite_o():
                return [self._fused(gpu, width)]
        einsum = plan_einsum(gpu, self.operands, self.out, self.portable)
        return [self.step.plan(gpu, scratch=self.step.results), einsum]

    def alternatives(self, gpu: Gpu) -> list[Plan]:
        fused = [self._fused(gpu, width) for width in self._fused_widths(gpu)]
        return [self.step.plan(gpu), *plan_every_tiling(gpu, self.operands, self.out, self.portable), *fused]

    def _fused_widths(self, gpu: Gpu) -> list[int]:
        """The columns of the tiles that the one kernel can have here."""
        o = self.step.o
        has_strides = o.size == 0 or all(0 < stride < 2**39 for stride in o.strides)  # `warm_up` may get no tokens
        suits_tma = o.itemsize == 2 and o.width == 8 and has_strides
        if self.portable or not suits_tma or not suits_hopper(gpu, self.operands, self.out) or not gpu.quads:
            return []
        return [width for width in _WAVE_TIMES if self.out.shape[2] % (_ABREAST * width) == 0]

    def _may_overwrite_o(self) -> bool:
        """Two kernels have read all of it before they write, and one has not."""
        (start, end), (out_start, out_end) = self.step.o.extent(), self.out.extent()
        return bool(start < out_end and out_start < end)

    def _tiles(self, width: int) -> int:
        """Of a cluster."""
        tokens, groups, columns = self.out.shape
        return ceil_div(tokens, _ROWS) * groups * (columns // (_ABREAST * width))

    def _waves(self, gpu: Gpu, width: int) -> int:
        return ceil_div(self._tiles(width), gpu.quads)

    def _fused(self, gpu: Gpu, width: int) -> Plan:
        o, rope, own_rows = self.step.o, self.step.rope, _ROWS // _ABREAST
        stage_bytes = (2 * own_rows + _ROWS + width) * BLOCK  # raw rows, codes and weights
        stages = (gpu.shared_bytes - _SMALL_BYTES) // stage_bytes
        shared_bytes = stages * stage_bytes + _SMALL_BYTES
        common, einsum = einsum_struct(self.operands.w, self.operands.w_scales, self.out)
        constants = {
            **common,
            **rope.constants(o.dtype),
            "COLUMNS": o.shape[2],
            "BLOCK_LANES": 128 // own_rows,
            "TILE_M": _ROWS,
            "TILE_N": width,
            "SPLIT": 1,
            "PAIRED": False,
            "ABREAST": _ABREAST,
            "STAGES": stages,
            "SHARED_BYTES": shared_bytes,
        }
        fields: Fields = {
            "o": TensorMap(o.permute(1, 0, 2), (1, own_rows, 64)),
            "w": TensorMap(self.operands.w, (1, width, BLOCK)),
            "rope": rope.fields(),
            "einsum": einsum,
        }
        return plan_launch(
            gpu,
            "fp8/projection_hopper.cu",
            "projection_hopper",
            constants,
            fields,
            thread_blocks=_ABREAST * min(self._tiles(width), gpu.quads),
            threads=128 + 2 * _ROWS,
            cluster=_ABREAST,
            shared_bytes=shared_bytes,
            hopper_only=True,
        )
