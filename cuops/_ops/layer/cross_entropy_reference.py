"""The cross entropy and its gradient, in float32."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces
from cuops._runtime.faults import IndexRule

BAD_LABEL = IndexRule("labels", "token", "a label needs to be a class of the logits, or ignore_index")


def cross_entropy(
    losses: NDArray[Any],
    statistics: NDArray[Any],
    copy: NDArray[Any] | None,
    logits: NDArray[Any],
    labels: NDArray[Any],
    ignore_index: int,
    scale: float,
) -> None:
    counts = labels.astype(np.int64) != ignore_index
    BAD_LABEL.enforce(labels, counts & ((labels < 0) | (labels >= logits.shape[1])))
    if copy is not None:
        copy[...] = logits
    for rows in pieces(labels.shape, logits.shape[1]):
        values = logits[rows].astype(np.float32)
        peak = values.max(1, initial=np.finfo(np.float32).min)
        shifted = (values - peak[:, None]) * np.float32(scale)
        log_sum = np.log(np.exp(shifted).sum(1))
        chosen = shifted[np.arange(len(values)), np.where(counts[rows], labels[rows], 0)]
        losses[rows] = np.where(counts[rows], log_sum - chosen, 0)
        statistics[rows] = np.stack([peak, log_sum], 1)


def cross_entropy_backward(d_logits: NDArray[Any], *arrays: Any, ignore_index: int, scale: float) -> None:
    logits, labels, statistics, d_losses, d_lse, d_sum = arrays
    for rows in pieces(labels.shape, logits.shape[1]):
        label, (peak, log_sum) = labels[rows][:, None].astype(np.int64), statistics[rows].T[..., None]
        softmax = np.exp((logits[rows].astype(np.float32) - peak) * np.float32(scale) - log_sum)
        d_loss = np.where(label == ignore_index, np.float32(0), d_losses[rows][:, None])
        result = d_loss * (softmax - (np.arange(logits.shape[1]) == label))
        if d_lse is not None:
            result += d_lse[rows][:, None] * softmax
        if d_sum is not None:
            result += d_sum[rows][:, None]
        d_logits[rows] = result * np.float32(scale)
