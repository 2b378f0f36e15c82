"""The rotation of transformers models, for `cuops.patch`."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read
from cuops._ops import checks
from cuops._ops.pieces import pieces
from cuops._ops.rotary.gradient import Rotation
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_THREADS = 128
PAIRINGS = ("halves", "neighbours", "shared")
"""With P pairs, pair i is at (i, i + P), at (2i, 2i + 1), or, for angles alone, at (i, i)."""


def members(rows: Any, pairing: str, pairs: int) -> tuple[Any, Any]:
    """Views of the first and the second member of each pair."""
    if pairing == "neighbours":
        return rows[..., : 2 * pairs : 2], rows[..., 1 : 2 * pairs : 2]
    return rows[..., :pairs], rows[..., pairs : 2 * pairs] if pairing == "halves" else rows[..., :pairs]


@dataclass(frozen=True)
class RotaryByToken(Rotation):
    """Rotates the start of each head, by cosines and sines that have a row for each token.

    Args:
        source, target, angles: The pairing of the input, of the result, and of the cosines and sines.
        columns_per_pair: The columns that the cosines and sines have for each pair. It gives the number of pairs.
        token_major: Whether query and key are `[B, S, H, D]`, and not `[B, H, S, D]`.
        transposed: Applies the transpose of each pair's matrix, as the backward pass does.
    """

    source: str = "halves"
    target: str = "halves"
    angles: str = "halves"
    columns_per_pair: int = 2
    token_major: bool = False
    transposed: bool = False

    _ARGUMENTS = (read("query"), read("key", optional=True), read("cos"), read("sin"))

    def __call__(self, query: Array, key: Array | None, cos: Array, sin: Array) -> tuple[Array, ...]:
        """Returns a new query, and a new key if there is one. `cos` and `sin` are `[B or 1, S, columns]`."""
        return tuple(self._run((query, key, cos, sin)))

    def _new_backward_op(self) -> Op:
        return replace(self, source=self.target, target=self.source, transposed=not self.transposed)

    def _prepare(self, query: Layout, key: Layout | None, cos: Layout, sin: Layout) -> Job:
        checks.dtype(query, checks.FLOATS_TO_32_BITS)
        order = (0, 1, 2, 3) if self.token_major else (0, 2, 1, 3)  # to `[B, S, H, D]`, and back
        checks.shape(query, *["BSHD"[axis] for axis in order])
        batch, length, _, head_size = query.permute(*order).shape
        checks.token_count(query, batch * length)
        if key:
            checks.same_dtype(key, query)
            checks.shape(key, *[(batch, length, "Hk", head_size)[axis] for axis in order])
        checks.dtype(cos, checks.FLOATS_TO_32_BITS)
        checks.shape(cos, 1 if cos.shape[:1] == (1,) else batch, length, "columns")
        checks.same_dtype(sin, cos)
        checks.shape(sin, *cos.shape)
        pairs = cos.shape[2] // self.columns_per_pair
        if cos.shape[2] % self.columns_per_pair or not 0 < 2 * pairs <= head_size:
            raise checks.wrong_shape(cos, f"{self.columns_per_pair} columns for each of 1 to {head_size // 2} pairs")

        sources = [checks.contiguous_rows(heads).permute(*order) for heads in (query, key) if heads]
        targets = [Layout.new("new query", query.dtype, sources[0].shape)]
        if key and self.transposed:  # a gradient is token-major, as the projection before it needs
            targets.append(Layout.new("new key", key.dtype, sources[1].shape))
        elif key:  # it is contiguous in the caller's order of axes, which a cache copies fastest
            targets.append(Layout.new("new key", key.dtype, key.shape).permute(*order))
        tables = [checks.contiguous_rows(table) for table in (cos, sin)]
        if cos.shape[0] == 1:
            tables = [table.select(0).broadcast(0, batch) for table in tables]
        new = tuple(heads.permute(*order) for heads in targets)
        if not key:  # the kernel gets a key without heads
            sources, targets = ([heads, heads.narrow(2, 0, 0)] for heads in (*sources, *targets))
        arrays = (*sources, *targets, *tables)
        return Job(
            on_host(self._reference, pairs, *arrays),
            lambda gpu: [self._launch(gpu, operator.index(pairs), *arrays)],
            new,
        )

    def _reference(self, pairs: int, *arrays: NDArray[Any]) -> None:
        query, key, query_out, key_out, cos, sin = arrays
        for heads, out in ((query, query_out), (key, key_out)):
            out[..., 2 * pairs :] = heads[..., 2 * pairs :]
            for piece in pieces(heads.shape[:2], heads.shape[2] * heads.shape[3]):
                x, y = members(heads[piece].astype(np.float32), self.source, pairs)
                cos_x, cos_y = members(cos[piece][:, :, None].astype(np.float32), self.angles, pairs)
                sin_x, sin_y = members(sin[piece][:, :, None].astype(np.float32), self.angles, pairs)
                if self.transposed:
                    sin_x, sin_y = -sin_y, -sin_x
                new_x, new_y = members(out[piece], self.target, pairs)
                new_x[...], new_y[...] = x * cos_x - y * sin_x, y * cos_y + x * sin_y

    def _launch(self, gpu: Gpu, pairs: int, *arrays: Layout) -> Plan:
        query, key, _, _, cos, sin = arrays
        batch, length, query_heads, head_size = query.shape
        for heads in (query, key):
            checks.row_size(heads, *heads.shape[2:])
        vec = math.gcd(query.width, key.width, pairs, head_size)
        constants: Constants = {
            "Data": query.dtype,
            "Table": cos.dtype,
            "SOURCE": PAIRINGS.index(self.source),
            "TARGET": PAIRINGS.index(self.target),
            "ANGLES": PAIRINGS.index(self.angles),
            "TRANSPOSED": self.transposed,
            "QUERY_HEADS": query_heads,
            "KEY_HEADS": key.shape[2],
            "HEAD_SIZE": head_size,
            "PAIRS": pairs,
            "VEC": vec,
            "TABLE_VEC": min(cos.width, sin.width, vec),
        }
        fields: Fields = {
            **dict(zip(("query", "key", "query_out", "key_out", "cos", "sin"), arrays, strict=True)),
            "axes": {"length": (batch, length)},
            "tokens": batch * length,
        }
        count = ceil_div(batch * length * (query_heads + key.shape[2]) * (pairs // vec), _THREADS)
        file = "rotary/by_token.cu"
        return plan_launch(gpu, file, "rotary_by_token", constants, fields, thread_blocks=count, threads=_THREADS)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        heads = {name: inputs.normal(1, count, inputs.tokens, 128) for name, count in (("query", 4), ("key", 2))}
        tables = {name: inputs.normal(1, inputs.tokens, 128) for name in ("cos", "sin")}
        yield Example("rotary_by_token", RotaryByToken(), {**heads, **tables})
