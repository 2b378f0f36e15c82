"""Indexer."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host, written
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT
from cuops._ops.indexer.scores import SCORING_ARGUMENTS, example_arguments
from cuops._ops.indexer.scores_plan import Target, plan_scores
from cuops._ops.indexer.scoring import Scoring, checked_sight, write_scores
from cuops._ops.indexer.selection import MAX_K, Selection, Slots, checked_choices, write_choices
from cuops._ops.indexer.selection_plan import plan_selection, selection_alternatives
from cuops._ops.pieces import pieces
from cuops._runtime.plan import Gpu, Plan, ceil_div

SCRATCH_BYTES = 2**28 - 2**11
"""A little under 256 MiB, since the allocator rounds sizes up."""


@dataclass(frozen=True, kw_only=True)
class Indexer(Op):
    """The k keys that each query attends to: `TopK` of `IndexScores`, in at most 256 MiB of scratch.

    Args:
        k: From 1 to 8192.
        ratio: The tokens per key. The query at position p sees the keys `j < (p + 1) // ratio`.
        portable: Runs the kernel for GPUs other than Hopper.

    Example:
        >>> import numpy as np
        >>> from cuops import IndexAppend
        >>> cache, query = np.zeros((1, 4, 132), np.uint8), np.ones((1, 2, 128)).astype("float8_e4m3fn")
        >>> IndexAppend()(np.float32([[1], [-1], [2]]).repeat(128, 1), cache, [0, 1, 2])
        >>> Indexer(2)(query, np.float32([[1, 0.5]]), cache, [[0]], [3]).tolist()
        [[0, 2]]
        >>> Indexer(2)(query, np.float32([[1, 0.5]]), cache, [[0]], [3], to_slots=([[5, 9]], 2)).tolist()
        [[10, 18]]
    """

    k: int = field(kw_only=False)
    ratio: int = 1
    portable: bool = False

    _ARGUMENTS = (
        *SCORING_ARGUMENTS,
        index("to_slots[0]", optional=True),
        number("to_slots[1]", int, optional=True),
        written("out", optional=True),
    )

    def __post_init__(self) -> None:
        self._set(
            k=checks.integer("k", self.k, 1, MAX_K),
            ratio=checks.integer("ratio", self.ratio, 1, LIMIT),
            portable=checks.flag("portable", self.portable),
        )

    def __call__(
        self,
        query: Array,
        weights: Array,
        cache: Array,
        block_table: Array,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        *,
        to_slots: tuple[Array, int] | None = None,
        out: Array | None = None,
    ) -> Array:
        """Returns int32 `[T, k]`: the chosen keys in ascending order, then -1. The arguments are `IndexScores`'.

        Args:
            to_slots: The block table and the page size of another cache of the same keys. The result is then each
                key's slot in that cache, as `SparseAttention` takes it.
        """
        slots = (None, None) if to_slots is None else checks.array_pair("to_slots", to_slots, "block_table, page_size")
        new = self._run((query, weights, cache, block_table, seq_lens, cu_seqlens_q, *slots, out))
        return new[0] if out is None else out

    def _prepare(self, query: Layout, weights: Layout, cache: Layout, table: Layout, *others: Any) -> Job:
        lengths, offsets, slot_table, page_size, out = others
        scoring, slots = Scoring.paged(query, weights, cache, table, lengths, offsets, self.ratio), None
        if slot_table:
            checks.block_table(slot_table, table.shape[0])
            slots = Slots(slot_table, checks.within("to_slots[1]", page_size, 1, LIMIT))
        if _row_bytes(scoring) > SCRATCH_BYTES:
            raise ValueError(f"{table.name} has rows of {scoring.columns} keys, but a row's scores need to fit 256 MiB")
        chosen = checked_choices(out, query.shape[0], self.k)

        def plans(gpu: Gpu) -> Iterator[Plan]:
            for first, rows in _passes(scoring):
                target, selection = _through_scratch(scoring, slots, chosen, first, rows)
                yield from (plan_scores(gpu, scoring, target, self.portable), plan_selection(gpu, selection))

        return Job(
            on_host(_choose, scoring, slots, chosen),
            lambda gpu: list(plans(gpu)),
            () if out else (chosen,),
            main=0,
            alternatives=lambda gpu: selection_alternatives(gpu, _through_scratch(scoring, slots, chosen, 0, 1)[1]),
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        aligned, bad = ("query", "cache"), ("seq_lens", 0, 999)
        yield Example("indexer", Indexer(16), example_arguments(inputs, 32, False), aligned=aligned, bad=bad)
        yield Example(
            "indexer_to_slots",
            Indexer(16, ratio=2),
            {**example_arguments(inputs, 24, True), "to_slots[0]": inputs.rng.integers(0, 99, (2, 10), np.int32)},
            call=lambda op, **arrays: op(to_slots=(arrays.pop("to_slots[0]"), 8), **arrays),
            aligned=aligned,
            bad=bad,
        )


def _row_bytes(scoring: Scoring) -> int:
    """The scratch that a row needs: for its scores, its length and its sequence."""
    return 4 * scoring.columns + 8


def _passes(scoring: Scoring) -> Iterator[tuple[int, int]]:
    """The first row and the rows of each pass through the scratch. They are about equal, and there is at least one."""
    total = scoring.query.shape[0]
    if total * _row_bytes(scoring) <= SCRATCH_BYTES:
        yield 0, total
        return
    count = operator.index(ceil_div(total, SCRATCH_BYTES // _row_bytes(scoring)))
    rows = ceil_div(total, count)
    for i in range(count):
        yield i * rows, rows if i < count - 1 else total - i * rows


def _through_scratch(
    scoring: Scoring, slots: Slots | None, chosen: Layout, first: int, rows: int
) -> tuple[Target, Selection]:
    """What the first kernel of a pass writes, and the second reads."""
    scores = Layout.new("scores", "float32", (rows, scoring.columns))
    lengths, sequences = (Layout.new(name, "int32", (rows,)) for name in ("row lengths", "row sequences"))
    selection = Selection(scores, chosen.narrow(0, first, rows), lengths, slots and slots._replace(sequences=sequences))
    return Target(scores, False, first, (lengths, sequences)), selection


def _choose(scoring: Scoring, slots: Slots | None, out: NDArray[Any]) -> None:
    if len(out) == 0:
        return
    sight = checked_sight(scoring)

    def rows() -> Iterator[NDArray[np.float32]]:
        for (own,) in pieces([len(out)], sight.ends.max()):
            scores = np.empty((own.stop - own.start, sight.ends[own].max()), np.float32)
            write_scores(scoring, sight, scores, own.start)
            yield from (row[:end] for row, end in zip(scores, sight.ends[own], strict=True))

    write_choices(out, rows(), slots and slots._replace(sequences=sight.sequences))
