"""The cross entropy of logits and its gradient, for `cuops.patch` and `cuops.compat`. Neither makes a float32 copy."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Backward, Example, Gradient, Inputs, Job, Op, index, number, on_host, read, written
from cuops._ops import checks
from cuops._ops.layer.cross_entropy_reference import BAD_LABEL, cross_entropy, cross_entropy_backward
from cuops._ops.layer.rows import as_rows, rows_like
from cuops._runtime.fields import Fields, indices
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch, power_of_two_above

_MOST_THREADS, _HELD_ELEMENTS, _MOST_HELD = 512, 32, 16
"""A thread loads so many elements at once, with at most so many instructions."""


@dataclass(frozen=True, kw_only=True)
class _Shared(Op):
    """What the two passes share. The logits are multiplied by `scale` first."""

    ignore_index: int = -100
    scale: float = 1.0

    def __post_init__(self) -> None:
        self._set(
            ignore_index=checks.integer("ignore_index", self.ignore_index, -(2**63), 2**63 - 1),
            scale=checks.float32("scale", self.scale, 1e-30),
        )

    @staticmethod
    def _checked_rows(logits: Layout, labels: Layout) -> Layout:
        checks.shape(logits, "N", "V")
        if logits.shape[1] == 0:
            raise checks.wrong_shape(logits, "at least one class")
        checks.index_vector(labels, logits.shape[0])
        return as_rows(logits)

    def _launch(
        self, gpu: Gpu, kernel: str, logits: Layout, labels: Layout, arrays: Fields, last: Fields, **constants: bool
    ) -> Plan:
        """`arrays` and `last` are the fields that only this kernel has."""
        checks.row_size(logits, logits.shape[1])
        rows, width = logits.shape[0], operator.index(logits.shape[1])
        *_, result = arrays.values()
        assert isinstance(result, Layout)
        vec = math.gcd(width, logits.width, result.width)
        held = min(_HELD_ELEMENTS // vec, _MOST_HELD)
        threads = min(max(power_of_two_above(ceil_div(width // vec, held)), 32), _MOST_THREADS)
        sizes: Constants = {"Data": logits.dtype, "WIDTH": width, "VEC": vec, "TEAM": threads, "HELD": held}
        numbers = {"rows": rows, "ignore_index": self.ignore_index, "scale": self.scale}
        fields: Fields = {"logits": logits, "labels": indices(labels), **arrays, **numbers, **last}
        return plan_launch(
            gpu, f"layer/{kernel}.cu", kernel, {**sizes, **constants}, fields, thread_blocks=rows, threads=threads
        )


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_Shared):
    """The loss of each row, in float32. A row whose label is `ignore_index` gets 0.

    While autograd records, the kernel also copies the logits for the backward pass. So the caller may overwrite them,
    as it may after PyTorch's own cross entropy.
    """

    _ARGUMENTS = (read("logits"), index("labels"), number("with_copy", bool, optional=True))
    _GRADIENT = Gradient(("logits",))

    def __call__(self, logits: Array, labels: Array, with_copy: bool = False) -> tuple[Array, ...]:
        """Takes `[N, V]` and `[N]`. Returns the losses `[N]`, the statistics `[N, 2]`, and the copy if there is one.

        A row's statistics are its largest logit, and the log-sum-exp of its scaled logits after that is subtracted.
        They have no gradient.
        """
        return tuple(self._run((logits, labels, with_copy)))[: 2 + with_copy]

    def _for_autograd(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        return *values[:2], True

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        return (new[2], *values[1:]), (new[1],)

    def _new_backward_op(self) -> Op:
        return CrossEntropyBackward(ignore_index=self.ignore_index, scale=self.scale)

    def _backward(self, given: Backward) -> Sequence[Array]:
        d_losses, _, d_copy = given.gradients
        (d_logits,) = self._backward_op()._run((d_losses, *given.values[:2], *given.new, None, None, None))
        return (d_logits if d_copy is None else d_logits + d_copy,)  # the copy has one in a second derivative

    def _prepare(self, logits: Layout, labels: Layout, with_copy: bool | None) -> Job:
        logits = self._checked_rows(logits, labels)
        losses = Layout.new("losses", "float32", labels.shape)
        statistics = Layout.new("statistics", "float32", (labels.size, 2))
        copy = Layout.new("copy", logits.dtype, logits.shape) if with_copy else None
        arrays = {"losses": losses, "statistics": statistics, "copy": copy or Layout.null(logits.dtype, 2)}
        last = {"bad_label": BAD_LABEL}
        return Job(
            on_host(cross_entropy, losses, statistics, copy, logits, labels, self.ignore_index, self.scale),
            lambda gpu: [self._launch(gpu, "cross_entropy", logits, labels, arrays, last, COPIES=copy is not None)],
            (losses, statistics, copy) if copy else (losses, statistics),
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        arguments = {**_example_arguments(inputs), "with_copy": True}
        yield Example("cross_entropy", CrossEntropy(), arguments, bad=("labels", 1, 1200), tolerance=1e-5)


@dataclass(frozen=True, kw_only=True)
class CrossEntropyBackward(_Shared):
    """A label that is no class matches no column, as on a rank that holds other classes."""

    _ARGUMENTS = (
        *(read("d_losses"), read("logits"), index("labels"), read("statistics")),
        *(
            read("d_lse", optional=True),
            read("d_sum", optional=True),
            written("out", optional=True, may_be=("logits",)),
        ),
    )

    def __call__(
        self,
        d_losses: Array,
        logits: Array,
        labels: Array,
        statistics: Array,
        d_lse: Array | None = None,
        d_sum: Array | None = None,
        out: Array | None = None,
    ) -> Array:
        """Returns the gradient of the logits. `out` may be the logits.

        `d_lse` and `d_sum` are the gradients `[N]` of each row's log-sum-exp and of its sum, both after the scaling.
        """
        new = self._run((d_losses, logits, labels, statistics, d_lse, d_sum, out))
        return new[0] if out is None else out

    def _prepare(self, d_losses: Layout, logits: Layout, labels: Layout, statistics: Layout, *rest: Any) -> Job:
        d_lse, d_sum, out = rest
        logits, of_rows = self._checked_rows(logits, labels), {"d_losses": d_losses, "d_lse": d_lse, "d_sum": d_sum}
        for array in filter(None, (statistics, *of_rows.values())):
            checks.dtype(array, ("float32",))
            checks.shape(array, labels.size, *[2] * (array is statistics))
        result = out or Layout.new("d_logits", logits.dtype, logits.shape)
        d_logits, statistics = rows_like(result, logits, logits.shape), checks.contiguous_rows(statistics)
        views = {name: each.elements() if each else Layout.null("float32", 2) for name, each in of_rows.items()}
        arrays = {"statistics": statistics, **views, "d_logits": d_logits}
        given = logits, labels, statistics, *of_rows.values()
        return Job(
            on_host(cross_entropy_backward, d_logits, *given, ignore_index=self.ignore_index, scale=self.scale),
            lambda gpu: [self._launch(gpu, "cross_entropy_backward", logits, labels, arrays, {})],
            () if out else (result,),
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        d_losses = inputs.normal(inputs.tokens, dtype="float32")
        statistics = np.full((inputs.tokens, 2), (3, 4.5), np.float32)
        arguments = {"d_losses": d_losses, **_example_arguments(inputs), "statistics": statistics}
        yield Example("cross_entropy_backward", CrossEntropyBackward(), arguments, tolerance=2e-3)


def _example_arguments(inputs: Inputs) -> dict[str, Any]:
    labels = inputs.rng.integers(0, 1200, inputs.tokens)
    labels[2::5] = -100
    return {"logits": inputs.normal(inputs.tokens, 1200), "labels": labels}
