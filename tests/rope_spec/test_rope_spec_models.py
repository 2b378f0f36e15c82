"""RopeSpec against transformers, for configs that the sweep does not make."""

import json

import numpy as np
import pytest
from rope_compare import assert_matches_transformers
from rope_configs import LLAMA3, YARN, Configs
from rope_oracle import load_config, text_config

from cuops import RopeSpec

# A key that RopeSpec wrongly calls ignored fails the test.
pytestmark = pytest.mark.filterwarnings(
    "error::UserWarning", "ignore:.*llama_4_scaling_beta", "ignore:`rope_scaling` is deprecated"
)

SLIDING, FULL = "sliding_attention", "full_attention"
OLD_YARN = {"type": "yarn", "factor": 8, "original_max_position_embeddings": 256}


def longrope(pairs):
    factors = np.linspace(1, 9, pairs)
    return {"rope_type": "longrope", "short_factor": list(factors**0.1), "long_factor": list(factors)}


def small(raw):
    """The config with few layers, and with the keys without which its model cannot run."""
    if "text_config" in raw:
        return raw | {"text_config": {"num_hidden_layers": 6} | raw["text_config"]}
    needed = {} if raw["model_type"].endswith("_text") else Configs(raw["model_type"]).needed
    return raw if raw["model_type"] == "gemma3" else {"num_hidden_layers": 6} | needed | raw


@pytest.mark.parametrize(
    "block",
    [
        {"rope_type": "linear", "factor": 4},
        {"rope_type": "dynamic", "factor": 4},
        {"rope_type": "proportional", "partial_rotary_factor": 0.3, "factor": 2},
        {"rope_type": "proportional"},
        {**LLAMA3, "high_freq_factor": 1.0},
        {**LLAMA3, "low_freq_factor": 8.0},
        {**YARN, "truncate": False, "beta_fast": 8, "beta_slow": 2},
        {**YARN, "beta_fast": 0, "beta_slow": None},
        {**YARN, "beta_fast": 4, "beta_slow": 4, "truncate": False},
        {**YARN, "attention_factor": 0.7},
        {**YARN, "mscale": 0.707, "mscale_all_dim": 1.3},
        {**YARN, "factor": None, "original_max_position_embeddings": 32},
        {**YARN, "factor": 0.5},
        {**longrope(16), "original_max_position_embeddings": 300},
        {**longrope(16), "original_max_position_embeddings": 301, "factor": 4},
        {**longrope(16), "original_max_position_embeddings": 64, "attention_factor": 1.5},
    ],
    ids=lambda block: block["rope_type"],
)
@pytest.mark.parametrize("max_length", [128, 4096])
def test_rope_type(block, max_length):
    raw = {"model_type": "llama", "head_dim": 32, "max_position_embeddings": max_length, "rope_parameters": block}
    assert_matches_transformers(raw | {"num_hidden_layers": 1})


@pytest.mark.parametrize(
    "raw",
    [
        {"model_type": "deepseek_v3", "rope_interleave": False},
        {"model_type": "ernie4_5", "head_dim": None},
        {"model_type": "qwen2", "head_dim": 48},
        {"model_type": "glm4_moe", "head_dim": 42},  # A fraction of 21 elements.
        {"model_type": "gpt_oss", "rope_scaling": None},
        {"model_type": "gpt_oss", "rope_parameters": {}},
        {"model_type": "phi3", "rope_scaling": {**longrope(48), "rope_type": "yarn"}},
        {"model_type": "gemma3_text", "sliding_window_pattern": 2, "rope_parameters": {"full_attention": None}},
        {"model_type": "gemma4_text", "num_hidden_layers": 3},
        {"model_type": "gemma4_text", "global_head_dim": 256},
        {"model_type": "qwen3_vl_text", "head_dim": 40},  # The default sections overrun the head.
        {"model_type": "qwen3_vl_text", "rope_scaling": {"mrope_section": [40, 14, 10], "mrope_interleaved": True}},
        {"model_type": "qwen2_vl", "rope_theta": 5000, "rope_scaling": {"type": "mrope", "mrope_section": [8, 40, 16]}},
        {"model_type": "mistral3", "text_config": {"head_dim": 64, "rope_theta": 5000}},
        {"model_type": "mistral3", "text_config": {"model_type": "mixtral"}},
        {"model_type": "llava", "text_config": {"rope_theta": 5000}},
        {"model_type": "aya_vision", "text_config": {"model_type": "cohere2"}},
        {"model_type": "gemma3"},
        {"model_type": "afmoe", "global_attn_every_n_layers": 3},
        {"model_type": "bailing_hybrid", "layer_group_size": 2},
        {"model_type": "codegen", "rotary_dim": 32, "n_embd": 512, "n_head": 4},
        {"model_type": "cohere2", "sliding_window_pattern": 3},
        {"model_type": "cohere2_moe", "first_k_dense_replace": 2, "sliding_window_pattern": 2},
        {"model_type": "cohere2_moe", "first_k_dense_replace": 3, "prefix_dense_sliding_window_pattern": 2},
        {
            "model_type": "deepseek_v4",
            "rope_theta": 5000,
            "compress_rope_theta": 7000,
            "rope_scaling": OLD_YARN,
            "qk_rope_head_dim": 32,
            "compress_ratios": [0, 0, 4, 128, 4, 0, 0],
        },
        {"model_type": "dots3_note_text", "swa_rope_theta": 700.0, "swa_head_dim": 224},
        {"model_type": "dots3_note_text", "use_sliding_window": False},
        {"model_type": "ergo", "global_attention_every_n_layers": 2},
        {"model_type": "exaone4", "sliding_window_pattern": 2},
        {"model_type": "exaone4", "sliding_window": None, "layer_types": [FULL] * 6},
        {"model_type": "falcon", "alibi": True},
        {"model_type": "fuyu", "hidden_size": 512, "num_attention_heads": 4, "rope_theta": 25000.0},
        {"model_type": "gemma3_text", "rope_theta": 5000, "rope_local_base_freq": 700, "rope_scaling": YARN},
        {"model_type": "gemma4_text", "per_layer_config": {"5": {"head_dim": 64}}},
        {"model_type": "gpt_neox", "rotary_emb_base": 5000, "rotary_pct": 0.5, "rope_scaling": OLD_YARN},
        {"model_type": "gptj", "rotary_dim": 32, "n_embd": 512, "n_head": 4},
        {"model_type": "granite_swa", "layer_rope_theta": [0, 500.0, 500.0, 9000.0, 0, 1e4]},
        {"model_type": "granitemoehybrid", "position_embedding_type": "nope"},
        {"model_type": "hunyuan_v1_dense", "rope_scaling": {"type": "dynamic", "alpha": 1000.0, "factor": 1.0}},
        {"model_type": "hunyuan_v1_moe", "rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"model_type": "jetmoe", "kv_channels": 32, "hidden_size": 512},
        {"model_type": "lfm2", "full_attn_idxs": [1, 2]},
        {"model_type": "llama4_text", "no_rope_layers": [0, 1, 1, 0, 0, 1]},
        {"model_type": "minimax_m2", "rotary_dim": 64},
        {"model_type": "mllama", "text_config": {"cross_attention_layers": [0, 2]}},
        {"model_type": "modernbert-decoder", "global_attn_every_n_layers": 2, "local_rope_theta": 700.0},
        {"model_type": "molmo2", "text_config": {"rope_scaling": YARN, "rope_scaling_layers": [1, 4]}},
        {"model_type": "moonshine", "decoder_num_attention_heads": 4, "decoder_num_key_value_heads": 4},
        {"model_type": "muse_glimmer", "text_config": {"layer_rope_theta": [0, 0, 1e4, 1e4, 0, 1e4]}},
        {"model_type": "olmo_hybrid", "rope_parameters": {"rope_theta": None}},
        {"model_type": "paddleocr_vl", "rope_theta": 5000.0, "rope_scaling": {"mrope_section": [8, 40, 16]}},
        {"model_type": "phi3", "rope_parameters": {**longrope(24), "rope_theta": 3e3, "partial_rotary_factor": 0.5}},
        {"model_type": "phi3", "original_max_position_embeddings": 256, "rope_scaling": longrope(48)},
        {"model_type": "qwen3_next", "full_attention_interval": 2},
        {"model_type": "recurrent_gemma", "block_types": ["attention", "recurrent"]},
        {"model_type": "sarvam_mla", "rope_scaling": {**OLD_YARN, "type": "deepseek_yarn"}},
        {"model_type": "smollm3", "no_rope_layer_interval": 3},
        {
            "model_type": "step3p7",
            "text_config": {
                "sliding_window": 512,
                "layer_types": [FULL, SLIDING, SLIDING] * 2,
                "rope_theta": [5e6, 1e4, 1e4] * 2,
                "partial_rotary_factors": [0.5, 1.0, 1.0] * 2,
                "rope_scaling": LLAMA3,
            },
        },
        {"model_type": "zamba2", "use_mem_rope": False},
    ],
    ids=lambda raw: raw["model_type"],
)
def test_unusual_config(raw):
    assert_matches_transformers(small(raw))


@pytest.mark.parametrize(
    ("raw", "key"),
    [
        ({"model_type": "llama", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "llama", "rope_theta": 77, "rope_parameters": {"rope_theta": 500}}, "rope_theta = 77"),
        ({"model_type": "llama", "rope_scaling": YARN, "rope_parameters": {"rope_theta": 500}}, "rope_theta = 500"),
        ({"model_type": "llama", "rope_scaling": {"factor": 8}}, "factor"),
        ({"model_type": "llama", "rope_scaling": {**YARN, "mscale": 0.5}}, "mscale"),
        ({"model_type": "llama", "rope_scaling": {**YARN, "type": "linear"}}, r"\.type"),
        ({"model_type": "llama", "rope_scaling": {**YARN, "truncate": None}}, "truncate"),
        ({"model_type": "llama", "rope_scaling": YARN, "original_max_position_embeddings": 64}, "256 is ignored"),
        ({"model_type": "llama", "rope_interleaved": True}, "rope_interleaved"),
        ({"model_type": "qwen2", "rope_scaling": {"mrope_section": [16, 24, 24]}}, "mrope_section"),
        ({"model_type": "qwen3_vl_text", "rope_scaling": {"mrope_interleaved": False}}, "mrope_interleaved"),
        ({"model_type": "deepseek_v3", "rope_interleave": None}, "rope_interleave"),
        ({"model_type": "deepseek_v4", "rope_scaling": {**YARN, "rope_theta": 77}}, "rope_theta"),
        ({"model_type": "gpt_neox", "rope_theta": 77}, "rope_theta"),
        ({"model_type": "gpt_neox", "partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "gptj", "rope_theta": 77}, "rope_theta"),
        ({"model_type": "gptj", "rope_scaling": YARN}, "rope_(scaling|parameters)"),
        ({"model_type": "phi3", "rope_scaling": {**longrope(48), "original_max_position_embeddings": 64}}, "original"),
        ({"model_type": "olmo3", "rope_theta": 77}, "rope_theta"),
        ({"model_type": "olmo3", "rope_scaling": {**YARN, "truncate": False}}, "truncate"),
        ({"model_type": "olmo3", "rope_scaling": YARN, "original_max_position_embeddings": 64}, "original"),
        ({"model_type": "gemma3_text", "rope_parameters": {"rope_theta": 77}}, "rope_theta"),
        ({"model_type": "gemma3", "text_config": {"head_dim": 64}, "rope_theta": 77}, "reads only text_config"),
        ({"model_type": "gemma4_text", "rope_theta": 77}, "rope_theta"),
        ({"model_type": "cohere2_moe", "rope_scaling": YARN}, "rope_scaling"),
        ({"model_type": "mimo_v2_flash", "rope_theta": 77}, "rope_theta"),
        ({"model_type": "ministral3"}, "llama_4_scaling_beta"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_key_that_the_model_ignores(raw, key):
    with pytest.warns(UserWarning, match=key):
        RopeSpec.from_config(raw, layer=0)
    with pytest.warns(UserWarning, match=key):
        assert_matches_transformers(small(raw))


@pytest.mark.parametrize("block", [YARN, OLD_YARN, None], ids=["yarn", "old yarn", "none"])
@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])  # the second does what the first did in 5.17
@pytest.mark.parametrize("model_type", ["qwen3", "gpt_oss", "gemma3_text", "gpt_neox", "qwen2_5_vl", "voxtral"])
def test_assigning_a_block_to_a_config_object_loses_its_theta(model_type, name, block):
    config = load_config(Configs(model_type).usual())
    setattr(text_config(config), name, block and dict(block))
    for source in (config, json.loads(config.to_json_string())):
        with pytest.warns(UserWarning) as caught:
            RopeSpec.from_config(source, layer=0)
        assert any("no value for rope_theta" in str(each.message) for each in caught)


def test_an_assigned_block_with_a_theta_is_followed():
    config = load_config({"model_type": "qwen3", "rope_theta": 1e6})
    config.rope_parameters = block = {**YARN, "rope_theta": 1e6}
    assert RopeSpec.from_config(config) == RopeSpec.from_config({"model_type": "qwen3", "rope_scaling": block})
