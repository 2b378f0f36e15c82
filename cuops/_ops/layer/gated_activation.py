"""The gated activation of an MLP, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Backward, Example, Gradient, Inputs, Job, Op, on_host, read, written
from cuops._ops import checks
from cuops._ops.layer.reference import ACTIVATIONS, gated_activation, gated_activation_backward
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
    _GRADIENT = Gradient(("gate", "up"))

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

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        return values, ()

    def _new_backward_op(self) -> Op:
        return GatedActivationBackward(self.kind, self.limit)

    def _backward(self, given: Backward) -> Sequence[Array]:
        return self._backward_op()._run((given.gradients[0], *given.values[:2]))

    def _prepare(self, gate: Layout, up: Layout | None, out: Layout | None) -> Job:
        gates, ups = _gates_and_ups(gate, up)
        shape = (*gate.shape[:-1], gates.shape[-1])
        result = out or Layout.new("result", gate.dtype, shape)
        rows = rows_like(result, gate, shape)
        return Job(
            on_host(gated_activation, rows, gates, ups, self.kind, self.limit),
            lambda gpu: [_launch(gpu, "gated_activation", self.kind, self.limit, gate=gates, up=ups, out=rows)],
            () if out else (result,),
        )

    def _constants(self) -> Constants:
        return _constants(self.kind, self.limit)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        yield Example("gated_silu", GatedActivation(), {"gate": inputs.normal(inputs.tokens, 256)}, tolerance=2e-3)
        gate, up = inputs.normal(2, inputs.tokens, 2, 96, dtype="float32")
        arguments = {"gate": gate, "up": up, "out": np.ones_like(up)}
        yield Example("gated_gelu", GatedActivation("gelu", limit=1.5), arguments, written=("out",), tolerance=1e-6)


@dataclass(frozen=True)
class GatedActivationBackward(Op):
    """The backward pass of `GatedActivation`, with the same settings."""

    kind: str = "silu"
    limit: float | None = None

    _ARGUMENTS = (read("d_out"), read("gate"), read("up", optional=True))

    def __call__(self, d_out: Array, gate: Array, up: Array | None = None) -> tuple[Array, ...]:
        """Returns the gradient of `gate`, and that of `up` if there is one."""
        return tuple(self._run((d_out, gate, up)))

    def _prepare(self, d_out: Layout, gate: Layout, up: Layout | None) -> Job:
        gates, ups = _gates_and_ups(gate, up)
        rows = rows_like(d_out, gate, (*gate.shape[:-1], gates.shape[-1]))
        new = tuple([Layout.new(f"d_{array.name}", array.dtype, array.shape) for array in (gate, up) if array])
        d_gate, d_up = _gates_and_ups(*new)
        arrays = {"d_out": rows, "gate": gates, "up": ups, "d_gate": d_gate, "d_up": d_up}
        return Job(
            on_host(gated_activation_backward, *arrays.values(), kind=self.kind, limit=self.limit),
            lambda gpu: [_launch(gpu, "gated_activation_backward", self.kind, self.limit, **arrays)],
            new,
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        arguments = dict(zip(("d_out", "gate", "up"), inputs.normal(3, inputs.tokens, 128), strict=True))
        yield Example("gated_backward", GatedActivationBackward(limit=1.5), arguments, tolerance=2e-3)


def _gates_and_ups(gate: Layout, up: Layout | None = None) -> tuple[Layout, Layout]:
    gates, width = as_rows(gate), gate.shape[-1]
    if up:
        return gates, rows_like(up, gate, gate.shape)
    if width % 2:
        raise checks.wrong_shape(gate, "a last axis of even length, since there is no up")
    return gates.narrow(gates.ndim - 1, 0, width // 2), gates.narrow(gates.ndim - 1, width // 2, width // 2)


def _constants(kind: str, limit: float | None) -> Constants:
    """The constants of activation.cuh."""
    return {"KIND": KINDS.index(kind), "LIMITED": limit is not None}


def _launch(gpu: Gpu, kernel: str, kind: str, limit: float | None, **arrays: Layout) -> Plan:
    gate = arrays["gate"]
    checks.row_size(gate, gate.shape[-1])
    vec = math.gcd(gate.shape[-1], *[array.width for array in arrays.values()])
    sizes = {"AXES": gate.ndim - 1, "WIDTH": gate.shape[-1], "VEC": vec}
    constants: Constants = {"Data": gate.dtype, **_constants(kind, limit), **sizes}
    fields: Fields = {**arrays, **row_fields(gate), "limit": limit or 0.0}
    count = ceil_div(gate.size // vec, _THREADS)
    return plan_launch(gpu, f"layer/{kernel}.cu", kernel, constants, fields, thread_blocks=count, threads=_THREADS)
