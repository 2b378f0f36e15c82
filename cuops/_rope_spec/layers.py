"""Which layers a model has, and which of them a user means by ``layer=``."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cuops._rope_spec.families import ALL, FULL, LINEAR, SLIDING, Family, Pattern
from cuops._rope_spec.keys import Keys

# Far above any model. They keep a mistyped size from filling the memory.
MAX_LAYERS = MAX_HEAD_SIZE = 1 << 16

_OLD_TYPE_NAMES = {"mamba": LINEAR, "attention": FULL, "deepseek_sparse_attention": "indexed_attention"}


@dataclass(frozen=True)
class Layer:
    type: str | None  # None where the config does not say and the model does not care.
    rope: str | None  # The name of its rope; None if it does not rotate.
    head_size: int


@dataclass(frozen=True)
class Layers:
    """A model's layers in order or, if the config does not list them (``counted`` is False), one of each kind."""

    layers: Sequence[Layer]
    counted: bool

    def select(self, layer: int | str | None) -> Sequence[Layer]:
        """The layers that ``layer`` stands for."""
        if layer is None:
            # Linear attention and Mamba layers never reach a rotary op, so they leave no doubt about what is meant.
            return [each for each in self.layers if each.type != LINEAR] or self.layers
        if isinstance(layer, str):
            return self._named(layer)
        if layer < 0 or (self.counted and layer >= len(self.layers)):
            bounds = f"from 0 to {len(self.layers) - 1}" if self.counted else "0 or more"
            raise ValueError(f"layer must be {bounds}, got {layer}")
        if not self.counted and len(self.layers) > 1:
            raise ValueError(f"config has no layer_types, so layer must be one of {self.names()}, got {layer}")
        return [self.layers[layer if self.counted else 0]]

    def names(self) -> list[str]:
        return sorted({each.type for each in self.layers if each.type}) or [FULL, SLIDING]

    def _named(self, name: str) -> Sequence[Layer]:
        layer_type = _OLD_TYPE_NAMES.get(name, name)
        if layer_type in self.names():
            return [each for each in self.layers if each.type in (layer_type, None)]
        # DeepSeek-V4 names its ropes apart from its layer types.
        if name != ALL and (found := [each for each in self.layers if each.rope == name]):
            return found
        raise ValueError(f"layer must be an index or one of {self.names()}, got {name!r}")


def read_layers(keys: Keys, family: Family) -> Layers:
    types: Sequence[str | None] = _layer_types(keys, family.pattern)
    counted = bool(types)
    if not types and family.layer_ropes:
        types = list(family.layer_ropes)
    elif not types:
        counted = keys.has("num_hidden_layers")
        types = [None] * keys.integer("num_hidden_layers", default=1, high=MAX_LAYERS)

    rotates = _rotating(keys, family, len(types))
    head_sizes = _head_sizes(keys, family, types)
    layers = [
        Layer(layer_type, _rope_name(keys, family, layer_type) if rotating else None, head_size)
        for layer_type, rotating, head_size in zip(types, rotates, head_sizes, strict=True)
    ]
    return Layers(layers, counted)


def _layer_types(keys: Keys, pattern: Pattern | None) -> list[str]:
    """The type of each layer; empty if neither the config nor the family tells."""
    key = "layers_block_type" if keys.gives("layers_block_type") else "layer_types"
    if keys.get(key):
        types = [_OLD_TYPE_NAMES.get(name, name) for name in keys.texts(key)]
        types = types[: _layer_count(keys, key, len(types))]
    elif pattern is not None:
        types = _follow_pattern(keys, pattern)
    else:
        return []
    if pattern is not None and pattern.last is not None:
        types[-1] = pattern.last
    return types


def _follow_pattern(keys: Keys, pattern: Pattern) -> list[str]:
    if pattern.codes_key is not None and keys.get(pattern.codes_key):
        codes = keys.numbers(pattern.codes_key)
        if not set(codes) <= set(pattern.codes):
            raise keys.invalid(pattern.codes_key, f"a list of the numbers {list(pattern.codes)}")
        types = [pattern.codes[code] for code in codes[: _layer_count(keys, pattern.codes_key, len(codes))]]
    else:
        count = keys.integer("num_hidden_layers", default=pattern.layers, high=MAX_LAYERS)
        period = keys.integer(pattern.period_key, default=pattern.period) if pattern.period_key else pattern.period
        types = [pattern.usual if number % period else pattern.rare for number in range(1, count + 1)]
        types[: len(pattern.first)] = pattern.first[:count]
    if pattern.all_rare_if_null is not None and keys.values.get(pattern.all_rare_if_null, "absent") is None:
        return [pattern.rare] * len(types)
    return types


def _layer_count(keys: Keys, list_key: str, entries: int) -> int:
    # A list may run on into the layers of multi-token prediction, which are not counted.
    count = keys.integer("num_hidden_layers", default=entries, high=MAX_LAYERS)
    if entries < count:
        raise ValueError(f"{keys.name(list_key)} has {entries} entries, but num_hidden_layers is {count}")
    return count


def _rotating(keys: Keys, family: Family, count: int) -> list[bool]:
    if family.rotates_if is not None:
        return [family.rotates_if(keys)] * count
    if not family.reads_no_rope_layers:
        return [True] * count
    period = keys.integer("no_rope_layer_interval", default=4)
    if not keys.get("no_rope_layers"):
        return [number % period != 0 for number in range(1, count + 1)]
    flags = keys.numbers("no_rope_layers")  # Despite the name, 1 marks a layer that does rotate.
    if len(flags) < count:
        raise ValueError(f"{keys.name('no_rope_layers')} has {len(flags)} entries, but there are {count} layers")
    return [flag != 0 for flag in flags[:count]]


def _rope_name(keys: Keys, family: Family, layer_type: str | None) -> str | None:
    if layer_type == LINEAR:
        return None
    if family.layer_ropes is None:
        return ALL
    if layer_type is None or layer_type not in family.layer_ropes:
        raise ValueError(f"{keys.name('layer_types')} may hold only {list(family.layer_ropes)}, got {layer_type!r}")
    return family.layer_ropes[layer_type]


def _head_sizes(keys: Keys, family: Family, types: Sequence[str | None]) -> list[int]:
    sizes = [_common_head_size(keys, family)] * len(types)
    overrides = keys.section("per_layer_config")
    if overrides is None:
        for index, layer_type in enumerate(types):
            if key := family.head_keys_by_layer_type.get(layer_type or ""):
                sizes[index] = keys.integer(key, high=MAX_HEAD_SIZE)
        return sizes

    for name in overrides.values:
        if not str(name).isdecimal() or int(name) >= len(types):
            raise ValueError(f"{overrides.name(name)} must name a layer from 0 to {len(types) - 1}")
        layer = overrides.section(name) or overrides.child(name, {})
        sizes[int(name)] = layer.integer("head_dim", default=sizes[int(name)], high=MAX_HEAD_SIZE)
        for key in layer.unread():
            if re.search(r"rope_|rotary", key) or key in family.width_keys:
                layer.note_ignored(key, "only head_dim is read per layer")
    return sizes


def _common_head_size(keys: Keys, family: Family) -> int:
    if family.head_key is not None and keys.has(family.head_key):
        return keys.integer(family.head_key, high=MAX_HEAD_SIZE)
    # Every config class answers to the usual names too, and they win over GPT-J's own.
    hidden_key, heads_key = (
        usual if keys.gives(usual) else own
        for usual, own in zip(("hidden_size", "num_attention_heads"), family.width_keys, strict=True)
    )
    size = keys.integer(hidden_key) // keys.integer(heads_key)
    if not 1 <= size <= MAX_HEAD_SIZE:
        raise ValueError(f"{keys.name(hidden_key)} / {heads_key} must be from 1 to {MAX_HEAD_SIZE}, got {size}")
    return size
