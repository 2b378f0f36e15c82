"""What a patched MLP runs, and the patched experts of a mixture."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.torch.autograd import is_recording
from cuops._integrations.transformers import formulas, internals
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.functions import names_in
from cuops._integrations.transformers.internals import are_plain_linears, children_of, is_plain
from cuops._integrations.transformers.plain_gradients import OTHER_GRADIENT
from cuops._integrations.transformers.records import Record, eager_record_of
from cuops._integrations.transformers.settings import Settings
from cuops._integrations.transformers.tensors import (
    IN_A_MODE,
    MIXED_DTYPES,
    OTHER_ARGUMENTS,
    OTHER_LAYOUT,
    attempt,
    linear_refusal,
    refusal,
)
from cuops._ops.layer.decode_linear import DecodeLinear
from cuops._ops.layer.gated_activation import GatedActivation

_LINEAR = DecodeLinear()
_EAGER_LOOP = "its eager loop has the activation built in; experts_implementation='grouped_mm' does not"


@dataclass(frozen=True)
class Gate:
    op: GatedActivation
    settings: Settings
    skipped: tuple[tuple[str, type, Settings], ...]
    """The children whose work the op does, with their classes and settings."""
    has_plain_gradient: bool = True

    def change(self, module: Any) -> str | None:
        """Says what has changed since the probe, if anything."""
        for name, kind, settings in self.skipped:
            child = children_of(module).get(name)
            if not is_plain(child, kind):
                return f"{name} has a hook or a call of its own, or has been swapped"
            if change := settings.change(child):
                return change
        return self.settings.change(module)

    def refusal(self, module: Any, record: Record) -> str | None:
        """Why this call has to run the module's own code, whatever its tensors are."""
        reason = OTHER_GRADIENT if not self.has_plain_gradient and torch.is_grad_enabled() else self.change(module)
        return internals.as_in_the_forward_pass(reason, record.refusals)  # type: ignore[no-any-return]

    def attempt(self, gate: Any, up: Any = None, *, out: Any = None) -> Any:
        return attempt(self.op, (gate, up, out), _gate_refusal, formulas.gated_activation)


@dataclass(frozen=True)
class Mlp:
    gate: Gate
    projections: tuple[str, ...]
    """The names of gate, up and down, or of the first two as one and then down."""

    def members(self, base: Any) -> dict[str, Any]:
        gate, names, gated = self.gate, self.projections, DecodeLinear(self.gate.op)

        def in_two_calls(projections: list[Any], x: Any) -> Any:
            """The whole MLP, or None. Decoding is bound by the host, where each call costs the same as a product."""
            if not _is_decode(x) or not are_plain_linears(projections):
                return None
            held = [internals.parameters_of(projection) for projection in projections]
            if not all(["weight" in each and "bias" in each for each in held]):
                return None
            *first, last = [(each["weight"], each["bias"]) for each in held]
            if last[0].shape[-1] % 8:
                return None
            if len(first) == 1:
                first = list(zip(*[(None, None) if each is None else each.chunk(2) for each in first[0]], strict=True))
            new = attempt(gated, gated.values(x, first), linear_refusal)
            new = new if isinstance(new, str) else attempt(_LINEAR, _LINEAR.values(new[0], [last]), linear_refusal)
            return None if isinstance(new, str) else new[0]

        def activate(projections: list[Any], x: Any) -> tuple[Any, str | None]:
            inputs = [project(x) for project in projections]
            if type(inputs[0]) is Deferred and not _gate_refusal(*inputs):
                return inputs[0].step.activate(gate.op, *inputs), None
            # In place, which lowers a prefill's peak of memory, if nothing else can have kept the gate's result.
            is_own = len(inputs) == 2 and are_plain_linears(projections[:1])
            out = inputs[0] if is_own and not is_recording(inputs) else None
            if isinstance(new := gate.attempt(*inputs, out=out), str):
                return formulas.gated_activation(gate.op, *inputs), new  # hooks and adapters must not run twice
            return inputs[0] if out is not None else new[0], None

        def run(module: Any, record: Record, x: Any) -> tuple[Any, str | None]:
            """The result, or None if the module's own code has to give it, and the reason for a fallback."""
            children = children_of(module)
            projections = [children[name] for name in names if name in children]
            if len(projections) < len(names):
                return None, "a projection is no longer a module"
            if reason := gate.refusal(module, record):
                return None, reason
            if (result := in_two_calls(projections, x)) is not None:
                return result, None
            if reason := IN_A_MODE if internals.is_in_a_mode() else refusal(x):
                return None, reason
            hidden, reason = activate(projections[:-1], x)
            return projections[-1](hidden), reason

        @functools.wraps(base.forward)
        def forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if record := eager_record_of(module):
                is_as_probed = len(arguments) == 1 and not options and isinstance(arguments[0], torch.Tensor)
                result, reason = run(module, record, arguments[0]) if is_as_probed else (None, OTHER_ARGUMENTS)
                record.count("activation", reason)
                if result is not None:
                    return result
            return base.forward(module, *arguments, **options)

        return {"forward": forward}

    def standing(self, module: Any) -> dict[str, str | None]:
        return {"activation": self.gate.change(module)}


def _is_decode(x: Any) -> bool:
    """Whether this is an eager call on a few tokens on a GPU. Autocast would give the products another dtype."""
    if torch.compiler.is_compiling() or type(x) is Deferred or not x.is_cuda or x.is_nested:
        return False
    return not torch.is_autocast_enabled() and x.numel() <= _LINEAR.tokens * x.shape[-1]


def _gate_refusal(gate: Any, up: Any = None, out: Any = None) -> str | None:
    if (reason := refusal(gate, up)) or up is None:
        return reason
    return MIXED_DTYPES if gate.dtype != up.dtype else OTHER_LAYOUT if gate.shape != up.shape else None


@dataclass(frozen=True)
class Experts:
    """transformers' batched and grouped experts call a method for the gate, between their two products."""

    gate: Gate

    def members(self, base: Any) -> dict[str, Any]:
        gate = self.gate

        def apply_gate(module: Any, gate_up: Any) -> Any:
            if record := eager_record_of(module):
                new = gate.refusal(module, record) or gate.attempt(gate_up)
                if not isinstance(new, str):
                    record.count("activation")
                    return new[0]
                record.count("activation", new)
            return getattr(base, internals.GATE)(module, gate_up)

        return {internals.GATE: apply_gate}

    def standing(self, module: Any) -> dict[str, str | None]:
        is_eager = internals.experts_implementation_of(module) in (None, "eager")
        if is_eager and internals.GATE not in names_in(type(module).forward):
            return {"activation": _EAGER_LOOP}
        if internals.GATE in vars(module):
            return {"activation": "its gate has been replaced on the instance"}
        return {"activation": self.gate.change(module)}
