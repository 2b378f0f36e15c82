"""IndexScores."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, on_host, read, written
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT
from cuops._ops.indexer.scores_plan import Target, plan_scores
from cuops._ops.indexer.scoring import Scoring, index_scores

SCORING_ARGUMENTS = (
    read("query"),
    read("weights"),
    read("cache"),
    index("block_table"),
    index("seq_lens"),
    index("cu_seqlens_q", optional=True),
)


def scores_job(scoring: Scoring, out: Layout | None, fill: bool, portable: bool = False) -> Job:
    shape = scoring.query.shape[0], scoring.columns
    if out:
        checks.dtype(out, ("float32",))
        checks.shape(out, *shape)
    scores = checks.contiguous_rows(out) if out else Layout.new("new scores", "float32", shape)
    return Job(
        on_host(index_scores, scoring, scores, fill),
        lambda gpu: [plan_scores(gpu, scoring, Target(scores, fill), portable)],
        () if out else (scores,),
    )


def example_arguments(inputs: Inputs, heads: int, packed: bool) -> dict[str, Array]:
    """Small integers and powers of two, so that every order of summation gives the same bits. A table holds 80 keys."""
    tokens, rng = inputs.tokens, inputs.rng
    codes, scales = inputs.quantised(9, 16, 128)
    pages = np.hstack([array.reshape(9, -1).view(np.uint8) for array in (codes, scales)])
    arguments = {
        "query": inputs.quantised(tokens, heads, 128)[0],
        "weights": rng.integers(-2, 5, (tokens, heads)).astype(np.float32),
        "cache": pages.reshape(9, 16, 132),
        "block_table": rng.integers(0, 9, (2 if packed else tokens, 5), np.int32),
    }
    if not packed:
        return {**arguments, "seq_lens": rng.integers(1, 81, tokens, np.int32)}
    offsets = np.array([0, min(tokens, 1), tokens], np.int32)  # a decode, and a chunk of the other tokens
    return {**arguments, "seq_lens": np.array([60, 80], np.int32), "cu_seqlens_q": offsets}


@dataclass(frozen=True, kw_only=True)
class IndexScores(Op):
    """The scores by which DeepSeek's indexer chooses keys, over a paged cache, for decodes, drafts and prefills alike.

        score[t, j] = scale[j] * sum over h of weights[t, h] * max(0, query[t, h] . key[j])

    Args:
        ratio: The tokens per key. The query at position p sees the keys `j < (p + 1) // ratio`.
        fill: Whether the keys that a query does not see get -inf. If not, they are left unwritten.
        portable: Runs the kernel for GPUs other than Hopper.

    Example:
        >>> import numpy as np
        >>> from cuops import IndexAppend
        >>> cache, query = np.zeros((1, 4, 132), np.uint8), np.ones((1, 2, 128)).astype("float8_e4m3fn")
        >>> IndexAppend()(np.float32([[1], [-1], [2]]).repeat(128, 1), cache, [0, 1, 2])
        >>> IndexScores()(query, np.float32([[1, 0.5]]), cache, [[0]], [3]).tolist()
        [[192.0, 0.0, 384.0, -inf]]
    """

    ratio: int = 1
    fill: bool = True
    portable: bool = False

    _ARGUMENTS = (*SCORING_ARGUMENTS, written("out", optional=True))

    def __post_init__(self) -> None:
        self._set(
            ratio=checks.integer("ratio", self.ratio, 1, LIMIT),
            fill=checks.flag("fill", self.fill),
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
        out: Array | None = None,
    ) -> Array:
        """Returns float32 `[T, max_pages * page_size]`.

        Args:
            query: FP8 `[T, H, 128]`, with H up to 128.
            weights: float32 `[T, H]`. They include the query's scales, and may be negative.
            cache: `[pages, page_size, 132]`, as `IndexAppend` writes it. The page size is a multiple of 4.
            block_table: `[B, max_pages]`: each sequence's pages. Entries that no query needs may hold anything.
            seq_lens: `[B]`: each sequence's tokens, the new ones included.
            cu_seqlens_q: `[B + 1]`. Without it, each sequence has one query. Padding rows see no key.
        """
        new = self._run((query, weights, cache, block_table, seq_lens, cu_seqlens_q, out))
        return new[0] if out is None else out

    def _prepare(
        self,
        query: Layout,
        weights: Layout,
        cache: Layout,
        table: Layout,
        lengths: Layout,
        offsets: Layout | None,
        out: Layout | None,
    ) -> Job:
        scoring = Scoring.paged(query, weights, cache, table, lengths, offsets, self.ratio)
        return scores_job(scoring, out, self.fill, self.portable)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        aligned, bad = ("query", "cache"), ("block_table", 0, 9)
        yield Example("index_scores", IndexScores(), example_arguments(inputs, 32, False), aligned=aligned, bad=bad)
        arguments = {**example_arguments(inputs, 24, True), "out": np.ones((inputs.tokens, 80), np.float32)}
        op = IndexScores(ratio=2, fill=False)
        yield Example("index_scores_mixed", op, arguments, written=("out",), aligned=aligned, bad=bad)
