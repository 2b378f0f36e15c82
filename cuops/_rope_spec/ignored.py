"""Reports the keys that look as if they shaped the rotation but were never read.

Working from what was read, and not from a list of known problems, also catches typos and keys of future models.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from typing import Any

from cuops._rope_spec.keys import Keys
from cuops._rope_spec.rotation import Rotation

# Sparse-attention indexers rotate heads of their own, which a spec does not describe.
_ROPE_KEY = re.compile(r"^(?!index)(.*[\W_])?(m?rope|rotary)|^(global_)?head_dim$", re.IGNORECASE)

_USUAL_REASON = "the model does not read it with this rope type, or the rope parameters overrule it"
_REASONS = {
    "llama_4_scaling_beta": "it scales the queries by their position after the rotation, which is left to the caller",
}


def note_ignored_keys(
    config: Keys, model: Keys, blocks: Iterable[Keys], rotations: Collection[Rotation], *, is_neox: bool
) -> None:
    """Add a note for each idle key of the whole ``config``, its language ``model`` and that model's rope ``blocks``."""
    in_effect = _values_in_effect(model, rotations, is_neox)

    def note(keys: Keys, key: str) -> None:
        # Files often say a thing twice, or in another library's words. That is harmless while it is true.
        if keys.values[key] not in in_effect.get(key, []):
            keys.note_ignored(key, _REASONS.get(key, _USUAL_REASON))

    for block in blocks:
        for key in block.unread():
            note(block, key)

    spellings = {_plain(key): key for key in model.read if not model.gives(key)}
    for key in model.unread():
        if _plain(key) in spellings:
            model.note_ignored(key, f"the key is spelled {spellings[_plain(key)]}")
        elif _ROPE_KEY.search(str(key)):
            note(model, key)

    if config is not model:
        for key in config.unread():
            matters = _ROPE_KEY.search(str(key)) or (key in model.defaults and key in model.read and not model.values)
            if matters and config.values[key] not in [model.values.get(key), *in_effect.get(key, [])]:
                config.note_ignored(key, f"the language model reads only {model.path[:-1]}")


def _plain(key: str) -> str:
    return re.sub(r"[\W_]", "", str(key)).lower()


def _values_in_effect(model: Keys, rotations: Collection[Rotation], is_neox: bool) -> dict[str, list[Any]]:
    """For keys that may go unread, the values that agree with the result."""
    head_sizes = [each.head_size for each in rotations]
    if model.gives("qk_rope_head_dim"):  # Latent attention's head_dim may include the part that does not rotate.
        head_sizes.append(model.get("qk_head_dim"))
    thetas = [each.theta for each in rotations]
    synonyms: dict[tuple[str, ...], list[Any]] = {
        ("rope_theta", "rotary_emb_base", "compress_rope_theta", "rope_local_base_freq"): thetas,
        ("partial_rotary_factor", "rotary_pct"): [each.rotary_dim / each.head_size for each in rotations],
        ("rotary_dim", "qk_rope_head_dim"): [each.rotary_dim for each in rotations],
        ("head_dim", "global_head_dim"): head_sizes,
        ("rope_interleave", "rope_interleaved"): [not is_neox],
        ("mrope_interleaved",): [each.mrope_interleaved for each in rotations],
        ("use_mrope",): [each.mrope_section is not None for each in rotations],
        ("max_position_embeddings",): [model.get("max_position_embeddings")],
        ("rotary", "truncate"): [True],
        ("factor", "mscale"): [1],
        ("mscale_all_dim", "llama_4_scaling_beta"): [0],
    }
    return {key: values for keys, values in synonyms.items() for key in keys}
