"""Reads a transformers mask function, which is a tree of closures, back into the few numbers that it was made from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from transformers import masking_utils

UNLIMITED = 2**30


def _code_of(factory: str, *arguments: Any) -> Any:
    """What all the closures from one of transformers' factories share. None if this release has no such factory."""
    return getattr(masking_utils, factory)(*arguments).__code__ if hasattr(masking_utils, factory) else None


_CAUSAL, _EVERYTHING = masking_utils.causal_mask_function.__code__, masking_utils.bidirectional_mask_function.__code__
_AND = _code_of("and_masks")
_WINDOW = _code_of("sliding_window_overlay", 1)
_TWO_SIDED_WINDOW = _code_of("sliding_window_bidirectional_overlay", 1)
_PACKED = _code_of("packed_sequence_mask_function", None)
_BY_POSITION = _code_of("remap_positions_for_packed_sequence", None, None)


@dataclass
class Rule:
    """A query at position p sees the keys from p - left to p + right, within its own document."""

    left: int = UNLIMITED
    right: int = UNLIMITED
    documents: torch.Tensor | None = None
    """`[B, S]`: the number of each token's document, which never decreases along a row."""
    by_position: bool = False
    """Whether distances are those of the position ids. Within a document, they are the same."""


def read_rule(function: Callable[..., Any]) -> Rule | None:
    """None if any part of the function is unknown."""
    rule = Rule()
    if not _narrow(rule, function) or (rule.by_position and rule.documents is None):
        return None
    return rule


def _narrow(rule: Rule, function: Any) -> bool:
    code = getattr(function, "__code__", None)
    if code is None or code is _EVERYTHING:
        return code is not None
    if code is _CAUSAL:
        rule.right = 0
        return True
    if not any(code is known for known in (_AND, _BY_POSITION, _PACKED, _WINDOW, _TWO_SIDED_WINDOW)):
        return False

    held = function.__closure__[0].cell_contents
    if code is _AND:
        return all([_narrow(rule, member) for member in held])
    if code is _BY_POSITION:
        rule.by_position = True
        return _narrow(rule, held)
    if code is _PACKED:
        is_first, rule.documents = rule.documents is None, held
        return is_first
    if not isinstance(held, int) or held < 1:
        return False
    if code is _WINDOW:
        rule.left = min(rule.left, held - 1)
    else:
        rule.left, rule.right = min(rule.left, held), min(rule.right, held)
    return True
