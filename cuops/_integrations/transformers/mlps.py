"""What a patched MLP runs, and the patched experts of a mixture."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules import module as every_module

from cuops._integrations.transformers.settings import Settings
from cuops._integrations.transformers.tensors import attempt, ops_take, products_take
from cuops._ops.layer.decode_mlp import STEP, TOKENS, DecodeMlp
from cuops._ops.layer.gated_activation import GatedActivation


def _is_plain(module: Any, kind: Any = torch.nn.Linear) -> bool:
    """Whether calling it runs the forward of that class, and nothing else."""
    if type(module) is not kind or "forward" in module.__dict__:
        return False
    hooks = module._forward_hooks or module._forward_pre_hooks
    return not (hooks or every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


@dataclass(frozen=True)
class Gate:
    op: GatedActivation
    settings: Settings
    skipped: tuple[tuple[str, type, Settings], ...]
    """The children whose work the op does, with their classes and settings."""

    def still_holds(self, module: Any) -> bool:
        """False once the user has changed a setting, swapped the activation, or put a hook on it."""
        for name, kind, settings in self.skipped:
            child = module._modules.get(name)
            if not _is_plain(child, kind) or not settings.hold(child):
                return False
        return self.settings.hold(module)


@dataclass(frozen=True)
class Mlp:
    gate: Gate
    projections: tuple[str, ...]
    """The names of gate, up and down, or of the first two as one and then down."""

    def members(self, base: Any) -> dict[str, Any]:
        op, still_holds, names = self.gate.op, self.gate.still_holds, self.projections
        probed, whole = base.forward, DecodeMlp(op)

        def in_one_call(projections: list[Any], x: Any) -> Any:
            """Decoding waits for the host, to which each of PyTorch's products costs as much as this whole call."""
            if not _is_decode(x) or not all(map(_is_plain, projections)):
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
            is_own = len(inputs) == 2 and _is_plain(projections[0]) and not torch.compiler.is_compiling()
            return op(*inputs, out=inputs[0] if is_own else None)

        def forward(module: Any, *arguments: Any, **options: Any) -> Any:
            if len(arguments) == 1 and not options and base.forward is probed and still_holds(module):
                x, projections = arguments[0], [module._modules[name] for name in names]
                if (result := in_one_call(projections, x)) is not None:
                    return result
                if _needs_no_gradient(projections, x) and (hidden := activate(projections[:-1], x)) is not None:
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


def _needs_no_gradient(projections: list[Any], x: Any) -> bool:
    """It has to be known before they run, or they would run twice. A hook or a wrapper may bring in a gradient."""
    if not torch.is_grad_enabled():
        return ops_take(x)
    weights = [weight for projection in projections for weight in projection.parameters()]
    is_frozen = not any([weight.requires_grad for weight in weights])
    return is_frozen and all([_is_plain(projection) for projection in projections]) and ops_take(x)


@dataclass(frozen=True)
class Experts:
    """transformers' batched and grouped experts call `_apply_gate` between their two products."""

    gate: Gate

    def members(self, base: Any) -> dict[str, Any]:
        op, still_holds, probed = self.gate.op, self.gate.still_holds, base._apply_gate

        def apply_gate(module: Any, gate_up: Any) -> Any:
            is_as_probed = base._apply_gate is probed and still_holds(module)
            new = attempt(op, (gate_up, None, None), ops_take) if is_as_probed else None
            return new[0] if new else base._apply_gate(module, gate_up)

        return {"_apply_gate": apply_gate}
