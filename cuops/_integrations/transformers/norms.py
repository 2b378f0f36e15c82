"""Modules that compute an RMSNorm."""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.transformers import probing
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.records import record_of
from cuops._integrations.transformers.settings import Settings
from cuops._integrations.transformers.tensors import MIXED_DTYPES, OTHER_ARGUMENTS, attempt, refusal
from cuops._ops.layer.rms_norm import RmsNorm

_WEIGHTLESS_WIDTH = 1536
"""Wide enough to tell a norm of groups from that of a whole row."""


@dataclass(frozen=True)
class Norm:
    op: RmsNorm
    settings: Settings
    weight_name: str | None
    mixes_dtypes: bool
    """Whether a weight of another dtype leaves the result that of the input. Llama's norm promotes it."""

    def members(self, base: Any) -> dict[str, Any]:
        op, weight_name, mixes_dtypes, change = self.op, self.weight_name, self.mixes_dtypes, self.settings.change

        def normalise(module: Any, x: Any) -> Any:
            weight = getattr(module, weight_name) if weight_name else None
            if not (mixes_dtypes or weight is None or weight.dtype == x.dtype):
                return MIXED_DTYPES
            return attempt(op, (x, weight, None, None), refusal)

        @functools.wraps(base.forward)
        def forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if record := record_of(module):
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
        raise Unsuited("it is no RMSNorm of the last axis with a fixed epsilon")
    return None


def _probe(module: Any) -> Norm | None:
    shapes = {name: tensor.shape for name, tensor in probing.tensors_of(module).items()}
    epsilons = [number for number in probing.numbers_of(module) if number < 1]
    weight_name, shape = next(iter(shapes.items()), (None, (_WEIGHTLESS_WIDTH,)))
    if len(shapes) > 1 or len(shape) != 1 or not epsilons or not probing.takes_one_input(type(module).forward):
        return None
    weight = normal(*shape) if weight_name else None

    def own(x: torch.Tensor, weight_dtype: torch.dtype = torch.float32, training: bool = False) -> Any:
        members = {} if weight_name is None or weight is None else {weight_name: weight.to(weight_dtype)}
        return outcome(probing.stand_in(module, training=training, **members).forward, x)

    def stays_16_bits(weight_dtype: torch.dtype) -> bool:
        return bool(getattr(own(rows.bfloat16(), weight_dtype), "dtype", None) == torch.bfloat16)

    # Small rows show the epsilon, large ones a clamp, and their mean a LayerNorm.
    rows = (normal(6, *shape) + 0.5) * torch.tensor([1e-8, 1e-4, 1e-2, 1, 1e2, 1e5], dtype=torch.float32)[:, None]
    inputs = [rows, rows.unflatten(0, (2, 3)), rows.unflatten(0, (1, 2, 3))]
    results = [own(x, training=x.ndim == 3) for x in inputs]
    for eps, offset in itertools.product(epsilons, (0.0, 1.0)):
        op = RmsNorm(eps=eps, weight_offset=offset)
        if all(map(agree, results, [op(x, weight) for x in inputs])) and stays_16_bits(torch.bfloat16):
            return Norm(op, Settings.of_method(module), weight_name, stays_16_bits(torch.float32))
    return None
