"""Finds the modules with a gated activation: MLPs, and the experts of a mixture."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cuops._integrations.transformers import probing
from cuops._integrations.transformers.internals import GATE, tensors_of
from cuops._integrations.transformers.mlps import Experts, Gate, Mlp
from cuops._integrations.transformers.plain_gradients import has_plain_gradient
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.settings import Settings
from cuops._ops.layer.gated_activation import KINDS, GatedActivation

_WIDTH = 16


def recognise_activation(module: Any) -> Mlp | Experts | None:
    projections = [name for name, child in module.named_children() if any(map(tensors_of, child.modules()))]
    others = {name: child for name, child in module.named_children() if name not in projections}
    if hasattr(type(module), GATE) and getattr(module, "has_gate", True):
        return _recognise_experts(module, others)
    holds_tensors = tensors_of(module)
    might_be = len(projections) in (2, 3) and not holds_tensors and probing.takes_one_input(type(module).forward)
    if might_be and (mlp := _recognise_mlp(module, projections, others)):
        return mlp
    # A name only decides what is worth a line in the report.
    looks_like_one = re.search("mlp|feedforward|actdense", type(module).__name__, re.IGNORECASE)
    if looks_like_one and not any(hasattr(type(child), GATE) for child in module.children()):
        raise Unsuited("it is not a gated MLP with SiLU or GELU")
    return None


def _inputs(width: int) -> torch.Tensor:
    """Ordinary rows tell the two GELUs apart, and large ones show a clamp."""
    return normal(2, 4, width) * torch.tensor([1, 2, 30, 1e5], dtype=torch.float32)[:, None]


def _gates(module: Any, method: str, others: dict[str, Any]) -> Iterator[Gate]:
    # The stand-in of a container, such as `nn.Sequential`, is empty, and so would pass for one that does nothing.
    if not any("forward" in vars(child) or list(child.children()) for child in others.values()):
        settings = Settings.of_method(module, method)
        skipped = tuple([(name, type(child), Settings.of_method(child)) for name, child in others.items()])
        limits = [None, *[number for number in probing.numbers_of(module) if number >= 1]]
        for limit, kind in itertools.product(limits, KINDS):
            yield Gate(GatedActivation(kind, limit=limit), settings, skipped)


def _own_code(module: Any, method: str, training: bool, others: dict[str, Any], members: dict[str, Any]) -> Any:
    children = {name: probing.stand_in(child, training=training) for name, child in others.items()}
    return getattr(probing.stand_in(module, training=training, **children, **members), method)


def _own_result(module: Any, method: str, x: torch.Tensor, others: dict[str, Any], **members: Any) -> Any:
    """The module's own result. None if it differs between training and evaluation, as it does with dropout."""
    result = outcome(_own_code(module, method, False, others, members), x)
    is_steady = torch.is_tensor(result) and agree(outcome(_own_code(module, method, True, others, members), x), result)
    return result if is_steady else None


def _with_gradient(gate: Gate, own: Callable[..., Any], x: torch.Tensor) -> Gate:
    return dataclasses.replace(gate, has_plain_gradient=has_plain_gradient(own, x))


def _projection(outputs: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """A random linear map. It is a function, so that a forward which reads a projection's weight fails."""
    weight, bias = normal(_WIDTH, outputs) / 4, normal(outputs)
    return lambda x: x @ weight.to(x.dtype) + bias.to(x.dtype)


def _keeps_16_bits(module: Any, others: dict[str, Any], projections: dict[str, Any]) -> bool:
    """Whether each projection gets the dtype of the input, and the result has it."""

    def keeps(dtype: torch.dtype) -> bool:
        checked = {name: lambda x, f=f: f(x) if x.dtype == dtype else None for name, f in projections.items()}
        result = _own_result(module, "forward", normal(2, 4, _WIDTH).to(dtype), others, **checked)
        return result is not None and result.dtype == dtype

    return keeps(torch.float16) and keeps(torch.bfloat16)


def _recognise_mlp(module: Any, projections: list[str], others: dict[str, Any]) -> Mlp | None:
    x, widths = _inputs(_WIDTH), (_WIDTH,) * 3 if len(projections) == 3 else (2 * _WIDTH, _WIDTH)
    *first, last = stand_ins = [_projection(width) for width in widths]
    results = {
        order: _own_result(module, "forward", x, others, **dict(zip(order, stand_ins, strict=True)))
        for order in itertools.permutations(projections)
    }
    if all(result is None for result in results.values()):
        return None
    for gate in _gates(module, "forward", others):
        ours = last(gate.op(*[project(x) for project in first]))
        for order, result in results.items():
            members = dict(zip(order, stand_ins, strict=True))
            if agree(result, ours) and _keeps_16_bits(module, others, members):
                return Mlp(_with_gradient(gate, _own_code(module, "forward", True, others, members), x), order)
    return None


def _recognise_experts(module: Any, others: dict[str, Any]) -> Experts:
    x = _inputs(2 * _WIDTH)
    result = _own_result(module, GATE, x, others)
    gates = _gates(module, GATE, others)
    if not (gate := next((gate for gate in gates if agree(result, gate.op(x))), None)):
        raise Unsuited("its gate is not SiLU or GELU of one half, times the other")
    return Experts(_with_gradient(gate, _own_code(module, GATE, True, others, {}), x))
