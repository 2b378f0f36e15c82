"""Modules with a gated activation: an MLP, or the experts of a mixture."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as every_module

from cuops._integrations.transformers import probing
from cuops._integrations.transformers.classes import runs_class_forward
from cuops._integrations.transformers.functions import names_in
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.tensors import attempt, ops_take, products_take
from cuops._ops.layer.decode_mlp import STEP, TOKENS, DecodeMlp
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
        op, still_holds, names = self.gate.op, self.gate.still_holds, self.projections
        whole = DecodeMlp(op)

        def in_one_call(projections: list[Any], x: Any) -> Any:
            """Decoding waits for the host, to which each of PyTorch's products costs as much as this whole call."""
            if not _is_decode(x) or not all(map(_is_plain_linear, projections)):
                return None
            held = [projection._parameters for projection in projections]
            if any([each.get("bias") is not None or "weight" not in each for each in held]):
                return None
            weights = held[0]["weight"], held[1]["weight"] if len(held) == 3 else None, held[-1]["weight"]
            new = attempt(whole, (x, *weights), _decode_mlp_takes)
            return new[0] if new else None

        def activate(projections: list[Any], x: Any) -> Any:
            inputs = [project(x) for project in projections]
            if not ops_take(*inputs) or inputs[0].dtype != inputs[-1].dtype:
                return None
            # In place, which lowers a prefill's peak of memory, if nothing else can have kept the gate's result.
            is_own = len(inputs) == 2 and _is_plain_linear(projections[0]) and not torch.compiler.is_compiling()
            return op(*inputs, out=inputs[0] if is_own else None)

        def forward(module: Any, *arguments: Any, **options: Any) -> Any:
            if len(arguments) == 1 and not options and still_holds(module):
                x, projections = arguments[0], [module._modules[name] for name in names]
                if (result := in_one_call(projections, x)) is not None:
                    return result
                if _needs_no_gradient(module, x) and (hidden := activate(projections[:-1], x)) is not None:
                    return projections[-1](hidden)
            return base.forward(module, *arguments, **options)

        return {"forward": forward}


def _is_decode(x: Any) -> bool:
    """Of a few tokens, and launched by Python. Under autocast, the products would have a dtype of their own."""
    if torch.compiler.is_compiling() or not x.is_cuda or torch.is_autocast_enabled():
        return False
    return bool(x.numel() <= TOKENS * x.shape[-1])


def _decode_mlp_takes(x: Any, *weights: Any) -> bool:
    if not ops_take(x, *weights) or x.dtype == torch.float32 or not products_take(x):
        return False
    return all(each is None or (each.dtype == x.dtype and not any(n % STEP for n in each.shape)) for each in weights)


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
            new = attempt(op, (gate_up, None, None), ops_take) if still_holds(module) else None
            return new[0] if new else base._apply_gate(module, gate_up)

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
    looks_like_one = re.search("mlp|feedforward|actdense", type(module).__name__, re.IGNORECASE)
    if looks_like_one and not any(hasattr(child, "_apply_gate") for child in module.children()):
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
