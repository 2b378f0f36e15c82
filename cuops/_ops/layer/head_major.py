"""Attention on arrays as transformers models hold them, for `cuops.patch`. Each view in PyTorch costs microseconds."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cuops._arrays import Array, Layout
from cuops._core import Job, index, number, read
from cuops._ops import checks
from cuops._ops.attention.backward.base import AttentionBackwardBase, backward_arguments
from cuops._ops.attention.backward.declaration import WithGradient
from cuops._ops.attention.dropout import SEED, checked_seed
from cuops._ops.attention.packed import Packed, equal_sequences
from cuops._ops.attention.problem import Batch

_VISIBILITY = tuple([index(name, optional=True) for name in ("lengths", "left_pads", "ranges")])


def _swapped(array: Layout) -> Layout:
    return array.permute(0, 2, 1, 3)


def _checked_batch(
    query: Layout, key: Layout, value: Layout, lengths: Layout | None, left_pads: Layout | None, ranges: Layout | None
) -> tuple[Batch, Layout, Layout, Layout]:
    """The query, keys and values come back as `[B, S, H, D]`."""
    checks.dtype(query, checks.FLOATS)
    for array in (query, key, value):
        checks.shape(array, "B", "H", "S", "D")
    query = _swapped(query)
    batch, key, value = equal_sequences(query, _swapped(key), _swapped(value))
    for vector in filter(None, (lengths, left_pads)):
        checks.index_vector(vector, batch.sequences)
    if ranges:
        checks.dtype(ranges, checks.INTEGERS)
        checks.shape(ranges, 1 if ranges.shape[:1] == (1,) else batch.sequences, 1, batch.keys, 2)
    return batch._replace(lengths=lengths, left_pads=left_pads), query, key, value


@dataclass(frozen=True, kw_only=True)
class HeadMajorAttention(Packed, WithGradient):
    """Takes `[B, H, S, D]`, and returns `[B, S, H, Dv]`.

    A sequence's keys are those from its entry of `left_pads` up to its entry of `lengths`. Or else `ranges`, a
    FlashMask `[B or 1, 1, keys, 2]`, says which queries see each key.
    """

    _ARGUMENTS = (
        *(read("query"), read("key"), read("value"), *_VISIBILITY),
        *(read("sinks", optional=True), number("return_lse", bool, optional=True), SEED),
    )
    _RETURN_LSE_AT = -2

    def __call__(self, *arrays: Array, return_lse: bool = False, seed: Array | int | None = None) -> Any:
        new = self._run((*arrays, return_lse, seed))
        return tuple(new) if return_lse else new[0]

    def backward(
        self, *arrays: Array, sinks: Array | None = None, d_lse: Array | None = None, seed: Array | int | None = None
    ) -> tuple[Array, ...]:
        """Takes `d_out`, the query, keys and values, `out`, the LSE, and the three arrays of indices."""
        return self._differentiate(*arrays, sinks, d_lse, seed)

    @staticmethod
    def _backward_kind() -> type[AttentionBackwardBase]:
        return HeadMajorAttentionBackward

    def _prepare(self, query: Layout, key: Layout, value: Layout, *rest: Any) -> Job:
        lengths, left_pads, ranges, sinks, return_lse, seed = rest
        batch, query, key, value = _checked_batch(query, key, value, lengths, left_pads, ranges)
        seed = checked_seed(seed, self.dropout)
        return self._job(batch, query, key, value, sinks, None, bool(return_lse), flashmask=ranges, seed=seed)


@dataclass(frozen=True, kw_only=True)
class HeadMajorAttentionBackward(Packed, AttentionBackwardBase):
    """Its results are `[B, H, S, D]`, and lie in memory as `[B, S, H, D]`, as a model's projections need them."""

    _ARGUMENTS = (*backward_arguments(*_VISIBILITY), SEED)
    _SETTINGS = (*AttentionBackwardBase._SETTINGS, "dropout")

    def _prepare(
        self, d_out: Layout, query: Layout, key: Layout, value: Layout, out: Layout, lse: Layout, *rest: Any
    ) -> Job:
        lengths, left_pads, ranges, sinks, d_lse, seed = rest
        batch, *inputs = _checked_batch(query, key, value, lengths, left_pads, ranges)
        seed = checked_seed(seed, self.dropout)
        job = self._backward_job(batch, inputs, d_out, out, lse, sinks, d_lse, flashmask=ranges, seed=seed)
        return job._replace(new=(*map(_swapped, job.new[:3]), *job.new[3:]))
