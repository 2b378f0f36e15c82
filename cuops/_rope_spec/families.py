"""What differs from model to model, as data. The facts are those of transformers 5.27, or of a model's own code.

To add a model of transformers, add a row to ``FAMILIES``: the tests run that model and compare every layer.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from cuops._rope_spec import quirks
from cuops._rope_spec.family import ALL, ROPE_TYPES, Family, Rope
from cuops._rope_spec.rules import (
    CHUNKED,
    CONV,
    CROSS,
    FULL,
    HEAVY,
    HYBRID,
    INDEXED,
    LINEAR,
    SLIDING,
    SPARSE,
    at_indices,
    coded,
    cycle,
    ending_in,
    every,
    given,
    listed,
    of_type,
    only,
    unless,
    when,
)

_Facts = dict[str, Any]


def _row(hidden: int, heads: int, positions: int, theta: float = 1e4, /, **facts: Any) -> Family:
    """A row, from the defaults of hidden_size, num_attention_heads, max_position_embeddings and rope_theta.

    ``head_dim`` and ``block`` are the defaults of head_dim and rope_parameters.
    """
    defaults = {"hidden_size": hidden, "num_attention_heads": heads, "max_position_embeddings": positions}
    defaults |= {"head_dim": facts.pop("head_dim", None), "rope_parameters": facts.pop("block", None)}
    return Family(defaults | facts.pop("defaults", {}), **{"ropes": {ALL: Rope(theta)}, **facts})


def _latent(positions: int, theta: float = 1e4, /, **facts: Any) -> Family:
    """A row for multi-head latent attention."""
    return _row(0, 0, positions, theta, **_LATENT | {"head_dim": 64, "is_neox": False} | facts)


def _by_type(blocks: Mapping[str, _Facts | None]) -> _Facts:
    """A rope for each layer type, with these default blocks."""
    return {"ropes": dict.fromkeys(blocks, Rope(None)), "block": blocks}


def _theta(theta: float, fraction: float | None = None, rope_type: str = "default") -> _Facts:
    return {"rope_type": rope_type, "rope_theta": theta, "partial_rotary_factor": fraction}


def _yarn(factor: float, original: int, **more: Any) -> _Facts:
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **more}


def _llama3(factor: float) -> _Facts:
    return _yarn(factor, 8192, rope_type="llama3", low_freq_factor=1, high_freq_factor=4)


def _qwen_hybrid(layers: int, attention: str = FULL, fraction: float = 0.25) -> _Facts:
    types = every(4, attention, LINEAR, "full_attention_interval")
    return {"head_dim": 256, "fraction": fraction, "layers": (layers, types)}


# Keys and columns that several rows share.
_LATENT: _Facts = {"latent": True, "spellings": {"head_dim": ("qk_rope_head_dim",)}}
_NO_HEAD_DIM: _Facts = {"spellings": {"head_dim": ()}}
_NULL_HEAD: _Facts = {"nullable": ("head_dim",)}
_FRACTION = "partial_rotary_factor"
_NEVER: _Facts = {"rotates": only()}
_ONLY_SLIDING: _Facts = {"rotates": only(SLIDING)}
_WINDOWED: _Facts = {"defaults": {"sliding_window": 4096}, "nullable": ("sliding_window",), **_ONLY_SLIDING}
_INTERLEAVE_KEY: _Facts = {"cases": (unless("rope_interleave", is_neox=True),)}
_MISTRAL_YARN: _Facts = {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
_MROPE_TYPES = ROPE_TYPES | {"mrope": "default"}
_QWEN2_VL: _Facts = {"mrope_section": (16, 24, 24), "rope_types": _MROPE_TYPES}
_QWEN3_VL: _Facts = {"mrope_section": (24, 20, 20), "mrope_interleaved": True}
_QWEN3_5: _Facts = {"mrope_section": (11, 11, 10), "mrope_interleaved": True}
_PHI3: _Facts = {
    "fraction": 1.0,
    "defaults": {"original_max_position_embeddings": 4096},
    "rope_types": ROPE_TYPES | {"su": "longrope", "yarn": "longrope"},
}
_GEMMA3: _Facts = {
    "head_dim": 256,
    "ropes": {SLIDING: Rope(theta_keys=("rope_local_base_freq",)), FULL: Rope(1e6)},
    "scaled": (FULL,),
}
_GEMMA4: _Facts = {
    "head_dim": 256,
    "defaults": {"global_head_dim": 512},
    "per_layer": {"head_size": of_type(FULL, "global_head_dim")},
    "layers": (30, every(6, FULL, SLIDING)),
    "last_layer": FULL,
    **_by_type({SLIDING: _theta(1e4), FULL: _theta(1e6, 0.25, "proportional")}),
}
_NEOX: _Facts = {
    "spellings": {"head_dim": (), _FRACTION: ("rotary_pct",)},
    "ropes": {ALL: Rope(theta_keys=("rotary_emb_base",))},
}
_NO_ROPE_KEYS = dict.fromkeys(("head_dim", _FRACTION, "rope_parameters", "rope_scaling"), ())
_NO_ROPE: _Facts = {"spellings": {"rope_parameters": ()}, "idle": ("rope_parameters",), **_NEVER}
_FIXED_THETA: _Facts = {"ropes": {ALL: Rope(theta_keys=())}, "is_neox": False}
_GPTJ = _row(
    4096, 16, 2048, fraction=1.0, rotary_dim_key="rotary_dim", defaults={"rotary_dim": 64}, nullable=("rotary_dim",),
    spellings={"hidden_size": ("hidden_size", "n_embd"), "num_attention_heads": ("num_attention_heads", "n_head")}
    | _NO_ROPE_KEYS, **_FIXED_THETA,
)  # fmt: skip
_HUNYUAN = _row(4096, 32, 2048, rope_types=ROPE_TYPES | {"dynamic": "dynamic or alpha"}, idle=("mscale_all_dim",))
_EXAONE4 = _row(
    4096, 32, 2048, layers=(32, every(4, FULL, SLIDING, "sliding_window_pattern")), **_WINDOWED,
    cases=(when("sliding_window", None, rotates=None, layers=(32, cycle(FULL))),),
)  # fmt: skip
_DOTS3 = dict.fromkeys((INDEXED, FULL, SLIDING), Rope(8e7))
_DEEPSEEK_V3 = _latent(4096, **_INTERLEAVE_KEY)
_NO_ROPE_LAYERS: _Facts = {
    "rotates": listed("no_rope_layers", quirks.all_but_every_fourth),  # Despite the name, 1 marks a layer that rotates.
    "idle": ("no_rope_layer_interval",),
}
_MUSE: _Facts = {"rotates": listed("layer_rope_theta", quirks.all_but_every_fourth_from_the_end)}
_ZAMBA: _Facts = {"spellings": {"head_dim": ("attention_head_dim", "head_dim")}, "head_dim": quirks.zamba_head_size}
_GRANITE_SWA: _Facts = {"per_layer": {"theta": listed("layer_rope_theta")}}


# A model outside the table has no defaults, and each common key has its usual meaning.
_COMMON_SPELLINGS = {_FRACTION: (_FRACTION, "rotary_pct")}
ANY_MODEL = Family(
    spellings=_COMMON_SPELLINGS,
    cases=(given("qk_rope_head_dim", fraction=None, **_LATENT),),
    all_keys_known=False,
    fraction=1.0,
    rotary_dim_key="rotary_dim",
    is_neox=None,
    mrope_interleaved=None,
    ropes={ALL: Rope(theta_keys=("rope_theta", "rotary_emb_base"))},
    rope_types=_MROPE_TYPES | {"su": "longrope"},
)


def _own_code(**facts: Any) -> Family:
    """A row for a model that is not part of transformers."""
    return replace(ANY_MODEL, **{"is_neox": True, "cases": (), **facts})


_KV_CHANNELS = _COMMON_SPELLINGS | {
    "head_dim": ("kv_channels", "head_dim"),
    "max_position_embeddings": ("seq_length", "max_position_embeddings"),
    "num_hidden_layers": ("num_hidden_layers", "num_layers"),
}
_CHATGLM2_32K = (
    "with rope_ratio 16 it may be ChatGLM2-32K, which divides positions where later models multiply theta; "
    "replace the key by a linear rope_scaling or by rope_theta"
)
_MIMO_V2_TYPES = cycle(*[SLIDING] * 5, FULL, start=[FULL, *[SLIDING] * 4, FULL])
_MIMO_V2: _Facts = {
    "all_keys_known": False,
    "fraction": 0.334,
    "defaults": {"head_dim": 192, "swa_head_dim": lambda keys: keys.get("head_dim")},
    "idle": ("hybrid_layer_pattern",),
    "ropes": {SLIDING: Rope(1e4, ("swa_rope_theta",)), FULL: Rope(5e6)},
    "flat_ropes": {SLIDING: Rope(1e4, ("swa_rope_theta",), theta_keys_win=True), FULL: Rope(5e6)},
    "scaled": (SLIDING, FULL),
    "layers": (48, coded("hybrid_layer_pattern", {0: FULL, 1: SLIDING}, _MIMO_V2_TYPES)),
    "per_layer": {"head_size": of_type(SLIDING, "swa_head_dim")},
}


def _refused(names: str, reason: str) -> dict[str, Family]:
    return dict.fromkeys(names.split(), Family(refusal=reason))


# fmt: off
FAMILIES: Mapping[str, Family] = {
    # Every layer rotates whole heads alike.
    "apertus":               _row(4096, 32, 65536, 12e6, block=_llama3(8)),
    "apertus1p5_text":       _row(4096, 32, 65536, 12e6, block=_llama3(8)),
    "arcee":                 _row(2560, 32, 4096),
    "aria_text":             _row(4096, 32, 2048),
    "bitnet":                _row(2560, 20, 2048, 5e5),
    "chameleon":             _row(4096, 32, 4096),
    "cohere":                _row(8192, 64, 8192, 5e5, is_neox=False),
    "cwm":                   _row(6144, 48, 131072, 1e6, head_dim=128, block=_llama3(16)),
    "deepseek_ocr2_text":    _row(4096, 32, 2048, **_NO_HEAD_DIM),
    "dia_decoder":           _row(2048, 16, 3072, head_dim=128),
    "diffllama":             _row(2048, 32, 2048),
    "doge":                  _row(1024, 8, 2048),
    "dots1":                 _row(4608, 32, 2048),
    "emu3_text_model":       _row(4096, 32, 9216, 1e6),
    "ernie4_5":              _row(1024, 16, 131072, 5e5, head_dim=128, is_neox=False, **_NULL_HEAD),
    "ernie4_5_moe":          _row(2560, 20, 131072, 5e5, is_neox=False),
    "evolla":                _row(4096, 32, 8192, 5e5),
    "exaone":                _row(4096, 32, 4096, 5e5),
    "falcon_h1":             _row(4096, 32, 8192),
    "flex_olmo":             _row(4096, 32, 4096, 5e5),
    "gemma":                 _row(3072, 16, 8192, head_dim=256),
    "gemma2":                _row(2304, 8, 8192, head_dim=256),
    "gpt_oss":               _row(2880, 64, 131072, 15e4, head_dim=64, block=_yarn(32, 4096, truncate=False),
                                  **_NULL_HEAD),
    "granite":               _row(4096, 32, 2048),
    "granite4_vision_text":  _row(4096, 32, 2048),
    "granite_docling_text":  _row(1024, 16, 32768),
    "granitemoe":            _row(4096, 32, 2048),
    "granitemoeshared":      _row(4096, 32, 2048),
    "helium":                _row(2560, 20, 4096, 1e5, head_dim=128, is_neox=False),
    "hrm_text":              _row(1536, 12, 2048, head_dim=128),
    "hunyuan_v1_dense":      _HUNYUAN,
    "hunyuan_v1_moe":        _HUNYUAN,
    "hy_v3":                 _row(4096, 64, 131072, 11158840, head_dim=128),
    "hyperclovax":           _row(4096, 32, 2048),
    "idefics":               _row(4096, 32, 2048),
    "internlm3":             _row(4096, 32, 32768, head_dim=128, **_NULL_HEAD),
    "iquestcoder":           _row(5120, 40, 131072, head_dim=128, **_NULL_HEAD),
    "jais2":                 _row(3328, 26, 8192),
    "jetmoe":                _row(2048, 32, 4096, head_dim=128, spellings={"head_dim": ("head_dim", "kv_channels")}),
    "kyutai_speech_to_text": _row(2048, 32, 750),
    "llama":                 _row(4096, 32, 2048),
    "minicpm5_moe":          _row(2048, 32, 524288, 5e6, head_dim=128, **_NULL_HEAD),
    "ministral":             _row(4096, 32, 131072),
    "ministral3":            _row(4096, 32, 262144, head_dim=128, **_NULL_HEAD,
                                  block=_yarn(16, 16384, rope_theta=1e6, **_MISTRAL_YARN)),
    "mistral":               _row(4096, 32, 131072),
    "mixtral":               _row(4096, 32, 131072, 1e6),
    "molmo3_text":           _row(2560, 32, 16384, 5e6, head_dim=128),
    "moshi":                 _row(4096, 32, 3000),
    "nanochat":              _row(768, 6, 2048, inverse=True),
    "olmo":                  _row(4096, 32, 2048),
    "olmo2":                 _row(4096, 32, 2048),
    "olmoe":                 _row(2048, 16, 4096),
    "phimoe":                _row(4096, 32, 131072, 1e6,
                                  rope_types={"default": "default", "longrope": "longrope with mscales"}),
    "qwen2":                 _row(4096, 32, 32768),
    "qwen2_moe":             _row(2048, 16, 32768),
    "qwen3":                 _row(4096, 32, 32768, head_dim=128),
    "qwen3_moe":             _row(2048, 32, 32768),
    "roformer":              _row(768, 12, 1536, spellings=_NO_ROPE_KEYS, **_FIXED_THETA),
    "seed_oss":              _row(4096, 80, 524288, head_dim=128, **_NULL_HEAD),
    "starcoder2":            _row(3072, 24, 4096),
    "t5_gemma_module":       _row(2304, 8, 8192, head_dim=256),
    "unlimited_ocr_text":    _row(1280, 10, 32768, **_NO_HEAD_DIM),
    "vaultgemma":            _row(2304, 8, 8192, head_dim=256),
    "voxtral_realtime_text": _row(4096, 32, 131072),

    # A part of each head rotates.
    "codegen":               _GPTJ,
    "cohere_asr_v2_decoder": _row(1024, 8, 4096, head_dim=128, fraction=1.0),
    "glm":                   _row(4096, 32, 131072, head_dim=128, fraction=0.5, is_neox=False),
    "glm4":                  _row(4096, 32, 131072, head_dim=128, fraction=0.5, is_neox=False),
    "glm4_moe":              _row(4096, 96, 131072, fraction=0.5),
    "gpt_neox":              _row(6144, 64, 2048, fraction=0.25, **_NEOX),
    "gpt_neox_japanese":     _row(2560, 32, 2048, fraction=1.0, **_NEOX),
    "gptj":                  _GPTJ,
    "minimax_m2":            _row(3072, 48, 196608, 5e6, head_dim=128, fraction=1.0, rotary_dim_key="rotary_dim"),
    "minimax_m3_vl_text":    _row(6144, 64, 524288, 5e6, head_dim=128, fraction=1.0),
    "moonshine":             _row(288, 8, 512, fraction=0.9, is_neox=False, spellings={
                                  "num_attention_heads": ("num_attention_heads", "decoder_num_attention_heads")}),
    "moonshine_streaming":   _row(320, 8, 4096, fraction=1.0, is_neox=False, block=_theta(1e4, 0.8)),
    "nemotron":              _row(6144, 48, 4096, fraction=0.5),
    "param2moe":             _row(2048, 32, 32768, 5e5, head_dim=64, fraction=1.0),
    "persimmon":             _row(4096, 64, 16384, fraction=0.5),
    "phi":                   _row(2048, 32, 2048, fraction=0.5),
    "phi3":                  _row(3072, 32, 4096, **_PHI3),
    "phi4_multimodal":       _row(3072, 32, 131072, **_PHI3),
    "sarvam_moe":            _row(4096, 64, 131072, 8e6, head_dim=64, fraction=1.0),
    "solar_open":            _row(4096, 64, 131072, 1e6, head_dim=128, fraction=1.0),
    "stablelm":              _row(2560, 32, 4096, fraction=0.25),

    # Latent attention.
    "axk1":                  _latent(32768, **_INTERLEAVE_KEY),
    "axk2":                  _latent(131072, head_dim=32),
    "deepseek_v2":           _latent(2048),
    "deepseek_v3":           _DEEPSEEK_V3,
    "deepseek_v32":          _latent(163840),
    "glm4_moe_lite":         _latent(202752, **_INTERLEAVE_KEY),
    "glm_moe_dsa":           _latent(202752),
    "hy_v4":                 _latent(262144),
    "longcat_flash":         _latent(131072, 1e7),
    "minicpm3":              _latent(32768, head_dim=32, is_neox=True),
    "mistral4":              _latent(1048576, block=_yarn(128, 8192, rope_theta=1e4, **_MISTRAL_YARN),
                                     idle=(_FRACTION,), **_INTERLEAVE_KEY),
    "sarvam_mla":            _latent(4096, rope_types=ROPE_TYPES | {"deepseek_yarn": "yarn"}, idle=("head_dim",),
                                     **_INTERLEAVE_KEY),
    "youtu":                 _latent(131072, **_INTERLEAVE_KEY),

    # Positions in time, height and width.
    "cohere_compass_text":   _row(8192, 64, 8192, ropes={SLIDING: Rope(None), FULL: Rope(None)},
                                  layers=(40, cycle(FULL)), **_QWEN3_VL),
    "cosmos3_edge_text":     _row(2048, 16, 131072, 1e8, head_dim=128, **_QWEN3_VL),
    "glm4v_moe_text":        _row(4096, 96, 65536, fraction=0.5, mrope_section=(8, 12, 12)),
    "glm4v_text":            _row(4096, 32, 32768, fraction=1.0, is_neox=False, mrope_section=(8, 12, 12),
                                  **_NO_HEAD_DIM),
    "glm_ocr_text":          _row(1024, 16, 131072, fraction=1.0, is_neox=False, mrope_section=(8, 12, 12)),
    "hy_v4_vl_text":         _latent(262144, mrope_section=(12, 10, 10), mrope_interleaved=True),
    "paddleocr_vl_text":     _row(1024, 16, 131072, 5e5, head_dim=128, **_QWEN2_VL, **_NULL_HEAD),
    "qwen2_5_omni_text":     _row(3584, 28, 32768, 1e6, **_QWEN2_VL),
    "qwen2_5_vl_text":       _row(8192, 64, 32768, 1e6, **_QWEN2_VL, **_NO_HEAD_DIM),
    "qwen2_vl_text":         _row(8192, 64, 32768, 1e6, **_QWEN2_VL, **_NO_HEAD_DIM),
    "qwen3_omni_moe_text":   _row(2048, 28, 32768, 1e6, **_QWEN3_VL),
    "qwen3_vl_moe_text":     _row(2048, 16, 128000, 5e5, **_QWEN3_VL),
    "qwen3_vl_text":         _row(4096, 32, 128000, 5e5, head_dim=128, **_QWEN3_VL),

    # Some layers have no self-attention.
    "bailing_hybrid":        _latent(262144, 6e6, layers=(42, every(6, FULL, LINEAR, "layer_group_size")),
                                     idle=("head_dim",)),
    "bamba":                 _row(4096, 32, 262144, fraction=0.5, spellings={_FRACTION: ()},
                                  layers=(32, at_indices("attn_layer_indices", FULL, LINEAR, default=LINEAR))),
    "granitemoehybrid":      _row(4096, 32, 2048, layers=(32, cycle(LINEAR)), **_NEVER,
                                  cases=(when("position_embedding_type", "rope", rotates=None),)),
    "lfm2":                  _row(2560, 32, 128000, 1e6,
                                  layers=(32, at_indices("full_attn_idxs", FULL, CONV, default=FULL))),
    "lfm2_moe":              _row(2048, 32, 128000, 1e6),
    "minimax":               _row(4096, 32, 131072, 1e6, layers=(32, cycle(FULL, LINEAR))),
    "mllama_text_model":     _row(4096, 32, 131072, 5e5, defaults={"cross_attention_layers": list(range(3, 40, 5))},
                                  layers=(40, at_indices("cross_attention_layers", CROSS, FULL, default=FULL))),
    "olmo_hybrid":           _row(3840, 30, 65536, layers=(32, quirks.olmo_hybrid_types),
                                  cases=((lambda keys: keys.is_null("rope_theta", "rope_parameters"), _NO_ROPE),)),
    "qwen3_5_moe_text":      _row(2048, 16, 32768, **_qwen_hybrid(40), **_QWEN3_5),
    "qwen3_5_text":          _row(4096, 16, 32768, **_qwen_hybrid(32), **_QWEN3_5),
    "qwen3_next":            _row(2048, 16, 32768, **_qwen_hybrid(48)),
    "qwen4_exp_text":        _row(2048, 16, 32768, **_qwen_hybrid(40, INDEXED, 1.0), **_QWEN3_5),
    "qwen4_moe_text":        _row(2048, 16, 32768, **_qwen_hybrid(40, INDEXED, 1.0), **_QWEN3_5),
    "qwen4_text":            _row(2048, 16, 32768, **_qwen_hybrid(40, INDEXED, 1.0), **_QWEN3_5),
    "recurrent_gemma":       _row(2560, 10, 2048, fraction=0.5, layers=(26, quirks.recurrent_gemma_types),
                                  defaults={"block_types": ["recurrent", "recurrent", "attention"]}),
    "zamba2":                _row(2560, 32, 4096, layers=(54, quirks.zamba2_types), **_ZAMBA,
                                  cases=(when("use_mem_rope", False, **_NEVER),)),

    # Some layers attend without rotation.
    "afmoe":                 _row(2048, 16, 16384, head_dim=128, **_ONLY_SLIDING,
                                  layers=(32, every(4, FULL, SLIDING, "global_attn_every_n_layers"))),
    "beam":                  _row(5120, 48, 8192, head_dim=128, layers=(52, ending_in(FULL, every(6, FULL, SLIDING))),
                                  **_by_type({SLIDING: _theta(1e4), FULL: None})),
    "cohere2":               _row(8192, 64, 8192, is_neox=False, cases=(when("sliding_window", None, **_NEVER),),
                                  layers=(40, every(4, FULL, SLIDING, "sliding_window_pattern")), **_WINDOWED),
    "cohere2_moe":           _row(8192, 64, 8192, head_dim=128, is_neox=False, layers=(40, quirks.cohere2_moe_types),
                                  spellings={"rope_scaling": ()},
                                  **_WINDOWED | {"rotates": quirks.cohere2_moe_rotates}),
    "ergo":                  _row(8192, 64, 524288, is_neox=False, ropes={SLIDING: Rope(1e6), FULL: Rope(1e6)},
                                  flat_ropes={SLIDING: Rope(1e6)}, scaled=(SLIDING,),
                                  layers=(64, every(4, FULL, SLIDING, "global_attention_every_n_layers"))),
    "exaone4":               _EXAONE4,
    "exaone4_5_text":        _EXAONE4,
    "exaone_moe":            _EXAONE4,
    "falcon":                _row(4544, 71, 2048, cases=(when("alibi", True, **_NEVER),), **_NO_HEAD_DIM),
    "flint":                 _row(2048, 32, 262144, head_dim=128, **_ONLY_SLIDING,
                                  layers=(49, ending_in(FULL, cycle(FULL, *[SLIDING] * 3, start=[FULL])))),
    "granite_swa":           _row(2560, 20, 8192, layers=(24, every(4, FULL, SLIDING, first=True)), **_GRANITE_SWA),
    "granitemoe_swa":        _row(4096, 32, 2048, layers=(32, every(4, FULL, SLIDING, first=True)), **_GRANITE_SWA),
    "kolibri1":              _row(2560, 48, 262144, head_dim=128, layers=(50, every(5, FULL, SLIDING)), **_WINDOWED,
                                  cases=(when("sliding_window", None, rotates=None),)),
    "kolibri1_1":            _row(2560, 48, 262144, head_dim=128, layers=(50, every(5, INDEXED, SLIDING)),
                                  **_ONLY_SLIDING),
    "lara_mini":             _row(1024, 16, 131072, head_dim=128, **_ONLY_SLIDING,
                                  layers=(34, cycle(LINEAR, SLIDING, LINEAR, FULL, SLIDING))),
    "llama4_text":           _row(5120, 40, 131072, 5e5, head_dim=128, is_neox=False, **_NO_ROPE_LAYERS,
                                  defaults={"attention_chunk_size": 8192},
                                  nullable=("head_dim", "attention_chunk_size"),
                                  layers=(48, coded("no_rope_layers", {0: FULL, 1: CHUNKED},
                                                    every(4, FULL, CHUNKED, "no_rope_layer_interval"))),
                                  cases=(when("attention_chunk_size", None,
                                              layers=(48, coded("no_rope_layers", {0: FULL, 1: FULL}, cycle(FULL)))),)),
    "muse_glimmer_text":     _row(6656, 32, 131072, head_dim=128, layers=(52, quirks.muse_types), **_MUSE),
    "muse_spark_text":       _row(8192, 128, 1048576, head_dim=64, block=_theta(5e5),
                                  layers=(62, quirks.muse_types), **_MUSE),
    "smollm3":               _row(2048, 16, 32768, 2e6, layers=(36, cycle(FULL)), **_NO_ROPE_LAYERS),

    # No layer rotates.
    "glm5_next_text":        _row(4096, 64, 1048576, head_dim=256, spellings={"head_dim": ("qk_nope_head_dim",)},
                                  idle=("head_dim", "qk_rope_head_dim"), **_NEVER),
    "jamba":                 _row(4096, 32, 262144, **_NEVER),
    "kimi_linear":           _latent(1048576, idle=("head_dim",), **_NEVER,
                                     cases=(unless("mla_use_nope", refusal="its code needs mla_use_nope to be true"),)),
    "nemotron_h":            _row(4096, 32, 4096, head_dim=128, **_NEVER),
    "zamba":                 _row(3712, 16, 4096, **_ZAMBA, **_NEVER),

    # Layers rotate with different parameters.
    "deepseek_v4":           _row(4096, 64, 1048576, head_dim=512, is_neox=False, fraction=0.125, rotates_tail=True,
                                  rotary_dim_key="qk_rope_head_dim", ropes={"main": Rope(), "compress": Rope()},
                                  flat_ropes={"main": Rope(), "compress": Rope(
                                      16e4, ("compress_rope_theta",), True, defaults={"attention_factor": 1.0})},
                                  scaled=("compress",),
                                  layer_ropes={SLIDING: "main", SPARSE: "compress", HEAVY: "compress"},
                                  layers=(43, coded("compress_ratios", {0: SLIDING, 4: SPARSE, 128: HEAVY},
                                                    cycle(HEAVY, SPARSE, start=[HEAVY, HEAVY])))),
    "diffusion_gemma_text":  _row(2304, 8, 131072, fraction=1.0, **_GEMMA4),
    "dots3_note_text":       _latent(524288, latent=False, idle=("head_dim", _FRACTION),
                                     defaults={"swa_qk_rope_head_dim": quirks.dots3_sliding_head_size},
                                     ropes=_DOTS3, scaled=tuple(_DOTS3),
                                     flat_ropes=_DOTS3 | {SLIDING: Rope(5e4, ("swa_rope_theta",))},
                                     layers=(46, cycle(INDEXED, SLIDING, SLIDING, SLIDING, start=[INDEXED])),
                                     per_layer={"head_size": of_type(SLIDING, "swa_qk_rope_head_dim")},
                                     cases=(unless("use_sliding_window", layers=(46, cycle(INDEXED))),
                                            given("rope_scaling", flat_ropes=_DOTS3),
                                            given("rope_parameters", flat_ropes=_DOTS3))),
    "gemma3_text":           _row(2304, 8, 131072, layers=(26, every(6, FULL, SLIDING, "sliding_window_pattern")),
                                  **_GEMMA3),
    "gemma3n_text":          _row(2048, 8, 32768, layers=(35, every(5, FULL, SLIDING)), **_GEMMA3),
    "gemma4_text":           _row(2304, 8, 131072, **_GEMMA4),
    "gemma4_unified_text":   _row(2304, 8, 262144, **_GEMMA4),
    "laguna":                _row(2048, 48, 131072, head_dim=128, fraction=1.0, layers=(40, cycle(FULL)),
                                  spellings={_FRACTION: ()}, **_by_type({SLIDING: _theta(1e4), FULL: _theta(5e5, .5)})),
    "lfm3":                  _row(2048, 16, 128000, head_dim=128,
                                  layers=(24, cycle(FULL, CONV, SLIDING, CONV, start=[CONV, CONV])),
                                  ropes={SLIDING: Rope(1e6), FULL: Rope(1e6)},
                                  block={SLIDING: _theta(1e4), FULL: _theta(1e6, 0.5, "proportional")}),
    "mellum":                _row(2304, 32, 131072, head_dim=128, fraction=1.0, layers=(28, cycle(FULL)),
                                  spellings={_FRACTION: ()}, **_by_type({SLIDING: _theta(1e4), FULL: _theta(5e5)})),
    "mimo_v2_flash":         _row(4096, 64, 131072, head_dim=192, fraction=1.0, layers=(48, _MIMO_V2_TYPES),
                                  spellings={_FRACTION: ()}, block={SLIDING: _theta(1e4), FULL: _theta(5e6)},
                                  ropes=dict.fromkeys((SLIDING, FULL),
                                                      Rope(None, defaults={_FRACTION: quirks.mimo_fraction})),
                                  cases=(given("auto_map", spellings={}, **_MIMO_V2),)),
    "modernbert-decoder":    _row(768, 12, 8192, scaled=(SLIDING, FULL),
                                  ropes={SLIDING: Rope(1e4, ("local_rope_theta",)),
                                         FULL: Rope(16e4, ("global_rope_theta",))},
                                  layers=(22, every(3, FULL, SLIDING, "global_attn_every_n_layers", first=True))),
    "molmo2_text":           _row(4096, 32, 36864, head_dim=128, layers=(36, cycle(FULL)),
                                  per_layer={"rope_type": quirks.molmo2_rope_types}),
    "olmo3":                 _row(4096, 32, 2048, ropes={SLIDING: Rope(5e5, ()), FULL: Rope(5e5)}, scaled=(FULL,),
                                  layers=(32, every(4, FULL, SLIDING))),
    "step3p5":               _row(4096, 64, 128000, head_dim=128, fraction=1.0, layers=(45, cycle(FULL)),
                                  ropes={SLIDING: Rope(), FULL: Rope()}, scaled=(FULL,), spellings={_FRACTION: ()},
                                  per_layer={"theta": listed("rope_theta"),
                                             "fraction": listed("partial_rotary_factors")}),
    "t5gemma2_decoder":      _row(2304, 8, 131072, layers=(26, every(6, FULL, SLIDING, "sliding_window_pattern")),
                                  **_GEMMA3),
    "zaya":                  _row(2048, 8, 131072, head_dim=128, fraction=1.0, layers=(40, cycle(HYBRID)),
                                  spellings={_FRACTION: ()},
                                  **_by_type({HYBRID: _theta(5e6, 0.5), "hybrid_sliding": _theta(1e4, 0.5)})),

    # Models that bring their own code.
    "baichuan":              _own_code(defaults={"rope_theta": 1e4}, is_neox=None,  # 7B rotates, and 13B has ALiBi.
                                       cases=(when("hidden_size", 4096, is_neox=True),
                                              when("hidden_size", 5120, is_neox=True, **_NEVER))),
    "chatglm":               _own_code(spellings=_KV_CHANNELS, fraction=0.5, is_neox=False,
                                       defaults={"rope_theta": lambda keys: 1e4 * keys.number("rope_ratio", default=1)},
                                       cases=(unless("original_rope", is_neox=True),
                                              given("position_encoding_2d", refusal=(
                                                  "position_encoding_2d marks ChatGLM-1, which has two positions")),
                                              (quirks.may_be_chatglm2_32k, {"refusal": _CHATGLM2_32K}))),
    "internlm":              _own_code(defaults={"rope_theta": 1e4, "rope_parameters": quirks.internlm_block}),
    "internlm2":             _own_code(defaults={"rope_theta": 1e4}),
    "kimi_k2":               _DEEPSEEK_V3,
    "mimo":                  _own_code(),
    "mimo_v2":               _own_code(**_MIMO_V2),
    "minicpm":               _own_code(defaults={"rope_theta": 1e4}),
    "minicpmo":              _own_code(),
    "minicpmv":              _own_code(),
    "nemotron-nas":          _own_code(layers=(80, quirks.nemotron_nas_types),
                                       cases=((quirks.is_not_plain_rope, {"is_neox": None}),)),
    "qwen":                  _own_code(spellings=_KV_CHANNELS, ropes={ALL: Rope(theta_keys=("rotary_emb_base",))},
                                       rope_types=ROPE_TYPES | {"dynamic_ntk": "dynamic in doublings"},
                                       defaults={"rotary_emb_base": 1e4, "max_position_embeddings": 8192,
                                                 "rope_parameters": quirks.qwen_block}),
    "step3_text":            _own_code(defaults={"rope_theta": 5e5, "head_dim": 256},
                                       spellings={"max_position_embeddings": ("max_position_embedding",
                                                                              "max_position_embeddings")}),

    # Models that look as if is_neox= were all they need, and would then rotate wrongly.
    **_refused("blt pi0 pi05", "it has several transformers, each with a rotation of its own"),
    **_refused("dbrx", "transformers 5.27 and the model's own code take rope_theta from different keys"),
    **_refused("dory", "its config.json and its code number the layers differently"),
    **_refused("ernie4_5_vl_moe ernie4_5_vl_moe_text ernie4_5_moe_vl",
               "its pairs alternate between image height and width, an mrope layout that FusedRotary does not have"),
    **_refused("hunyuan_vl hunyuan_vl_text", "the two elements of a pair may follow different image positions"),
    **_refused("mistral_large4 mistral_large4_text", "its frequencies are learned, and stored with the weights"),
}
# fmt: on

_WITHOUT_ROTARY = """
    bart bert bert-generation big_bird bigbird_pegasus biogpt blenderbot blenderbot-small blip bloom camembert canary
    cohere_asr cpmant ctrl data2vec-text electra ernie falcon_mamba fsmt git gpt-sw3 gpt2 gpt_bigcode gpt_neo
    inkling2 inkling2_loop inkling2_loop_text inkling2_text inkling_mm_model inkling_text kosmos-2 kosmos-2.5 led longt5
    m2m_100 mamba mamba2 marian mbart megatron-bert mpt mt5 musicgen musicgen_melody mvp nllb-moe openai-gpt opt pegasus
    pegasus_x pix2struct plbart pop2piano pp_formulanet prophetnet reformer rembert roberta roberta-prelayernorm
    roc_bert rwkv seamless_m4t seamless_m4t_v2 speech_to_text speecht5 switch_transformers t5 trocr udop umt5
    whisper xglm xlm xlm-roberta xlm-roberta-xl xlnet xlstm xmod
"""
WITHOUT_ROTARY = frozenset(_WITHOUT_ROTARY.split())
