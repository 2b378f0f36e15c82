"""The loop of greedy decoding and sampling."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
import transformers

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.generation.cache import compact
from cuops._integrations.transformers.generation.choice import Choice
from cuops._integrations.transformers.generation.rounds import Round
from cuops._integrations.transformers.generation.text import Text
from cuops._integrations.transformers.probing import Unsuited

_FEWEST_STEPS = 4
"""Fewer steps than this do not repay the time of a capture."""


class Loop:
    """Between rounds, the cache and the options are as transformers' loop has them. So any step can fall back.

    Attributes:
        reason: Why steps have fallen back, or None.
    """

    def __init__(self, model: Any, modules: dict[str, Any], cache_name: str, options: dict[str, Any]) -> None:
        self._model, self._modules, self._cache_name, self._options = model, modules, cache_name, options
        self._has_had_a_round = False
        self.reason: str | None = None

    def run(self, prompts: torch.Tensor, config: Any, processors: Any, criteria: Any, streamer: Any) -> torch.Tensor:
        model, options = self._model, self._options
        outputs = internals.prefill(model, prompts, config, options)
        ends = [each.eos_token_id.flatten() for each in criteria if type(each) is transformers.EosTokenCriteria]
        pad = internals.pad_token_of(config) if any(hasattr(each, "eos_token_id") for each in criteria) else None
        self._choice = Choice(prompts, outputs.logits.shape[-1], processors, config.do_sample, ends, pad)
        self._text = text = Text(prompts, self._choice, criteria, streamer)
        self._finish_step(outputs)
        del outputs
        with contextlib.nullcontext() if text.is_done else internals.decoding(model):
            while not text.is_done:
                inputs = model.prepare_inputs_for_generation(text.ids, next_sequence_length=1, **options)
                if self.reason or not self._run_round(inputs):
                    self._finish_step(model(**inputs, return_dict=True))
        if self._has_had_a_round:
            compact(options[self._cache_name])
        if streamer is not None:
            streamer.end()
        return text.ids[:, : text.length].contiguous()

    def _finish_step(self, outputs: Any) -> None:
        """Picks and reads the token of a step that ran without a graph."""
        choice, text = self._choice, self._text
        internals.advance_options(self._model, outputs, self._options, 1)
        choice.prepare(text.length)
        choice.choose(outputs.logits[:, -1].to(choice.tokens.device), torch.full_like(choice.tokens, text.length))
        text.add()
        text.read()

    def _run_round(self, inputs: dict[str, Any]) -> bool:
        """Runs a round if it can, and says whether it did."""
        choice, text, start = self._choice, self._text, self._text.length
        if text.max_length - start < _FEWEST_STEPS:
            return False
        with contextlib.ExitStack() as stack:
            try:
                cache = self._options[self._cache_name]
                round_ = Round(self._model, self._modules, inputs, cache, text.max_length - start)
                if round_.steps < _FEWEST_STEPS:
                    return False
                step = stack.enter_context(round_.running(choice, start, lambda: text.length - start))
            except Exception as error:  # a model's code may do anything, such as wait for the GPU
                self.reason = str(error) if isinstance(error, Unsuited) else _failure(error)
                return False
            for length in range(start, start + round_.steps):
                choice.prepare(length)
                step()
                text.add()
                text.read(text.lead)
                if text.is_done:
                    break
            text.read()
        internals.advance_options(self._model, {}, self._options, text.length - start)
        self._has_had_a_round = True
        return True


def _failure(error: Exception) -> str:
    if isinstance(error, torch.OutOfMemoryError):  # its text is another each time
        return "there was no memory for a captured step"
    first_line = str(error).partition("\n")[0]
    return f"capturing its step raised {type(error).__name__}: {first_line}"
