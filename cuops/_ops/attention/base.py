"""What the attention ops share: their settings, and the code that turns checked arguments into a `Job`."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from cuops._arrays import Layout
from cuops._core import Job, Op, number, on_host, read, written
from cuops._ops import checks
from cuops._ops.attention.arguments import check_rows
from cuops._ops.attention.plan import plan_attention, plan_every_shape
from cuops._ops.attention.problem import LIMIT, Batch, Problem, Scoring
from cuops._ops.attention.reference import attention

RESULT_ARGUMENTS = (read("sinks", optional=True), written("out", optional=True), number("return_lse", bool))
SLOPES = read("alibi_slopes", optional=True)


@dataclass(frozen=True, kw_only=True)
class AttentionOp(Op):
    _flash_version: int | None = field(default=None, init=False, repr=False)
    """The version of FlashAttention whose conventions the op follows."""

    _WRITES_AND_RETURNS = True
    _RETURN_LSE_AT: ClassVar[int] = -1
    """The index of `return_lse` among the arguments, from the end.

    Arguments that were added later have to come after it, so that saved programs keep loading.
    """

    @property
    def _lse_by_head(self) -> bool:
        """Whether a new LSE has its last two axes swapped."""
        return self._flash_version is not None

    @property
    def _empty_lse(self) -> float:
        """The LSE of a row that sees no key."""
        return float("inf" if self._flash_version == 2 else "-inf")

    def _lse_shape(self, query: Layout) -> tuple[int, ...]:
        *batch, tokens, heads, _ = query.shape
        return (*batch, heads, tokens) if self._lse_by_head else (*batch, tokens, heads)

    def _lse_by_token(self, lse: Layout) -> Layout:
        return lse.permute(*range(lse.ndim - 2), lse.ndim - 1, lse.ndim - 2) if self._lse_by_head else lse

    def _attend(self, *values: Any) -> Any:
        """Runs a call, and returns what its `out` and `return_lse` ask for."""
        new, out, return_lse = self._run(values), values[self._RETURN_LSE_AT - 1], values[self._RETURN_LSE_AT]
        out = new[0] if out is None else out
        return (out, new[-1]) if return_lse else out

    def _results(
        self, query: Layout, value_size: int, sinks: Layout | None, out: Layout | None, return_lse: bool
    ) -> tuple[Layout, Layout | None, tuple[Layout, ...]]:
        """Returns the result, a view of the LSE with the query's axes, and the arrays to allocate."""
        *tokens, heads, _ = query.shape
        if sinks:
            checks.dtype(sinks, checks.FLOATS)
            checks.shape(sinks, heads)
        result = out or Layout.new("result", query.dtype, (*tokens, heads, value_size))
        checks.same_dtype(result, query)
        checks.shape(result, *tokens, heads, value_size)
        new, lse = [] if out else [result], None
        if return_lse:
            new.append(Layout.new("lse", "float32", self._lse_shape(query)))
            lse = self._lse_by_token(new[-1])
        return check_rows(result), lse, tuple(new)


def attention_job(
    problem: Problem, new: tuple[Layout, ...], most_queries: int | None, invariant: bool, portable: bool
) -> Job:
    """`new` is the arrays to allocate, and `most_queries` the caller's `max_query_len`."""
    if most_queries is not None:
        checks.within("max_query_len", most_queries, 0, 2**63 - 1)
    return Job(
        on_host(attention, problem),
        lambda gpu: plan_attention(gpu, problem, most_queries, invariant, portable),
        new,
        main="attend",
        alternatives=lambda gpu: plan_every_shape(gpu, problem, invariant, portable),
    )


def by_sequence(array: Layout, query: Layout, batch: Batch) -> Layout:
    """Gives an array that has the query's token axes one axis of sequences and one of tokens."""
    return array if query.ndim == 4 else array.broadcast(int(bool(batch.table) and not batch.query_offsets))


@dataclass(frozen=True, kw_only=True)
class AttentionBase(AttentionOp):
    """The base of the ops over separate keys and values."""

    scale: float | None = None
    causal: bool = True
    window: int | tuple[int, int] | None = None
    softcap: float | None = None
    batch_invariant: bool = False
    portable: bool = False

    def __post_init__(self) -> None:
        self._set(
            **{name: checks.flag(name, getattr(self, name)) for name in ("causal", "batch_invariant", "portable")}
        )
        if self.scale is not None:
            self._set(scale=checks.float32("scale", self.scale, -3.4e38))
        if self.softcap is not None:
            self._set(softcap=checks.float32("softcap", self.softcap, 1e-30))
            if self.softcap > 1e30:
                raise ValueError(f"softcap is {self.softcap}, but needs to be at most 1e30")
        if isinstance(self.window, (tuple, list)):
            sides = checks.pair("window", self.window, "left, right")
            self._set(window=tuple([checks.integer("a side of window", side, -1, 2**63 - 1) for side in sides]))
        elif self.window is not None:
            self._set(window=checks.integer("window", self.window, 1, 2**63 - 1))

    def _scoring(self, head_size: int) -> Scoring:
        sides = (self.window - 1,) * 2 if isinstance(self.window, int) else self.window or (-1, -1)
        left, right = (LIMIT if side < 0 else min(side, LIMIT) for side in sides)
        scale = operator.index(head_size) ** -0.5 if self.scale is None else self.scale
        return Scoring(scale, self.softcap, left, 0 if self.causal else right, right)

    def _job(
        self,
        batch: Batch,
        query: Layout,
        key: Layout,
        value: Layout,
        sinks: Layout | None,
        out: Layout | None,
        return_lse: bool,
        *,
        most_queries: int | None = None,
        **extras: Any,
    ) -> Job:
        """`key` and `value` already have a `Problem`'s axes. The other arrays are as the caller gave them."""
        query = check_rows(query)
        result, lse, new = self._results(query, value.shape[3], sinks, out, return_lse)
        arrays = {"query": query, "out": result, "lse": lse, "tree": extras.pop("tree", None)}
        extras |= {name: by_sequence(array, query, batch) for name, array in arrays.items() if array}
        scoring = self._scoring(query.shape[-1])
        problem = Problem(batch, scoring, key=key, value=value, sinks=sinks, empty_lse=self._empty_lse, **extras)
        return attention_job(problem, new, most_queries, self.batch_invariant, self.portable)
