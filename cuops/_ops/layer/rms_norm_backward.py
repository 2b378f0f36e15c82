"""The backward pass of RmsNorm."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, number, on_host, read
from cuops._ops.layer.reference import rms_norm_backward
from cuops._ops.layer.row_team import RowTeam
from cuops._ops.layer.rows import as_rows, as_weight, row_fields, rows_like
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_RESIDENT_THREADS = 512
"""About this many threads on each multiprocessor fill the bandwidth of an H100. More are slower."""
_SUM_THREADS, _SUM_COLUMNS = 1024, 32
"""A warp reads one line of memory, and the warps of a block share the rows."""


@dataclass(frozen=True, kw_only=True)
class RmsNormBackward(Op):
    """The settings are `RmsNorm`'s."""

    eps: float = 1e-6
    weight_offset: float = 0.0

    _ARGUMENTS = (
        read("d_out"),
        read("x"),
        read("weight", optional=True),
        read("d_sum", optional=True),
        number("with_d_weight", bool),
    )

    def __call__(
        self, d_out: Array, x: Array, weight: Array | None, d_sum: Array | None = None, with_d_weight: bool = False
    ) -> tuple[Array, ...]:
        """Returns `d_x`, and if asked `d_weight`. With a residual, `x` is the sum, and `d_sum` is added to `d_x`."""
        return tuple(self._run((d_out, x, weight, d_sum, with_d_weight)))

    def _prepare(
        self, d_out: Layout, x: Layout, weight: Layout | None, d_sum: Layout | None, with_d_weight: bool
    ) -> Job:
        rows, weight = as_rows(x), weight and as_weight(weight, x)
        d_x = Layout.new("d_x", x.dtype, x.shape)
        d_weight = Layout.new("d_weight", weight.dtype, weight.shape) if weight and with_d_weight else None
        d_out, d_sum = rows_like(d_out, x, x.shape), d_sum and rows_like(d_sum, x, x.shape)
        arrays = as_rows(d_x), d_weight, d_out, rows, weight, d_sum
        return Job(
            on_host(rms_norm_backward, *arrays, self.eps, self.weight_offset),
            lambda gpu: self._launches(gpu, *arrays),
            (d_x, d_weight) if d_weight else (d_x,),
            main=0,
        )

    def _launches(
        self,
        gpu: Gpu,
        d_x: Layout,
        d_weight: Layout | None,
        d_out: Layout,
        x: Layout,
        weight: Layout | None,
        d_sum: Layout | None,
    ) -> list[Plan]:
        team = RowTeam.of(x, d_x, d_out, d_sum or x)
        resident = round(_RESIDENT_THREADS / team.block) if team.held <= 2 else 1
        blocks, partials = team.blocks(x), Layout.null("float32")
        if d_weight:
            blocks = min(blocks, resident * gpu.multiprocessors)
            partials = Layout.new("partials", "float32", (blocks * team.width,))
        constants: Constants = {
            **team.constants(x, weight),
            "ADDS": d_sum is not None,
            "SUMS": d_weight is not None,
            "BLOCKS": resident,
        }
        fields: Fields = {
            "d_out": d_out,
            "x": x,
            "d_sum": d_sum or Layout.null(x.dtype, x.ndim),
            "d_x": d_x,
            "weight": weight or Layout.null(x.dtype),
            "partials": partials,
            **row_fields(x),
            "blocks": blocks,
            "eps": self.eps,
            "weight_offset": self.weight_offset,
        }
        file, scratch = "layer/rms_norm_backward.cu", (partials,) if d_weight else ()
        main = plan_launch(
            gpu, file, "rms_norm_backward", constants, fields, thread_blocks=blocks, threads=team.block, scratch=scratch
        )
        return [main, _sum_partials(gpu, partials, blocks, d_weight)] if d_weight else [main]

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        d_out, x, d_sum = inputs.normal(3, inputs.tokens, 640)
        weight = inputs.normal(640, dtype="float32")
        arguments = {"d_out": d_out, "x": x, "weight": weight, "d_sum": d_sum, "with_d_weight": True}
        yield Example("rms_norm_backward", RmsNormBackward(weight_offset=1.0), arguments, tolerance=2e-3)


def _sum_partials(gpu: Gpu, partials: Layout, rows: int, out: Layout) -> Plan:
    return plan_launch(
        gpu,
        "layer/sum_partials.cu",
        "sum_partials",
        {"Out": out.dtype, "WIDTH": out.size, "COLUMNS": _SUM_COLUMNS},
        {"partials": partials, "out": out, "rows": rows},
        thread_blocks=ceil_div(out.size, _SUM_COLUMNS),
        threads=_SUM_THREADS,
        scratch=(partials,),
    )
