"""paged_slots."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host
from cuops._ops import checks
from cuops._ops.attention import reference
from cuops._ops.attention.problem import BAD_QUERY_OFFSET, LIMIT, Batch
from cuops._runtime.fields import Fields
from cuops._runtime.plan import MAX_INT, Gpu, Plan, ceil_div, plan_launch

_THREADS = 128


@dataclass(frozen=True)
class PagedSlots(Op):
    _ARGUMENTS = (
        index("block_table"),
        index("seq_lens"),
        index("cu_seqlens_q", optional=True),
        number("page_size", int),
        number("token_num", int, optional=True),
    )

    def __call__(
        self,
        block_table: Array,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        *,
        page_size: int,
        token_num: int | None = None,
    ) -> tuple[Array, Array]:
        if token_num is None and cu_seqlens_q is not None:
            token_num = self._last_offset((block_table, seq_lens, cu_seqlens_q), "token_num")
            if token_num is not None and not 0 <= token_num <= MAX_INT:
                raise BAD_QUERY_OFFSET.error(-1, token_num)
        new = self._run((block_table, seq_lens, cu_seqlens_q, page_size, token_num))
        return new[0], new[1]

    def _prepare(
        self, table: Layout, lengths: Layout, offsets: Layout | None, page_size: int, tokens: int | None
    ) -> Job:
        checks.shape(table, "B", "max_pages")
        tokens = (
            table.shape[0]
            if tokens is None
            else checks.within("token_num", tokens, 0 if offsets else table.shape[0], LIMIT)
        )
        batch = Batch.paged(table, lengths, offsets, checks.within("page_size", page_size, 1, LIMIT), tokens)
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
            return [
                plan_launch(gpu, file, "paged_slots", batch.constants(), fields, thread_blocks=count, threads=_THREADS)
            ]

        return Job(on_host(reference.paged_slots, positions, slots, batch, MAX_INT), plans, new)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens = inputs.tokens
        arguments = {
            "block_table": inputs.rng.integers(0, 99, (tokens, 3), np.int32),
            "seq_lens": inputs.rng.integers(1, 49, tokens, np.int32),
            "page_size": 16,
        }
        yield Example("paged_slots", paged_slots, arguments, bad=("seq_lens", 1, 49))


_PAGED_SLOTS = PagedSlots()


def paged_slots(
    block_table: Array,
    seq_lens: Array,
    cu_seqlens_q: Array | None = None,
    *,
    page_size: int,
    token_num: int | None = None,
) -> tuple[Array, Array]:
    """The `position_ids` and `slot_mapping` that `RotaryAppend` needs before a `PagedAttention` with these arguments.

    Both are int64 `[token_num]`. Padding rows, and tokens that stand before a sequence's first key, get 0 and -1.
    `token_num` defaults to B without offsets, and else to `cu_seqlens_q[-1]`, for which the call waits for the GPU.

    Example:
        >>> [each.tolist() for each in paged_slots([[7, 2]], [5], [0, 2], page_size=4)]
        [[3, 4], [31, 8]]
    """
    return _PAGED_SLOTS(block_table, seq_lens, cu_seqlens_q, page_size=page_size, token_num=token_num)


vars(paged_slots).update(plan=_PAGED_SLOTS.plan, warm_up=_PAGED_SLOTS.warm_up)
