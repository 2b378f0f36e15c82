"""What the backward ops share, and the way from a forward op to its own."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from cuops._arrays import Layout
from cuops._core import Argument, Inputs, Job, is_traced, on_host, read
from cuops._integrations.paddle import not_converted, untranslated
from cuops._ops import checks
from cuops._ops.attention.backward.plan import plan_backward
from cuops._ops.attention.backward.reference import attention_backward
from cuops._ops.attention.base import AttentionBase, by_sequence
from cuops._ops.attention.problem import Batch, Gradients, Problem, check_rows

_B = TypeVar("_B", bound="AttentionBackwardBase")
_SETTINGS = (
    *("scale", "causal", "window", "softcap", "batch_invariant", "portable", "deterministic"),
    *("_flash_version", "_own_results"),
)


def backward_arguments(*indices: Argument) -> tuple[Argument, ...]:
    """Those of a backward op whose forward op has these between its values and its sinks."""
    arrays = [read(name) for name in ("d_out", "query", "key", "value", "out", "lse")]
    return (*arrays, *indices, read("sinks", optional=True), read("d_lse", optional=True))


def example_arrays(inputs: Inputs) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Up to the LSE, and the names of those that have to be aligned. The result is as if of a longer run of keys."""
    counts = {"d_out": 2, "query": 2, "key": 1, "value": 1, "out": 2}
    arrays = {name: inputs.normal(inputs.tokens, count, 64, dtype="float16") for name, count in counts.items()}
    return {**arrays, "lse": 3 + abs(inputs.normal(inputs.tokens, 2, dtype="float32"))}, tuple(counts)[1:]


@dataclass(frozen=True, kw_only=True)
class Differentiable(AttentionBase):
    """Of the ops that have a backward pass, and of those passes, which take the same settings."""

    deterministic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(deterministic=checks.flag("deterministic", self.deterministic))


@dataclass(frozen=True, kw_only=True)
class AttentionBackwardBase(Differentiable):
    _WRITES_AND_RETURNS = False

    @classmethod
    @not_converted
    def of(cls: type[_B], forward: Differentiable) -> _B:
        """With the settings of that op."""
        settings = [getattr(forward, name) for name in _SETTINGS]
        if is_traced():  # a graph keeps its own op, and must not depend on the cache
            return _with_settings(cls, *settings)
        return untranslated(_remembered, cls, *settings)  # type: ignore[no-any-return]

    def _backward_job(
        self,
        batch: Batch,
        inputs: Sequence[Layout],
        d_out: Layout,
        out: Layout,
        lse: Layout,
        sinks: Layout | None,
        d_lse: Layout | None,
        **extras: Any,
    ) -> Job:
        """`inputs` are the query as the caller gave it, and the keys and values as a `Problem` has them."""
        query, key, value = check_rows(inputs[0]), *inputs[1:]
        out = self._results(query, value.shape[3], sinks, out, False)[0]
        checks.same_dtype(d_out, query)
        checks.shape(d_out, *out.shape)
        for array in filter(None, (lse, d_lse)):
            checks.dtype(array, ("float32",))
            checks.shape(array, *self._lse_shape(query))

        def of_queries(array: Layout) -> Layout:
            return by_sequence(array, query, batch)

        def of_keys(array: Layout) -> Layout:
            return array if array.ndim == 4 else array.broadcast(0)

        new = [
            Layout.new(f"d_{name}", query.dtype, array.shape[-query.ndim :])
            for name, array in (("query", query), ("key", key), ("value", value))
        ]
        d_sinks = Layout.new("d_sinks", sinks.dtype, sinks.shape) if sinks else None
        by_token = [array and of_queries(self._lse_by_token(array)) for array in (lse, d_lse)]
        scoring = self._scoring(query.shape[-1])
        problem = Problem(batch, scoring, of_queries(query), key, value, of_queries(out), by_token[0], sinks, **extras)
        gradients = Gradients(
            of_queries(d_out), by_token[1], of_queries(new[0]), of_keys(new[1]), of_keys(new[2]), d_sinks
        )
        return Job(
            on_host(attention_backward, problem, gradients),
            lambda gpu: plan_backward(gpu, problem, gradients, self.deterministic, self.batch_invariant, self.portable),
            (*new, d_sinks) if d_sinks else tuple(new),
            main="differentiate",
        )


def _with_settings(kind: type[_B], *settings: Any) -> _B:
    return kind._from_settings(dict(zip(_SETTINGS, settings, strict=True)))


_remembered = functools.lru_cache(maxsize=256)(_with_settings)
