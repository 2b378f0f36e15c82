"""RmsNorm."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read, written
from cuops._ops import checks
from cuops._ops.layer.reference import rms_norm
from cuops._ops.layer.rows import DTYPES, as_rows, row_fields, rows_like
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch, power_of_two_above

_HELD, _MOST_HELD = 2, 4
"""The vectors of a thread: enough loads in flight to fill the bandwidth, and as many as its registers have room for."""
_THREADS, _MOST_THREADS = 128, 512
"""Of a block of several rows, and of one that has a row to itself."""


@dataclass(frozen=True, kw_only=True)
class RmsNorm(Op):
    """`x * rsqrt(mean(x^2) + eps) * (weight_offset + weight)` over the last axis, in float32 and rounded once.

    Args:
        eps: Is added to the mean of the squares.
        weight_offset: 1 for Gemma, whose weights are stored less one.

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
    )
    _WRITES_AND_RETURNS = True

    def __post_init__(self) -> None:
        self._set(
            eps=checks.float32("eps", self.eps, 0),
            weight_offset=checks.float32("weight_offset", self.weight_offset, -3.4e38),
        )

    def __call__(
        self, x: Array, weight: Array | None, *, residual: Array | None = None, out: Array | None = None
    ) -> Array:
        """Returns an array like `x`.

        Args:
            x: `[..., N]` in float16, bfloat16 or float32.
            weight: `[N]` in any of those dtypes, or None for no factor at all.
            residual: Like x. The call first does `residual += x` in place, and normalises that rounded sum.
            out: The array to fill and return, which may be `x`.
        """
        new = self._run((x, weight, residual, out))
        return new[0] if out is None else out

    def _prepare(self, x: Layout, weight: Layout | None, residual: Layout | None, out: Layout | None) -> Job:
        rows = as_rows(x)
        if weight:
            checks.dtype(weight, DTYPES)
            checks.shape(weight, x.shape[-1])
            weight = checks.contiguous_rows(weight)
        residual = residual and rows_like(residual, x, x.shape)
        result = out or Layout.new("result", x.dtype, x.shape)
        arrays = rows_like(result, x, x.shape), rows, weight, residual
        return Job(
            on_host(rms_norm, *arrays, self.eps, self.weight_offset),
            lambda gpu: [self._launch(gpu, *arrays)],
            () if out else (result,),
        )

    def _launch(self, gpu: Gpu, out: Layout, x: Layout, weight: Layout | None, residual: Layout | None) -> Plan:
        checks.row_size(x, x.shape[-1])
        width = operator.index(x.shape[-1])
        vec = math.gcd(width, x.width, out.width, (residual or x).width)
        team, held = _team(max(width // vec, 1))
        threads = team if team > 32 else _THREADS
        constants: Constants = {
            "Data": x.dtype,
            "Weight": (weight or x).dtype,
            "ADDS": residual is not None,
            "WEIGHTED": weight is not None,
            "AXES": x.ndim - 1,
            "WIDTH": width,
            "VEC": vec,
            "WEIGHT_VEC": weight.width if weight else 1,
            "TEAM": team,
            "HELD": held,
        }
        fields: Fields = {
            "x": x,
            "residual": residual or Layout.null(x.dtype, x.ndim),
            "out": out,
            "weight": weight or Layout.null(x.dtype),
            **row_fields(x),
            "eps": self.eps,
            "weight_offset": self.weight_offset,
        }
        count = ceil_div(math.prod(x.shape[:-1]), threads // team) if width else 0
        return plan_launch(
            gpu, "layer/rms_norm.cu", "rms_norm", constants, fields, thread_blocks=count, threads=threads
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        heads = {"x": inputs.normal(inputs.tokens, 3, 128), "weight": inputs.normal(128, dtype="float32")}
        yield Example("rms_norm", RmsNorm(weight_offset=1.0), heads, tolerance=2e-3)
        x, residual = inputs.normal(2, inputs.tokens, 640, dtype="float16")
        weight = inputs.normal(640, dtype="float16")
        arguments = {"x": x, "weight": weight, "residual": residual, "out": np.ones_like(x)}
        yield Example("rms_norm_residual", RmsNorm(), arguments, written=("residual", "out"), tolerance=3e-4)


def _team(vectors: int) -> tuple[int, int]:
    """The threads that share a row of so many vectors, and the vectors that each holds at once."""
    wanted = ceil_div(vectors, _HELD)
    team = power_of_two_above(wanted) if wanted <= 32 else min(ceil_div(wanted, 32) * 32, _MOST_THREADS)
    return team, min(ceil_div(vectors, team), _MOST_HELD)
