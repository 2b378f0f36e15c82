"""RotaryAppend."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read, written
from cuops._ops import checks
from cuops._ops.cache.caches import CACHE_ARGUMENTS, Append, check_skip_slot, example_caches, first_rows
from cuops._ops.cache.reference import rotary_append
from cuops._ops.fp8.formats import FP8
from cuops._ops.rotary.fused import FusedRotary
from cuops._ops.rotary.rope import BAD_EXAMPLE, ROPE_ARGUMENTS, Rope, spread_heads, table_arrays
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch, power_of_two_above

_THREADS = 128
_WAVE, _LONG_HEADS = 1024, 2
"""See `spread_heads`."""


@dataclass(frozen=True)
class RotaryAppend(Op):
    """RMSNorm of each query and key head, their rotation in place, and the append to the cache, in one pass.

    After the norm, the result is exactly that of `rotary` followed by `CacheAppend`.

    Args:
        rotary: The rotation.
        norm_eps: Added to the mean of the squares.
        skip_slot: As for `CacheAppend`.

    Example:
        >>> import numpy as np
        >>> query, key, value = np.array([1.0, 2.0] * 3).reshape(3, 1, 1, 2)
        >>> keys, values = np.zeros((2, 1, 2, 1, 2))  # each has one page of two slots
        >>> quarter_turn = np.array([[0.0, 1.0]])
        >>> _ = RotaryAppend(FusedRotary(2))(query, key, value, [0], quarter_turn, keys, values, [1])
        >>> keys[0, 1].tolist(), values[0, 1].tolist()
        ([[-2.0, 1.0]], [[1.0, 2.0]])
    """

    rotary: FusedRotary
    _: KW_ONLY
    norm_eps: float = 1e-6
    skip_slot: int | None = None

    _ARGUMENTS = (
        written("query"),
        written("key"),
        read("value"),
        *ROPE_ARGUMENTS,
        read("q_norm_weight", optional=True),
        read("k_norm_weight", optional=True),
        *CACHE_ARGUMENTS,
    )

    def __post_init__(self) -> None:
        if not isinstance(self.rotary, FusedRotary):
            raise TypeError(f"rotary is a {type(self.rotary).__name__}, but needs to be a FusedRotary")
        self._set(norm_eps=checks.float32("norm_eps", self.norm_eps, 0), skip_slot=check_skip_slot(self.skip_slot))

    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        position_ids: Array,
        cos_sin_cache: Array,
        key_cache: Array,
        value_cache: Array,
        slot_mapping: Array,
        *,
        q_norm_weight: Array | None = None,
        k_norm_weight: Array | None = None,
        k_scale: Array | float | None = None,
        v_scale: Array | float | None = None,
    ) -> tuple[Array, Array]:
        """Returns `(query, key)`. The other arguments are those of `FusedRotary` and `CacheAppend`.

        Args:
            query: `[T, H, D]` or `[T, H*D]`, like key and value. Rows past `position_ids` are ignored.
            position_ids: `[T]`, or `[3, T]` with mrope.
            slot_mapping: At most T slots. A token with a padding slot, or with none, is rotated and not stored.
            q_norm_weight: `[D]`, like k_norm_weight, used as given: Gemma's is 1 + w, in float32. Without it, there is
                no norm.
        """
        rotation = (position_ids, *table_arrays(cos_sin_cache), q_norm_weight, k_norm_weight)
        self._run((query, key, value, *rotation, key_cache, value_cache, slot_mapping, k_scale, v_scale))
        return query, key

    def _prepare(
        self,
        query: Layout,
        key: Layout,
        value: Layout,
        positions: Layout,
        table: Layout,
        sines: Layout | None,
        query_weight: Layout | None,
        key_weight: Layout | None,
        key_cache: Layout,
        value_cache: Layout,
        slots: Layout,
        *scales: Any,
    ) -> Job:
        checks.dtype(query, checks.FLOATS)
        checks.same_dtype(key, query)
        rope, batched = self.rotary._rope(positions, table, sines)
        if batched:
            raise checks.wrong_shape(positions, "[T], or [3, T] with mrope")
        tokens, head_size = rope.positions.shape[2], self.rotary.head_size
        query = first_rows(query, tokens, head_size)
        checks.index_vector(slots, "T")
        if slots.size > tokens:
            raise checks.wrong_shape(slots, f"at most {tokens} entries, the tokens of position_ids")
        checks.shape(key_cache, "pages", "page_size", "H", head_size)
        append = Append.checked(
            key, value, key_cache, value_cache, slots, *scales, skip_slot=self.skip_slot, tokens=tokens
        )
        return norm_rotate_append(query, query_weight, key_weight, self.norm_eps, rope, append)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        written = ("query", "key", "key_cache", "value_cache")
        caches, _ = example_caches(inputs, "bfloat16")
        weights = {"q_norm_weight": inputs.normal(128), "k_norm_weight": inputs.normal(128)}
        arguments = {**inputs.heads(query=4, key=2, value=2), **inputs.rope(128), **caches, **weights}
        op = RotaryAppend(FusedRotary(128))
        yield Example("rotary_append_norm", op, arguments, written=written, bad=BAD_EXAMPLE, tolerance=5e-3)

        caches, bad = example_caches(inputs, FP8)
        arguments = {**inputs.heads(query=4, key=2, value=2), **inputs.rope(128), **caches}
        op = RotaryAppend(FusedRotary(128, is_neox=False))
        yield Example("rotary_append_fp8", op, arguments, written=written, bad=bad)


def norm_rotate_append(
    query: Layout,
    query_weight: Layout | None,
    key_weight: Layout | None,
    epsilon: float,
    rope: Rope,
    append: Append,
    round_once: bool = False,
) -> Job:
    """Checks the weights. The rest has been checked. `round_once` leaves out the rounding after the norm."""
    for weight in filter(None, (query_weight, key_weight)):
        checks.dtype(weight, checks.FLOATS)
        checks.same_dtype(weight, query_weight or weight)
        checks.shape(weight, query.shape[2])
        checks.contiguous_rows(weight)
    norm = query_weight, key_weight, epsilon, round_once
    return Job(
        on_host(rotary_append, query, *norm, *rope, *append), lambda gpu: [_launch(gpu, query, *norm, rope, append)]
    )


def _launch(
    gpu: Gpu,
    query: Layout,
    query_weight: Layout | None,
    key_weight: Layout | None,
    epsilon: float,
    round_once: bool,
    rope: Rope,
    append: Append,
) -> Plan:
    tokens, query_heads, head_size = query.shape
    heads, weights = query_heads + append.key.shape[1], [weight for weight in (query_weight, key_weight) if weight]
    checks.row_size(query, query_heads, head_size)
    weight_dtype = weights[0].dtype if weights else query.dtype
    vec, value_vec = append.vec(query.width, rope.pairs, rope.settings.offset)
    lanes = min(power_of_two_above(ceil_div(head_size, 2 * vec)), 32)
    kind, threads = spread_heads(gpu, tokens, heads, lanes, _WAVE, _LONG_HEADS)
    constants = {
        **rope.constants(query.dtype),
        **append.constants(vec, value_vec),
        "QUERY_HEADS": query_heads,
        "ROTARY_OFFSET": rope.settings.offset,
        "QUERY_NORM": query_weight is not None,
        "KEY_NORM": key_weight is not None,
        "ROUND_ONCE": round_once,
        "Weight": weight_dtype,
        "WEIGHT_WIDTH": math.gcd(16, *[weight.width for weight in weights]),
        "LANES": lanes,
        "LONG_HEADS": _LONG_HEADS,
    }
    fields: Fields = {
        "query": query,
        "key": append.key,
        "value": append.value,
        "query_weight": query_weight or Layout.null(weight_dtype),
        "key_weight": key_weight or Layout.null(weight_dtype),
        "rope": rope.fields(),
        "caches": append.fields(),
        "tokens": tokens,
        "epsilon": epsilon,
    }
    kernel, count = f"rotary_append_{kind}", ceil_div(threads, _THREADS)
    return plan_launch(gpu, "cache/rotary_append.cu", kernel, constants, fields, thread_blocks=count, threads=_THREADS)
