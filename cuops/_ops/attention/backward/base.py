"""What the backward ops share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from cuops._arrays import Layout
from cuops._core import Argument, Inputs, Job, on_host, read
from cuops._ops import checks
from cuops._ops.attention.arguments import check_rows
from cuops._ops.attention.backward.plan import plan_backward
from cuops._ops.attention.backward.reference import attention_backward
from cuops._ops.attention.base import AttentionBase, by_sequence
from cuops._ops.attention.problem import Batch, Gradients, Problem


def backward_arguments(*indices: Argument) -> tuple[Argument, ...]:
    """The arguments of a backward op. `indices` are those that its forward op has between the values and the sinks."""
    arrays = [read(name) for name in ("d_out", "query", "key", "value", "out", "lse")]
    return (*arrays, *indices, read("sinks", optional=True), read("d_lse", optional=True))


def example_arrays(inputs: Inputs) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns example arguments up to the LSE, and the names of those that have to be aligned.

    `out` and `lse` are random, as if they came from a longer run of keys.
    """
    counts = {"d_out": 2, "query": 2, "key": 1, "value": 1, "out": 2}
    arrays = {name: inputs.normal(inputs.tokens, count, 64, dtype="float16") for name, count in counts.items()}
    return {**arrays, "lse": 3 + abs(inputs.normal(inputs.tokens, 2, dtype="float32"))}, tuple(counts)[1:]


@dataclass(frozen=True, kw_only=True)
class Differentiable(AttentionBase):
    """The base of the ops that have a backward pass, and of those passes. Both take the same settings."""

    deterministic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(deterministic=checks.flag("deterministic", self.deterministic))


@dataclass(frozen=True, kw_only=True)
class AttentionBackwardBase(Differentiable):
    _SETTINGS: ClassVar[tuple[str, ...]] = (
        *("scale", "causal", "window", "softcap", "batch_invariant", "portable", "deterministic"),
        *("_flash_version", "_own_results"),
    )
    """The settings that it takes over from its forward op."""

    def _backward_job(
        self,
        batch: Batch,
        inputs: Sequence[Layout],
        d_out: Layout,
        out: Layout,
        lse: Layout,
        sinks: Layout | None,
        d_lse: Layout | None,
        into: Sequence[Layout | None] = (None,) * 3,
        **extras: Any,
    ) -> Job:
        """`inputs` are the query as the caller gave it, and the keys and values as a `Problem` has them.

        `into` are arrays for the gradients of those three. If they are given, the only new array is delta.
        """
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
        results = [_like(array, own) if array else own for array, own in zip(into, new, strict=True)]
        delta = Layout.new("delta", "float32", lse.shape) if any(into) else None
        d_sinks = Layout.new("d_sinks", sinks.dtype, sinks.shape) if sinks else None
        by_token = [array and of_queries(self._lse_by_token(array)) for array in (lse, d_lse, delta)]
        scoring = self._scoring(query.shape[-1])
        problem = Problem(batch, scoring, of_queries(query), key, value, of_queries(out), by_token[0], sinks, **extras)
        d_inputs = of_queries(results[0]), of_keys(results[1]), of_keys(results[2])
        gradients = Gradients(of_queries(d_out), by_token[1], *d_inputs, d_sinks, by_token[2])
        return Job(
            on_host(attention_backward, problem, gradients),
            lambda gpu: plan_backward(gpu, problem, gradients, self.deterministic, self.batch_invariant, self.portable),
            (delta,) if delta else (*new, d_sinks) if d_sinks else tuple(new),
            main="differentiate",
        )


def _like(array: Layout, model: Layout) -> Layout:
    checks.same_dtype(array, model)
    checks.shape(array, *model.shape)
    return check_rows(array)
