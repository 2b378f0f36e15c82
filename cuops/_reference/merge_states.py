"""The merge of attention states by their log-sum-exp."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray


def merge_many(
    value_out: NDArray[Any], lse_out: NDArray[Any] | None, values: NDArray[Any], lses: NDArray[Any], base_2: bool
) -> None:
    """`values` is `[sides, T, H, D]` and `lses` is `[sides, T, H]`."""
    real = np.float64 if values.dtype == np.float64 else np.float32
    power, log = (np.exp2, np.log2) if base_2 else (np.exp, np.log)
    empty = np.isinf(lses)
    lses = np.where(empty, -np.inf, lses).astype(real)
    peak = lses.max(axis=0, initial=-np.inf)
    weights = np.where(empty, real(0), power(lses - peak))
    mass = weights.sum(axis=0)
    total = np.where(empty[..., None], real(0), weights[..., None] * values.astype(real)).sum(axis=0)
    value_out[...] = total / np.where(mass == 0, real(1), mass)[..., None]
    if lse_out is not None:
        lse_out[...] = peak + log(mass)


def merge_two(
    value_out: NDArray[Any],
    lse_out: NDArray[Any] | None,
    value_a: NDArray[Any],
    lse_a: NDArray[Any],
    value_b: NDArray[Any],
    lse_b: NDArray[Any],
    base_2: bool,
) -> None:
    merge_many(value_out, lse_out, np.stack([value_a, value_b]), np.stack([lse_a, lse_b]), base_2)
