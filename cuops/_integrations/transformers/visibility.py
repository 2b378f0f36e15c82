"""Which keys each query of a forward pass sees, in the cheapest of the forms that the kernels take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from cuops._integrations.transformers.mask_rules import UNLIMITED, Rule
from cuops._integrations.transformers.offsets import check_offsets


@dataclass
class Visibility:
    """Either `ranges` alone, or a window in which the last query stands at its sequence's last key."""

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
        if self.lengths is not None or self.left_pads is not None or self.ranges is not None or left < keys:
            return False
        return right == UNLIMITED or (right == 0 and (queries == 1 or queries == keys))


@dataclass
class Pattern:
    """A mask as transformers describes it. Positions count from the first key."""

    rule: Rule
    shape: tuple[int, int, int]
    past: Any
    """The keys before the first query: an int, or without `padding_on_host` perhaps a tensor."""
    padding: Any
    """None, or bool `[B, keys or fewer]`. A key is hidden where it is False, or has no entry."""
    padding_on_host: Any
    """The same in NumPy. None while a graph is being traced or captured, which cannot wait for the GPU."""
    device: torch.device

    def visibility(self, is_static: bool) -> Visibility:
        """`is_static` says that this may be a step of a compiled decode. Each step then has the same arrays."""
        is_known = self.padding is None or self.padding_on_host is not None
        has_runs = self.rule.documents is None and (self.rule.chunks is None or self.shape[1] == 1)
        spans = self._spans(is_static) if is_known and has_runs else None
        return spans or Visibility(self.shape, ranges=self._ranges())

    def _spans(self, is_static: bool) -> Visibility | None:
        """The form that the decode kernel needs. None unless each sequence's keys are one unbroken run."""
        (batch, queries, keys), rule, past, device = self.shape, self.rule, self.past, self.device
        visibility, end = Visibility(self.shape, (rule.left, rule.right)), past + queries
        is_on_device = isinstance(end, torch.Tensor)
        if rule.left == rule.right == UNLIMITED and rule.chunks is None:
            end = keys
        elif rule.right == 0 and (is_on_device or 0 <= end <= keys):  # no query sees the empty slots from `end` on
            if is_on_device or is_static or end < keys:
                visibility.lengths = end.expand(batch) if is_on_device else torch.full((batch,), end, device=device)
        elif is_on_device or end != keys:
            return None

        if self.padding is not None:
            kept = self.padding_on_host[:, :end]
            if kept.shape != (batch, end) or (kept[:, :-1] > kept[:, 1:]).any():
                return None
            if is_static or not kept.all():
                visibility.left_pads = (~self.padding[:, :end]).sum(1)
        if rule.chunks is not None:
            chunk_starts = past - (past - rule.chunks.origins) % rule.chunks.size
            visibility.left_pads = chunk_starts.clamp(min=0 if visibility.left_pads is None else visibility.left_pads)
        return visibility

    def _ranges(self) -> torch.Tensor:
        rule, keys = self.rule, self.shape[2]
        key = torch.arange(keys, device=self.device)[None]
        first, end = _queries_of(rule, key - self.past, key - rule.chunks.origins[:, None] if rule.chunks else None)
        if (documents := rule.documents) is not None:
            first = torch.maximum(first, torch.searchsorted(documents, documents))
            end = torch.minimum(end, torch.searchsorted(documents, documents, right=True))
        if self.padding is not None:
            end = end * torch.nn.functional.pad(self.padding, (0, keys - self.padding.shape[1]))
        return _stacked(first, end)

    def packed(self, query_offsets: torch.Tensor, key_offsets: torch.Tensor) -> Visibility:
        """The rule within each of the sequences that the offsets mark in the rows, taken end to end.

        As in FlashAttention, a sequence's last query stands at its last key, and a padded batch ignores the offsets.
        """
        batch, queries, keys = self.shape
        check_offsets(query_offsets, key_offsets, batch * queries, batch * keys)
        query_offsets, key_offsets = (each.to(self.device, torch.int64) for each in (query_offsets, key_offsets))
        key = torch.arange(batch * keys, device=self.device).view(batch, keys)
        after = torch.searchsorted(key_offsets, key, right=True).clamp(1, key_offsets.shape[0] - 1)
        first_key, end_key = key_offsets[after - 1], key_offsets[after]
        row_start = torch.arange(batch, device=self.device)[:, None] * queries
        first_query, end_query = query_offsets[after - 1] - row_start, query_offsets[after] - row_start
        first, end = _queries_of(self.rule, key - end_key + end_query, key - first_key)
        is_used = (first_key <= key) & (key < end_key)
        ranges = _stacked(torch.maximum(first, first_query), torch.minimum(end, end_query) * is_used)
        if self.padding is not None:
            ranges = torch.where(self.padding.all(), ranges, self._ranges())
        return Visibility(self.shape, ranges=ranges)

    def blind_queries(self) -> torch.Tensor | None:
        """bool `[B or 1, queries, 1, 1]`: those that see no key. None if the host knows that there are none."""
        (_, queries, keys), rule, kept = self.shape, self.rule, self.padding_on_host
        sees_all = rule.left == rule.right == UNLIMITED and rule.chunks is None
        if self.padding is None and (rule.left == UNLIMITED or rule.right == 0 or queries <= keys):
            return None
        if kept is not None:
            own = kept[:, self.past :][:, :queries]
            if kept.any(1).all() if sees_all else own.shape[1] == queries and own.all():
                return None
            if rule.chunks is None and rule.documents is None:
                before, place = np.pad(kept.cumsum(1), ((0, 0), (1, 0))), self.past + np.arange(queries)
                start, stop = np.clip([place - rule.left, place + rule.right + 1], 0, kept.shape[1])
                if (before[:, start] < before[:, stop]).all():  # as with padding on the right
                    return None
        # Each key adds 1 where its range of queries starts, and takes 1 off where it ends.
        end, first = self._ranges()[:, 0].clamp(0, queries).unbind(-1)
        is_seen = (first < end).long()
        steps = is_seen.new_zeros((is_seen.shape[0], queries + 1))
        steps = steps.scatter_add(1, first, is_seen).scatter_add(1, end, -is_seen)
        return (steps.cumsum(1) == 0)[:, :queries, None, None]


def _queries_of(rule: Rule, own_query: torch.Tensor, from_origin: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """Where the queries that see each key start and end, from the query that stands at it."""
    first, end = own_query - rule.right, own_query + (rule.left + 1)
    if rule.chunks is None:
        return first, end
    chunk_start = own_query - from_origin % rule.chunks.size
    return torch.maximum(first, chunk_start), torch.minimum(end, chunk_start + rule.chunks.size)


def _stacked(first: torch.Tensor, end: torch.Tensor) -> torch.Tensor:
    return torch.stack(torch.broadcast_tensors(end, first), -1)[:, None]
