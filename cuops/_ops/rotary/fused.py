"""FusedRotary."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any, Literal

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, number, on_host, written
from cuops._ops import checks
from cuops._ops.rotary.gradient import Rotation
from cuops._ops.rotary.reference import RotarySettings, fused_rotary
from cuops._ops.rotary.rope import BAD_EXAMPLE, ROPE_ARGUMENTS, Rope, check_table, spread_heads, table_arrays
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS = 128
_WAVE = 2048
"""See `spread_heads`."""


@dataclass(frozen=True)
class FusedRotary(Rotation):
    """Rotary position embedding of query and key, in one launch.

    Args:
        head_size: The elements of a head, D.
        is_neox: Pair i is elements (i, i + rotary_dim/2) of the rotated part. Otherwise it is (2i, 2i + 1).
        rotary_offset: Where the rotated part starts within a head. The table's width gives its length, rotary_dim.
        inverse: Rotates backwards.
        rounding: "once" computes in float32 (float64 for float64) and rounds the result. "eager" rounds every step
            to the query's dtype, and equals `x * cos + rotate(x) * sin` in eager PyTorch bit for bit.
        mrope_section: How many pairs follow the time, height and width positions of a multimodal model.
        mrope_interleaved: Those three take turns, instead of coming in runs.

    Example:
        >>> import numpy as np
        >>> quarter_turns = np.array([[1.0, 0.0], [0.0, 1.0]])  # cosine and sine, for positions 0 and 1
        >>> query = np.array([[1.0, 2.0], [1.0, 2.0]])
        >>> FusedRotary(2)(query, None, [0, 1], quarter_turns)[0].tolist()
        [[1.0, 2.0], [-2.0, 1.0]]
    """

    head_size: int
    _: KW_ONLY
    is_neox: bool = True
    rotary_offset: int = 0
    inverse: bool = False
    rounding: Literal["once", "eager"] = "once"
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = False
    _spare_entries: bool = field(default=False, init=False, repr=False)
    """`position_ids` may have room for more tokens than `query` has, as in FastDeploy."""

    _ARGUMENTS = (written("query"), written("key", optional=True), *ROPE_ARGUMENTS, number("inplace", bool))

    def __post_init__(self) -> None:
        head_size = checks.integer("head_size", self.head_size, 1)
        self._set(
            head_size=head_size,
            is_neox=checks.flag("is_neox", self.is_neox),
            rotary_offset=checks.integer("rotary_offset", self.rotary_offset, 0, head_size),
            inverse=checks.flag("inverse", self.inverse),
            rounding=checks.one_of("rounding", self.rounding, ("once", "eager")),
            mrope_interleaved=checks.flag("mrope_interleaved", self.mrope_interleaved),
        )
        if (section := self.mrope_section) is not None:
            if not isinstance(section, (tuple, list)) or len(section) != 3:
                raise ValueError(f"mrope_section is {section!r}, but needs three counts of pairs: (t, h, w)")
            self._set(mrope_section=tuple([checks.integer("mrope_section", count, 0) for count in section]))
        elif self.mrope_interleaved:
            raise ValueError("mrope_interleaved is True, but needs an mrope_section")

    def __call__(
        self, query: Array, key: Array | None, position_ids: Array, cos_sin_cache: Array, *, inplace: bool = True
    ) -> tuple[Array, Array | None]:
        """Returns `(query, key)`: the same objects, or new arrays with `inplace=False`.

        Args:
            query: `[T, H, D]` or `[T, H*D]`, or with `[B, S]` in place of `T`. float16, bfloat16, float32 or float64.
            key: Like query, with its own head count and strides, or None.
            position_ids: `[T]`, `[B, S]` or `[1, S]`. With `mrope_section`, `[3, ...]`, or `[T]` for text alone.
            cos_sin_cache: `[positions, rotary_dim]`, cosines then sines, or a pair of `[positions, rotary_dim / 2]`.
        """
        new = self._run((query, key, position_ids, *table_arrays(cos_sin_cache), inplace))
        return (query, key) if inplace else (new[0], None if key is None else new[1])

    def _written(self, values: Sequence[Any]) -> Sequence[int]:
        return (0, 1) if values[-1] else ()

    def _new_backward_op(self) -> Op:
        """The transpose of [[cos, -sin], [sin, cos]] has the sine negated, whatever gain the table carries."""
        return replace(self, inverse=not self.inverse)

    def _rope(self, positions: Layout, table: Layout, sines: Layout | None) -> tuple[Rope, bool]:
        """The checked positions and table, and whether the positions have a batch axis."""
        checks.dtype(positions, checks.INTEGERS)
        cos, sin = check_table(table, sines, self.head_size - self.rotary_offset)
        section = self.mrope_section
        if section is not None and sum(section) != cos.shape[1]:
            raise ValueError(f"mrope_section is {section}, but needs to sum to cos_sin_cache's {cos.shape[1]} pairs")
        if section is None or positions.ndim == 1:
            if positions.ndim not in (1, 2):
                raise checks.wrong_shape(positions, "[T] or [B, S]")
            section, positions = None, positions.broadcast(0)
        elif positions.ndim not in (2, 3) or positions.shape[0] != 3:
            raise checks.wrong_shape(positions, "[3, T], [3, B, S] or [T], since there is an mrope_section")

        batched = positions.ndim == 3
        eager, interleaved = self.rounding == "eager", self.mrope_interleaved and section is not None
        settings = RotarySettings(self.is_neox, self.rotary_offset, self.inverse, eager, section, interleaved)
        return Rope.checked(positions if batched else positions.broadcast(1), cos, sin, settings), batched

    def _prepare(
        self, query: Layout, key: Layout | None, positions: Layout, table: Layout, sines: Layout | None, inplace: bool
    ) -> Job:
        checks.dtype(query, checks.FLOATS)
        if self._spare_entries and positions.ndim == 1 and query.ndim > 1:
            positions = checks.first_entries(positions, query.shape[0], "one for each row of query")
        rope, batched = self._rope(positions, table, sines)
        _, batch, length = rope.positions.shape
        if batched and batch == 1 and query.ndim > 2:
            batch = query.shape[0]
            rope = rope._replace(positions=rope.positions.select(1).broadcast(1, batch))

        def as_heads(query: Layout, key: Layout | None = None) -> tuple[Layout, Layout]:
            """Both as `[B, S, H, D]`. An absent key has no heads."""
            tokens = (batch, length) if batched else (length,)
            try:
                views = [checks.heads(array, tokens, self.head_size) for array in (query, key) if array]
            except ValueError as error:
                hint = "; packed tokens take positions without a batch axis" if batched else ""
                raise ValueError(f"{error} (position_ids has shape {list(positions.shape)}{hint})") from None
            views = views if batched else [view.broadcast(0) for view in views]
            return views[0], views[1] if key else views[0].narrow(2, 0, 0)

        if key:
            checks.same_dtype(key, query)
        sources = as_heads(query, key)
        new = () if inplace else tuple(Layout.new(f"new {a.name}", a.dtype, a.shape) for a in (query, key) if a)
        return rotate_heads(*sources, as_heads(*new) if new else None, rope, batched)._replace(new=new)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        def example(name: str, op: FusedRotary, dtype: str, rope: dict[str, Any], inplace: bool = True) -> Example:
            arguments = {**inputs.heads(dtype, query=4, key=2), **rope, "inplace": inplace}
            return Example(name, op, arguments, written=("query", "key") if inplace else (), bad=BAD_EXAMPLE)

        yield example("rotary", FusedRotary(128), "bfloat16", inputs.rope(128))
        partial = FusedRotary(128, is_neox=False, rotary_offset=64, rounding="eager")
        yield example("rotary_new", partial, "float16", inputs.rope(64), inplace=False)
        yield example("rotary_mrope", FusedRotary(128, mrope_section=(16, 24, 24)), "float32", inputs.rope(128, 3))


def rotate_heads(query: Layout, key: Layout, targets: tuple[Layout, Layout] | None, rope: Rope, batched: bool) -> Job:
    """The job that rotates checked heads `[B, S, H, D]`, in place unless there are targets."""
    return Job(
        on_host(fused_rotary, query, key, *(targets or (None, None)), *rope),
        lambda gpu: [_launch(gpu, query, key, targets, rope, batched)],
    )


def _launch(
    gpu: Gpu, query: Layout, key: Layout, targets: tuple[Layout, Layout] | None, rope: Rope, batched: bool
) -> Plan:
    batch, length, query_heads, head_size = query.shape
    tokens, heads, offset = batch * length, query_heads + key.shape[2], rope.settings.offset
    for array in (query, key):
        checks.row_size(array, *array.shape[2:])
    vec = math.gcd(query.width, key.width, rope.pairs, offset, head_size if targets else 0)
    lanes = max(rope.pairs // vec, 1)
    long_heads = 4 if rope.pairs > 32 else 2  # short rows of the table gain less from being shared
    kind, threads = spread_heads(gpu, tokens, heads, lanes, _WAVE, long_heads)
    constants = {
        **rope.constants(query.dtype),
        "QUERY_HEADS": query_heads,
        "KEY_HEADS": key.shape[2],
        "HEAD_SIZE": head_size,
        "ROTARY_OFFSET": offset,
        "VEC": vec,
        "BATCHED": batched,
        "IN_PLACE": targets is None,
        "LONG_HEADS": long_heads,
    }
    query_out, key_out = targets or (query, key)
    fields: Fields = {
        "query": query,
        "key": key,
        "query_out": query_out,
        "key_out": key_out,
        "rope": rope.fields(),
        "tokens": tokens,
        "sequence_length": length,
    }
    count = ceil_div(threads, _THREADS) if rope.pairs or targets else 0
    return plan_launch(
        gpu, "rotary/rotary.cu", f"rotary_{kind}", constants, fields, thread_blocks=count, threads=_THREADS
    )
