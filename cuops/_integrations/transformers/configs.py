"""A model's attention implementation is in its config, which other models may share. So a patched one gets a copy."""

from __future__ import annotations

import copy
from collections.abc import Collection
from typing import Any

from transformers import PreTrainedConfig

from cuops._integrations.transformers.attention import NAME

_ORIGINALS = "_cuops_configs"
"""On each module that holds configs: those that it held before, by their attribute."""


def configs_of(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}


def switch_configs(model: Any, chosen: Collection[int]) -> None:
    """Copies all configs of the model, and has those whose `id` is chosen name cuops."""
    copies: dict[int, Any] = {}  # so that a sub-config stays the very object that its modules hold
    for module in model.modules():
        if originals := configs_of(module):
            vars(module).update(copy.deepcopy(originals, copies) | {_ORIGINALS: originals})
            copies.pop(id(originals))
    for key in chosen:
        copies[key]._attn_implementation_internal = NAME  # the public setter would change sub-configs too


def restore_configs(model: Any) -> None:
    """The originals come back, unless the copies have been edited, as by `resize_token_embeddings`."""
    holders = [(module, vars(module).pop(_ORIGINALS)) for module in model.modules() if _ORIGINALS in vars(module)]
    pairs = [(getattr(module, name), original) for module, held in holders for name, original in held.items()]
    for current, original in pairs:
        if current._attn_implementation == NAME:
            current._attn_implementation_internal = original._attn_implementation
    if all(vars(current) == vars(original) for current, original in pairs):
        for module, originals in holders:
            vars(module).update(originals)
