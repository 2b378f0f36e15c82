"""The merge of attention states by their log-sum-exp."""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.fp8.static_scale import check_scale_values, quantize, scale_rule
from cuops._ops.pieces import pieces

BAD_SCALE = scale_rule("output_scale")


def _powers(values: NDArray[Any], lses: NDArray[Any], base_2: bool) -> tuple[Any, Any, Any]:
    """Which sides are empty, the largest LSE, and each side's weight `exp(lse - largest)`."""
    real = np.float64 if values.dtype == np.float64 else np.float32
    empty = np.isinf(lses)
    lses = np.where(empty, -np.inf, lses.astype(real))
    peak = lses.max(axis=0, initial=-np.inf)
    return empty, peak, np.where(empty, real(0), (np.exp2 if base_2 else np.exp)(lses - peak))


def _merge(values: NDArray[Any], lses: NDArray[Any], base_2: bool) -> tuple[NDArray[Any], NDArray[Any]]:
    empty, peak, weights = _powers(values, lses, base_2)
    real, log, mass = weights.dtype.type, np.log2 if base_2 else np.log, weights.sum(axis=0)
    gain = real(2.0 ** -(len(values) - 1).bit_length())  # exact, and keeps the sum of finite values finite
    total = np.where(empty[..., None], real(0), (weights * gain)[..., None] * values.astype(real)).sum(axis=0)
    return total / np.where(mass == 0, real(1), mass * gain)[..., None], peak + log(mass)


def merge_two(
    value_out: NDArray[Any],
    lse_out: NDArray[Any] | None,
    value_a: NDArray[Any],
    lse_a: NDArray[Any],
    value_b: NDArray[Any],
    lse_b: NDArray[Any],
    mask: NDArray[Any] | None,
    merged_tokens: int | None,
    scale: NDArray[np.float32] | None,
    *,
    base_2: bool,
) -> None:
    if scale is not None and lse_a.size:
        check_scale_values(BAD_SCALE, scale)
    for piece in pieces(lse_a.shape, 2 * value_a.shape[2]):
        values, lses = np.stack([value_a[piece], value_b[piece]]), np.array([lse_a[piece], lse_b[piece]], np.float32)
        value, lse = _merge(values, lses, base_2)
        if merged_tokens is not None:
            rest = slice(max(merged_tokens - piece[0].start, 0), None)
            value[rest], lse[rest] = values[1, rest], lses[1, rest]
        if mask is not None:
            left = mask[piece[0]] == 0
            value[left], lse[left] = values[0, left], lses[0, left]
        value_out[piece] = value if scale is None else quantize(value, scale).view(value_out.dtype)
        if lse_out is not None:
            lse_out[piece] = lse


def merge_many(
    value_out: NDArray[Any], lse_out: NDArray[Any], values: NDArray[Any], lses: NDArray[Any], *, base_2: bool
) -> None:
    """`values` is `[sides, T, H, D]` and `lses` is `[sides, T, H]`."""
    for piece in pieces(lse_out.shape, max(len(values), 1) * values.shape[3]):
        sides = (slice(None), *piece)
        value_out[piece], lse_out[piece] = _merge(values[sides], lses[sides], base_2)


def merge_backward(d_value: NDArray[Any], d_lse: NDArray[Any] | None, *stacks: Any, base_2: bool) -> None:
    """Each stack has `values` `[sides, T, H, D]`, `lses` `[sides, T, H]`, and `d_values` and `d_lses` to fill."""
    counts = [len(stack.values) for stack in stacks]
    for piece in pieces(d_value.shape[:2], max(sum(counts), 1) * d_value.shape[2]):
        sides = (slice(None), *piece)
        values = np.concatenate([stack.values[sides] for stack in stacks])
        lses = np.concatenate([stack.lses[sides].astype(np.float32) for stack in stacks])
        empty, _, powers = _powers(values, lses, base_2)
        weights, gradient = np.where(empty, 0, powers / powers.sum(axis=0)), d_value[piece].astype(powers.dtype)
        dots = np.where(empty, 0, (gradient * values.astype(powers.dtype)).sum(-1)) * (math.log(2) if base_2 else 1)
        d_lses = weights * (dots - (weights * dots).sum(axis=0) + (0 if d_lse is None else d_lse[piece]))
        d_values, d_lses = np.where(empty[..., None], 0, weights[..., None] * gradient), np.where(empty, 0, d_lses)
        for stack, end in zip(stacks, itertools.accumulate(counts), strict=True):
            own = slice(end - len(stack.values), end)
            stack.d_values[sides], stack.d_lses[sides] = d_values[own], d_lses[own]
