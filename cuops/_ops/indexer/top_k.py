"""TopK."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, read, written
from cuops._ops import checks
from cuops._ops.indexer.selection import MAX_K, Selection, checked_choices
from cuops._ops.indexer.selection_plan import selection_job


@dataclass(frozen=True)
class TopK(Op):
    """Finds the indices of each row's k largest scores.

    The choice is exact for every input. The lowest index wins a tie, -0 equals 0, and NaN and -inf are never chosen.

    Args:
        k: From 1 to 8192.

    Example:
        >>> import numpy as np
        >>> TopK(3)(np.float32([[5, 1, 7, 1, 0], [2, 9, 4, 8, 6]]), [5, 2]).tolist()
        [[0, 1, 2], [0, 1, -1]]
    """

    k: int

    _ARGUMENTS = (read("scores"), index("lengths", optional=True), written("out", optional=True))

    def __post_init__(self) -> None:
        self._set(k=checks.integer("k", self.k, 1, MAX_K))

    def __call__(
        self, scores: Array, lengths: Array | Sequence[int] | None = None, *, out: Array | None = None
    ) -> Array:
        """Returns int32 `[T, k]`: each row's indices in ascending order, and then -1 if there are fewer than k.

        Args:
            scores: `[T, N]` in float32, float16 or bfloat16.
            lengths: Integers `[T]`, up to N. Only that many scores of a row are read. A negative one counts as 0.
            out: The array to fill and return.
        """
        new = self._run((scores, lengths, out))
        return new[0] if out is None else out

    def _prepare(self, scores: Layout, lengths: Layout | None, out: Layout | None) -> Job:
        checks.dtype(scores, checks.FLOATS_TO_32_BITS)
        checks.shape(scores, "T", "N")
        rows = scores.shape[0]
        checks.token_count(scores, rows)
        if lengths:
            checks.index_vector(lengths, rows)
        chosen = checked_choices(out, rows, self.k)
        return selection_job(Selection(checks.contiguous_rows(scores), chosen, lengths), () if out else (chosen,))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        rows = inputs.tokens
        arguments = {
            "scores": inputs.normal(rows, 700, dtype="float32"),
            "lengths": inputs.rng.integers(0, 701, rows, np.int32),
        }
        yield Example("top_k", TopK(64), arguments, bad=("lengths", 2, 701))
        arguments = {"scores": np.maximum(inputs.normal(rows, 9001), 0), "out": np.zeros((rows, 5000), np.int32)}
        yield Example("top_k_of_ties", TopK(5000), arguments, written=("out",))
