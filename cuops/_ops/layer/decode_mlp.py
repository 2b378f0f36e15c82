"""A gated MLP with its three products, for the decode steps of `cuops.patch`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read
from cuops._ops import checks
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.reference import gated_mlp
from cuops._ops.layer.rows import as_rows, row_fields
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

TOKENS = 8
"""The weights are read once for each so many. Beyond that, a matrix library is faster."""
STEP = 32
"""Every width is a multiple of this."""
_THREADS = 256


@dataclass(frozen=True)
class DecodeMlp(Op):
    """`activation(x @ gate_weight.T, x @ up_weight.T) @ down_weight.T`, of `x` `[..., N]` in float16 or bfloat16.

    Without `up_weight`, the two are the halves of `gate_weight`'s rows. Sums are in float32.
    """

    activation: GatedActivation

    _ARGUMENTS = (read("x"), read("gate_weight"), read("up_weight", optional=True), read("down_weight"))

    def _prepare(self, x: Layout, gate: Layout, up: Layout | None, down: Layout) -> Job:
        checks.dtype(x, ("float16", "bfloat16"))
        rows = _aligned(as_rows(x))
        for weight in filter(None, (gate, up, down)):
            checks.same_dtype(weight, x)
            checks.shape(weight, "outputs", "inputs")
            if any(length % STEP or not length for length in weight.shape):
                raise checks.wrong_shape(weight, f"lengths that are positive multiples of {STEP}")
        outputs, inner = down.shape
        for weight in filter(None, (gate, up)):
            checks.shape(weight, inner if up else 2 * inner, x.shape[-1])
        pair = (gate, up) if up else (gate.narrow(0, 0, inner), gate.narrow(0, inner, inner))
        result = Layout.new("result", x.dtype, (*x.shape[:-1], outputs))
        arrays = as_rows(result), rows, *map(_aligned, (*pair, down))
        return Job(
            on_host(gated_mlp, *arrays, kind=self.activation.kind, limit=self.activation.limit),
            lambda gpu: self._launches(gpu, *arrays),
            (result,),
        )

    def _launches(self, gpu: Gpu, out: Layout, x: Layout, gate: Layout, up: Layout, down: Layout) -> list[Plan]:
        if x.dtype == "bfloat16" and gpu.arch < 80:
            raise TypeError(f"x has dtype bfloat16, but needs float16 on sm_{gpu.arch}")
        tokens, (outputs, inner) = math.prod(x.shape[:-1]), down.shape
        for weight in (gate, down):
            checks.row_size(weight, weight.shape[1])
        hidden = Layout.new("hidden", x.dtype, (tokens, inner))
        constants: Constants = {
            "Data": x.dtype,
            **self.activation._constants(),
            "AXES": x.ndim - 1,
            "WIDTH": x.shape[-1],
            "INNER": inner,
            "OUT_WIDTH": outputs,
        }
        arrays: Fields = {"x": x, "gate": gate, "up": up, "down": down, "hidden": hidden, "out": out}
        fields: Fields = {**arrays, **row_fields(x), "limit": self.activation.limit or 0.0}

        def launch(kernel: str, tiles: int) -> Plan:
            file, count = "layer/decode_mlp.cu", tiles * ceil_div(tokens, TOKENS)
            return plan_launch(
                gpu, file, kernel, constants, fields, thread_blocks=count, threads=_THREADS, scratch=(hidden,)
            )

        return [launch("mlp_up", inner // 8), launch("mlp_down", outputs // 16)]

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        def decode_mlp(x: Array, gate_weight: Array, down_weight: Array) -> Array:
            return op._run((x, gate_weight, None, down_weight))[0]

        op, shapes = DecodeMlp(GatedActivation()), {"x": (inputs.tokens, 64), "gate_weight": (64, 64)}
        arrays = {name: inputs.normal(*shape, dtype="float16") for name, shape in shapes.items()}
        arrays["down_weight"] = inputs.normal(32, 32, dtype="float16")
        yield Example("decode_mlp", decode_mlp, arrays, aligned=tuple(arrays), tolerance=1e-3)


def _aligned(array: Layout) -> Layout:
    array = checks.contiguous_rows(array)
    if array.size and array.width < 8:
        raise ValueError(f"{array.name} needs each row aligned to 16 bytes, as a contiguous copy has")
    return array
