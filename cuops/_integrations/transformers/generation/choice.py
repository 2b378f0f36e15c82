"""Picks each sequence's next token on the device, as transformers' logits processors and its EOS rule would."""

from __future__ import annotations

from typing import Any

import torch
import transformers

from cuops._ops.sampling.sampler import Sampler

_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_BANS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)
_PENALTY = transformers.RepetitionPenaltyLogitsProcessor
_ORDER = (_PENALTY, *_BANS, *_WARPERS)
_SAMPLER = Sampler()


def processors_refusal(processors: Any, prompt_length: int) -> str | None:
    """Why the loop cannot apply these processors. It takes those in `_ORDER`, each once and in that order."""
    rest = iter(_ORDER)
    for each in processors:
        if type(each) not in _ORDER:
            return f"it has a {type(each).__name__}"
        if type(each) not in rest or not _has_usual_settings(each, prompt_length):
            return f"it has a {type(each).__name__} with settings or in a place that cuops lacks"
    return None


def _has_usual_settings(processor: Any, prompt_length: int) -> bool:
    settings = vars(processor)
    if settings.get("min_tokens_to_keep", 1) != 1 or settings.get("filter_value", -torch.inf) != -torch.inf:
        return False
    unpenalised = settings.get("prompt_ignore_length")
    if unpenalised is not None and torch.as_tensor(unpenalised).max() > prompt_length:
        return False
    return bool(1e-30 < settings.get("temperature", 1) < 1e30 and settings.get("top_k", 1) < 2**31)


class Choice:
    """The state of choosing tokens, all of it on the device.

    Attributes:
        state: int64 `[2, B]`: `tokens`, the latest of each sequence, and whether it has `finished`.
    """

    def __init__(self, prompts: Any, vocabulary: int, processors: Any, samples: bool, ends: Any, pad: Any) -> None:
        """`ends` are the EOS tokens. A finished sequence gets `pad`, unless that is None."""
        batch, device = prompts.shape[0], prompts.device
        self.state = torch.zeros((2, batch), dtype=torch.int64, device=device)
        self.tokens, self.finished = self.state[0], self.state[1].view(torch.bool)[::8]  # the lowest byte of each
        self._pad = None if pad is None or batch == 1 else int(pad)
        self._is_end = torch.isin(torch.arange(vocabulary, device=device), torch.cat(ends).to(device)) if ends else None

        warpers = {_WARPERS[type(p)]: getattr(p, _WARPERS[type(p)]) for p in processors if type(p) in _WARPERS}
        self._samples, self._options = samples, warpers if samples else {"temperature": 0.0}
        self._seeds = torch.randint(2**62, (batch,), device=device) if samples else self.state.new_zeros(batch)

        self._bans: dict[int, list[Any]] = {}
        """The tokens that cannot be chosen, by the length from which they can."""
        self._penalty = self._seen = None
        for each in processors:
            if type(each) in _BANS:
                end = each.min_length if type(each) is _BANS[0] else each.prompt_length_to_skip + each.min_new_tokens
                self._bans.setdefault(end, []).append(each.eos_token_id.to(device).flatten())
            elif type(each) is _PENALTY:  # releases differ in whether padding counts, so ask the processor
                self._penalty = each.penalty
                self._seen = each(prompts, torch.ones((batch, vocabulary), device=device)) != 1
        self._banned = torch.zeros(vocabulary, dtype=torch.bool, device=device) if self._bans else None
        self._ban_the_rest()

    def _ban_the_rest(self) -> None:
        if self._banned is not None:
            tokens = [each for ban in self._bans.values() for each in ban]
            vocabulary = torch.arange(len(self._banned), device=self._banned.device)
            self._banned.copy_(torch.isin(vocabulary, torch.cat(tokens))) if tokens else self._banned.zero_()

    def prepare(self, length: int) -> None:
        """Lifts the bans that end at this length of the text. It runs outside the graph."""
        if any(end <= length for end in self._bans):
            self._bans = {end: tokens for end, tokens in self._bans.items() if end > length}
            self._ban_the_rest()

    def choose(self, logits: torch.Tensor, lengths: torch.Tensor) -> None:
        """`logits`, `[B, V]`, may be overwritten. `lengths`, `[B]`, pick the random numbers."""
        if self._seen is not None or logits.dtype == torch.float64:
            logits = logits.float()
        if self._seen is not None:
            logits = torch.where(
                self._seen, torch.where(logits < 0, logits * self._penalty, logits / self._penalty), logits
            )
        if self._bans:
            logits.masked_fill_(self._banned, -torch.inf)
        if not self._samples:  # as for `argmax`, NaN counts as the largest, and no logit is an error
            logits.nan_to_num_(torch.finfo(logits.dtype).max)
        _SAMPLER(logits, self._seeds, lengths, **self._options, out=self.tokens)
        if self._seen is not None:
            self._seen.scatter_(1, self.tokens[:, None], True)
        ended = None if self._is_end is None else self._is_end[self.tokens]
        if self._pad is not None:
            self.tokens.masked_fill_(self.finished, self._pad)
        if ended is not None:
            self.finished |= ended
