"""InverseRopeQuant."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read
from cuops._ops import checks
from cuops._ops.fp8 import formats
from cuops._ops.fp8.quant_reference import BLOCK, inverse_rope_quant
from cuops._ops.rotary.reference import RotarySettings
from cuops._ops.rotary.rope import BAD_EXAMPLE, ROPE_ARGUMENTS, Rope, check_table, spread_heads, table_arrays
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS = 128
_WAVE, _LONG_HEADS = 1024, 2
"""See `spread_heads`."""


@dataclass(frozen=True)
class InverseRopeQuant(Op):
    """Undoes the rotation of DeepSeek-V4's attention output and quantises it to FP8, in one pass.

    Args:
        groups: How many groups the heads form. Each gets its own weight in the projection that follows.
        scales: As for `BlockQuant`.

    Example:
        >>> import numpy as np
        >>> o, no_turn = np.ones((3, 4, 128), np.float32), np.array([[1.0, 0.0]])
        >>> values, scales = InverseRopeQuant(2)(o, [0, 0, 0], no_turn)
        >>> values.shape, scales.shape
        ((3, 2, 256), (3, 2, 2))
    """

    groups: int
    _: KW_ONLY
    scales: formats.ScaleKind = "pow2"

    _ARGUMENTS = (read("o"), *ROPE_ARGUMENTS)

    def __post_init__(self) -> None:
        self._set(
            groups=checks.integer("groups", self.groups, 1),
            scales=checks.one_of("scales", self.scales, formats.SCALE_KINDS),
        )

    def __call__(self, o: Array, position_ids: Array, cos_sin_cache: Array) -> tuple[Array, Array]:
        """Returns values `[T, groups, R]` and scales `[T, groups, R/128]`, with R = H*D/groups.

        Args:
            o: `[T, H, D]` in float16, bfloat16 or float32, with D a multiple of 128. It is not changed.
            position_ids: `[T]`.
            cos_sin_cache: As for `FusedRotary`. The last rotary_dim elements of each head are interleaved pairs.
        """
        values, scales = self._run((o, position_ids, *table_arrays(cos_sin_cache)))
        return values, scales

    def _prepare(self, o: Layout, positions: Layout, table: Layout, sines: Layout | None) -> Job:
        return Unrotation.checked(o, positions, table, sines, self.groups, self.scales).job()

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        arguments = {**inputs.heads(o=4), **inputs.rope(64)}
        yield Example("inverse_rope_quant", InverseRopeQuant(2), arguments, bad=BAD_EXAMPLE)


def inverse_rope(o: Layout, positions: Layout, table: Layout, sines: Layout | None) -> Rope:
    """Checks the arguments, and returns the inverse rotation for the end of each head of `o` `[T, H, D]`."""
    tokens, _, head_size = o.shape
    checks.index_vector(positions, tokens)
    cos, sin = check_table(table, sines, head_size)
    settings = RotarySettings(neox=False, offset=head_size - 2 * cos.shape[1], inverse=True)
    return Rope.checked(positions.broadcast(0).broadcast(0), cos, sin, settings)


class Unrotation(NamedTuple):
    """A checked call, which is also the first step of OutputProjection."""

    o: Layout
    rope: Rope
    results: tuple[Layout, Layout]
    """The values `[T, G, R]` and their scales, whose groups follow each other in memory. An int32 holds four scales."""
    exact: bool

    @staticmethod
    def checked(
        o: Layout, positions: Layout, table: Layout, sines: Layout | None, groups: int, kind: formats.ScaleKind
    ) -> Unrotation:
        checks.dtype(o, formats.QUANTIZABLE)
        if o.ndim != 3 or o.shape[1] == 0 or o.shape[1] % groups or o.shape[2] == 0 or o.shape[2] % BLOCK:
            raise checks.wrong_shape(o, f"[T, H, D] with H a multiple of groups ({groups}) and D one of {BLOCK}")
        tokens, heads, head_size = o.shape
        rope = inverse_rope(o, positions, table, sines)
        results = formats.new_quantized((tokens, groups, heads // groups * head_size), kind)
        return Unrotation(checks.contiguous_rows(o), rope, results, kind == "exact")

    def job(self) -> Job:
        reference = on_host(inverse_rope_quant, *self._by_head(), self.o, *self.rope, self.exact)
        return Job(reference, lambda gpu: [self.plan(gpu)], self.results)

    def _by_head(self) -> tuple[Layout, Layout]:
        """The values as `[T, G, H/G, D]`, and the scales as `[T, H, elements, the scales in an element]`."""
        tokens, heads, head_size = self.o.shape
        values, scales = self.results
        packed = scales.dtype == "int32"
        elements, step = head_size // BLOCK // (4 if packed else 1), scales.strides[2]
        scales = scales.view((tokens, heads, elements), (1, elements * step, step)).elements()
        return values.split(2, heads // values.shape[1], head_size), scales.as_bytes() if packed else scales

    def plan(self, gpu: Gpu, scratch: tuple[Layout, ...] = ()) -> Plan:
        tokens, heads, head_size = self.o.shape
        checks.row_size(self.o, heads, head_size)
        values, scales = self._by_head()
        if values.strides[0] == heads * head_size:
            values = values.view((tokens, 1, heads, head_size), values.strides)  # one group, which saves a division
        lanes, long_heads = 8 * head_size // BLOCK, math.gcd(heads, _LONG_HEADS)
        kind, threads = spread_heads(gpu, tokens, heads, lanes, _WAVE, long_heads)
        constants = {
            **self.rope.constants(self.o.dtype),
            **formats.quant_constants(values, scales, self.o, self.exact),
            "HEADS": heads,
            "GROUP_HEADS": values.shape[2],
            "PACKED": scales.shape[3],
            "LONG_HEADS": long_heads,
        }
        fields: Fields = {
            "o": self.o,
            "values": values,
            "scales": scales,
            "rope": self.rope.fields(),
            "tokens": tokens,
        }
        file, kernel, count = "fp8/inverse_rope_quant.cu", f"inverse_rope_quant_{kind}", ceil_div(threads, _THREADS)
        return plan_launch(gpu, file, kernel, constants, fields, thread_blocks=count, threads=_THREADS, scratch=scratch)
