"""The tokens so far. The host learns of each a step late, so that the GPU need not wait for it."""

from __future__ import annotations

import sys
from collections import deque
from typing import Any

import torch
import transformers

from cuops._integrations.transformers.generation.choice import Choice

_WITHOUT_EFFECTS = (transformers.StopStringCriteria, transformers.MaxTimeCriteria)
"""The stopping criteria without side effects, which can safely be asked about one token too many."""


class Text:
    """Collects the chosen tokens, streams them, and says when to stop.

    Attributes:
        length: The tokens that the host has read, which are those that count.
        lead: How many steps the GPU may be ahead of that.
    """

    def __init__(self, prompts: torch.Tensor, choice: Choice, criteria: Any, streamer: Any) -> None:
        self._pieces, self.length, self.is_done = [prompts], prompts.shape[1], False
        self._choice, self._streamer, self._unread = choice, streamer, deque[Any]()
        self._reader = torch.cuda.Stream(prompts.device) if prompts.is_cuda else None
        limits = [each.max_length for each in criteria if type(each) is transformers.MaxLengthCriteria]
        self.max_length = min(limits, default=sys.maxsize)
        built_in = transformers.MaxLengthCriteria, transformers.EosTokenCriteria
        self._criteria = [each for each in criteria if type(each) not in built_in]
        self.lead = int(prompts.is_cuda and all(type(each) in _WITHOUT_EFFECTS for each in self._criteria))

    @property
    def ids(self) -> torch.Tensor:
        """`[B, tokens]`, with all that have been queued."""
        if len(self._pieces) > 1:
            self._pieces = [torch.cat(self._pieces, 1)]
        return self._pieces[0]

    def add(self) -> None:
        """Queues the token that has just been chosen, and applies the stopping criteria to it."""
        choice = self._choice
        state = choice.state + 0  # a copy by a kernel holds the next step up less than one by the driver
        self._pieces.append(state[0, :, None])
        if self._criteria:
            for criterion in self._criteria:
                choice.finished |= (criterion(self.ids, None) & 1) != 0  # transformers goes by that bit of an integer
            state[1] = choice.finished
        self._unread.append((state, self._reader and torch.cuda.current_stream(state.device).record_event()))

    def read(self, leave: int = 0) -> None:
        while len(self._unread) > leave and not self.is_done:
            state, written = self._unread.popleft()
            if written:
                written.synchronize()
                with torch.cuda.stream(self._reader):
                    state = state.cpu()
            self.length += 1
            self.is_done = self.length >= self.max_length or all(state[1].tolist())
            if self._streamer is not None:
                self._streamer.put(state[0])
