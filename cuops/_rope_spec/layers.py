"""Which layers a model has, and which of them a user means by ``layer=``."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cuops._rope_spec.family import ALL, Family
from cuops._rope_spec.keys import MAX_ENTRIES, Keys, short
from cuops._rope_spec.rules import FULL, INDEXED, LINEAR, SLIDING, WITHOUT_SELF_ATTENTION

_OLD_TYPE_NAMES = {"mamba": LINEAR, "attention": FULL, "deepseek_sparse_attention": INDEXED}


class Kind(NamedTuple):
    """Everything that one layer's rotation depends on. The last three, if not None, overrule the block of its rope."""

    rope: str | None  # None if it does not rotate.
    head_size: int
    theta: float | None = None
    fraction: float | None = None
    rope_type: str | None = None


@dataclass(frozen=True)
class Layers:
    """A model's layers in order or, if the config does not list them (``counted`` is False), one of each type."""

    types: Sequence[str]  # Empty strings where the config does not say and the model does not care.
    kinds: Sequence[Kind]
    counted: bool

    def named(self) -> dict[str | None, set[Kind]]:
        """The kinds that each name stands for. None stands for all that may reach a rotary op."""
        groups: dict[str | None, set[Kind]] = {}
        for layer_type, kind in set(zip(self.types, self.kinds, strict=True)):
            names: list[str | None] = [layer_type] if layer_type else [FULL, SLIDING]
            names += [None] * (layer_type not in WITHOUT_SELF_ATTENTION)
            names += [kind.rope] * (kind.rope not in (None, ALL))  # DeepSeek-V4 names its ropes apart from its layers.
            for name in names:
                groups.setdefault(name, set()).add(kind)
        return {None: set(self.kinds)} | groups

    def select(self, layer: int | str | None) -> set[Kind]:
        groups = self.named()
        names = short(sorted(filter(None, groups)))
        if not isinstance(layer, int):
            if (name := layer and _OLD_TYPE_NAMES.get(layer, layer)) not in groups:
                raise ValueError(f"layer must be an index or one of {names}, got {short(layer)}")
            return groups[name]
        if layer < 0 or (self.counted and layer >= len(self.kinds)):
            bounds = f"from 0 to {len(self.kinds) - 1}" if self.counted else "0 or more"
            raise ValueError(f"layer must be {bounds}, got {layer}")
        if not self.counted and len(self.kinds) > 1:
            raise ValueError(f"config has no layer_types, so layer must be one of {names}, got {layer}")
        return {self.kinds[layer if self.counted else 0]}


def read_layers(keys: Keys, family: Family, wanted: int | str | None) -> Layers:
    types = _layer_types(keys, family, wanted if isinstance(wanted, int) else 0)
    counted = bool(types)
    types = types or (list(family.ropes) if ALL not in family.ropes else [""])

    ropes = [_rope_name(keys, family, each) for each in types]
    if family.rotates is not None:
        ropes = [rope if rotates else None for rope, rotates in zip(ropes, family.rotates(keys, types), strict=False)]
    head_size = _head_size(keys)
    columns = {name: rule(keys, types) for name, rule in family.per_layer.items()}
    if overrides := keys.section("per_layer_config"):  # It replaces the model's own rule.
        columns["head_size"] = list(_head_sizes(overrides, keys, len(types)))

    kinds = []
    for index, rope in enumerate(ropes):
        own = {name: values[index] for name, values in columns.items() if values[index] is not None}
        kinds.append(Kind(**{"rope": None if own.get("theta") == 0 else rope, "head_size": head_size, **own}))
    return Layers(types, kinds, counted)


def _layer_types(keys: Keys, family: Family, wanted: int) -> list[str]:
    """The type of each layer; empty if neither the config nor the family tells how many there are."""
    key = "layers_block_type" if keys.gives("layers_block_type") else "layer_types"
    count = keys.integer("num_hidden_layers", high=MAX_ENTRIES) if keys.has("num_hidden_layers") else 0
    if keys.get(key):
        types = [_OLD_TYPE_NAMES.get(name, name) for name in keys.texts(key)]
    elif family.layers is not None:
        types = list(family.layers[1](keys, count or family.layers[0]))
    elif ALL in family.ropes and count:
        types = [""] * (count + keys.integer("num_nextn_predict_layers", default=0, low=0, high=MAX_ENTRIES))
    else:
        return []
    if len(types) < count:
        source = keys.name(key) if keys.get(key) else "the config's list of layers"
        raise ValueError(f"{source} has {len(types)} entries, but num_hidden_layers is {count}")
    count = count or len(types)
    if family.last_layer is not None:
        types[count - 1] = family.last_layer
    # A list may run on into draft layers, which count only for a caller who asks for one.
    return types if wanted >= count else types[:count]


def _rope_name(keys: Keys, family: Family, layer_type: str) -> str | None:
    if layer_type in WITHOUT_SELF_ATTENTION and layer_type not in family.ropes:
        return None
    name = ALL if ALL in family.ropes else family.layer_ropes.get(layer_type, layer_type)
    if name not in family.ropes:
        known = short(list(family.layer_ropes or family.ropes))
        raise ValueError(f"{keys.name('layer_types')} may hold only {known}, got {short(layer_type)}")
    return name


def _head_size(keys: Keys) -> int:
    if keys.has("head_dim"):
        return keys.size("head_dim")
    size = keys.integer("hidden_size") // keys.integer("num_attention_heads")
    if not 1 <= size <= MAX_ENTRIES:
        names = f"{keys.name('hidden_size')} / {keys.spelling('num_attention_heads')}"
        raise ValueError(f"{names} must be from 1 to {MAX_ENTRIES}, got {size}")
    return size


def _head_sizes(overrides: Keys, model: Keys, count: int) -> Iterator[int | None]:
    if sum(len(each) for each in overrides.values.values() if isinstance(each, Mapping)) > MAX_ENTRIES:
        raise ValueError(f"{overrides.path[:-1]} has over {MAX_ENTRIES} keys in all, which is the limit")
    sizes = {}
    for name in overrides.values:
        if not re.fullmatch("[0-9]{1,9}", str(name)) or int(name) >= count:
            raise ValueError(f"{overrides.name(name)} must name a layer from 0 to {count - 1}")
        layer = overrides.section(name) or overrides.child(name, {})
        layer.spellings = model.spellings
        sizes[int(name)] = layer.size("head_dim") if layer.has("head_dim") else None
        for key in layer.unread():
            is_width = key in ("hidden_size", "num_attention_heads") and not model.has("head_dim")
            if is_width or re.search("rope_|rotary", str(key)):
                layer.note_ignored(key, "only the head size is read per layer")
    return map(sizes.get, range(count))
