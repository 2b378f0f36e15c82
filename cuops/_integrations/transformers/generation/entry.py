"""The methods by which `generate` reaches its loops. It has checked and prepared all of a call's options by then."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationMixin
from transformers.cache_utils import Cache
from transformers.generation.utils import GenerateDecoderOnlyOutput

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.bindings import is_stock
from cuops._integrations.transformers.generation.cache import cache_refusal
from cuops._integrations.transformers.generation.choice import processors_refusal
from cuops._integrations.transformers.generation.loop import Loop
from cuops._integrations.transformers.generation.vetting import vet
from cuops._integrations.transformers.probing import Unsuited
from cuops._integrations.transformers.records import record_of
from cuops._integrations.transformers.tensors import IN_A_MODE, has_ops
from cuops._runtime.faults import check_faults

_OUTPUTS = ("output_scores", "output_logits", "output_attentions", "output_hidden_states")


@dataclass(frozen=True)
class Generator:
    """A model that has `generate`."""

    def members(self, base: Any) -> dict[str, Any]:
        loops = {name: _counted(base, name, reason) for name, reason in internals.OTHER_LOOPS.items()}
        return {**loops, internals.SAMPLE: _sample(base)}

    def standing(self, module: Any) -> dict[str, str | None]:
        return {}


def _counted(base: Any, name: str, reason: str) -> Any:
    @functools.wraps(getattr(base, name))
    def loop(model: Any, /, *arguments: Any, **options: Any) -> Any:
        if record := record_of(model):
            record.count("generate", reason)
        return getattr(base, name)(model, *arguments, **options)

    return loop


def _sample(base: Any) -> Any:
    @functools.wraps(getattr(base, internals.SAMPLE))
    def sample(model: Any, input_ids: Any, *arguments: Any, **options: Any) -> Any:
        own, record = getattr(base, internals.SAMPLE), record_of(model)
        if record and not torch.compiler.is_compiling():
            try:
                if arguments or own is not getattr(GenerationMixin, internals.SAMPLE) or not is_stock(own):
                    raise Unsuited("it has a loop of its own")
                run = _in_cuops(model, input_ids, **options)
            except Unsuited as reason:
                record.count("generate", str(reason))
            else:
                return run()
        return own(model, input_ids, *arguments, **options)

    return sample


def _call_refusal(model: Any, input_ids: Any, config: Any) -> str | None:
    if config.return_dict_in_generate and (asked := [name for name in _OUTPUTS if getattr(config, name)]):
        return f"it has the option {asked[0]}"
    if config.is_assistant or not config.use_cache:
        return "it drafts for another model" if config.is_assistant else "it has use_cache=False"
    if type(input_ids) is not torch.Tensor or input_ids.ndim != 2 or not len(input_ids):
        return "its input_ids are not a plain tensor of one or more sequences"
    if input_ids.device != model.device or not has_ops(input_ids):
        return "its input_ids are not on the model's device, or cuops has no kernels for that"
    if torch.is_autocast_enabled(input_ids.device.type) or torch.is_grad_enabled():
        return "autocast or autograd is on"
    return IN_A_MODE if internals.is_in_a_mode() or internals.is_transformed() else None


def _in_cuops(
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **options: Any,
) -> Any:
    """Returns what runs the call, or raises with the reason why cuops does not."""
    config, cache_name = generation_config, next((name for name in options if isinstance(options[name], Cache)), "")
    if synced_gpus:
        raise Unsuited("it keeps in step with other GPUs")
    refusal = _call_refusal(model, input_ids, config) or processors_refusal(logits_processor, input_ids.shape[1])
    if reason := refusal or cache_refusal(options.get(cache_name)):
        raise Unsuited(reason)
    modules = dict(model.named_modules())
    vet(model, list(modules.values()))

    def run() -> Any:
        loop = Loop(model, modules, cache_name, options)
        try:
            sequences = loop.run(input_ids, config, logits_processor, stopping_criteria, streamer)
        finally:
            if record := record_of(model):
                record.count("generate", loop.reason)
        if config.do_sample:  # transformers' loop raises too, if a logit is NaN
            check_faults()
        if config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences, **{cache_name: options[cache_name]})
        return sequences

    return run
