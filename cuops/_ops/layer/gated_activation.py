"""GatedActivation."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read, written
from cuops._ops import checks
from cuops._ops.layer.reference import ACTIVATIONS, gated_activation
from cuops._ops.layer.rows import as_rows, row_fields, rows_like
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_THREADS = 128
KINDS = tuple(ACTIVATIONS)
_CONFIG_NAMES = {
    "swish": "silu",
    "gelu_python": "gelu",
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), "gelu_tanh"),
}
"""What the `hidden_act` of a model's config may call the same functions."""


@dataclass(frozen=True)
class GatedActivation(Op):
    """`act(gate) * up`, as in SwiGLU and GeGLU, in float32 and rounded once.

    Args:
        kind: The activation: "silu", "gelu", or its approximation "gelu_tanh". A config's name for one of these, such
            as "swish" or "gelu_pytorch_tanh", does as well.
        limit: L first lowers `gate` to at most L and clamps `up` to [-L, L], as DeepSeek-V4 does.

    Example:
        >>> import numpy as np
        >>> GatedActivation()(np.float32([[0, 20, 7, 0.5]])).tolist()  # two gates, and then two ups
        [[0.0, 10.0]]
    """

    kind: str = "silu"
    _: KW_ONLY
    limit: float | None = None

    _ARGUMENTS = (read("gate"), read("up", optional=True), written("out", optional=True, may_be=("gate", "up")))

    def __post_init__(self) -> None:
        name = checks.one_of("kind", self.kind, (*KINDS, *_CONFIG_NAMES))
        self._set(kind=_CONFIG_NAMES.get(name, name))
        if self.limit is not None:
            self._set(limit=checks.float32("limit", self.limit, 1e-30))

    def __call__(self, gate: Array, up: Array | None = None, *, out: Array | None = None) -> Array:
        """Returns `[..., N]`.

        Args:
            gate: `[..., N]` in float16, bfloat16 or float32. Without `up`, `[..., 2 * N]`: the gates, and then the ups.
            up: Like gate.
            out: The array to fill and return. If `up` is given, it may be either input.
        """
        new = self._run((gate, up, out))
        return new[0] if out is None else out

    def _prepare(self, gate: Layout, up: Layout | None, out: Layout | None) -> Job:
        gates = as_rows(gate)
        width = gate.shape[-1]
        if up:
            ups = rows_like(up, gate, gate.shape)
        elif width % 2:
            raise checks.wrong_shape(gate, "a last axis of even length, since there is no up")
        else:
            width //= 2
            gates, ups = (gates.narrow(gates.ndim - 1, start, width) for start in (0, width))
        shape = (*gate.shape[:-1], width)
        result = out or Layout.new("result", gate.dtype, shape)
        arrays = rows_like(result, gate, shape), gates, ups
        return Job(
            on_host(gated_activation, *arrays, self.kind, self.limit),
            lambda gpu: [self._launch(gpu, *arrays)],
            () if out else (result,),
        )

    def _constants(self) -> Constants:
        """Those of activation.cuh."""
        return {"KIND": KINDS.index(self.kind), "LIMITED": self.limit is not None}

    def _launch(self, gpu: Gpu, out: Layout, gate: Layout, up: Layout) -> Plan:
        checks.row_size(gate, gate.shape[-1])
        vec = math.gcd(out.shape[-1], gate.width, up.width, out.width)
        constants: Constants = {
            "Data": out.dtype,
            **self._constants(),
            "AXES": out.ndim - 1,
            "WIDTH": out.shape[-1],
            "VEC": vec,
        }
        fields: Fields = {"gate": gate, "up": up, "out": out, **row_fields(out), "limit": self.limit or 0.0}
        file, count = "layer/gated_activation.cu", ceil_div(out.size // vec, _THREADS)
        return plan_launch(gpu, file, "gated_activation", constants, fields, thread_blocks=count, threads=_THREADS)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        yield Example("gated_silu", GatedActivation(), {"gate": inputs.normal(inputs.tokens, 256)}, tolerance=2e-3)
        gate, up = inputs.normal(2, inputs.tokens, 2, 96, dtype="float32")
        arguments = {"gate": gate, "up": up, "out": np.ones_like(up)}
        yield Example("gated_gelu", GatedActivation("gelu", limit=1.5), arguments, written=("out",), tolerance=1e-6)
