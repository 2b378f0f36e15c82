"""Modules that compute an RMSNorm."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.transformers import probing
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.tensors import ops_take
from cuops._ops.layer.rms_norm import RmsNorm

_WEIGHTLESS_WIDTH = 1536
"""Wide enough to tell a norm of groups from that of a whole row."""


@dataclass(frozen=True)
class Norm:
    op: RmsNorm
    eps_name: str
    weight_name: str | None
    mixes_dtypes: bool
    """Whether a weight of another dtype leaves the result that of the input. Llama's norm promotes it."""

    def members(self, base: Any) -> dict[str, Any]:
        op, eps_name, weight_name, mixes_dtypes = self.op, self.eps_name, self.weight_name, self.mixes_dtypes

        def suits(module: Any, x: Any, weight: Any) -> bool:
            if weight is None:
                return ops_take(x)
            return ops_take(x, weight) and weight.shape == x.shape[-1:] and (mixes_dtypes or weight.dtype == x.dtype)

        def forward(module: Any, *arguments: Any, **options: Any) -> Any:
            weight = weight_name and getattr(module, weight_name)
            if len(arguments) == 1 and not options and getattr(module, eps_name) == op.eps:
                if suits(module, arguments[0], weight):
                    return op(arguments[0], weight)
            return base.forward(module, *arguments, **options)

        return {"forward": forward}


def recognise_norm(module: Any) -> Norm | None:
    weights = dict(module.named_parameters())
    numbers = {name: value for name, value in probing.numbers_of(module).items() if value < 1}
    if next(module.children(), None) is None and next(module.buffers(), None) is None and len(weights) <= 1 and numbers:
        name, weight = next(iter(weights.items()), (None, None))
        if (weight is None or weight.ndim == 1) and probing.takes_one_input(type(module).forward):
            if norm := _probe(module, name, _WEIGHTLESS_WIDTH if weight is None else len(weight), numbers):
                return norm
    if "norm" in type(module).__name__.lower():  # a name only decides what is worth a line in the report
        raise Unsuited("it is no RMSNorm of the last axis with a fixed epsilon")
    return None


def _probe(module: Any, weight_name: str | None, width: int, numbers: dict[str, float]) -> Norm | None:
    weight = normal(width) if weight_name else None

    def own(x: torch.Tensor, training: bool = False) -> Any:
        members = {weight_name: weight} if weight_name else {}
        return outcome(probing.stand_in(module, training=training, **members).forward, x)

    # Small rows show the epsilon, large ones a clamp, and their mean a LayerNorm.
    rows = (normal(6, width) + 0.5) * torch.tensor([1e-8, 1e-4, 1e-2, 1, 1e2, 1e5], dtype=torch.float32)[:, None]
    inputs = [rows, rows.view(2, 3, width), rows.view(1, 2, 3, width)]
    results = [own(x, training=x.ndim == 3) for x in inputs]
    for eps_name, eps in numbers.items():
        for offset in (0.0, 1.0):
            op = RmsNorm(eps=eps, weight_offset=offset)
            if all(agree(result, op(x, weight)) for x, result in zip(inputs, results, strict=True)):
                mixes_dtypes = getattr(own(rows.bfloat16()), "dtype", None) == torch.bfloat16
                if not mixes_dtypes:
                    weight = weight if weight is None else weight.bfloat16()
                    if getattr(own(rows.bfloat16()), "dtype", None) != torch.bfloat16:
                        return None
                return Norm(op, eps_name, weight_name, mixes_dtypes)
    return None
