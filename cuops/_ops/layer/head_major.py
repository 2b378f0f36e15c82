"""Attention on arrays as transformers models hold them, for `cuops.patch`. Each view in PyTorch costs microseconds."""

from __future__ import annotations

from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._core import Job, index, read
from cuops._ops import checks
from cuops._ops.attention.base import AttentionBase
from cuops._ops.attention.packed import equal_sequences


@dataclass(frozen=True, kw_only=True)
class HeadMajorAttention(AttentionBase):
    """Takes `[B, H, S, D]`, and returns `[B, S, H, Dv]`.

    A sequence's keys are those from its entry of `left_pads` up to its entry of `lengths`. Or else `ranges`, a
    FlashMask `[B or 1, 1, keys, 2]`, says which queries see each key.
    """

    _ARGUMENTS = (
        read("query"),
        read("key"),
        read("value"),
        index("lengths", optional=True),
        index("left_pads", optional=True),
        index("ranges", optional=True),
        read("sinks", optional=True),
    )

    def __call__(self, *arrays: Array) -> Array:
        return self._run(arrays)[0]

    def _prepare(
        self,
        query: Layout,
        key: Layout,
        value: Layout,
        lengths: Layout | None,
        left_pads: Layout | None,
        ranges: Layout | None,
        sinks: Layout | None,
    ) -> Job:
        checks.dtype(query, checks.FLOATS)
        for array in (query, key, value):
            checks.shape(array, "B", "H", "S", "D")
        query = query.permute(0, 2, 1, 3)
        batch, key, value = equal_sequences(query, key.permute(0, 2, 1, 3), value.permute(0, 2, 1, 3))
        for vector in filter(None, (lengths, left_pads)):
            checks.index_vector(vector, batch.sequences)
        if ranges:
            checks.dtype(ranges, checks.INTEGERS)
            checks.shape(ranges, 1 if ranges.shape[:1] == (1,) else batch.sequences, 1, batch.keys, 2)
        batch = batch._replace(lengths=lengths, left_pads=left_pads)
        return self._job(batch, query, key, value, sinks, None, False, flashmask=ranges)
