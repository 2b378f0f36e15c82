"""The NumPy path of Sampler. It sorts where the kernel selects, and draws from the same random numbers."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces
from cuops._ops.sampling.options import Options
from cuops._ops.sampling.philox import random_words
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
        scores = logits[piece].astype(np.float64)
        greedy = temperature < _COLDEST
        if not greedy.all():
            scaled = (scores - largest[piece][:, None]) / np.where(greedy, 1, temperature)
            kept = _kept(scores, np.exp(scaled), top_k, top_p) & (scaled >= np.log(min_p))
            noise = _gumbel(seeds[piece], positions[piece], vocabulary)
            scores = np.where(greedy, scores, np.where(kept, scaled + noise, -np.inf))
        out[piece] = scores.argmax(axis=1)


def _kept(logits: NDArray[Any], weights: NDArray[Any], top_k: NDArray[Any], top_p: NDArray[Any]) -> NDArray[np.bool_]:
    """The tokens that top-k and top-p keep. Each of the two keeps all tokens from some logit up."""
    vocabulary = logits.shape[1]
    falling, weights = -np.sort(-logits, axis=1), -np.sort(-weights, axis=1)
    kth = np.take_along_axis(falling, np.where(top_k == 0, vocabulary, np.minimum(top_k, vocabulary)) - 1, axis=1)
    mass = np.where(falling >= kth, weights, 0).cumsum(axis=1)
    last = np.take_along_axis(falling, (mass >= top_p * mass[:, -1:]).argmax(axis=1)[:, None], axis=1)
    return logits >= np.where(top_p == 1, kth, last)


def _gumbel(seeds: NDArray[Any], positions: NDArray[Any], vocabulary: int) -> NDArray[np.float64]:
    """Noise for each token. The largest sum of a logit and its noise is a draw from the softmax."""
    uniform = (random_words(seeds, positions, vocabulary) + 0.5) * 2.0**-32
    return -np.log(-np.log1p(-uniform))
