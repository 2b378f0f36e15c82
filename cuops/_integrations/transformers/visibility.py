"""Which keys each query of a forward pass sees, in the cheapest of the forms that the kernels take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from transformers.utils.import_utils import is_tracing

from cuops._integrations.transformers.mask_rules import UNLIMITED, Rule


@dataclass
class Visibility:
    """With `ranges`, nothing else counts. Otherwise the last query stands at its sequence's last key."""

    shape: tuple[int, int, int]
    """Sequences, queries and keys."""
    window: tuple[int, int] = (UNLIMITED, UNLIMITED)
    lengths: torch.Tensor | None = None
    """`[B]`: where the keys end, in a static cache."""
    left_pads: torch.Tensor | None = None
    """`[B]`: where they start."""
    ranges: torch.Tensor | None = None
    """`[B or 1, 1, keys, 2]`: a key is seen by the queries from its second column up to its first."""

    def dense(self, device: torch.device) -> torch.Tensor:
        """bool `[B, 1, queries, keys]`."""
        batch, queries, keys = self.shape
        query, key = torch.arange(queries, device=device)[:, None], torch.arange(keys, device=device)
        if self.ranges is not None:
            seen = (self.ranges[:, :, None, :, 1] <= query) & (query < self.ranges[:, :, None, :, 0])
        else:
            end = keys if self.lengths is None else self.lengths[:, None, None, None]
            start = 0 if self.left_pads is None else self.left_pads[:, None, None, None]
            position, (left, right) = query + (end - queries), self.window
            seen = (position - left <= key) & (key <= position + right) & ((start <= key) & (key < end))
        return seen.expand(batch, 1, queries, keys)

    def is_plain(self) -> bool:
        """Whether `is_causal` says all that there is to say, to a function that aligns queries with the first keys."""
        (_, queries, keys), (left, right) = self.shape, self.window
        if self.lengths is not None or self.left_pads is not None or self.ranges is not None or left < keys + queries:
            return False
        return right == UNLIMITED or (right == 0 and (queries == 1 or queries == keys))


def visibility_of(
    rule: Rule, shape: tuple[int, int, int], past: Any, padding: Any, device: torch.device, is_static: bool
) -> Visibility:
    """Made once for all layers. With padding it waits for the GPU, unless a graph is being traced or captured.

    Args:
        past: The keys before the first query: an int, or a tensor.
        padding: None, or bool `[B, keys or fewer]`. A key is hidden where it is False, or has no entry.
        is_static: Whether this may be a step of a compiled decode. Then each step has the same arrays, needed or not.
    """
    if rule.documents is None and (padding is None or not is_tracing(padding)):
        past = past if padding is None else int(past)
        if (visibility := _as_spans(rule, shape, past, padding, device, is_static)) is not None:
            return visibility
    return Visibility(shape, ranges=_ranges(rule, shape, past, padding, device))


def _as_spans(
    rule: Rule, shape: tuple[int, int, int], past: Any, padding: Any, device: torch.device, is_static: bool
) -> Visibility | None:
    """If each sequence's keys are one run, which is what the decode kernel needs."""
    batch, queries, keys = shape
    visibility, end = Visibility(shape, (rule.left, rule.right)), past + queries
    is_on_device = isinstance(end, torch.Tensor)
    if rule.left == rule.right == UNLIMITED:
        end = keys
    elif rule.right == 0 and (is_on_device or 0 <= end <= keys):  # no query sees the empty slots from `end` on
        if is_on_device or is_static or end < keys:
            visibility.lengths = end.expand(batch) if is_on_device else torch.full((batch,), end, device=device)
    elif is_on_device or end != keys:
        return None

    if padding is not None:
        padding = padding[:, :end]
        kept = padding.cpu().numpy()
        if kept.shape != (batch, end) or (kept[:, :-1] > kept[:, 1:]).any():
            return None
        if is_static or not kept.all():
            visibility.left_pads = (~padding).sum(1)
    return visibility


def _ranges(rule: Rule, shape: tuple[int, int, int], past: Any, padding: Any, device: torch.device) -> torch.Tensor:
    keys = shape[2]
    own_query = torch.arange(keys, device=device)[None] - past
    first, end = own_query - rule.right, own_query + (rule.left + 1)
    if (documents := rule.documents) is not None:
        first = torch.maximum(first, torch.searchsorted(documents, documents))
        end = torch.minimum(end, torch.searchsorted(documents, documents, right=True))
    if padding is not None:
        end = end * torch.nn.functional.pad(padding, (0, keys - padding.shape[1]))
    return torch.stack(torch.broadcast_tensors(end, first), -1)[:, None]
