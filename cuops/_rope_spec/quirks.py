"""The entries of the table in ``families`` that need a function of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cuops._rope_spec.keys import Keys
from cuops._rope_spec.rules import FULL, HYBRID, LINEAR, MLP, SLIDING, at_indices, cycle, every


def all_but_every_fourth(keys: Keys, types: Sequence[str]) -> list[bool]:
    return [each == FULL for each in every(4, "", FULL, "no_rope_layer_interval")(keys, len(types))]


def all_but_every_fourth_from_the_end(keys: Keys, types: Sequence[str]) -> list[bool]:
    return [distance % 4 != 0 for distance in reversed(range(len(types)))]


def _dense_layers(keys: Keys) -> int:
    return keys.integer("first_k_dense_replace", default=0, low=0)


def cohere2_moe_types(keys: Keys, count: int) -> list[str]:
    dense = min(_dense_layers(keys), count)
    first = every(1, FULL, SLIDING, "prefix_dense_sliding_window_pattern")(keys, dense)
    return [*first, *every(4, FULL, SLIDING, "sliding_window_pattern")(keys, count - dense)]


def cohere2_moe_rotates(keys: Keys, types: Sequence[str]) -> list[bool]:
    """The sliding layers do, and the dense ones unless they have a pattern of their own."""
    dense: Any = range(_dense_layers(keys))
    if keys.has("mlp_layer_types"):
        dense = {index for index, each in enumerate(keys.texts("mlp_layer_types")) if each == "dense"}
    forced = dense if keys.integer("prefix_dense_sliding_window_pattern", default=1) == 1 else ()
    return [(each == SLIDING and keys.has("sliding_window")) or i in forced for i, each in enumerate(types)]


def molmo2_rope_types(keys: Keys, types: Sequence[str]) -> list[str | None]:
    return [each or None for each in at_indices("rope_scaling_layers", "", "default", default="")(keys, len(types))]


def recurrent_gemma_types(keys: Keys, count: int) -> Sequence[str]:
    blocks = keys.texts("block_types") or ["attention"]
    return cycle(*(LINEAR if each == "recurrent" else SLIDING for each in blocks))(keys, count)


def nemotron_nas_types(keys: Keys, count: int) -> list[str]:
    attentions = [block.section("attention") for block in keys.sections("block_configs")] or [None] * count
    return [MLP if each and (each.get("no_op") or each.get("replace_with_linear")) else FULL for each in attentions]


def is_not_plain_rope(keys: Keys) -> bool:
    return keys.values.get("position_embedding_type") not in (None, "rope")


def internlm_block(keys: Keys) -> dict[str, Any] | None:
    if keys.gives("rope_scaling") or (rotary := keys.section("rotary")) is None:
        return None
    if rotary.text("type") not in ("origin", "dynamic"):
        raise rotary.invalid("type", "'origin' or 'dynamic'")
    dynamic = {"rope_type": "dynamic", "factor": rotary.number("scaling_factor", default=1)}
    return {"rope_theta": rotary.number("base")} | (dynamic if rotary.text("type") == "dynamic" else {})


def muse_types(keys: Keys, count: int) -> Sequence[str]:
    return every(4, FULL, SLIDING, first=True)(keys, count)[::-1]


def olmo_hybrid_types(keys: Keys, count: int) -> Sequence[str]:
    return every(min(count, 4), FULL, LINEAR)(keys, count)


def zamba_head_size(keys: Keys) -> int:
    return 2 * keys.integer("hidden_size") // keys.integer("num_attention_heads")


def zamba2_types(keys: Keys, count: int) -> list[str]:
    return [HYBRID if index in (*range(6, 43, 6), 47, 51) else LINEAR for index in range(count)]


def dots3_sliding_head_size(keys: Keys) -> int:
    return keys.integer("swa_head_dim", default=256) - keys.integer("swa_qk_nope_head_dim", default=192)


def mimo_fraction(block: Keys) -> float:
    return 0.334 if block.get("rope_type") in (None, "default") else 1.0


def may_be_chatglm2_32k(keys: Keys) -> bool:
    return keys.values.get("rope_ratio") == 16


def qwen_block(keys: Keys) -> dict[str, Any] | None:
    return {"rope_type": "dynamic_ntk"} if keys.flag("use_dynamic_ntk", default=True) else None
