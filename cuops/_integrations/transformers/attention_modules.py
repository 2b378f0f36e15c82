"""Attention modules. They keep their own forward, which reaches cuops through the config and the rotary function."""

from __future__ import annotations

import functools
import inspect
import re
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from cuops._integrations.transformers import probing
from cuops._integrations.transformers.attention import NAME, attend, eager_of, takes_head_size
from cuops._integrations.transformers.functions import globals_of, names_in, strings_in, with_globals
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.rotary import Rotation, recognise_rotation
from cuops._ops.layer.head_major import HeadMajorAttention

_REGISTERED = {"eager": None, "sdpa": sdpa_attention_forward, NAME: attend}
"""The implementations that cuops stands in for. Each model has its own function for "eager"."""


@dataclass(frozen=True)
class AttentionModule:
    fallback: str | None
    """The implementation that it had."""
    rotations: tuple[tuple[str, Rotation], ...]
    """By the global names under which its forward calls them."""

    def members(self, base: Any) -> dict[str, Any]:
        if not self.rotations:
            return {"_cuops_fallback": self.fallback}
        probed, space = base.forward, inspect.unwrap(base.forward).__globals__
        rotating = with_globals(probed, {name: each.in_place_of(space, name) for name, each in self.rotations})

        @functools.wraps(probed)
        def forward(module: Any, *arguments: Any, **options: Any) -> Any:
            return (rotating if base.forward is probed else base.forward)(module, *arguments, **options)

        return {"forward": forward, "_cuops_fallback": self.fallback}


def _interfaces_of(module: Any) -> list[Any]:
    return [each for each in globals_of(type(module).forward).values() if isinstance(each, AttentionInterface)]


def uses_interface(module: Any) -> bool:
    return bool(_interfaces_of(module))


def looks_like_attention(module: Any) -> bool:
    """A name only decides what is worth a line in the report."""
    inner = (each for each in module.modules() if each is not module)
    return type(module).__name__.endswith("Attention") and not any(map(uses_interface, inner))


def caps_scores(module: Any) -> bool:
    name = "attn_logit_softcapping"
    return getattr(module, name, None) is not None and name in names_in(type(module).forward)


def check_attention(module: Any) -> None:
    """Raises unless the implementation "cuops" computes what the module's present one does."""
    config: Any = getattr(module, "config", None)
    if not uses_interface(module) or not hasattr(config, "_attn_implementation"):
        raise Unsuited("it does not go through transformers' AttentionInterface")
    if (name := config._attn_implementation) not in _REGISTERED:
        raise Unsuited(f"it runs {name}; load the model with 'sdpa' or 'eager'")
    if any(interface.get(name) is not _REGISTERED[name] for interface in _interfaces_of(module)):
        raise Unsuited(f"another function has been registered as {name!r}")
    if getattr(config, "output_attentions", False):
        raise Unsuited("its config asks for the attention weights")
    if options := strings_in(type(module).forward) & {"position_bias", "indices", "block_indices"}:
        raise Unsuited(f"it has the option {min(options)}, which cuops lacks")
    sizes = [getattr(module, each, None) for each in ("qk_head_dim", "v_head_dim")]
    for size in sizes if any(sizes) else [getattr(module, "head_dim", None)]:
        if isinstance(size, int) and not takes_head_size(size):
            raise Unsuited(f"its heads have {size} elements, and not a multiple of 8 up to 512")
    if name == "eager" and not _eager_agrees(module):
        raise Unsuited("its eager attention computes something else")


def _eager_agrees(module: Any) -> bool:
    group = getattr(module, "num_key_value_groups", 1)
    query, (key, value) = normal(2, 2 * group, 5, 8), normal(2, 2, 2, 5, 8)
    has_sinks = "sinks" in names_in(type(module).forward) and torch.is_tensor(getattr(module, "sinks", None))
    sinks = normal(2 * group) if has_sinks else None
    mask = torch.full((5, 5), -1e30, dtype=torch.float32).triu(1).expand(2, 1, 5, 5)
    # cuops applies a softcap that it is handed, and leaves a window to the mask.
    keywords = strings_in(type(module).forward)
    options = {name: value for name, value in (("softcap", 2.0), ("sliding_window", 2)) if name in keywords}
    for scale in (0.3, 30.0):  # large scores show a cap
        arguments = probing.stand_in(module, sinks=sinks), query, key, value, mask
        own = outcome(eager_of(type(module)), *arguments, scaling=scale, dropout=0.0, s_aux=sinks, **options)
        op = HeadMajorAttention(scale=scale, softcap=options.get("softcap"))
        ours = op(query, key, value, None, None, None, sinks)
        if own is None or not agree(own[0].flatten(1), ours.flatten(1), 1e-5 * max(scale, 1)):
            return False
    return True


def recognise_rotations(module: Any) -> tuple[tuple[str, Rotation], ...]:
    forward = type(module).forward
    found = [(name, _rotation_of(each)) for name, each in globals_of(forward).items() if callable(each)]
    rotations = tuple([(name, rotation) for name, rotation in found if rotation])
    if rotations and with_globals(forward, {}) is None:
        raise Unsuited("its forward has a decorator that cannot be copied")
    if not rotations and any(re.search("rotary|rope", name) for name, _ in found):
        raise Unsuited("its rotation is not one of query and key by each token's cosines and sines")
    return rotations


_rotation_of = functools.lru_cache(maxsize=256)(recognise_rotation)
