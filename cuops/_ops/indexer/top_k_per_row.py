"""`TopK` with vLLM's ways to say where a row starts and ends, for `cuops.compat.vllm`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from cuops._arrays import Layout
from cuops._core import Job, Op, index, number, read, written
from cuops._ops import checks
from cuops._ops.indexer.selection import BAD_LENGTH, MAX_K, Selection
from cuops._ops.indexer.selection_plan import selection_job
from cuops._runtime.faults import IndexRule
from cuops._runtime.plan import ceil_div

_BAD_END = IndexRule("rowEnds", "row", BAD_LENGTH.requirement)
_BAD_SEQ_LEN = IndexRule("seq_lens", "entry", BAD_LENGTH.requirement)


def _flat(lengths: Layout) -> Layout:
    return checks.joined_rows(lengths) if lengths.ndim == 2 else lengths


@dataclass(frozen=True)
class _TopKOfLogits(Op):
    k: int

    _NAME_OF_K: ClassVar[str] = "topK"

    def __post_init__(self) -> None:
        self._set(k=checks.integer(self._NAME_OF_K, self.k, 1, MAX_K))

    def _selection(self, logits: Layout, out: Layout, rows: int | None = None) -> Selection:
        """The selection for the first `rows` rows, by default all."""
        checks.dtype(logits, checks.FLOATS_TO_32_BITS)
        checks.shape(logits, "T", "N")
        checks.token_count(logits, logits.shape[0])
        rows = logits.shape[0] if rows is None else checks.within("numRows", rows, 0, logits.shape[0])
        checks.dtype(out, ("int32",))
        if out.ndim != 2 or out.shape[0] < rows or out.shape[1] != self.k:
            raise checks.wrong_shape(out, f"[at least {rows}, {self.k}]")
        scores, chosen = (checks.contiguous_rows(array).narrow(0, 0, rows) for array in (logits, out))
        return Selection(scores, chosen)


@dataclass(frozen=True)
class TopKOfPrefill(_TopKOfLogits):
    _ARGUMENTS = (read("logits"), index("rowStarts"), index("rowEnds"), written("indices"), number("numRows", int))

    def _prepare(self, logits: Layout, starts: Layout, ends: Layout, out: Layout, rows: int) -> Job:
        selection = self._selection(logits, out, rows)
        starts, ends = (checks.first_entries(array, rows, "one for each row") for array in (starts, ends))
        return selection_job(selection._replace(starts=starts, lengths=ends, bad_length=_BAD_END))


@dataclass(frozen=True)
class TopKOfDecode(_TopKOfLogits):
    _ARGUMENTS = (read("logits"), number("next_n", int), index("seq_lens"), written("indices"), number("numRows", int))

    def _prepare(self, logits: Layout, drafts: int, lengths: Layout, out: Layout, rows: int) -> Job:
        selection = self._selection(logits, out, rows)
        checks.within("next_n", drafts, 1)
        drafts, unit = (1, "row") if lengths.ndim == 2 else (drafts, "sequence")
        if lengths.size < (count := ceil_div(rows, drafts)):
            raise checks.wrong_shape(lengths, f"at least {count} entries, one for each {unit}")
        checks.index_vector(lengths := _flat(lengths), "B")
        lengths = lengths.narrow(0, 0, count)
        return selection_job(selection._replace(lengths=lengths, drafts=drafts, bad_length=_BAD_SEQ_LEN))


@dataclass(frozen=True)
class PersistentTopK(_TopKOfLogits):
    _ARGUMENTS = (read("logits"), index("lengths"), written("output"), number("max_seq_len", int))
    _NAME_OF_K = "k"

    def _prepare(self, logits: Layout, lengths: Layout, out: Layout, longest: int) -> Job:
        selection = self._selection(logits, out)
        rows, columns = logits.shape
        if lengths.size != rows:
            raise checks.wrong_shape(lengths, f"{rows} entries, one for each row")
        checks.index_vector(lengths := _flat(lengths), rows)
        scores = selection.scores.narrow(1, 0, min(checks.within("max_seq_len", longest, 0), columns))
        return selection_job(selection._replace(scores=scores, lengths=lengths, bad_length=None))
