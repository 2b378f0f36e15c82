"""RMSNorm and gated activations, in float32."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces

_erf = np.vectorize(math.erf, otypes=[np.float32])  # NumPy has none


def _times_sigmoid(x: NDArray[np.float32], of: NDArray[Any]) -> Any:
    return x / (1 + np.exp(-of))


ACTIVATIONS = {
    "silu": lambda x: _times_sigmoid(x, x),
    "gelu": lambda x: 0.5 * x * (1 + _erf(math.sqrt(0.5) * x)),
    "gelu_tanh": lambda x: _times_sigmoid(x, 2 * math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x)),
}
"""In the order of the kernel's `Activation`."""


def rms_norm(
    out: NDArray[Any],
    x: NDArray[Any],
    weight: NDArray[Any] | None,
    residual: NDArray[Any] | None,
    eps: float,
    weight_offset: float,
) -> None:
    factor = np.float32(1) if weight is None else weight.astype(np.float32) + np.float32(weight_offset)
    for piece in pieces(x.shape[:-1], x.shape[-1]) if x.size else ():
        values = x[piece].astype(np.float32)
        if residual is not None:
            residual[piece] = values + residual[piece].astype(np.float32)
            values = residual[piece].astype(np.float32)
        out[piece] = values / np.sqrt(np.square(values).mean(-1, keepdims=True) + np.float32(eps)) * factor


def gated_activation(out: NDArray[Any], gate: NDArray[Any], up: NDArray[Any], kind: str, limit: float | None) -> None:
    bound = np.float32(np.inf if limit is None else limit)
    for piece in pieces(out.shape):
        gates, ups = gate[piece].astype(np.float32), up[piece].astype(np.float32)
        out[piece] = ACTIVATIONS[kind](np.minimum(gates, bound)) * np.clip(ups, -bound, bound)
