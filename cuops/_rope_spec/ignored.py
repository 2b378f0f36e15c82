"""Reports the keys that look as if they shaped the rotation but were never read.

Working from what was read, and not from a list of known problems, also catches typos and keys of future models.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from cuops._rope_spec.family import Family
from cuops._rope_spec.keys import Keys
from cuops._rope_spec.rotation import Rotation

# Sparse-attention indexers rotate heads of their own, which a spec does not describe.
_ROPE_KEY = re.compile(r"(?!index)((global_)?head_dim$|.*(?<![a-z0-9])(m?rope|rotary))")

# In a model whose code is not known, much more may affect positions, unless it is about another part of the model.
_OTHER_PART = re.compile(r"index|linear|mamba|qk_(?!head|nope)|(.*_)?v_head|(original_)?max_position_embeddings?$")
_POSITION_WORD = re.compile(
    r"(?<![a-z0-9])(theta|nope|ntk|yarn|logn|position|pos_|xpos|interleave|kv_channels|head_(dim|size)|(d|dim)_head|d_kv|"
    r"size_per_head|hybrid|(window|layer)_pattern|(attn|attention)_(every|layer|type|idx|interval))|alibi"
)
_OTHER_MEDIUM = re.compile(r"vis|image|video|audio|speech|vit|encoder|quant")

_REASONS = {
    "llama_4_scaling_beta": "it scales the queries by their position after the rotation, which is left to the caller",
    "use_logn_attn": "it scales the queries by their position after the rotation, which is left to the caller",
}
_KNOWN = "the model does not read it with this rope type, or the rope parameters overrule it"
_NOT_KNOWN = "RopeSpec does not understand it here, and it may affect positions; check the model's code"


def note_ignored_keys(
    config: Keys, model: Keys, family: Family, blocks: Iterable[Keys], rotations: Collection[Rotation], *, is_neox: bool
) -> None:
    """Add a note for each unused key of ``config``, its language ``model`` and that model's rope ``blocks``."""
    in_effect = _values_in_effect(model, rotations, is_neox)
    reason = _KNOWN if family.all_keys_known else _NOT_KNOWN

    def is_suspect(keys: Keys, key: str) -> bool:
        return bool(_ROPE_KEY.match(_lower(key))) if family.all_keys_known else _may_matter(key, keys.values[key])

    def note(keys: Keys, key: str) -> None:
        # Files often say a thing twice, or in another library's words. That is harmless while it is true.
        if key not in family.idle and keys.values[key] not in in_effect.get(key, []):
            keys.note_ignored(key, _REASONS.get(key, reason))

    for block in blocks:
        for key in block.unread():
            note(block, key)

    spellings = {_plain(key): key for key in model.read if key and not model.gives(key)}
    for key in model.unread():
        if _plain(key) in spellings:
            model.note_ignored(key, f"the key is spelled {spellings[_plain(key)]}")
        elif is_suspect(model, key):
            note(model, key)

    if config is not model:
        for key in config.unread():
            matters = is_suspect(config, key) or (key in model.defaults and key in model.read and not model.values)
            if matters and config.values[key] not in [model.values.get(key), *in_effect.get(key, [])]:
                config.note_ignored(key, f"RopeSpec reads only {model.path[:-1]}")


def _may_matter(key: str, value: object = None) -> bool:
    """Whether a key may affect positions in an unknown model. An object may if one of its own keys may."""
    name = _lower(key)
    if _ROPE_KEY.match(name) or (_POSITION_WORD.search(name) and not _OTHER_PART.match(name)):
        return True
    return isinstance(value, Mapping) and not _OTHER_MEDIUM.search(name) and any(map(_may_matter, value))


def _lower(key: str) -> str:
    return f"{key!s:.80}".lower()


def _plain(key: str) -> str:
    return re.sub(r"[\W_]+", "", _lower(key))


def _values_in_effect(model: Keys, rotations: Collection[Rotation], is_neox: bool) -> dict[str, list[Any]]:
    """For keys that may go unread, the values that agree with the result."""
    head_sizes = [each.head_size for each in rotations]
    if model.gives("qk_rope_head_dim"):  # Latent attention's head_dim may include the part that does not rotate.
        head_sizes.append(model.get("qk_head_dim"))
    thetas = [each.theta for each in rotations]
    synonyms: dict[tuple[str, ...], list[Any]] = {
        ("rope_theta", "rotary_emb_base", "compress_rope_theta", "rope_local_base_freq", "swa_rope_theta"): thetas,
        ("partial_rotary_factor", "rotary_pct"): [each.rotary_dim / each.head_size for each in rotations],
        ("rotary_dim", "qk_rope_head_dim"): [each.rotary_dim for each in rotations],
        ("head_dim", "global_head_dim", "kv_channels", "attention_head_dim", "head_size"): head_sizes,
        ("rope_interleave", "rope_interleaved"): [not is_neox],
        ("mrope_interleaved", "interleaved"): [each.mrope_interleaved for each in rotations],
        ("use_mrope",): [each.mrope_section is not None for each in rotations],
        ("max_position_embeddings",): [model.get("max_position_embeddings")],
        ("position_embedding_type",): ["rope", "rotary"],
        ("rotary", "truncate", "use_rope"): [True],
        ("beta_fast",): [32],
        ("factor", "mscale", "beta_slow"): [1],
        ("mscale_all_dim", "llama_4_scaling_beta", "alibi", "use_logn_attn", "use_dynamic_ntk", "rotary_value"): [0],
    }
    return {key: values for keys, values in synonyms.items() for key in keys}
