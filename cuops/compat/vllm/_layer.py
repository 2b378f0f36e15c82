"""vLLM's norms and its activation."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.rms_norm import RmsNorm
from cuops.compat._shared import _op, _require


def rms_norm(out: Array, input: Array, weight: Array | None, epsilon: float) -> None:
    """`RmsNorm` into `out`. A `weight` of two axes has a row for each entry of the first axis of `input`."""
    _require(out=out)
    norm = _op(RmsNorm, eps=epsilon)
    if hasattr(input, "stride") and not input.is_contiguous() and input.stride(-1) != 1:
        input = input.contiguous()  # as vLLM does
    if len(getattr(weight, "shape", ())) == 2:
        _norm_each(norm, out, input, weight)
    else:
        norm(input, weight, out=out)


def _norm_each(norm: RmsNorm, out: Array, input: Array, weights: Array) -> None:
    layers = weights.shape[0]
    for name, array in (("input", input), ("out", out)):
        if len(array.shape) < 2 or array.shape[0] != layers:
            raise ValueError(f"{name} has shape {list(array.shape)}, but needs [{layers}, ..., N], like weight")
    for layer in range(layers):
        norm(input[layer], weights[layer], out=out[layer])


def fused_add_rms_norm(input: Array, residual: Array, weight: Array | None, epsilon: float) -> None:
    """`RmsNorm` in place: `residual` becomes the sum of the two, and `input` the norm of that."""
    _require(residual=residual)
    _op(RmsNorm, eps=epsilon)(input, weight, residual=residual, out=input)


def silu_and_mul(out: Array, x: Array) -> None:
    """`GatedActivation` of the two halves of `x`, into `out`."""
    _require(out=out)
    _op(GatedActivation)(x, out=out)
