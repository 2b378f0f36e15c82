"""Takes a config through every step, to the rotation of one layer."""

from __future__ import annotations

from dataclasses import replace

from cuops._rope_spec.blocks import read_blocks
from cuops._rope_spec.family import ALL, Family
from cuops._rope_spec.ignored import note_ignored_keys
from cuops._rope_spec.keys import Keys, short
from cuops._rope_spec.layers import Kind, read_layers
from cuops._rope_spec.lookup import find_family
from cuops._rope_spec.rotation import Rotation, read_rotation
from cuops._rope_spec.rules import WITHOUT_SELF_ATTENTION

# Each kind of layer costs time and memory by the size of its head.
_MAX_KINDS, _MAX_HEAD_SIZES = 1 << 10, 1 << 18


def resolve(config: Keys, layer: int | str | None, is_neox: bool | None) -> tuple[Rotation, Family]:
    """Return the rotation of ``layer``, and the model's family with the caller's pairing."""
    model, family = find_family(config, pairing_given=is_neox is not None)
    family = family if is_neox is None else replace(family, is_neox=bool(is_neox))
    layers = read_layers(model, family, layer)
    kinds = list(dict.fromkeys(layers.kinds))
    used = {kind.rope for kind in kinds}
    blocks, container = read_blocks(config, model, family, used)

    # Every rope is read, even one that was not asked for. Only then is an unread key known to have no effect.
    kinds += [kinds[0]._replace(rope=name) for name in blocks if name not in used]
    if len(kinds) > _MAX_KINDS or sum(kind.head_size for kind in kinds) > _MAX_HEAD_SIZES:
        raise ValueError(
            f"per_layer_config and the rope keys make {len(kinds)} kinds of layer; the limit is {_MAX_KINDS}, "
            f"with head sizes that sum to {_MAX_HEAD_SIZES}"
        )
    rotations = {kind: read_rotation(blocks[kind.rope], family, kind) for kind in kinds if kind.rope in blocks}
    distinct: dict[Rotation, Rotation] = {}  # Hashing a rotation is slow, so each is done once.
    for kind in kinds:
        rotation = rotations.get(kind) or Rotation(kind.head_size)
        rotations[kind] = distinct.setdefault(rotation, rotation)

    def are_alike(group: set[Kind]) -> bool:
        return len({id(rotations[kind]) for kind in group}) == 1

    chosen = layers.select(layer)
    if not are_alike(chosen):
        names = sorted(name for name, group in layers.named().items() if name and are_alike(group))
        advice = ["an index"] * layers.counted + [f"one of {short(names)}"] * bool(names)
        these = "this model's layers" if layer is None else f"the {short(layer)} layers"
        start = "pass layer=," if layer is None else "as layer=, pass"
        raise ValueError(f"{these} rotate differently: {start} {' or '.join(advice)}")

    types = set(layers.types) - set(WITHOUT_SELF_ATTENTION)
    if not family.all_keys_known and ALL in family.ropes and len(types) > 1:
        model.notes.append(f"{model.name('layer_types')} has {short(sorted(types))}, which are assumed to rotate alike")
    rope_keys = [container, *(block.keys for block in blocks.values())]
    turning = [each for each in distinct if each.rotary_dim]
    note_ignored_keys(config, model, family, rope_keys, turning, is_neox=bool(family.is_neox))
    return rotations[chosen.pop()], family
