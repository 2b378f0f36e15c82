"""What differs from model to model, as data. The facts are those of transformers 5.27.

To add a model, add a row to ``FAMILIES``: the tests compare every row with the model's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cuops._rope_spec.keys import Keys

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
LINEAR = "linear_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
ALL = "all"  # The name of the only rope of a model that has just one.


@dataclass(frozen=True)
class Rope:
    """One set of rope parameters, and what fills the gaps in its block of the config."""

    theta: float | None = 1e4  # None if the config must give it.
    theta_is_guess: bool = False
    theta_keys: tuple[str, ...] = ("rope_theta",)  # Top-level keys that stand in for the block's rope_theta.
    theta_keys_win: bool = False  # Whether those, or else `theta`, overrule the block.
    defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Pattern:
    """The layer types of a config without ``layer_types``: every ``period``-th is ``rare``, the rest ``usual``."""

    layers: int  # The default of num_hidden_layers.
    usual: str
    rare: str
    period: int
    period_key: str | None = None
    first: tuple[str, ...] = ()  # Leading layers that break the pattern.
    last: str | None = None  # The type of the last layer, even against layer_types.
    codes_key: str | None = None  # An older list, of a number per layer, that replaces the pattern...
    codes: Mapping[float, str] = field(default_factory=dict)  # ...and what its numbers mean.
    all_rare_if_null: str | None = None  # A key without whose value there is no usual layer.


@dataclass(frozen=True)
class Family:
    """How one ``model_type`` rotates. The defaults describe Llama."""

    defaults: Mapping[str, Any]  # The config class's values for absent top-level keys.
    nullable: tuple[str, ...] = ()  # Keys whose default an explicit null switches off.

    # The head, and the part of it that rotates.
    head_key: str | None = "head_dim"  # Without it or its value: hidden size over head count.
    width_keys: tuple[str, str] = ("hidden_size", "num_attention_heads")
    head_keys_by_layer_type: Mapping[str, str] = field(default_factory=dict)
    latent: bool = False  # The head is the rotary slice of latent attention, whose softmax YaRN rescales.
    fraction: float | None = None  # The default partial_rotary_factor; None if the model rotates whole heads.
    fraction_keys: tuple[str, ...] = ("partial_rotary_factor",)
    rotary_dim_key: str | None = None  # Gives the rotated part in elements, where no fraction is given.
    rotates_tail: bool = False

    # The pairs.
    is_neox: bool = True
    interleave_key: str | None = None  # A flag that can say otherwise.
    mrope_section: tuple[int, int, int] | None = None  # The default, for a model that has mrope.
    mrope_interleaved: bool = False
    mrope_from_config: bool = False  # Whether the config alone decides both.

    # The parameters.
    ropes: Mapping[str, Rope] = field(default_factory=lambda: {ALL: Rope()})
    flat_ropes: Mapping[str, Rope] | None = None  # Replaces several ropes if the config has a single block...
    scaled_rope: str | None = None  # ...which belongs to this one. Without flat_ropes, rope_scaling updates it.
    has_block: bool = True  # Whether the model reads rope_parameters or rope_scaling at all.
    type_aliases: Mapping[str, str] = field(default_factory=dict)

    # The layers.
    pattern: Pattern | None = None
    layer_ropes: Mapping[str, str | None] | None = None  # Layer type to rope, or to None for no rotation.
    reads_no_rope_layers: bool = False
    rotates_if: Callable[[Keys], bool] | None = None


def _family(hidden: int, heads: int, positions: int, theta: float = 1e4, /, **facts: Any) -> Family:
    """A row, from the defaults of hidden_size, num_attention_heads, max_position_embeddings and rope_theta."""
    defaults = {"hidden_size": hidden, "num_attention_heads": heads, "max_position_embeddings": positions}
    defaults |= facts.pop("defaults", {})
    if "head_dim" in facts:
        defaults["head_dim"] = facts.pop("head_dim")
    return Family(defaults, **{"ropes": {ALL: Rope(theta)}, **facts})


def _latent(positions: int, nope: int, /, **facts: Any) -> Family:
    """A row for multi-head latent attention, from the defaults of max_position_embeddings and qk_nope_head_dim."""
    defaults = {"max_position_embeddings": positions, "qk_rope_head_dim": 64, "qk_nope_head_dim": nope}
    defaults |= facts.pop("defaults", {})
    return Family(defaults, head_key="qk_rope_head_dim", latent=True, is_neox=False, **facts)


def _yarn(factor: float, original: int, **more: Any) -> dict[str, Any]:
    """Defaults for a model that uses YaRN when its config has no block."""
    block = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **more}
    return {"rope_parameters": block}


_Facts = dict[str, Any]
_NULL_HEAD = ("head_dim",)
_MISTRAL_YARN: _Facts = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MROPE_TYPE = {"mrope": "default"}
_QWEN2_VL: _Facts = {"head_key": None, "mrope_section": (16, 24, 24), "type_aliases": _MROPE_TYPE}
_QWEN3_VL: _Facts = {"mrope_section": (24, 20, 20), "mrope_interleaved": True}
_QWEN3_5: _Facts = {"mrope_section": (11, 11, 10), "mrope_interleaved": True}
_BY_LAYER_TYPE: _Facts = {"layer_ropes": {SLIDING: SLIDING, FULL: FULL}}
_GEMMA3: _Facts = {
    "head_dim": 256,
    "ropes": {SLIDING: Rope(theta_keys=("rope_local_base_freq",)), FULL: Rope(1e6)},
    "scaled_rope": FULL,
    **_BY_LAYER_TYPE,
}


def _qwen_hybrid(layers: int) -> _Facts:
    return {"head_dim": 256, "fraction": 0.25, "pattern": Pattern(layers, LINEAR, FULL, 4, "full_attention_interval")}


# fmt: off
FAMILIES: Mapping[str, Family] = {
    "llama": _family(4096, 32, 2048),
    "llama4_text": _family(
        5120, 40, 131072, 5e5, head_dim=128, nullable=_NULL_HEAD, is_neox=False, reads_no_rope_layers=True,
        pattern=Pattern(
            48, CHUNKED, FULL, 4, "no_rope_layer_interval", codes_key="no_rope_layers", codes={0: FULL, 1: CHUNKED},
            all_rare_if_null="attention_chunk_size",
        ),
    ),
    "smollm3": _family(2048, 16, 32768, 2e6, reads_no_rope_layers=True, pattern=Pattern(36, FULL, FULL, 1)),

    "mistral": _family(4096, 32, 131072),
    "mixtral": _family(4096, 32, 131072, 1e6),
    "ministral": _family(4096, 32, 131072),
    "ministral3": _family(
        4096, 32, 262144, head_dim=128, nullable=_NULL_HEAD, defaults=_yarn(16, 16384, rope_theta=1e6, **_MISTRAL_YARN)
    ),
    "mistral4": _latent(
        1048576, 64, interleave_key="rope_interleave", defaults=_yarn(128, 8192, rope_theta=1e4, **_MISTRAL_YARN)
    ),

    "qwen2": _family(4096, 32, 32768),
    "qwen2_moe": _family(2048, 16, 32768),
    "qwen2_vl_text": _family(8192, 64, 32768, 1e6, **_QWEN2_VL),
    "qwen2_5_vl_text": _family(8192, 64, 32768, 1e6, **_QWEN2_VL),
    "qwen3": _family(4096, 32, 32768, head_dim=128),
    "qwen3_moe": _family(2048, 32, 32768),
    "qwen3_vl_text": _family(4096, 32, 128000, 5e5, head_dim=128, **_QWEN3_VL),
    "qwen3_vl_moe_text": _family(2048, 16, 128000, 5e5, **_QWEN3_VL),
    "qwen3_next": _family(2048, 16, 32768, **_qwen_hybrid(48)),
    "qwen3_5_text": _family(4096, 16, 32768, **_qwen_hybrid(32), **_QWEN3_5),
    "qwen3_5_moe_text": _family(2048, 16, 32768, **_qwen_hybrid(40), **_QWEN3_5),

    "deepseek_v2": _latent(2048, 128),
    "deepseek_v3": _latent(4096, 128, interleave_key="rope_interleave"),
    "deepseek_v32": _latent(163840, 128),
    "deepseek_v4": _family(
        4096, 64, 1048576, head_dim=512, is_neox=False, fraction=0.125, rotary_dim_key="qk_rope_head_dim",
        rotates_tail=True,
        ropes={"main": Rope(), "compress": Rope()},
        flat_ropes={
            "main": Rope(),
            "compress": Rope(
                16e4, theta_keys=("compress_rope_theta",), theta_keys_win=True, defaults={"attention_factor": 1.0}
            ),
        },
        scaled_rope="compress",
        layer_ropes={SLIDING: "main", SPARSE: "compress", HEAVY: "compress"},
        pattern=Pattern(
            43, HEAVY, SPARSE, 2, first=(HEAVY, HEAVY), codes_key="compress_ratios",
            codes={0: SLIDING, 4: SPARSE, 128: HEAVY},
        ),
    ),

    "glm": _family(4096, 32, 131072, head_dim=128, fraction=0.5, is_neox=False),
    "glm4": _family(4096, 32, 131072, head_dim=128, fraction=0.5, is_neox=False),
    "glm4_moe": _family(4096, 96, 131072, fraction=0.5),
    "glm4_moe_lite": _latent(202752, 192, interleave_key="rope_interleave"),
    "glm_moe_dsa": _latent(202752, 192),
    "glm4v_text": _family(4096, 32, 32768, head_key=None, fraction=1.0, is_neox=False, mrope_section=(8, 12, 12)),
    "glm4v_moe_text": _family(4096, 96, 65536, fraction=0.5, mrope_section=(8, 12, 12)),

    "phi": _family(2048, 32, 2048, fraction=0.5),
    "phi3": _family(
        3072, 32, 4096, fraction=1.0, defaults={"original_max_position_embeddings": 4096},
        type_aliases={"su": "longrope", "yarn": "longrope"},
    ),

    "gemma": _family(3072, 16, 8192, head_dim=256),
    "gemma2": _family(2304, 8, 8192, head_dim=256),
    "gemma3_text": _family(2304, 8, 131072, pattern=Pattern(26, SLIDING, FULL, 6, "sliding_window_pattern"), **_GEMMA3),
    "gemma3n_text": _family(2048, 8, 32768, pattern=Pattern(35, SLIDING, FULL, 5), **_GEMMA3),
    "gemma4_text": _family(
        2304, 8, 131072, head_dim=256, head_keys_by_layer_type={FULL: "global_head_dim"},
        ropes={SLIDING: Rope(None), FULL: Rope(None)}, pattern=Pattern(30, SLIDING, FULL, 6, last=FULL),
        **_BY_LAYER_TYPE,
        defaults={
            "global_head_dim": 512,
            "rope_parameters": {
                SLIDING: {"rope_theta": 1e4},
                FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
            },
        },
    ),

    "gpt_oss": _family(
        2880, 64, 131072, 15e4, head_dim=64, nullable=_NULL_HEAD, defaults=_yarn(32, 4096, truncate=False)
    ),
    "gpt_neox": _family(
        6144, 64, 2048, head_key=None, fraction=0.25, fraction_keys=("rotary_pct",),
        ropes={ALL: Rope(theta_keys=("rotary_emb_base",))},
    ),
    "gptj": Family(
        {"n_embd": 4096, "n_head": 16, "rotary_dim": 64}, nullable=("rotary_dim",), head_key=None,
        width_keys=("n_embd", "n_head"), fraction=1.0, fraction_keys=(), rotary_dim_key="rotary_dim", is_neox=False,
        ropes={ALL: Rope(theta_keys=())}, has_block=False,
    ),

    "cohere": _family(8192, 64, 8192, 5e5, is_neox=False),
    "cohere2": _family(
        8192, 64, 8192, is_neox=False, pattern=Pattern(40, SLIDING, FULL, 4, "sliding_window_pattern"),
        layer_ropes={SLIDING: ALL, FULL: None}, defaults={"sliding_window": 4096}, nullable=("sliding_window",),
        rotates_if=lambda keys: keys.has("sliding_window"),
    ),

    "ernie4_5": _family(1024, 16, 131072, 5e5, head_dim=128, nullable=_NULL_HEAD, is_neox=False),
    "ernie4_5_moe": _family(2560, 20, 131072, 5e5, is_neox=False),

    "olmo": _family(4096, 32, 2048),
    "olmo2": _family(4096, 32, 2048),
    "olmoe": _family(2048, 16, 4096),
    "olmo3": _family(
        4096, 32, 2048, ropes={SLIDING: Rope(5e5, theta_keys=()), FULL: Rope(5e5)}, scaled_rope=FULL,
        pattern=Pattern(32, SLIDING, FULL, 4), **_BY_LAYER_TYPE,
    ),

    "granite": _family(4096, 32, 2048),
    "granitemoe": _family(4096, 32, 2048),
    "granitemoeshared": _family(4096, 32, 2048),
    "granitemoehybrid": _family(
        4096, 32, 2048, pattern=Pattern(32, LINEAR, LINEAR, 1),
        rotates_if=lambda keys: keys.get("position_embedding_type") == "rope",
    ),
}
# fmt: on

# Multimodal models whose text_config is of this type, whatever it says itself.
TEXT_TYPES: Mapping[str, str] = {name.removesuffix("_text"): name for name in FAMILIES if name.endswith("_text")}

# Multimodal models that take any language model, and the type of one that does not name its own.
DEFAULT_TEXT_TYPES: Mapping[str, str] = {"mistral3": "mistral", "llava": "llama"}

# Multimodal models that keep the language model's keys at the top level when they have no text_config.
MAY_BE_FLAT = ("qwen2_vl", "qwen2_5_vl", "glm4v")

# Models that look as if is_neox= were all they need, and would then rotate wrongly.
UNSUPPORTED: Mapping[str, str] = dict.fromkeys(
    ("ernie4_5_vl_moe", "ernie4_5_vl_moe_text", "ernie4_5_moe_vl"),
    "its pairs alternate between image height and width, an mrope layout that FusedRotary does not have",
)

# A model outside the table has no defaults, and each common key is taken at its word.
_UNKNOWN = Family(
    {},
    fraction=1.0,
    fraction_keys=("partial_rotary_factor", "rotary_pct"),
    rotary_dim_key="rotary_dim",
    mrope_from_config=True,
    ropes={ALL: Rope(theta_is_guess=True, theta_keys=("rope_theta", "rotary_emb_base"))},
    type_aliases={"su": "longrope", **_MROPE_TYPE},
)


def find_family(config: Keys, *, allow_unknown: bool) -> tuple[Keys, Family]:
    """Return the language model's part of a config, with its defaults in place, and its family."""
    keys, model_type = _language_model(config)
    if model_type in UNSUPPORTED:
        raise ValueError(f"model_type {model_type!r} is not supported: {UNSUPPORTED[model_type]}")
    if model_type not in FAMILIES and not allow_unknown:
        problem = f"unknown model_type {model_type!r}" if model_type else f"config has no {keys.name('model_type')}"
        raise ValueError(
            f"{problem}, so the pairing is not known: pass is_neox=True if element i rotates with element "
            "i + rotary_dim/2, as in Llama, or is_neox=False if 2i rotates with 2i + 1, as in GPT-J"
        )
    family = FAMILIES.get(model_type) or _infer_family(keys)
    keys.defaults, keys.nullable = family.defaults, family.nullable
    return keys, family


def _language_model(config: Keys) -> tuple[Keys, str]:
    model_type = config.text("model_type", default="")
    text = config.section("text_config")
    if model_type in TEXT_TYPES:
        if text is None:
            text = config if model_type in MAY_BE_FLAT else config.child("text_config", {})
        return text, TEXT_TYPES[model_type]
    if model_type in FAMILIES or model_type in UNSUPPORTED:
        return config, model_type
    if text is not None:
        text, text_type = _language_model(text)
        return text, text_type or DEFAULT_TEXT_TYPES.get(model_type, "")
    if model_type in DEFAULT_TEXT_TYPES:
        raise ValueError(f"config has no text_config, which model_type {model_type!r} needs")
    return config, model_type


def _infer_family(keys: Keys) -> Family:
    family = _UNKNOWN
    if keys.gives("qk_rope_head_dim"):
        family = replace(family, head_key="qk_rope_head_dim", latent=True, fraction=None)
    block = keys.section("rope_parameters")
    if block is not None and any(isinstance(value, Mapping) for value in block.values.values()):
        names = list(block.values)
        family = replace(
            family, ropes=dict.fromkeys(names, family.ropes[ALL]), layer_ropes={name: name for name in names}
        )
    return family
