"""RMSNorm, with the addition to the residual before it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Backward, Example, Gradient, Inputs, Job, Op, number, on_host, read, written
from cuops._ops import checks
from cuops._ops.layer.reference import rms_norm
from cuops._ops.layer.rms_norm_backward import RmsNormBackward
from cuops._ops.layer.row_team import RowTeam
from cuops._ops.layer.rows import as_rows, as_weight, row_fields, rows_like
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, plan_launch


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Op):
    """`x * rsqrt(mean(x^2) + eps) * (weight_offset + weight)` over the last axis, in float32 and rounded once.

    Args:
        eps: Is added to the mean of the squares.
        weight_offset: 1 for Gemma, which multiplies by `1 + weight`.

    Example:
        >>> import numpy as np
        >>> x, residual = np.float32([[1, -5]]), np.float32([[2, 2]])
        >>> RmsNorm(eps=0)(x, np.float32([1, 2]), residual=residual).tolist(), residual.tolist()
        ([[1.0, -2.0]], [[3.0, -3.0]])
    """

    eps: float = 1e-6
    weight_offset: float = 0.0

    _ARGUMENTS = (
        read("x"),
        read("weight", optional=True),
        written("residual", optional=True),
        written("out", optional=True, may_be=("x",)),
        number("inplace", bool, optional=True),  # None is True, as in programs that were saved without it
    )
    _GRADIENT = Gradient(("x", "weight", "residual"))
    _WRITES_AND_RETURNS = True
    _COPIES: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._set(
            eps=checks.float32("eps", self.eps, 0),
            weight_offset=checks.float32("weight_offset", self.weight_offset, -3.4e38),
        )

    def __call__(
        self,
        x: Array,
        weight: Array | None,
        *,
        residual: Array | None = None,
        out: Array | None = None,
        inplace: bool = True,
    ) -> Any:
        """Returns an array like `x`, or with a residual and `inplace=False`, that and the sum.

        Args:
            x: `[..., N]` in float16, bfloat16 or float32.
            weight: `[N]` in any of those dtypes, or None for no factor at all.
            residual: Like x. The call first does `residual += x` in place, and normalises that rounded sum.
            out: The array to fill and return, which may be `x`.
            inplace: False leaves `residual` alone, and puts the sum in a new array.
        """
        new = self._run((x, weight, residual, out, checks.flag("inplace", inplace)))
        normed = new[0] if out is None else out
        return normed if inplace or residual is None else (normed, new[-1])

    def _written(self, values: Sequence[Any]) -> Sequence[int]:
        return (3,) if values[4] is False else (2, 3)

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        return (None if new[1:] else values[0], values[1], None, None, None), new[1:]

    def _new_backward_op(self) -> Op:
        return RmsNormBackward(eps=self.eps, weight_offset=self.weight_offset)

    def _backward(self, given: Backward) -> Sequence[Array]:
        (d_out, d_sum), (x, weight), with_d_weight = (*given.gradients, None)[:2], given.values[:2], given.needed[1]
        new = self._backward_op()._run((d_out, given.new[0] if given.new else x, weight, d_sum, with_d_weight))
        return new[0], new[1] if with_d_weight else None, new[0]

    def _prepare(
        self, x: Layout, weight: Layout | None, residual: Layout | None, out: Layout | None, inplace: bool | None
    ) -> Job:
        rows, weight = as_rows(x), weight and as_weight(weight, x)
        total = residual = residual and rows_like(residual, x, x.shape)
        result = out or Layout.new("result", x.dtype, x.shape)
        new = [] if out else [result]
        if self._COPIES or (residual and inplace is False):
            new.append(Layout.new("sum", x.dtype, x.shape))
            total = as_rows(new[-1])
        arrays = rows_like(result, x, x.shape), total, rows, weight, residual
        return Job(
            on_host(rms_norm, *arrays, self.eps, self.weight_offset),
            lambda gpu: [self._launch(gpu, *arrays)],
            tuple(new),
        )

    def _launch(
        self, gpu: Gpu, out: Layout, total: Layout | None, x: Layout, weight: Layout | None, residual: Layout | None
    ) -> Plan:
        team, absent = RowTeam.of(x, out, residual or x), Layout.null(x.dtype, x.ndim)
        constants = {**team.constants(x, weight), "ADDS": residual is not None, "COPIES": self._COPIES}
        fields: Fields = {
            "x": x,
            "residual": residual or absent,
            "sum": total or absent,
            "out": out,
            "weight": weight or Layout.null(x.dtype),
            **row_fields(x),
            "eps": self.eps,
            "weight_offset": self.weight_offset,
        }
        return plan_launch(
            gpu, "layer/rms_norm.cu", "rms_norm", constants, fields, thread_blocks=team.blocks(x), threads=team.block
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        heads = {"x": inputs.normal(inputs.tokens, 3, 128), "weight": inputs.normal(128, dtype="float32")}
        yield Example("rms_norm", RmsNorm(weight_offset=1.0), heads, tolerance=2e-3)
        x, residual = inputs.normal(2, inputs.tokens, 640, dtype="float16")
        weight = inputs.normal(640, dtype="float16")
        arguments = {"x": x, "weight": weight, "residual": residual, "out": np.ones_like(x)}
        yield Example("rms_norm_residual", RmsNorm(), arguments, written=("residual", "out"), tolerance=3e-4)


@dataclass(frozen=True, kw_only=True)
class RmsNormWithCopy(RmsNorm):
    """For `cuops.patch`, with no residual. Its second result is a copy of `x`, which the backward pass reads.

    A model's own norm saves a float32 copy, and so lets its caller overwrite `x`, as `x += mlp(norm(x))` does.
    """

    _COPIES = True

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        return (new[1], values[1], None, None, None), ()
