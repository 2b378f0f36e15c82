"""Modules with a gated activation: an MLP, or the experts of a mixture."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as every_module

from cuops._integrations.transformers import probing
from cuops._integrations.transformers.classes import runs_class_forward
from cuops._integrations.transformers.functions import names_in
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.tensors import ops_take
from cuops._ops.layer.gated_activation import KINDS, GatedActivation

_WIDTH = 16


def _is_hooked(module: Any) -> bool:
    hooks = module._forward_hooks or module._forward_pre_hooks
    return bool(hooks or every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


@dataclass(frozen=True)
class Gate:
    op: GatedActivation
    skipped: tuple[tuple[str, type], ...]
    """The children whose work the op does, with their classes."""
    limit_name: str | None

    def still_holds(self, module: Any) -> bool:
        """False once the user has swapped the activation, or put a hook on it, which has to be called."""
        for name, kind in self.skipped:
            child = module._modules.get(name)
            if type(child) is not kind or _is_hooked(child):
                return False
        return self.limit_name is None or getattr(module, self.limit_name) == self.op.limit


@dataclass(frozen=True)
class Mlp:
    gate: Gate
    projections: tuple[str, ...]
    """The names of gate, up and down, or of the first two as one and then down."""

    def members(self, base: Any) -> dict[str, Any]:
        op, still_holds, (*first, last) = self.gate.op, self.gate.still_holds, self.projections

        def activate(children: dict[str, Any], x: Any) -> Any:
            inputs = [children[name](x) for name in first]
            if not ops_take(*inputs) or inputs[0].dtype != inputs[-1].dtype:
                return None
            # In place, which lowers a prefill's peak of memory, if nothing else can have kept the gate's result.
            is_own = len(first) == 2 and _is_plain_linear(children[first[0]]) and not torch.compiler.is_compiling()
            return op(*inputs, out=inputs[0] if is_own else None)

        def forward(module: Any, *arguments: Any, **options: Any) -> Any:
            suits = (
                len(arguments) == 1 and not options and still_holds(module) and _needs_no_gradient(module, *arguments)
            )
            hidden = activate(module._modules, *arguments) if suits else None
            return base.forward(module, *arguments, **options) if hidden is None else module._modules[last](hidden)

        return {"forward": forward}


def _is_plain_linear(module: Any) -> bool:
    return type(module) is torch.nn.Linear and "forward" not in module.__dict__ and not _is_hooked(module)


def _needs_no_gradient(module: Any, x: Any) -> bool:
    return ops_take(x) and not (torch.is_grad_enabled() and any([each.requires_grad for each in module.parameters()]))


@dataclass(frozen=True)
class Experts:
    """transformers' batched and grouped experts call `_apply_gate` between their two products."""

    gate: Gate

    def members(self, base: Any) -> dict[str, Any]:
        op, still_holds = self.gate.op, self.gate.still_holds

        def apply_gate(module: Any, gate_up: Any) -> Any:
            return op(gate_up) if still_holds(module) and ops_take(gate_up) else base._apply_gate(module, gate_up)

        return {"_apply_gate": apply_gate}


def recognise_activation(module: Any) -> Mlp | Experts | None:
    projections = [name for name, child in module.named_children() if probing.tensors_of(child)]
    others = {name: child for name, child in module.named_children() if name not in projections}
    if hasattr(module, "_apply_gate") and getattr(module, "has_gate", True):
        return _recognise_experts(module, others)
    holds_tensors = probing.tensors_of(module, recurse=False)
    might_be = len(projections) in (2, 3) and not holds_tensors and probing.takes_one_input(type(module).forward)
    if might_be and (mlp := _recognise_mlp(module, projections, others)):
        return mlp
    # A name only decides what is worth a line in the report.
    if "mlp" in type(module).__name__.lower() and not any(hasattr(child, "_apply_gate") for child in module.children()):
        raise Unsuited("it is no gated MLP with SiLU or GELU")
    return None


def _inputs(width: int) -> torch.Tensor:
    """Ordinary rows tell the two GELUs apart, and large ones show a clamp."""
    return normal(2, 4, width) * torch.tensor([1, 2, 30, 1e5], dtype=torch.float32)[:, None]


def _gates(module: Any, others: dict[str, Any]) -> Iterator[Gate]:
    if all(runs_class_forward(child) for child in others.values()):
        skipped = tuple([(name, type(child)) for name, child in others.items()])
        limits = [(None, None), *[(name, limit) for name, limit in probing.numbers_of(module).items() if limit >= 1]]
        for (name, limit), kind in itertools.product(limits, KINDS):
            yield Gate(GatedActivation(kind, limit=limit), skipped, name)  # type: ignore[arg-type]


def _own_result(module: Any, method: str, x: torch.Tensor, others: dict[str, Any], **members: Any) -> Any:
    """None if it depends on the mode, as it does with dropout."""

    def run(training: bool) -> Any:
        children = {name: probing.stand_in(child, training=training) for name, child in others.items()}
        return outcome(getattr(probing.stand_in(module, training=training, **children, **members), method), x)

    result = run(False)
    return result if torch.is_tensor(result) and agree(run(True), result) else None


def _projection(outputs: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Not a module, so that a forward which reads a projection's weight fails."""
    weight, bias = normal(_WIDTH, outputs) / 4, normal(outputs)
    return lambda x: x @ weight + bias


def _recognise_mlp(module: Any, projections: list[str], others: dict[str, Any]) -> Mlp | None:
    x, widths = _inputs(_WIDTH), (_WIDTH,) * 3 if len(projections) == 3 else (2 * _WIDTH, _WIDTH)
    *first, last = stand_ins = [_projection(width) for width in widths]
    results = {
        order: _own_result(module, "forward", x, others, **dict(zip(order, stand_ins, strict=True)))
        for order in itertools.permutations(projections)
    }
    for gate in _gates(module, others) if any(result is not None for result in results.values()) else ():
        ours = last(gate.op(*[project(x) for project in first]))
        for order, result in results.items():
            if agree(result, ours):
                return Mlp(gate, order)
    return None


def _recognise_experts(module: Any, others: dict[str, Any]) -> Experts:
    x = _inputs(2 * _WIDTH)
    result = _own_result(module, "_apply_gate", x, others)
    if not (gate := next((gate for gate in _gates(module, others) if agree(result, gate.op(x))), None)):
        raise Unsuited("its gate is not SiLU or GELU of one half, times the other")
    implementation = getattr(getattr(module, "config", None), "_experts_implementation", None)
    if implementation in (None, "eager") and "_apply_gate" not in names_in(type(module).forward):
        raise Unsuited("its eager loop has the activation built in; experts_implementation='grouped_mm' does not")
    return Experts(gate)
