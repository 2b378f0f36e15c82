"""MergeStates."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from cuops._arrays import Array, Layout
from cuops._core import Backward, Example, Gradient, Inputs, Job, Op, number, on_host, read, written
from cuops._ops import checks
from cuops._ops.fp8 import formats
from cuops._ops.merge.backward import MergeBackward
from cuops._ops.merge.base import THREADS, Merge, State, checked_values, spread_heads
from cuops._ops.merge.states_reference import BAD_SCALE, merge_many, merge_two
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, plan_launch


class Options(NamedTuple):
    """The options of a merge of two states. See two_states.cu."""

    mask: Layout | None = None
    merged_tokens: int | None = None
    scale: Layout | None = None

    def checked(self, tokens: int, out: Layout | None) -> Options:
        if self.mask:
            checks.dtype(self.mask, ("bool", "uint8"))
            checks.shape(self.mask, tokens)
        if self.merged_tokens is not None:
            checks.within("prefill_tokens_with_context", self.merged_tokens, 0, tokens)
        if self.scale is None:
            return self
        if out is None or out.dtype not in formats.FP8_DTYPES:
            raise TypeError(f"output_scale is given, so output needs to be FP8, but is {out and out.dtype}")
        checks.dtype(self.scale, ("float32",))
        if self.scale.size != 1:
            raise checks.wrong_shape(self.scale, "one element")
        return self._replace(scale=self.scale.view((1,), (1,)))


@dataclass(frozen=True, kw_only=True)
class ForwardMerge(Merge):
    """What the merge of two states and that of a stack share."""

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        return values, ()

    def _new_backward_op(self) -> Op:
        public = {"lse_layout": self.lse_layout, "lse_base": self.lse_base}
        private = {"_any_lse_dtype": self._any_lse_dtype, "_by_token": self._by_token}
        return MergeBackward._from_settings({**public, **private})

    def _backward(self, given: Backward) -> Sequence[Array]:
        """A stack's third and fourth values are its `out`, and so are None."""
        return self._backward_op()._run((*given.gradients, *given.values[:4]))

    def _job(self, states: list[State], out: Layout | None, out_lse: Layout | None, options: Options) -> Job:
        first = states[0][0]
        shape = first.shape[-3:]
        checks.token_count(first, shape[0])
        new: tuple[Layout, ...] = ()
        if out is None:
            out, out_lse = new = (
                Layout.new("merged value", first.dtype, shape),
                Layout.new("merged lse", "float32", self._lse_shape(*shape)),
            )
        lse = self._lse(out_lse, shape) if out_lse else None
        if options.scale is None:
            checks.same_dtype(out, first)
        value, base_2 = checked_values(out, shape), self.lse_base == "2"
        if len(states) == 2:
            reference = on_host(merge_two, value, lse, *states[0], *states[1], *options, base_2=base_2)
        else:
            reference = on_host(merge_many, value, lse, *states[0], base_2=base_2)
        return Job(reference, lambda gpu: [_launch(gpu, states, value, lse, base_2, options)], new)


@dataclass(frozen=True, kw_only=True)
class MergeStates(ForwardMerge):
    """Combines attention over disjoint sets of keys, by each set's log-sum-exp (LSE).

    A side whose LSE is infinite is empty, and its value is ignored. If all are, the result is 0 with an LSE of -inf.

    Args:
        lse_layout: "HT" if an LSE is `[H, T]`, as in FlashAttention and vLLM; "TH" if `[T, H]`, as in FlashInfer.
        lse_base: "e" or "2". Neither has a default, since a wrong guess gives plausible numbers.

    Example:
        >>> import numpy as np
        >>> merge = MergeStates(lse_layout="TH", lse_base="2")
        >>> one, zero, lse = np.ones((1, 1, 1)), np.zeros((1, 1, 1)), np.zeros((1, 1), np.float32)
        >>> [result.item() for result in merge(one, lse, zero, lse)]
        [0.5, 1.0]
    """

    _ARGUMENTS = (
        read("value_a"),
        read("lse_a"),
        read("value_b"),
        read("lse_b"),
        written("out[0]", optional=True, may_be=("value_a", "value_b")),
        written("out[1]", optional=True, may_be=("lse_a", "lse_b")),
        # The `Options`, which only `cuops.compat` passes.
        read("mask", optional=True),
        number("prefill_tokens_with_context", int, optional=True),
        read("output_scale", optional=True),
    )
    _GRADIENT = Gradient(("value_a", "lse_a", "value_b", "lse_b"))

    def __post_init__(self) -> None:
        checks.one_of("lse_layout", self.lse_layout, ("HT", "TH"))
        checks.one_of("lse_base", self.lse_base, ("e", "2"))

    def __call__(
        self, value_a: Array, lse_a: Array, value_b: Array, lse_b: Array, *, out: tuple[Array, Array] | None = None
    ) -> tuple[Array, Array]:
        """Returns `(value, lse)`. Values are `[T, H, D]`, and LSEs float32. `out=(value_a, lse_a)` works in place."""
        new = self._run((value_a, lse_a, value_b, lse_b, *_out_arrays(out), None, None, None))
        return (new[0], new[1]) if out is None else out

    def many(self, values: Array, lses: Array, *, out: tuple[Array, Array] | None = None) -> tuple[Array, Array]:
        """The same for any number of sides, stacked on a leading axis."""
        new = _STACK_MERGES[self.lse_layout, self.lse_base]._run((values, lses, *_out_arrays(out)))
        return (new[0], new[1]) if out is None else out

    def _prepare(self, value_a: Layout, lse_a: Layout, value_b: Layout, lse_b: Layout, *others: Any) -> Job:
        out, out_lse, *options = others
        states = self._two_states(value_a, lse_a, value_b, lse_b)
        return self._job(states, out, out_lse, Options(*options).checked(value_a.shape[0], out))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        def sides(*lse_shape: int) -> dict[str, Array]:
            (value_a, value_b), lses = (
                inputs.normal(2, inputs.tokens, 4, 128),
                inputs.normal(2, *lse_shape, dtype="float32"),
            )
            return {"value_a": value_a, "lse_a": lses[0], "value_b": value_b, "lse_b": lses[1]}

        yield Example(
            "merge_states", MergeStates(lse_layout="TH", lse_base="2"), sides(inputs.tokens, 4), tolerance=5e-3
        )
        yield Example(
            "merge_states_inplace",
            MergeStates(lse_layout="HT", lse_base="e"),
            sides(4, inputs.tokens),
            call=lambda op, **sides: op(**sides, out=(sides["value_a"], sides["lse_a"])),
            written=("value_a", "lse_a"),
            tolerance=5e-3,
        )
        yield Example(
            "merge_states_many",
            MergeStates(lse_layout="TH", lse_base="e"),
            {
                "values": inputs.normal(3, inputs.tokens, 4, 128, dtype="float16"),
                "lses": inputs.normal(3, inputs.tokens, 4, dtype="float32"),
            },
            call=lambda op, **stacks: op.many(**stacks),
            tolerance=1e-3,
        )


@dataclass(frozen=True, kw_only=True)
class MergeStack(ForwardMerge):
    _ARGUMENTS = (
        read("values"),
        read("lses"),
        written("out[0]", optional=True, may_be=("values",)),
        written("out[1]", optional=True, may_be=("lses",)),
    )
    _GRADIENT = Gradient(("values", "lses"))

    def _prepare(self, values: Layout, lses: Layout, out: Layout | None, out_lse: Layout | None) -> Job:
        return self._job([self._stack(values, lses)], out, out_lse, Options())


_STACK_MERGES = {
    (layout, base): MergeStack(lse_layout=layout, lse_base=base) for layout in ("HT", "TH") for base in ("e", "2")
}


def _out_arrays(out: object) -> tuple[Array, Array]:
    return (None, None) if out is None else checks.array_pair("out", out, "value, lse")


def _launch(gpu: Gpu, states: list[State], value: Layout, lse: Layout | None, base_2: bool, options: Options) -> Plan:
    shared, count = spread_heads(*[values for values, _ in states], value)
    lse = lse or Layout.null("float32", 2)
    out_dtype = formats.FP8 if options.scale else value.dtype
    constants = {**shared, "Out": out_dtype, "OutLse": lse.dtype, "BASE_2": base_2}
    inputs: Fields
    if len(states) == 2:
        a, b = ({"value": values, "lse": lses.elements()} for values, lses in states)
        mask, merged_tokens = options.mask or Layout.null("uint8"), options.merged_tokens
        limit = 0 if merged_tokens is None else merged_tokens
        name, inputs = "two_states", {"a": a, "b": b, "mask": mask.elements(), "merged_tokens": limit}
        constants |= {"LseA": a["lse"].dtype, "LseB": b["lse"].dtype}
        constants |= {"MASKED": options.mask is not None, "LIMITED": merged_tokens is not None}
    else:
        ((values, lses),) = states
        name, inputs = "many_states", {"sides": values.shape[0], "values": values, "lses": lses.elements()}
        constants["Lse"] = lses.dtype
    scale = options.scale or Layout.null("float32")
    out: Fields = {"value": value, "lse": lse.elements(), "scale": scale, "bad_scale": BAD_SCALE}
    fields = {**inputs, "out": out, "tokens": value.shape[0]}
    return plan_launch(
        gpu, f"merge/{name}.cu", f"merge_{name}", constants, fields, thread_blocks=count, threads=THREADS
    )
