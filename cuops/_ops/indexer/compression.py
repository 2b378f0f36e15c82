"""The description of a checked call of `Compressor`, and its NumPy reference."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._ops.attention.problem import Batch
from cuops._ops.attention.reference import check_pages, extents_of
from cuops._ops.attention.slots import query_positions
from cuops._ops.layer.reference import rms_norm
from cuops._ops.rotary.reference import rotate
from cuops._runtime.faults import IndexRule

BAD_POSITION = IndexRule("seq_lens", "sequence", "each new key's position needs to be a row of cos_sin_cache")


class Compression(NamedTuple):
    """A checked call. Its arrays are `Layout`s, or for the reference NumPy arrays."""

    batch: Batch
    kv: Any
    """`[pages, page_size, c * D]`, like the gates."""
    gates: Any
    bias: Any
    weight: Any
    rope: Any
    eps: float
    out: Any

    @property
    def ratio(self) -> int:
        return operator.index(self.bias.shape[0])

    @property
    def key_size(self) -> int:
        return operator.index(self.weight.shape[0])

    @property
    def groups(self) -> int:
        """The groups of a window: 2 if windows overlap, and else 1."""
        return operator.index(self.bias.shape[1]) // self.key_size


def _check_indices(call: Compression) -> None:
    ratio, (_, queries, _, lengths) = call.ratio, extents_of(call.batch)
    first, end = np.maximum(lengths - queries, 0) // ratio, lengths // ratio  # of the new keys
    check_pages(call.batch, np.maximum(first + 1 - call.groups, 0) * ratio, end * ratio * (first < end), len(call.kv))
    if call.rope.pairs:
        BAD_POSITION.enforce(lengths, (first < end) & ((end - 1) * ratio >= call.rope.cos.shape[0]))


def _pooled(call: Compression, sequences: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[np.float32]:
    """The pooled keys `[keys, D]` of the groups that start at these positions."""
    ratio, size, steps = call.ratio, call.key_size, np.arange(call.groups * call.ratio)
    positions = starts[:, None] + ratio - len(steps) + steps
    entries, rows = np.divmod(np.maximum(positions, 0), call.batch.page_size)
    pages, missing = call.batch.table[sequences[:, None], entries], (positions < 0)[..., None]

    def window(array: NDArray[Any], *place: NDArray[Any]) -> NDArray[np.float32]:
        halves = array.reshape(*array.shape[:-1], call.groups, size)
        return np.asarray(halves[(*place, steps // ratio)], np.float32)

    gates = np.where(missing, -np.inf, window(call.gates, pages, rows) + window(call.bias, steps % ratio))
    weights = np.exp(gates - gates.max(axis=1, keepdims=True))
    return np.asarray((weights * np.where(missing, 0, window(call.kv, pages, rows))).sum(axis=1) / weights.sum(axis=1))


def compress(call: Compression) -> None:
    if len(call.out) == 0:
        return
    _check_indices(call)
    call.out[...] = 0
    ratio, rope = call.ratio, call.rope
    for token, sequence, position in query_positions(call.batch, call.groups * ratio * call.key_size):
        if (completes := (position + 1) % ratio == 0).any():
            starts = position[completes] + 1 - ratio
            keys = _pooled(call, sequence[completes], starts)
            rms_norm(keys, None, keys, call.weight, None, call.eps, 0)
            rotate(keys[None, :, None], starts[None, None], rope.cos, rope.sin, rope.settings)
            call.out[token[completes]] = keys
