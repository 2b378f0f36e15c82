"""Goes through a model, finds out what each module computes, and only then replaces those that cuops can serve."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from cuops._integrations.transformers import classes
from cuops._integrations.transformers.activations import recognise_activation
from cuops._integrations.transformers.attention import NAME
from cuops._integrations.transformers.attention_modules import (
    AttentionModule,
    caps_scores,
    check_attention,
    looks_like_attention,
    recognise_rotations,
    uses_interface,
)
from cuops._integrations.transformers.configs import configs_of, restore_configs, switch_configs
from cuops._integrations.transformers.functions import asks_for_implementation
from cuops._integrations.transformers.norms import recognise_norm
from cuops._integrations.transformers.probing import Unsuited, probing
from cuops._integrations.transformers.report import Report
from cuops._integrations.transformers.tensors import products_take

_T = TypeVar("_T")


def apply(model: Any) -> Report:
    restore(model)
    survey = _Survey(model)
    if survey.configs:
        switch_configs(model, survey.configs)
    for module, part in survey.parts:
        classes.replace(module, part)
    return survey.report


def restore(model: Any) -> None:
    for module in model.modules():
        classes.put_back(module)
    restore_configs(model)


class _Survey:
    """Changes nothing."""

    def __init__(self, model: Any) -> None:
        self.report = Report()
        self.parts: list[tuple[Any, classes.Part]] = []
        self.configs: set[int] = set()
        """The `id` of each config whose attention becomes cuops'."""
        modules = list(model.modules())
        attentions = [module for module in modules if uses_interface(module) or looks_like_attention(module)]
        with probing():
            self._add_attention(attentions, modules)
            for module in modules:
                for kind, recognise in (("norm", recognise_norm), ("activation", recognise_activation)):
                    if module not in attentions and (part := self._attempt(kind, module, recognise)):
                        self.parts.append((module, part))
        self._add_notes(model)

    def _leave(self, kind: str, module: Any, reason: str) -> None:
        self.report._left[kind, type(module).__name__, reason] += 1

    def _attempt(self, kind: str, module: Any, recognise: Callable[[Any], _T]) -> _T | None:
        """Counts the outcome."""
        try:
            found = recognise(module)
            if found and not classes.runs_class_forward(module):
                raise Unsuited("its forward has been replaced on the instance")
        except Unsuited as reason:
            self._leave(kind, module, str(reason))
            return None
        self.report.replaced[kind] += bool(found)
        return found

    def _add_attention(self, attentions: list[Any], modules: list[Any]) -> None:
        """A config is switched for all of its modules, or for none."""
        reasons: dict[Any, str] = {}
        obstacles: dict[int, str] = {}
        for module in attentions:
            try:
                check_attention(module)
            except Unsuited as why:
                reasons[module] = str(why)
                if uses_interface(module):
                    obstacles[id(getattr(module, "config", None))] = (
                        f"it shares its config with {type(module).__name__}"
                    )
        for module in modules:
            for config in configs_of(module).values():
                if config._attn_implementation != NAME and asks_for_implementation(type(module)):
                    obstacles[id(config)] = f"{type(module).__name__} has code of its own for eager or SDPA attention"

        for module in attentions:
            fallback = None
            if reason := reasons.get(module) or obstacles.get(id(module.config)):
                self._leave("attention", module, reason)
            else:
                self.report.replaced["attention"] += 1
                if module.config._attn_implementation != NAME:
                    fallback = module.config._attn_implementation
                    self.configs.add(id(module.config))
            rotations = self._attempt("rotary", module, recognise_rotations) or ()
            if fallback or rotations:
                self.parts.append((module, AttentionModule(fallback, rotations)))

    def _add_notes(self, model: Any) -> None:
        for module, part in self.parts:
            if getattr(part, "fallback", None) == "sdpa" and caps_scores(module):
                self.report._notes.append("The scores are now capped as in eager attention. SDPA left the softcap out.")
                break
        weight = next((each for each in model.parameters() if each.is_floating_point()), None)
        if weight is None or not self.parts:
            return
        if weight.is_cpu:
            self.report._notes.append(
                "On the CPU the ops run in NumPy, which is slower than PyTorch: move it to a GPU."
            )
        elif weight.dtype == torch.float64 or (weight.is_cuda and not products_take(weight)):
            self.report._notes.append(f"In {weight.dtype} on this GPU, the model's own attention runs: use 16 bits.")
