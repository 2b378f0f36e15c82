"""The backward pass of MergeStates."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, on_host, read
from cuops._ops import checks
from cuops._ops.merge.base import THREADS, Merge, checked_values, spread_heads
from cuops._ops.merge.states_reference import merge_backward
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, plan_launch


class _Stack(NamedTuple):
    """Values `[sides, T, H, D]`, their LSEs `[sides, T, H]`, and the gradients of both."""

    values: Layout
    lses: Layout
    d_values: Layout
    d_lses: Layout

    def fields(self) -> Fields:
        return {
            "sides": self.values.shape[0],
            "values": self.values,
            "lses": self.lses.elements(),
            "d_values": self.d_values,
            "d_lses": self.d_lses.elements(),
        }


@dataclass(frozen=True, kw_only=True)
class MergeBackward(Merge):
    """The settings are the merge's."""

    _ARGUMENTS = (
        read("d_value"),
        read("d_lse", optional=True),
        read("value_a"),
        read("lse_a"),
        read("value_b", optional=True),
        read("lse_b", optional=True),
    )

    def __call__(
        self,
        d_value: Array,
        d_lse: Array | None,
        value_a: Array,
        lse_a: Array,
        value_b: Array | None = None,
        lse_b: Array | None = None,
    ) -> tuple[Array, ...]:
        """Returns the gradients of the sides' arrays, in float32 for an LSE. Without side b, side a is a stack."""
        return tuple(self._run((d_value, d_lse, value_a, lse_a, value_b, lse_b)))

    def _prepare(
        self,
        d_value: Layout,
        d_lse: Layout | None,
        value_a: Layout,
        lse_a: Layout,
        value_b: Layout | None,
        lse_b: Layout | None,
    ) -> Job:
        if (value_b is None) != (lse_b is None):
            raise TypeError("one of value_b and lse_b is None, but a side needs both")
        given = [value_a, lse_a, value_b, lse_b] if value_b and lse_b else [value_a, lse_a]
        dtypes = (value_a.dtype, "float32") * 2
        new = [Layout.new(f"d_{each.name}", dtype, each.shape) for each, dtype in zip(given, dtypes, strict=False)]
        if len(given) == 4:
            pairs = zip(self._two_states(*given), self._two_states(*new), strict=True)
            a, b = (_Stack(*[array.broadcast(0) for array in (*state, *d_state)]) for state, d_state in pairs)
        else:
            a = _Stack(*self._stack(*given), *self._stack(*new))
            b = _Stack(*[array.narrow(0, 0, 0) for array in a])
        shape = a.values.shape[1:]
        checks.token_count(value_a, shape[0])
        checks.same_dtype(d_value, value_a)
        if d_lse:
            checks.dtype(d_lse, ("float32",))
        arrays = checked_values(d_value, shape), d_lse and self._lse(d_lse, shape), a, b
        return Job(
            on_host(merge_backward, *arrays, base_2=self.lse_base == "2"),
            lambda gpu: [self._launch(gpu, *arrays)],
            tuple(new),
        )

    def _launch(self, gpu: Gpu, d_value: Layout, d_lse: Layout | None, a: _Stack, b: _Stack) -> Plan:
        shared, count = spread_heads(d_value, a.values, b.values, a.d_values)
        constants = {**shared, "BASE_2": self.lse_base == "2", "LseA": a.lses.dtype, "LseB": b.lses.dtype}
        fields: Fields = {
            "a": a.fields(),
            "b": b.fields(),
            "d_value": d_value,
            "d_lse": (d_lse or Layout.null("float32", 2)).elements(),
            "tokens": d_value.shape[0],
        }
        file = "merge/backward.cu"
        return plan_launch(gpu, file, "merge_backward", constants, fields, thread_blocks=count, threads=THREADS)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        values, lses = inputs.normal(3, inputs.tokens, 4, 128), inputs.normal(3, 4, inputs.tokens, dtype="float32")
        arrays = [array for pair in zip(values, lses, strict=True) for array in pair]
        arguments = {argument.name: array for argument, array in zip(MergeBackward._ARGUMENTS, arrays, strict=True)}
        yield Example("merge_backward", MergeBackward(lse_layout="HT", lse_base="2"), arguments, tolerance=2e-3)
