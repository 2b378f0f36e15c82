"""FlashAttention's `flash_attn_with_kvcache` as two ops: the append with its rotation, and the attention."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._core import Example, Inputs, Job, index, number, on_host, read, written
from cuops._ops import checks
from cuops._ops.attention.arguments import check_heads, check_rows, checked_slopes
from cuops._ops.attention.base import RESULT_ARGUMENTS, SLOPES, AttentionBase
from cuops._ops.attention.flash import refuse_unsupported
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.attention.reference import check_pages, extents_of
from cuops._ops.pieces import pieces
from cuops._ops.rotary.reference import RotarySettings, rotate
from cuops._ops.rotary.rope import Rope, check_table
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS = 128
_BAD_LENGTH = IndexRule("cache_seqlens", "sequence", "a length needs to be 0 or more, and leave room for the new keys")
_BAD_ENTRY = IndexRule("cache_batch_idx", "sequence", "an index needs to lie within k_cache's first axis")
_BAD_POSITION = IndexRule("cache_seqlens", "sequence", "each new position needs to be a row of rotary_cos")

_SEQUENCES = (
    index("cache_seqlens", optional=True),
    number("cache_seqlens as a number", int, optional=True),
    index("cache_batch_idx", optional=True),
    index("cache_leftpad", optional=True),
    index("block_table", optional=True),
)


def _check(
    query: Layout,
    keys: Layout,
    values: Layout,
    added: int,
    lengths: Layout | None,
    length: int | None,
    entries: Layout | None,
    left_pads: Layout | None,
    table: Layout | None,
) -> tuple[Batch, Layout, Layout]:
    """Returns the batch as it is once each sequence has `added` more keys, and the two caches."""
    refuse_unsupported(query, keys, values)
    checks.dtype(query, checks.FLOATS)
    checks.shape(query, "B", "S", "H", "D")
    for cache in (keys, values):
        checks.same_dtype(cache, query)
        checks.shape(cache, "entries", "slots", "Hk", "D")
    keys, values = check_rows(keys), check_rows(values)
    check_heads(query, keys, values)
    sequences, room = query.shape[0], checks.within("the length of k_cache's second axis", keys.shape[1], 0, LIMIT)
    checks.token_count(keys, keys.shape[0])
    for vector in filter(None, (lengths, entries, left_pads)):
        checks.index_vector(vector, sequences)

    batch = Batch(sequences, sequences, query.shape[1], room, lengths=lengths, added=added, left_pads=left_pads)
    if table:
        assert not entries, "the caller picks the rows of the table"
        checks.block_table(table, sequences)
        room = min(table.shape[1] * checks.within("the page size of k_cache", room, 1, LIMIT), LIMIT)
        batch = batch._replace(table=table, page_size=keys.shape[1])
    elif entries:  # one page each, of a size that no cache exceeds, so that one kernel serves all
        batch = batch._replace(table=entries.broadcast(1), page_size=LIMIT, bad_page=_BAD_ENTRY)
    elif keys.shape[0] < sequences:
        raise checks.wrong_shape(keys, f"at least {sequences} entries, one for each of q's")

    if added > room:
        raise ValueError(f"k has {added} keys for each sequence, but k_cache has room for {room}")
    if length is not None:
        room = checks.within("cache_seqlens", length, 0, room - added) + added
    return batch._replace(keys=room, bad_length=_BAD_LENGTH), keys, values


@dataclass(frozen=True, kw_only=True)
class AttentionOverCache(AttentionBase):
    _ARGUMENTS = (
        *(read("q"), read("k_cache"), read("v_cache"), number("added", int)),
        *(*_SEQUENCES, *RESULT_ARGUMENTS, SLOPES),
    )
    _RETURN_LSE_AT = -2

    def _prepare(self, query: Layout, *others: Any) -> Job:
        *sequences, sinks, out, return_lse, slopes = others
        batch, keys, values = _check(query, *sequences)
        return self._job(
            batch, query, keys, values, sinks, out, return_lse, slopes=checked_slopes(slopes, batch, query)
        )


@dataclass(frozen=True, kw_only=True)
class AppendToCache(AttentionBase):
    """Stores the new keys and values. With a rotary table, it first rotates the keys, and returns rotated queries."""

    interleaved: bool = True

    _ARGUMENTS = (
        read("q"),
        written("k_cache"),
        written("v_cache"),
        read("k"),
        read("v"),
        read("rotary_cos", optional=True),
        read("rotary_sin", optional=True),
        *_SEQUENCES,
        SLOPES,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(interleaved=checks.flag("rotary_interleaved", self.interleaved))

    def _prepare(
        self,
        query: Layout,
        key_cache: Layout,
        value_cache: Layout,
        key: Layout,
        value: Layout,
        cos: Layout | None,
        sin: Layout | None,
        *rest: Any,
    ) -> Job:
        *sequences, slopes = rest
        refuse_unsupported(key, value)
        checks.shape(key, "B", "S", "Hk", "D")
        batch, key_cache, value_cache = _check(query, key_cache, value_cache, key.shape[1], *sequences)
        checked_slopes(slopes, batch, query)  # only so that nothing is written if the attention would refuse them
        with checks.as_not_implemented():  # values with a head size of their own
            checks.shape(value_cache, *key_cache.shape)
        for array in (key, value):
            checks.same_dtype(array, query)
            checks.shape(array, batch.sequences, batch.added, *key_cache.shape[2:])
        query, key, value = map(check_rows, (query, key, value))
        new = (Layout.new("rotated q", query.dtype, query.shape),) if cos else ()
        table = check_table(cos, sin, query.shape[3]) if cos else (Layout.null("float32", 2),) * 2
        rope = Rope(Layout.null("int32", 3), *table, RotarySettings(not self.interleaved, 0, inverse=False))
        # Without a mask that gives them an order, all queries stand where the first new key does.
        step = int(self.causal or self.window not in (None, (-1, -1)))
        reach = batch.queries + self._scoring(query.shape[3]).left
        rows = query, new[0] if new else query.narrow(2, 0, 0), key, value, key_cache, value_cache
        return Job(
            on_host(_append, batch, rope, step, reach, *rows), lambda gpu: [_launch(gpu, batch, rope, step, rows)], new
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        shapes = {"q": (1, 2), "k_cache": (4, 1), "v_cache": (4, 1), "k": (1, 1), "v": (1, 1)}
        rows = {name: inputs.normal(inputs.tokens, *shape, 64, dtype="float16") for name, shape in shapes.items()}
        cos, sin = np.split(inputs.rope(64)["cos_sin_cache"], 2, axis=1)
        lengths = np.arange(inputs.tokens, dtype=np.int32) % 4
        yield Example(
            "kvcache_append",
            AppendToCache(),
            {**rows, "rotary_cos": cos.copy(), "rotary_sin": sin.copy(), "cache_seqlens": lengths},
            call=lambda op, **arrays: op._run((*arrays.values(), *[None] * 5))[0],
            written=("k_cache", "v_cache"),
            aligned=tuple(rows),
            bad=("cache_seqlens", 1, 4),
            tolerance=2e-3,
        )


def _append(batch: Batch, rope: Any, step: int, reach: int, *rows: NDArray[Any]) -> None:
    """It checks the pages of the last `reach` keys too, so that nothing is written if the attention would fail."""
    query, rotated, key, value, key_cache, value_cache = rows
    _, _, first_key, keys = extents_of(batch)
    if batch.table is not None:
        check_pages(batch, first_key + np.maximum(keys - max(reach, batch.added), 0), first_key + keys, len(key_cache))
    start = (first_key + keys - batch.added)[:, None]
    query_positions, positions = start + step * np.arange(rotated.shape[1]), start + np.arange(batch.added)
    if rope.pairs:
        last = np.hstack([query_positions, positions]).max(axis=1, initial=-1)
        _BAD_POSITION.enforce(last, last >= len(rope.cos))
    for (own,) in pieces([batch.sequences], math.prod(query.shape[1:]) + math.prod(key.shape[1:])):
        rotated[own], new_keys = query[own, :, : rotated.shape[2]], key[own].copy()
        rotate(rotated[own], query_positions[None, own], *rope[1:])
        rotate(new_keys, positions[None, own], *rope[1:])
        place = np.arange(own.start, own.stop)[:, None], positions[own]
        if batch.table is not None:
            place = batch.table[place[0], place[1] // batch.page_size], place[1] % batch.page_size
        key_cache[place], value_cache[place] = new_keys, value[own]


def _launch(gpu: Gpu, batch: Batch, rope: Rope, step: int, rows: tuple[Layout, ...]) -> Plan:
    query, rotated, key, *_, cache = rows
    query_heads, vec = rotated.shape[2], math.gcd(4, rope.pairs)
    constants = {
        **batch.constants(),
        **rope.constants(query.dtype),
        "QUERY_HEADS": query_heads,
        "KEY_HEADS": key.shape[2],
        "HEAD_SIZE": key.shape[3],
        "VEC": vec,
    }
    tokens = max(rotated.shape[1], batch.added, 1)
    fields: Fields = {
        "batch": batch.fields(),
        **dict(zip(("query", "rotated", "key", "value", "key_cache", "value_cache"), rows, strict=True)),
        "rope": {**rope.fields(), "bad_position": _BAD_POSITION},
        "table": batch.table_fields(cache.shape[0]),
        "tokens": tokens,
        "query_step": step,
    }
    threads = batch.sequences * tokens * (query_heads + 2 * key.shape[2]) * (key.shape[3] // (2 * vec))
    file, count = "attention/append.cu", ceil_div(threads, _THREADS)
    return plan_launch(gpu, file, "append_to_cache", constants, fields, thread_blocks=count, threads=_THREADS)
