"""Modules that compute an RMSNorm."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.torch import autograd
from cuops._integrations.transformers import formulas, internals, probing
from cuops._integrations.transformers.plain_gradients import OTHER_GRADIENT, has_plain_gradient
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.records import eager_record_of
from cuops._integrations.transformers.settings import Settings
from cuops._integrations.transformers.tensors import MIXED_DTYPES, OTHER_ARGUMENTS, attempt, refusal, widens
from cuops._ops.layer.rms_norm import RmsNorm, RmsNormWithCopy

_WEIGHTLESS_WIDTH = 1536
"""Wide enough to tell a norm of groups from that of a whole row."""


@dataclass(frozen=True)
class Norm:
    op: RmsNorm
    settings: Settings
    weight_name: str | None
    mixed_dtype: torch.dtype | None
    """The result's dtype for a bfloat16 input and a float32 weight. Gemma gives bfloat16, and Llama float32."""
    has_plain_gradient: bool

    def members(self, base: Any) -> dict[str, Any]:
        op, weight_name, mixed_dtype, change = self.op, self.weight_name, self.mixed_dtype, self.settings.change
        copying = RmsNormWithCopy(eps=op.eps, weight_offset=op.weight_offset)

        def run_recorded(op: Any, values: tuple[Any, ...], formula: autograd.Formula | None) -> Any:
            return autograd.run(copying, values, formula)

        def normalise(module: Any, x: Any) -> Any:
            if not self.has_plain_gradient and torch.is_grad_enabled():
                return OTHER_GRADIENT
            weight = getattr(module, weight_name) if weight_name else None
            if not (weight is None or weight.dtype == x.dtype or mixed_dtype == torch.bfloat16):
                if not (mixed_dtype == torch.float32 and widens(x, weight)):
                    return MIXED_DTYPES
                x = x.float()
            values = x, weight, None, None, None
            return attempt(op, values, refusal, formulas.rms_norm, run_recorded)

        @functools.wraps(base.forward)
        def forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if record := eager_record_of(module):
                is_as_probed = len(arguments) == 1 and not options and isinstance(arguments[0], torch.Tensor)
                new = (change(module) or normalise(module, arguments[0])) if is_as_probed else OTHER_ARGUMENTS
                if not isinstance(new, str):
                    record.count("norm")
                    return new[0]
                record.count("norm", new)
            return base.forward(module, *arguments, **options)

        return {"forward": forward}

    def standing(self, module: Any) -> dict[str, str | None]:
        return {"norm": self.settings.change(module)}


def recognise_norm(module: Any) -> Norm | None:
    if next(module.children(), None) is None and (norm := _probe(module)):
        return norm
    if "norm" in type(module).__name__.lower():  # a name only decides what is worth a line in the report
        raise Unsuited("it is not an RMSNorm of the last axis with a fixed epsilon")
    return None


def _probe(module: Any) -> Norm | None:
    shapes = {name: tensor.shape for name, tensor in internals.tensors_of(module).items()}
    epsilons = [number for number in probing.numbers_of(module) if number < 1]
    weight_name, shape = next(iter(shapes.items()), (None, (_WEIGHTLESS_WIDTH,)))
    if len(shapes) > 1 or len(shape) != 1 or not epsilons or not probing.takes_one_input(type(module).forward):
        return None
    weight = normal(*shape) if weight_name else None

    def own(x: torch.Tensor, weight: Any = weight, training: bool = True) -> Any:
        members = {} if weight_name is None else {weight_name: weight}
        return outcome(probing.stand_in(module, training=training, **members).forward, x)

    def dtype_with(weight_dtype: torch.dtype) -> Any:
        result = own(rows.bfloat16(), None if weight is None else weight.to(weight_dtype), training=False)
        return getattr(result, "dtype", None)

    # Small rows show the epsilon, large ones a clamp, and their mean a LayerNorm.
    rows = (normal(6, *shape) + 0.5) * torch.tensor([1e-8, 1e-4, 1e-2, 1, 1e2, 1e5], dtype=torch.float32)[:, None]
    inputs = [rows, rows.unflatten(0, (2, 3)), rows.unflatten(0, (1, 2, 3))]
    results = [own(x, training=x.ndim == 3) for x in inputs]
    for eps, offset in itertools.product(epsilons, (0.0, 1.0)):
        op = RmsNorm(eps=eps, weight_offset=offset)
        if all(map(agree, results, [op(x, weight) for x in inputs])) and dtype_with(torch.bfloat16) == torch.bfloat16:
            is_plain = has_plain_gradient(own, rows, weight)
            return Norm(op, Settings.of_method(module), weight_name, dtype_with(torch.float32), is_plain)
    return None
