"""Attention's gradients, a block of queries and keys at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.attention.problem import Gradients, Problem
from cuops._ops.attention.reference import (
    Extent,
    extents_of,
    key_blocks,
    query_blocks,
    real_type,
    scores_of,
    sequences_of,
    weighted,
)


def attention_backward(problem: Problem, gradients: Gradients) -> None:
    real = real_type(problem)
    sequences = sequences_of(problem.batch, extents_of(problem.batch)) if problem.query.size else ()
    sums = gradients._replace(
        key=np.zeros(problem.key.shape, real),
        value=np.zeros(problem.value.shape, real),
        sinks=np.zeros(problem.query.shape[2], np.float64),
    )
    for array in (gradients.query, gradients.delta):
        if array is not None:
            array[...] = 0
    for sequence in sequences:
        for top, bottom in query_blocks(problem, sequence) if sequence.number < problem.batch.sequences else ():
            _add_gradients(problem, sums, sequence, top, bottom)
    gradients.key[...], gradients.value[...] = sums.key, sums.value
    if gradients.sinks is not None:
        gradients.sinks[...] = sums.sinks


def _add_gradients(problem: Problem, sums: Gradients, sequence: Extent, top: int, bottom: int) -> None:
    """Adds the terms of a sequence's queries [top, bottom). Arrays are `[key head, head in group, token, ...]` here."""
    real, key_heads, softcap = sums.key.dtype.type, problem.key.shape[2], problem.scoring.softcap
    rows = sequence.entry, slice(sequence.first_query + top, sequence.first_query + bottom)

    def by_head(array: NDArray[Any]) -> NDArray[Any]:
        return array.astype(real).swapaxes(0, 1).reshape(key_heads, -1, len(array), array.shape[2])

    query, d_out, lse = by_head(problem.query[rows]), by_head(sums.out[rows]), by_head(problem.lse[rows][..., None])
    delta = (d_out * by_head(problem.out[rows])).sum(axis=3, keepdims=True)
    if sums.lse is not None:
        delta -= by_head(sums.lse[rows][..., None])
    has_weights = ~np.isinf(lse)
    if sums.delta is not None:
        sums.delta[rows] = np.where(has_weights, delta, 0).reshape(-1, bottom - top).T
    if problem.sinks is not None:
        sunk = np.exp(problem.sinks.astype(real).reshape(key_heads, -1, 1, 1) - lse) * delta
        sums.sinks[...] -= np.where(has_weights, sunk, 0).sum(axis=2, dtype=np.float64).ravel()

    d_query = np.zeros_like(query)
    for place, visible, bias, gain in key_blocks(problem, sequence, top, bottom):
        keys, values = by_head(problem.key[place]), by_head(problem.value[place])
        scores = scores_of(problem.scoring, query, keys)
        slopes = real(problem.scoring.scale) * (1 if softcap is None else 1 - np.square(scores / real(softcap)))
        visible = np.broadcast_to(visible & has_weights, scores.shape)
        weights = np.where(visible, np.exp(scores + bias - lse), 0)
        d_scores = np.where(visible, weights * (d_out @ values.swapaxes(2, 3) * gain - delta) * slopes, 0)
        d_query += weighted(d_scores, keys, visible)
        for total, left, right in ((sums.key, d_scores, query), (sums.value, weights * gain, d_out)):
            total[place] += weighted(left.swapaxes(2, 3), right, visible.swapaxes(2, 3)).sum(axis=1).swapaxes(0, 1)
    sums.query[rows] = d_query.reshape(-1, *d_query.shape[2:]).swapaxes(0, 1)
