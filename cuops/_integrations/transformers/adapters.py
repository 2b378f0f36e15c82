"""Recognises PEFT's linear layers with a plain LoRA adapter, and runs their large calls as low_rank.py does."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Dropout, Identity, Linear

from cuops._integrations.transformers import internals, probing
from cuops._integrations.transformers.bindings import package_of
from cuops._integrations.transformers.low_rank import adapted_linear
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.records import record_of
from cuops._integrations.transformers.settings import Settings
from cuops._integrations.transformers.tensors import IN_A_MODE, OTHER_ARGUMENTS, products_take, refusal

_LEAST_ELEMENTS = 2**24
"""Of a call's input and result together. A smaller call is bound by the host, and PEFT's code launches less."""
_RANK_MULTIPLE = 8
"""Tensor cores need rows of whole 16 bytes."""


def _layers(module: Any, name: str) -> list[Any]:
    """The base layer, and the adapter's two factors and its dropout. One that is missing is None."""
    tables = module.lora_A, module.lora_B, module.lora_dropout
    return [module.base_layer, *[internals.children_of(table).get(name) for table in tables]]


@dataclass(frozen=True)
class Adapter:
    name: str
    settings: Settings

    def members(self, base: Any) -> dict[str, Any]:
        @functools.wraps(base.forward)
        def forward(module: Any, x: Any, *arguments: Any, **options: Any) -> Any:
            # torch.compile fuses the passes of PEFT's own code.
            if not torch.compiler.is_compiling() and _is_large(module, x) and (record := record_of(module)):
                reason = OTHER_ARGUMENTS if arguments or options else self._change(module) or self._refusal(module, x)
                reason = internals.as_in_the_forward_pass(reason, record.refusals)
                record.count("adapter", reason)
                if reason is None:
                    layer, a, b, dropout = _layers(module, self.name)
                    weights = layer.weight, layer.bias, a.weight, b.weight
                    return adapted_linear(x, dropout(x), *weights, module.scaling[self.name])
            return base.forward(module, x, *arguments, **options)

        return {"forward": forward}

    def standing(self, module: Any) -> dict[str, str | None]:
        return {"adapter": self._change(module)}

    def _change(self, module: Any) -> str | None:
        """Why the module's own code has to run, whatever its input is."""
        # This comes first, since comparing a tensor with the number that it has replaced would wait for the GPU.
        if any(map(torch.is_tensor, module.scaling.values())):
            return "its scaling is a tensor"
        if change := self.settings.change(module):
            return change
        layer, a, b, dropout = _layers(module, self.name)
        is_plain_dropout = internals.is_plain(dropout, Identity) or (
            internals.is_plain(dropout, Dropout) and not dropout.inplace
        )
        if not (internals.are_plain_linears([layer, a, b]) and is_plain_dropout):
            return "one of its layers has a hook, or is not a plain nn.Linear or nn.Dropout"
        if a.bias is not None or b.bias is not None or a.weight.shape[0] % _RANK_MULTIPLE:
            return f"its adapter has a bias, or a rank that is not a multiple of {_RANK_MULTIPLE}"
        frozen = [each for each in (layer.weight, layer.bias) if each is not None]
        if any([each.requires_grad or each.dtype != torch.bfloat16 for each in frozen]):
            return "its base layer is trained, or is not in bfloat16"
        return None if a.weight.dtype == b.weight.dtype == torch.float32 else "its adapter is not in float32"

    def _refusal(self, module: Any, x: Any) -> str | None:
        layer, a, b, _ = _layers(module, self.name)
        if (
            reason := IN_A_MODE
            if internals.is_in_a_mode()
            else refusal(x, layer.weight, layer.bias, a.weight, b.weight)
        ):
            return reason
        device = x.device.type
        is_cast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) != torch.bfloat16
        is_served = x.dtype == torch.bfloat16 and not is_cast and products_take(x)
        return None if is_served else "its input is not in bfloat16, or this GPU has no tensor cores for that"


def _is_large(module: Any, x: Any) -> bool:
    if type(x) is not torch.Tensor or x.is_nested or x.ndim == 0 or torch.jit.is_tracing():
        return False
    inputs, outputs = module.in_features, module.out_features
    return bool(x.shape[-1] == inputs and x.numel() * (inputs + outputs) >= _LEAST_ELEMENTS * inputs)


def recognise_adapter(module: Any) -> Adapter | None:
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    names = [name for name in module.active_adapters if name in module.lora_A]
    is_plain = len(names) == 1 and not module.lora_variant and package_of(kind.forward) == "peft"
    if not (is_plain and _agrees(module, names[0])):
        raise Unsuited("it does not run exactly one plain LoRA adapter, by PEFT's own code")
    # PEFT's code branches on many settings, which differ between releases. So a change in any of them counts.
    return Adapter(names[0], Settings.of_all_data(module))


def _agrees(module: Any, name: str) -> bool:
    layer, a, b = (Linear(8, 8, device="cpu", dtype=torch.float32) for _ in range(3))
    members = {"base_layer": layer, "lora_A": {name: a}, "lora_B": {name: b}, "lora_dropout": {name: torch.sin}}
    x = normal(2, 3, 8)
    expected = layer(x) + b(a(x.sin())) * module.scaling[name]
    stand_ins = [probing.stand_in(module, training=training, **members) for training in (False, True)]
    return type(module.scaling[name]) in (int, float) and all(agree(outcome(s.forward, x), expected) for s in stand_ins)
