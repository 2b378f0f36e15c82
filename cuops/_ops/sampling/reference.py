"""The NumPy path of Sampler. It sorts where the kernel selects, and draws from the same random numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces
from cuops._ops.sampling.options import Options
from cuops._ops.sampling.philox import philox
from cuops._runtime.faults import IndexRule

BAD_LOGITS = IndexRule("logits", "row", "a row's largest logit needs to be finite, and none NaN", holds_floats=True)

_COLDEST = 2.0**-126
"""A lower temperature is subnormal, and counts as 0."""


def sample(
    out: NDArray[np.int64], logits: NDArray[Any], seeds: NDArray[Any], positions: NDArray[Any], options: Options
) -> None:
    rows, vocabulary = logits.shape
    by_row = options.by_row(rows)
    largest = np.empty(rows, np.float32)
    for piece in pieces((rows,), vocabulary):
        largest[piece] = logits[piece].astype(np.float32).max(axis=1)
    BAD_LOGITS.enforce(largest.view(np.uint32), ~np.isfinite(largest))

    for piece in pieces((rows,), vocabulary):
        temperature, top_k, top_p, min_p = (option[piece][:, None] for option in by_row)
        below = logits[piece].astype(np.float64) - largest[piece][:, None]
        greedy = temperature < _COLDEST
        scores = below
        if not greedy.all():
            scaled = below / np.where(greedy, 1, temperature)
            noise = _gumbel(seeds[piece], positions[piece], vocabulary)
            scores = np.where(greedy, below, np.where(_kept(scaled, top_k, top_p, min_p), scaled + noise, -np.inf))
        out[piece] = scores.argmax(axis=1)


def _kept(scaled: NDArray[Any], top_k: NDArray[Any], top_p: NDArray[Any], min_p: NDArray[Any]) -> NDArray[np.bool_]:
    """Each filter keeps the tokens from some logit up. `scaled` has a maximum of 0 in each row."""
    vocabulary = scaled.shape[1]
    falling = -np.sort(-scaled, axis=1)
    kth = np.take_along_axis(falling, np.where(top_k == 0, vocabulary, np.minimum(top_k, vocabulary)) - 1, axis=1)
    mass = np.where(falling >= kth, np.exp(falling), 0).cumsum(axis=1)
    last = np.take_along_axis(falling, (mass >= top_p * mass[:, -1:]).argmax(axis=1)[:, None], axis=1)
    return (scaled >= kth) & ((scaled >= last) | (top_p == 1)) & (scaled >= np.log(min_p))  # type: ignore[no-any-return]


def _gumbel(seeds: NDArray[Any], positions: NDArray[Any], vocabulary: int) -> NDArray[np.float64]:
    """Noise for each token. The largest sum of a logit and its noise is a draw from the softmax."""
    seeds, positions = (array.astype(np.int64).view(np.uint64)[:, None] for array in (seeds, positions))
    words = philox(seeds, np.arange(-(-vocabulary // 4), dtype=np.uint64), positions).reshape(len(seeds), -1)
    uniform = (words[:, :vocabulary] + 0.5) * 2.0**-32
    return -np.log(-np.log1p(-uniform))  # type: ignore[no-any-return]
