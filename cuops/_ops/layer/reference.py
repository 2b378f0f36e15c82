"""RMSNorm and gated activations, in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces

_erf = np.vectorize(math.erf, otypes=[np.float32])  # NumPy has none
_TANH_GAIN, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715
"""(1 + tanh(y)) / 2 is the sigmoid of 2y."""


def _times_sigmoid(x: Any, of: NDArray[Any]) -> Any:
    return x / (1 + np.exp(-of))


def _normal_cdf(x: NDArray[np.float32]) -> Any:
    return 0.5 * (1 + _erf(math.sqrt(0.5) * x))


def _tanh_argument(x: NDArray[np.float32]) -> Any:
    return _TANH_GAIN * x * (1 + _TANH_CUBIC * x * x)


def _slope_with_sigmoid(x: NDArray[np.float32], of: NDArray[Any], inner_slope: Any) -> Any:
    sigmoid = _times_sigmoid(1, of)
    spread = sigmoid * (1 - sigmoid)
    return sigmoid + np.where(spread == 0, 0, spread * x * inner_slope)


ACTIVATIONS = {
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_tanh": lambda x: _times_sigmoid(x, _tanh_argument(x)),
}
"""In the order of the kernel's `Activation`."""
_SLOPES = {
    "silu": lambda x: _slope_with_sigmoid(x, x, 1),
    "gelu": lambda x: _normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    "gelu_tanh": lambda x: _slope_with_sigmoid(x, _tanh_argument(x), _TANH_GAIN * (1 + 3 * _TANH_CUBIC * x * x)),
}


def _factor(weight: NDArray[Any] | None, weight_offset: float) -> Any:
    return np.float32(1) if weight is None else weight.astype(np.float32) + np.float32(weight_offset)


def _root_mean_square(rows: NDArray[np.float32], eps: float) -> Any:
    return np.sqrt(np.square(rows).mean(-1, keepdims=True) + np.float32(eps))


def rms_norm(
    out: NDArray[Any],
    total: NDArray[Any] | None,
    x: NDArray[Any],
    weight: NDArray[Any] | None,
    residual: NDArray[Any] | None,
    eps: float,
    weight_offset: float,
) -> None:
    """`total` takes `residual + x`, and may be `residual`. Without a residual it takes `x`."""
    factor = _factor(weight, weight_offset)
    for piece in pieces(x.shape[:-1], x.shape[-1]) if x.size else ():
        values = x[piece].astype(np.float32)
        if total is not None:
            total[piece] = values if residual is None else values + residual[piece].astype(np.float32)
            values = total[piece].astype(np.float32)
        out[piece] = values / _root_mean_square(values, eps) * factor


def rms_norm_backward(
    d_x: NDArray[Any],
    d_weight: NDArray[Any] | None,
    d_out: NDArray[Any],
    x: NDArray[Any],
    weight: NDArray[Any] | None,
    d_sum: NDArray[Any] | None,
    eps: float,
    weight_offset: float,
) -> None:
    factor, sums = _factor(weight, weight_offset), np.zeros(x.shape[-1])
    for piece in pieces(x.shape[:-1], x.shape[-1]) if x.size else ():
        values, gradient = x[piece].astype(np.float32), d_out[piece].astype(np.float32)
        root = _root_mean_square(values, eps)
        normed, weighted = values / root, gradient * factor
        result = (weighted - normed * (weighted * normed).mean(-1, keepdims=True)) / root
        d_x[piece] = result if d_sum is None else result + d_sum[piece].astype(np.float32)
        if d_weight is not None:
            sums += (gradient * normed).reshape(-1, x.shape[-1]).sum(0, np.float64)
    if d_weight is not None:
        d_weight[...] = sums.astype(np.float32)


def gated_activation(out: NDArray[Any], gate: NDArray[Any], up: NDArray[Any], kind: str, limit: float | None) -> None:
    bound = np.float32(np.inf if limit is None else limit)
    for piece in pieces(out.shape):
        gates, ups = gate[piece].astype(np.float32), up[piece].astype(np.float32)
        out[piece] = ACTIVATIONS[kind](np.minimum(gates, bound)) * np.clip(ups, -bound, bound)


def gated_activation_backward(*arrays: NDArray[Any], kind: str, limit: float | None) -> None:
    d_out, gate, up, d_gate, d_up = arrays
    bound = np.float32(np.inf if limit is None else limit)
    for piece in pieces(d_out.shape):
        gradient, gates, ups = (array[piece].astype(np.float32) for array in (d_out, gate, up))
        x = np.minimum(gates, bound)
        d_gate[piece] = np.where(gates > bound, 0, gradient * np.clip(ups, -bound, bound) * _SLOPES[kind](x))
        d_up[piece] = np.where(abs(ups) > bound, 0, gradient * ACTIVATIONS[kind](x))
