"""paged_slots."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host
from cuops._ops import checks
from cuops._ops.attention.problem import BAD_QUERY_OFFSET, LIMIT, Batch
from cuops._ops.attention.reference import check_pages, extents_of
from cuops._ops.pieces import pieces
from cuops._runtime.fields import Fields
from cuops._runtime.plan import MAX_INT, Gpu, Plan, ceil_div, plan_launch

_THREADS = 128


def compressed_batch(
    table: Layout, lengths: Layout, offsets: Layout | None, page_size: int, tokens: int, ratio: int
) -> Batch:
    """The batch of a cache with a key per `ratio` tokens. Lengths count tokens. An unfinished key needs no page."""
    batch = Batch.paged(table, lengths, offsets, page_size, tokens)
    return batch._replace(keys=min(batch.keys * ratio + ratio - 1, LIMIT))


def default_token_num(op: Op, *arrays: Array) -> int | None:
    """The last of the offsets, if there are any. `arrays` are the op's first arguments, which end with them."""
    tokens = None if arrays[-1] is None else op._last_offset(arrays, "token_num", LIMIT)
    if tokens is not None and not 0 <= tokens <= MAX_INT:
        raise BAD_QUERY_OFFSET.error(-1, tokens)
    return tokens


def checked_token_num(table: Layout, offsets: Layout | None, tokens: int | None) -> int:
    checks.block_table(table)
    sequences = table.shape[0]
    return sequences if tokens is None else checks.within("token_num", tokens, 0 if offsets else sequences, LIMIT)


def query_positions(batch: Batch, elements: int = 8) -> Iterator[tuple[NDArray[np.int64], ...]]:
    """Yields, piece by piece, the row, sequence and position of each query that has a position. See `pieces`."""
    _, queries, _, keys = extents_of(batch)
    ends = np.cumsum(queries)
    for (piece,) in pieces([int(ends[-1]) if len(ends) else 0], elements):
        token = np.arange(piece.start, piece.stop)
        sequence = np.searchsorted(ends, token, side="right")
        position = keys[sequence] - (ends[sequence] - token)
        yield tuple(array[position >= 0] for array in (token, sequence, position))


@dataclass(frozen=True)
class PagedSlots(Op):
    _ARGUMENTS = (
        index("block_table"),
        index("seq_lens"),
        index("cu_seqlens_q", optional=True),
        number("page_size", int),
        number("token_num", int, optional=True),
        number("ratio", int, optional=True),
    )

    def __call__(
        self,
        block_table: Array,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        *,
        page_size: int,
        token_num: int | None = None,
        ratio: int = 1,
    ) -> tuple[Array, Array]:
        if token_num is None:
            token_num = default_token_num(self, block_table, seq_lens, cu_seqlens_q)
        new = self._run((block_table, seq_lens, cu_seqlens_q, page_size, token_num, ratio))
        return new[0], new[1]

    def _prepare(
        self,
        table: Layout,
        lengths: Layout,
        offsets: Layout | None,
        page_size: int,
        token_num: int | None,
        given_ratio: int | None,
    ) -> Job:
        tokens = checked_token_num(table, offsets, token_num)
        ratio = 1 if given_ratio is None else checks.within("ratio", given_ratio, 1, LIMIT)
        page_size = checks.within("page_size", page_size, 1, LIMIT)
        batch = compressed_batch(table, lengths, offsets, page_size, tokens, ratio)
        positions, slots = new = tuple(Layout.new(name, "int64", (tokens,)) for name in ("positions", "slots"))

        def plans(gpu: Gpu) -> list[Plan]:
            fields: Fields = {
                "batch": batch.fields(),
                "table": batch.table_fields(MAX_INT),
                "positions": positions,
                "slots": slots,
                "tokens": tokens,
            }
            file, count = "attention/slots.cu", ceil_div(tokens, _THREADS)
            constants = {**batch.constants(), "RATIO": ratio}
            return [plan_launch(gpu, file, "paged_slots", constants, fields, thread_blocks=count, threads=_THREADS)]

        return Job(on_host(_find_slots, positions, slots, batch, ratio), plans, new)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens = inputs.tokens
        arguments = {
            "block_table": inputs.rng.integers(0, 99, (tokens, 3), np.int32),
            "seq_lens": inputs.rng.integers(1, 49, tokens, np.int32),
            "page_size": 16,
        }
        yield Example("paged_slots", paged_slots, arguments, bad=("seq_lens", 1, 49))


def _find_slots(positions: NDArray[Any], slots: NDArray[Any], batch: Batch, ratio: int) -> None:
    if len(slots) == 0:
        return
    _, queries, _, lengths = extents_of(batch)
    check_pages(batch, np.maximum(lengths - queries, 0) // ratio, lengths // ratio, MAX_INT)
    positions[...], slots[...] = 0, -1
    for token, sequence, position in query_positions(batch):
        positions[token], completes = position, (position + 1) % ratio == 0
        page, row = np.divmod(position[completes] // ratio, batch.page_size)
        slots[token[completes]] = batch.table[sequence[completes], page].astype(np.int64) * batch.page_size + row


_PAGED_SLOTS = PagedSlots()


def paged_slots(
    block_table: Array,
    seq_lens: Array,
    cu_seqlens_q: Array | None = None,
    *,
    page_size: int,
    token_num: int | None = None,
    ratio: int = 1,
) -> tuple[Array, Array]:
    """The `position_ids` and `slot_mapping` that `RotaryAppend` needs before a `PagedAttention` with these arguments.

    Both are int64 `[token_num]`. Padding rows, and tokens that stand before a sequence's first key, get 0 and -1.
    `token_num` defaults to B without offsets, and else to `cu_seqlens_q[-1]`, for which the call waits for the GPU.

    With `ratio`, the cache has one key for that many tokens, as `Compressor` makes them. The token that completes a key
    gets its slot, and the others get -1. Lengths and positions still count tokens.

    Example:
        >>> [each.tolist() for each in paged_slots([[7, 2]], [5], [0, 2], page_size=4)]
        [[3, 4], [31, 8]]
        >>> [each.tolist() for each in paged_slots([[7, 2]], [5], [0, 2], page_size=4, ratio=2)]
        [[3, 4], [29, -1]]
    """
    return _PAGED_SLOTS(block_table, seq_lens, cu_seqlens_q, page_size=page_size, token_num=token_num, ratio=ratio)


vars(paged_slots).update(plan=_PAGED_SLOTS.plan, warm_up=_PAGED_SLOTS.warm_up)
