"""The cache of a round: the keys and values of transformers' dynamic cache, in arrays with room for some more.

The dynamic cache holds views of those arrays. So between two rounds, and after the last, it is what it would have been.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from cuops._integrations.transformers.generation.fusion import Step
from cuops._integrations.transformers.mask_rules import UNLIMITED, read_rule
from cuops._integrations.transformers.masks import Contents, as_lazy_mask
from cuops._integrations.transformers.probing import Unsuited
from cuops._integrations.transformers.visibility import Pattern, Visibility

_SPARE_BYTES, _SPARE_SHARE, _FEWEST_STEPS = 24 * 2**20, 0.45, 16
"""The room of a round: so many bytes, and this share of what the cache holds."""


def cache_refusal(cache: Any) -> str | None:
    if cache is None:
        return "it has no cache of keys and values"
    if type(cache) is not DynamicCache or cache.offloading:
        return f"its cache is {'offloaded' if type(cache) is DynamicCache else 'a ' + type(cache).__name__}"
    for layer in cache.layers:
        if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or getattr(layer, "record_past", False):
            return f"its cache has a {type(layer).__name__}"
    return None


def _window_of(layer: Any) -> int:
    return int(layer.sliding_window) if layer.is_sliding else UNLIMITED


def steps_with_room(cache: Any) -> int:
    """The steps that a round has room for. The cache grows by a share of its size, so all copies take linear time."""
    if reason := cache_refusal(cache):
        raise Unsuited(reason)
    arrays = [array for layer in cache.layers for array in (layer.keys, layer.values)]
    if not arrays or not all(torch.is_tensor(each) and each.ndim == 4 for each in arrays):
        raise Unsuited("some of its layers keep no keys and values")
    spare = _SPARE_BYTES + _SPARE_SHARE * sum(array.nbytes for array in arrays)
    return max(int(spare // sum(array.nbytes // array.shape[2] for array in arrays)), _FEWEST_STEPS)


def compact(cache: Any) -> None:
    """Replaces the cache's views of larger arrays with copies, since the caller may keep it or save it."""
    for layer in cache.layers:
        layer.keys = layer.keys.clone(memory_format=torch.contiguous_format)
        layer.values = layer.values.clone(memory_format=torch.contiguous_format)


class Counters:
    """Numbers for each sequence that go up by 1 in every step. They share one array, and so one kernel."""

    def __init__(self, starts: dict[Any, Any], batch: int, device: torch.device) -> None:
        self._all = torch.stack([torch.as_tensor(each, device="cpu").expand(batch) for each in starts.values()]).to(
            device
        )
        self._rows = dict(zip(starts, self._all, strict=True))

    def __getitem__(self, name: Any) -> torch.Tensor:
        return self._rows[name]

    def advance(self) -> None:
        self._all.add_(1)


@dataclass
class _Span:
    """Where the keys lie, in all layers of one window."""

    window: int
    held: int
    """The number of keys at the start of the round."""
    capacity: int
    left_pads: torch.Tensor | None
    has_mask: bool = False


class _UnknownMask(torch.Tensor):  # type: ignore[misc]
    """A mask that cuops cannot express. It raises only when it is used, since some models make masks that are not."""

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> Any:
        raise Unsuited("its mask is neither causal nor a sliding window")


class RoundCache:
    """Moves a dynamic cache into arrays with room for `steps` more tokens, and serves the recorded step from them.

    Args:
        left_pads: `[B]` on the host.
        starts: The first values of the round's counters. The cache adds counters of its own.
    """

    def __init__(self, cache: Any, steps: int, left_pads: torch.Tensor, starts: dict[Any, Any]) -> None:
        self._layers, self.length, device = cache.layers, cache.get_seq_length(), cache.layers[0].keys.device
        if any(layer.keys.shape[2] != min(self.length, _window_of(layer) - 1) for layer in self._layers):
            raise Unsuited("the layers of its cache differ in length")
        self._spans, starts = dict[int, _Span](), {**starts, "cached": self.length}
        for window in dict.fromkeys(map(_window_of, self._layers)):
            held = min(self.length, window - 1)
            # A mask function is not told its layer, only the number of keys. So no two spans have the same.
            capacity = held + steps
            while any(span.capacity == capacity for span in self._spans.values()):
                capacity += 1
            pads = (left_pads - (self.length - held)).clamp(min=0)
            self._spans[window] = _Span(window, held, capacity, pads.to(device) if pads.any() else None)
            starts["keys", window] = held + 1
            starts["slot", window] = torch.arange(len(left_pads), device="cpu") * capacity + held
        self.counters = Counters(starts, len(left_pads), device)
        self._arrays = [self._move(layer) for layer in self._layers]

    def _move(self, layer: Any) -> list[torch.Tensor]:
        """Moves a layer's keys and values to arrays `[B, capacity, H, D]`, one at a time to keep the peak low."""
        arrays, span = [], self._spans[_window_of(layer)]
        for name in ("keys", "values"):
            batch, heads, _, size = (old := getattr(layer, name)).shape
            arrays.append(old.new_zeros((batch, span.capacity, heads, size)))
            setattr(layer, name, arrays[-1].transpose(1, 2)[:, :, : span.held].copy_(old))
        return arrays

    def commit(self, steps: int) -> None:
        """Hands what the first steps have written to the dynamic cache."""
        for layer, arrays in zip(self._layers, self._arrays, strict=True):
            span = self._spans[_window_of(layer)]
            end = span.held + steps
            layer.keys, layer.values = [each[:, max(end - span.window + 1, 0) : end].transpose(1, 2) for each in arrays]
            if layer.is_sliding:
                layer.cumulative_length = self.length + steps

    def for_step(self, step: Step) -> Any:
        """What the model gets as its cache."""
        spans = [self._spans[_window_of(layer)] for layer in self._layers]
        return Cache(layers=[_Layer(step, self, *each) for each in zip(spans, self._arrays, strict=True)])

    def mask(self, *, kv_length: int, mask_function: Any, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
        """Takes the keywords of a function in `AttentionMaskInterface`."""
        rule = None if options.get("use_vmap") else read_rule(mask_function)
        span = next((span for span in self._spans.values() if span.capacity == kv_length), None)
        if span is None or rule is None or rule.chunks is not None or rule.documents is not None:
            return torch.empty(0).as_subclass(_UnknownMask)
        lengths = self.counters["keys", span.window]
        span.has_mask, device, shape = True, lengths.device, (len(lengths), 1, kv_length)
        seen = Visibility(shape, (min(rule.left, span.window - 1), 0), lengths, span.left_pads)
        contents = Contents(Pattern(rule, shape, 0, None, None, device), seen, dtype, device)
        return as_lazy_mask(torch.empty((), dtype=dtype, device=device), contents)


class _Layer(DynamicLayer):  # type: ignore[misc]
    """To the model it is a layer of a static cache, whose length is on the device."""

    is_compileable = True

    def __init__(self, step: Step, cache: RoundCache, span: _Span, arrays: list[torch.Tensor]) -> None:
        super().__init__()
        self._step, self._cache, self._span, self._arrays = step, cache, span, arrays
        self.keys, self.values = [array.transpose(1, 2) for array in arrays]
        self.is_initialized, self.is_sliding, self.is_updated = True, span.window != UNLIMITED, False

    def update(self, key: Any, value: Any, *arguments: Any, **options: Any) -> tuple[torch.Tensor, torch.Tensor]:
        if not self._span.has_mask:
            raise Unsuited("its mask is neither causal nor a sliding window, or not one of transformers'")
        if self.is_updated or key.shape[2] != 1:
            raise Unsuited("it adds more than one token to a layer's cache in a step")
        self.is_updated = True
        keys, values = self._arrays
        self._step.append(
            key, value, keys.flatten(0, 1), values.flatten(0, 1), self._cache.counters["slot", self._span.window]
        )
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self._step.wrap(self._cache.counters["cached"][0])

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self._span.capacity, self._cache.length - self._span.held
