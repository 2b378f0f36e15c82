"""The tokens so far. The host learns of each a step late, so that the GPU need not wait for it."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

import torch
import transformers

from cuops._integrations.transformers.generation.choice import Choice

_WITHOUT_EFFECTS = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)
"""The stopping criteria that may as well be asked about a token after the last."""


class Text:
    """
    Attributes:
        ids: `[B, tokens]`, with all that have been queued.
        length: The tokens that the host has read, which are those that count.
        lead: How many steps the GPU may be ahead of that.
    """

    def __init__(self, prompts: torch.Tensor, choice: Choice, criteria: Any, streamer: Any) -> None:
        self.ids, self.length, self.is_done = prompts, prompts.shape[1], False
        self._choice, self._streamer, self._unread = choice, streamer, deque[Any]()
        limits = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
        self.max_length = min(limits, default=sys.maxsize)
        built_in = transformers.MaxLengthCriteria, transformers.EosTokenCriteria
        self._criteria = [each for each in criteria if type(each) not in built_in]
        self.lead = int(prompts.is_cuda and all(type(each) in _WITHOUT_EFFECTS for each in self._criteria))

    def add(self) -> None:
        """The token that has just been chosen."""
        choice = self._choice
        self.ids = torch.cat([self.ids, choice.tokens[:, None]], 1)
        for criterion in self._criteria:
            choice.finished |= criterion(self.ids, None)
        state = choice.state.to("cpu", non_blocking=True, copy=True)
        self._unread.append(
            (state, torch.cuda.current_stream(self.ids.device).record_event() if self.ids.is_cuda else None)
        )

    def read(self, leave: int = 0) -> None:
        while len(self._unread) > leave and not self.is_done:
            state, copied = self._unread.popleft()
            if copied:
                copied.synchronize()
            self.length += 1
            self.is_done = self.length >= self.max_length or bool(state[1].all())
            if self._streamer is not None:
                self._streamer.put(state[0].clone())  # which leaves the pinned memory free
