"""A round: some steps that share one graph, one cache of a fixed size and one table of angles."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.generation import angles
from cuops._integrations.transformers.generation.cache import RoundCache, steps_with_room
from cuops._integrations.transformers.generation.choice import Choice
from cuops._integrations.transformers.generation.fusion import Step
from cuops._integrations.transformers.generation.graph import captured
from cuops._integrations.transformers.probing import Unsuited

_PLAIN = (type(None), bool, int, float, str)


class Round:
    """Checks what `prepare_inputs_for_generation` has given for the first step, from which the others follow.

    Attributes:
        steps: The most steps that the round can have, up to `wanted`.
    """

    def __init__(self, model: Any, modules: dict[str, Any], inputs: dict[str, Any], cache: Any, wanted: int) -> None:
        self._model, self._modules, self._cache, self._options = model, modules.values(), cache, dict(inputs)
        self._embeddings = {name: module for name, module in modules.items() if angles.is_rotary_embedding(module)}
        self._cache_name = next((name for name, value in inputs.items() if value is cache), "")
        if not self._cache_name:  # Phi-3 drops its cache where its rotary frequencies change
            self.steps = 0
            return
        del self._options[self._cache_name]
        tokens, positions, mask = [self._options.pop(n, None) for n in ("input_ids", "position_ids", "attention_mask")]
        if others := [
            name for name, value in self._options.items() if not isinstance(value, _PLAIN) and name != "tokenizer"
        ]:
            raise Unsuited(f"each of its steps is given {others[0]}")
        batch, length = tokens.shape[0], cache.get_seq_length()
        if tokens.shape != (batch, 1) or positions is None or positions.shape not in ((1, 1), (batch, 1)):
            raise Unsuited("its steps do not take one token and one position for each sequence")
        self._positions, self._left_pads = (
            positions.cpu().long()[:, 0].expand(batch),
            _left_pads(mask, batch, length + 1),
        )
        restart = getattr(model.config, "original_max_position_embeddings", None) or 0
        limits = [angles.steps_with_one_table(each, int(self._positions.max())) for each in self._embeddings.values()]
        self.steps = int(min(wanted, steps_with_room(cache), *limits, restart - length if length < restart else wanted))

    @contextlib.contextmanager
    def running(self, choice: Choice, length: int, steps_done: Callable[[], int]) -> Iterator[Callable[[], None]]:
        """Gives a function that queues a step. At the end, the dynamic cache holds the first `steps_done()`."""
        batch, device = len(self._positions), choice.tokens.device
        starts = {"position": self._positions, "row": torch.arange(batch, device="cpu") * self.steps, "text": length}
        cache = RoundCache(self._cache, self.steps, self._left_pads, starts)
        positions, rows = cache.counters["position"][:, None], cache.counters["row"]
        # The graph has their addresses, and a streamer or another thread may replace them.
        weights = [each.detach() for module in self._modules for each in internals.tensors_of(module).values()]
        is_training = any(module.training for module in self._modules)
        model = angles.with_tables(self._model, self._embeddings, positions, rows, self.steps)

        def forward(once: Any) -> torch.Tensor:
            step = Step(batch, cache.mask, once)
            inputs = {"input_ids": step.wrap(choice.tokens[:, None]), "position_ids": step.wrap(positions)}
            own_cache, state = cache.for_step(step), is_training and torch.get_rng_state()
            logits = model(**inputs, **{self._cache_name: own_cache}, **self._options, return_dict=True).logits
            if type(logits) is not Deferred or not all(layer.is_updated for layer in own_cache.layers):
                raise Unsuited("its step does not add to every layer of its cache")
            if is_training and not torch.equal(state, torch.get_rng_state()):
                raise Unsuited("it draws random numbers, since it is in training mode")
            return logits.value.ready()[:, -1]

        def whole_step(once: Any = lambda function: function()) -> None:
            choice.choose(forward(once), cache.counters["text"])
            cache.counters.advance()

        try:
            if device.type == "cuda":
                with captured(device, whole_step) as replay:
                    yield replay
            else:
                forward(lambda function: function())  # what cannot be recorded shows now, as it does in a capture
                yield whole_step
        finally:
            cache.commit(steps_done())
            weights.clear()


def _left_pads(mask: Any, batch: int, length: int) -> torch.Tensor:
    if mask is None:
        return torch.zeros(batch, dtype=torch.int64, device="cpu")
    if not torch.is_tensor(mask) or mask.shape != (batch, length):
        raise Unsuited("its attention_mask is not one entry for each token")
    kept = mask.cpu().bool()
    if (kept[:, :-1] > kept[:, 1:]).any():
        raise Unsuited("its padding is not all on the left")
    return (~kept).sum(1)
