"""RopeSpec on its own: known values, files as people save them, bad input, and the table."""

import copy
import dataclasses
import json
import pickle
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from rope_readings import approx, frequencies, gain, rotate

from cuops import RopeSpec

pytestmark = pytest.mark.filterwarnings("error")

LLAMA = {"model_type": "llama", "head_dim": 4}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
LLAMA_3_1 = {"model_type": "llama", "head_dim": 128, "rope_theta": 500000.0, "rope_scaling": LLAMA3}
PHI_3 = {
    "model_type": "phi3",
    "hidden_size": 8,
    "num_attention_heads": 2,
    "max_position_embeddings": 131072,
    "original_max_position_embeddings": 4096,
    "rope_scaling": {"type": "su", "short_factor": [1, 2], "long_factor": [4, 8]},
}
GEMMA_3 = {
    "model_type": "gemma3_text",
    "head_dim": 4,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}


# Known values


def test_theta_inside_rope_parameters():
    spec = RopeSpec.from_config({**LLAMA, "rope_parameters": {"rope_theta": 500000}})
    assert frequencies(spec) == approx([1, 0.001414214])


def test_gpt_oss():
    scaling = {"rope_type": "yarn", "factor": 32, "original_max_position_embeddings": 4096, "truncate": False}
    spec = RopeSpec.from_config({"model_type": "gpt_oss", "head_dim": 64, "rope_theta": 15e4, "rope_scaling": scaling})
    assert spec.is_neox
    assert gain(spec) == approx(1.346574)
    assert frequencies(spec)[[12, 17]] == approx([0.0067949595, 0.0001293187])


def test_llama_3_1():
    assert frequencies(RopeSpec.from_config(LLAMA_3_1))[[28, 32, 63]] == approx(
        [0.003211446, 5.2484616e-4, 3.068926e-7]
    )


def test_llama_4_scout():
    scaling = {**LLAMA3, "factor": 16.0, "high_freq_factor": 1.0}
    config = {"model_type": "llama4", "text_config": {"rope_scaling": scaling, "no_rope_layers": []}}
    spec = RopeSpec.from_config(config, layer=0)
    assert not spec.is_neox
    assert np.isfinite(spec.table(100)).all()
    assert frequencies(spec)[[34, 35]] == approx([5e5 ** (-34 / 64), 5e5 ** (-35 / 64) / 16])


def test_deepseek_v3():
    scaling = {"type": "yarn", "factor": 40, "mscale": 1.0, "mscale_all_dim": 1.0}
    spec = RopeSpec.from_config({"model_type": "deepseek_v3", "rope_scaling": scaling})
    assert (spec.head_size, spec.rotary_dim, spec.is_neox, gain(spec)) == (64, 64, False, 1)
    assert spec.softmax_scale_factor == approx(1.873854)


def test_deepseek_v4():
    config = {
        "model_type": "deepseek_v4",
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "rope_theta": 10000,
        "compress_rope_theta": 160000,
        "compress_ratios": [0, 4, 128],
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    }
    plain, sparse, heavy = (RopeSpec.from_config(config, layer=layer) for layer in range(3))
    for spec in (plain, sparse):
        assert (spec.head_size, spec.rotary_dim, spec.rotary_offset, spec.is_neox) == (512, 64, 448, False)
        assert (gain(spec), spec.softmax_scale_factor) == (1, 1)
    assert frequencies(plain) == approx(1e4 ** -(np.arange(32) / 32))
    assert frequencies(sparse)[20] == approx(2.9697778e-4)
    assert sparse == heavy == RopeSpec.from_config(config, layer="compress")


def test_draft_layers_answer_to_their_index():
    scaling = {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536}
    config = {"model_type": "deepseek_v4", "num_hidden_layers": 3, "compress_ratios": [128, 128, 4, 0]}
    config |= {"rope_scaling": scaling, "num_nextn_predict_layers": 1}
    assert frequencies(RopeSpec.from_config(config, layer=3)) == approx(1e4 ** -(np.arange(32) / 32))
    assert RopeSpec.from_config(config) == RopeSpec.from_config(config, layer=0)
    with pytest.raises(ValueError, match="layer must be from 0 to 3, got 4"):
        RopeSpec.from_config(config, layer=4)
    config = {"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_nextn_predict_layers": 1}
    assert RopeSpec.from_config(config, layer=61) == RopeSpec.from_config(config)


def test_exaone_4_rotates_only_sliding_layers():
    config = {"model_type": "exaone4", "sliding_window": 4096, "layer_types": ["sliding_attention", "full_attention"]}
    assert [RopeSpec.from_config(config, layer=layer).rotary_dim for layer in (0, 1)] == [128, 0]


def test_hunyuan_alpha():
    config = {"model_type": "hunyuan_v1_dense", "head_dim": 8, "rope_theta": 1e4}
    scaling = {"type": "dynamic", "alpha": 1000, "factor": 1, "beta_fast": 32, "beta_slow": 1, "mscale_all_dim": 1}
    spec = RopeSpec.from_config({**config, "rope_scaling": scaling})
    assert frequencies(spec) == approx([1, 1e-2, 1e-4, 1e-6])
    assert frequencies(spec, seq_len=10**6) == approx([1, 1e-2, 1e-4, 1e-6])


def test_phimoe_has_a_gain_for_each_length():
    scaling = {"type": "longrope", "short_factor": [1, 2], "long_factor": [4, 8], "short_mscale": 1.25}
    scaling |= {"long_mscale": 1.5, "original_max_position_embeddings": 4096}
    spec = RopeSpec.from_config({"model_type": "phimoe", "head_dim": 4, "rope_theta": 1e4, "rope_scaling": scaling})
    assert (gain(spec), spec.table(1, seq_len=4097)[0, 0]) == (1.25, 1.5)
    assert frequencies(spec, seq_len=4097) == approx([1 / 4, 0.01 / 8])


def test_nanochat_turns_backwards():
    spec = RopeSpec.from_config({"model_type": "nanochat", "head_dim": 2})
    assert rotate(spec, [1, 0]) == approx([np.cos(1), -np.sin(1)])
    assert spec.op() == spec.op(inverse=True)


def test_wrapper_gives_its_own_defaults():
    config = {"model_type": "voxtral", "text_config": {"model_type": "llama", "head_dim": 4}}
    assert frequencies(RopeSpec.from_config(config)) == approx([1, 1e-4])


def test_jetmoe_head():
    assert RopeSpec.from_config({"model_type": "jetmoe", "kv_channels": 128}).head_size == 128


MROPE = {"head_dim": 8, "rope_scaling": {"rope_type": "default", "mrope_section": [2, 1, 1]}}


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "paddleocr_vl", **MROPE},
        {"model_type": "paddleocr_vl", "text_config": MROPE},
        {"model_type": "qwen2_5_omni", "thinker_config": {"text_config": MROPE}, "talker_config": {"head_dim": 64}},
    ],
)
def test_wrapper_with_mrope(config):
    spec = RopeSpec.from_config(config)
    assert (spec.head_size, spec.mrope_section, spec.mrope_interleaved) == (8, (2, 1, 1), False)


@pytest.mark.parametrize(
    ("model_type", "rotary_dim", "is_neox"),
    [
        ("kimi_k2", 64, False),
        ("minimax_m2", 128, True),
        ("mllama", 128, True),
        ("starcoder2", 128, True),
        ("falcon", 64, True),
        ("LLAMA", 128, True),
    ],
)
def test_model_needs_no_hint(model_type, rotary_dim, is_neox):
    spec = RopeSpec.from_config({"model_type": model_type})
    assert (spec.rotary_dim, spec.is_neox) == (rotary_dim, is_neox)


def test_gemma_3_scales_only_global_layers():
    assert frequencies(RopeSpec.from_config(GEMMA_3, layer="sliding_attention")) == approx([1, 0.01])
    assert frequencies(RopeSpec.from_config(GEMMA_3, layer="full_attention")) == approx([1 / 8, 0.001 / 8])


def test_phi_3():
    spec = RopeSpec.from_config(PHI_3)
    assert gain(spec) == approx(1.190238)
    assert frequencies(spec, seq_len=4096) == approx([1, 0.01 / 2])
    assert frequencies(spec, seq_len=4097) == approx([1 / 4, 0.01 / 8])


def test_pythia():
    config = {"model_type": "gpt_neox", "hidden_size": 16, "num_attention_heads": 2, "rotary_pct": 0.5}
    spec = RopeSpec.from_config({**config, "rotary_emb_base": 10000})
    assert rotate(spec, range(1, 9)) == approx([-1.984111, 1.959901, 2.462378, 4.019800, 5, 6, 7, 8])
    assert frequencies(RopeSpec.from_config({**config, "rotary_emb_base": 100})) == approx([1, 0.1])


def test_gpt_j():
    spec = RopeSpec.from_config({"model_type": "gptj", "n_embd": 16, "n_head": 2, "rotary_dim": 4, "rotary": True})
    assert rotate(spec, range(1, 9)) == approx([-1.142640, 1.922076, 2.959851, 4.029800, 5, 6, 7, 8])


# Files

CLEAN = json.dumps(LLAMA_3_1, indent=2)


@pytest.mark.parametrize(
    "data",
    [
        pytest.param(CLEAN.encode("utf-8-sig"), id="bom"),
        pytest.param(CLEAN.encode("utf-16"), id="utf-16"),
        pytest.param(CLEAN.replace("\n", "\r\n").encode(), id="crlf"),
        pytest.param(CLEAN.replace("rope_type", "type").encode(), id="type"),
        pytest.param(CLEAN.replace(".0", "").encode(), id="whole-floats"),
        pytest.param(CLEAN.replace("8192", "8192.0").replace("128", "128.0").encode(), id="float-integers"),
        pytest.param(
            CLEAN.replace("{", '{"partial_rotary_factor": null, "rope_parameters": null,').encode(), id="null"
        ),
    ],
)
def test_saved_file_equals_clean_one(tmp_path, data):
    (tmp_path / "config.json").write_bytes(data)
    assert RopeSpec.from_config(tmp_path / "config.json") == RopeSpec.from_config(LLAMA_3_1)


def test_folder_and_string(tmp_path):
    (tmp_path / "config.json").write_text(CLEAN)
    assert RopeSpec.from_config(str(tmp_path)) == RopeSpec.from_config(LLAMA_3_1)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "not valid JSON: it is empty"),
        (b'{\n"a": 1,\n// two\n}', "not valid JSON.*line 3.*// two"),
        (b"[" * 100000, "not valid JSON"),
        (b"[]", "must hold a JSON object"),
        ('{"name": "Zoë"}'.encode("cp1252"), "not UTF-8"),
    ],
    ids=["empty", "comment", "deep", "list", "cp1252"],
)
def test_broken_file(tmp_path, data, message):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(ValueError, match=f"config.json .*{message}"):
        RopeSpec.from_config(tmp_path)


def test_huge_file(tmp_path):
    (tmp_path / "config.json").write_text(CLEAN.ljust((16 << 20) + 1))
    with pytest.raises(ValueError, match="over 16 MiB"):
        RopeSpec.from_config(tmp_path)


def test_missing_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"config\.json does not exist"):
        RopeSpec.from_config(tmp_path)


@pytest.mark.parametrize("text", [CLEAN, "\n" + CLEAN * 100])
def test_json_text_in_place_of_a_path(text):
    with pytest.raises(ValueError, match=r"JSON text.*json\.loads"):
        RopeSpec.from_config(text)


def test_repeated_key(tmp_path):
    (tmp_path / "config.json").write_text(CLEAN[:-1] + ', "rope_scaling": null}')
    with pytest.warns(UserWarning, match="rope_scaling appears more than once"):
        spec = RopeSpec.from_config(tmp_path)
    assert spec == RopeSpec.from_config({**LLAMA_3_1, "rope_scaling": None})


# Keys


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_scaling": {"type": "ntk"}}, "rope_scaling.type is the unknown rope type 'ntk'"),
        ({"rope_scaling": {"rope_type": 3}}, "rope_scaling.rope_type must be a string"),
        ({"rope_scaling": {"rope_type": "linear"}}, "no value for rope_scaling.factor"),
        ({"rope_scaling": {"rope_type": "yarn"}}, "no value for rope_scaling.factor"),
        ({"rope_scaling": {**LLAMA3, "low_freq_factor": None}}, "no value for rope_scaling.low_freq_factor"),
        ({"rope_scaling": {**YARN, "factor": "4"}}, "rope_scaling.factor must be a positive number, got '4'"),
        ({"rope_scaling": {**YARN, "truncate": "false"}}, "truncate must be true or false"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "rope_theta must be over 1"),
        ({"rope_scaling": YARN, "partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5.*whole heads"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_scaling": {**PHI_3["rope_scaling"], "type": "longrope"}, "head_dim": 8}, "short_factor must have 4"),
        ({**PHI_3, "rope_scaling": {**PHI_3["rope_scaling"], "long_factor": [1, 0]}}, "long_factor must be"),
        ({"rope_parameters": {"full_attention": YARN}}, "rope_parameters has a block per layer type"),
        *(
            ({"rope_theta": bad}, "rope_theta must be")
            for bad in (0, -1, True, float("nan"), float("inf"), 10**400, 1e-320)
        ),
        *(({"head_dim": bad}, "head_dim must be a whole number") for bad in (0, 4.5, "4", 1 << 40)),
        ({"head_dim": 5}, "cannot rotate in pairs; check head_dim"),
        ({"head_dim": None, "hidden_size": 8}, "hidden_size / num_attention_heads"),
        ({"model_type": ["llama"]}, "model_type must be a string"),
        ({"model_type": "phi", "partial_rotary_factor": 50}, "partial_rotary_factor must be at most 1"),
        ({"model_type": "gptj", "rotary_dim": 512}, "rotary_dim must be a whole number from 1 to 256"),
        ({"model_type": "qwen2_vl", "rope_scaling": {"mrope_section": [1, 1, 1]}}, "mrope_section must sum to the 64"),
        ({"model_type": "qwen2_vl", "rope_scaling": {"mrope_section": [32, 32]}}, "mrope_section must have 3"),
        ({"model_type": "gemma4_text", "rope_scaling": YARN}, "rope_scaling must have a block for each"),
        (
            {"model_type": "gemma4_text", "rope_parameters": {"sliding_attention": {}, "full_attention": {}}},
            "no value for rope_parameters.sliding_attention.rope_theta",
        ),
        ({"model_type": "gemma4_text", "per_layer_config": {"30": {}}}, "per_layer_config.30 must name a layer"),
        ({"model_type": "gemma3_text", "layer_types": ["local"]}, "layer_types may hold only"),
        ({"model_type": "gemma3", "text_config": {"rope_theta": "x"}}, "text_config.rope_theta must be"),
        ({"layer_types": ["full_attention"], "num_hidden_layers": 2}, "layer_types has 1 entries"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers has 1 entries"),
        ({"model_type": "deepseek_v4", "head_dim": 512, "compress_ratios": [0, 7]}, "compress_ratios must be"),
        ({"model_type": "mistral3"}, "no text_config"),
        ({"model_type": "opt"}, "'opt' is not supported: it has no rotary embedding"),
        ({"model_type": "falcon", "alibi": "false"}, "alibi must be true or false"),
        ({"model_type": "jetmoe", "head_dim": None, "kv_channels": 0}, "kv_channels must be a whole number"),
        ({"model_type": "phimoe", "rope_scaling": YARN}, "unknown rope type 'yarn'"),
        ({"model_type": "kimi_linear", "mla_use_nope": False}, "mla_use_nope"),
        ({"model_type": "step3p5", "rope_theta": [1e4]}, "rope_theta has 1 entries, but there are 45 layers"),
        ({"model_type": "ernie4_5_vl_moe"}, "'ernie4_5_vl_moe' is not supported"),
    ],
)
def test_bad_key(keys, message):
    with pytest.raises(ValueError, match=message):
        RopeSpec.from_config({**LLAMA, **keys}, layer=0, is_neox=True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rope_thetta": 5e5}, "rope_thetta = 500000.0 is ignored"),
        ({"HeadDim": 8, "head_dim": None}, "HeadDim = 8 is ignored: the key is spelled head_dim"),
        ({"rope_scaling": {**YARN, "beta_fats": 8}}, "rope_scaling.beta_fats = 8 is ignored"),
        ({"per_layer_config": {"0": {"rope_theta": 5}}}, "per_layer_config.0.rope_theta = 5 is ignored"),
        ({"rope_theta": None}, "no value for rope_theta; 10000 is assumed"),
        ({"rope_parameters": {"rope_theta": None}}, "no value for rope_theta; 10000 is assumed"),
        ({"model_type": "gpt_neox"}, "head_dim = 4 is ignored"),
        ({"model_type": "deepseek_v2", "head_dim": 64, "rope_interleave": False}, "rope_interleave = False is ignored"),
    ],
)
def test_idle_key_warns_once_at_the_caller(keys, message):
    with pytest.warns(UserWarning, match=message) as caught:
        RopeSpec.from_config({**LLAMA, **keys})
    assert [each.filename for each in caught] == [__file__]


def test_keys_that_agree_or_are_unrelated_do_not_warn():
    extra = {"rope_interleaved": False, "rotary_pct": 1.0, "use_mrope": False, "properties": 1, "europe": 2}
    assert RopeSpec.from_config({**LLAMA, **extra}) == RopeSpec.from_config(LLAMA)


def test_type_spelling_that_transformers_overlooks():
    with pytest.warns(UserWarning, match="rope_scaling.type is taken as rope_type"):
        spec = RopeSpec.from_config({**GEMMA_3, "rope_scaling": {"type": "linear", "factor": 8}}, layer=5)
    assert spec == RopeSpec.from_config(GEMMA_3, layer=5)


def test_glm_4_1v_without_text_config():
    keys = {"partial_rotary_factor": 0.5, "rope_scaling": {"type": "default", "mrope_section": [4, 14, 14]}}
    spec = RopeSpec.from_config({"model_type": "glm4v", **keys})
    assert (spec.rotary_dim, spec.mrope_section) == (64, (4, 14, 14))


def test_config_is_left_unchanged():
    config = copy.deepcopy(GEMMA_3)
    RopeSpec.from_config(config, layer=0)
    assert config == GEMMA_3


# Unknown models


@pytest.mark.parametrize(("keys", "message"), [({"model_type": "novel"}, "'novel'"), ({}, "no model_type")])
def test_unknown_model_needs_the_pairing(keys, message):
    config = {**keys, "head_dim": 8, "rope_theta": 100, "rotary_pct": 0.5}
    with pytest.raises(ValueError, match=f"{message}.*is_neox="):
        RopeSpec.from_config(config)
    spec = RopeSpec.from_config(config, is_neox=False)
    assert (spec.head_size, spec.is_neox) == (8, False)
    assert frequencies(spec) == approx([1, 0.1])


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("deepseek_v3", {"qk_rope_head_dim": 32, "rope_scaling": {**YARN, "mscale": 1, "mscale_all_dim": 1}}),
        ("qwen3_vl_text", {"head_dim": 8, "rope_scaling": {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}),
        ("olmo3", {"head_dim": 8, "rope_parameters": {"full_attention": YARN, "sliding_attention": {}}}),
    ],
)
def test_unknown_model_is_read_like_its_relatives(model_type, keys):
    config = {**keys, "rope_theta": 5e5}
    known = RopeSpec.from_config({**config, "model_type": model_type}, layer="full_attention")
    assert RopeSpec.from_config(config, layer="full_attention", is_neox=known.is_neox) == known


def test_unknown_model_has_no_defaults():
    with pytest.raises(ValueError, match="no value for hidden_size"):
        RopeSpec.from_config({"rope_theta": 100}, is_neox=True)
    with pytest.warns(UserWarning, match="10000 is assumed"):
        assert RopeSpec.from_config({"head_dim": 4}, is_neox=True) == RopeSpec.from_config(LLAMA)


@pytest.mark.parametrize(
    "keys",
    [
        {"rope_ratio": 50},
        {"alibi": True},
        {"useAlibi": True},
        {"attn_config": {"rope_theta": 5e5}},
        {"d_kv": 16},
        {"qk_nope_dim": 16},
        {"mla_use_nope": True},
        {"use_dynamic_ntk": True},
        {"kv_channels": 16},
        {"swa_head_dim": 16},
        {"no_rope_layers": [0, 1]},
        {"position_embedding_type": "absolute"},
        {"sliding_window_pattern": 4},
        {"attn_layer_indices": [1]},
        {"layer_types": ["sliding_attention", "full_attention"]},
        {"rope_scaling": {"type": "linear", "factor": 1, "alpha": 1000}},
    ],
    ids=lambda keys: next(iter(keys)),
)
def test_unknown_model_warns_of_what_may_bear_on_positions(keys):
    with pytest.warns(UserWarning, match=next(iter(keys))) as caught:
        spec = RopeSpec.from_config({"model_type": "novel", "head_dim": 4, "rope_theta": 1e4, **keys}, is_neox=True)
    assert spec == RopeSpec.from_config(LLAMA)
    assert ["model does not" in str(each.message) for each in caught] == [False]


def test_unknown_model_is_silent_on_keys_that_agree():
    config = {"head_dim": 4, "rope_theta": 1e4, "alibi": False, "kv_channels": 4, "position_embedding_type": "rope"}
    config |= {"max_position_embeddings": 64, "v_head_dim": 2, "attention_bias": True, "composition": 1}
    config |= {"vision_config": {"rope_theta": 1}, "ffn_config": {"experts": 4}}
    assert RopeSpec.from_config(config, is_neox=True) == RopeSpec.from_config(LLAMA)


def test_own_code_may_add_rotation_to_a_model_without():
    config = {"model_type": "xlm-roberta", "head_dim": 4, "rotary_emb_base": 1e4, "auto_map": {"AutoModel": "a.B"}}
    assert RopeSpec.from_config(config, is_neox=True) == RopeSpec.from_config(LLAMA)


def test_is_neox_overrides_the_model():
    assert rotate(RopeSpec.from_config(LLAMA, is_neox=False), [1, 2, 3, 4])[0] == approx(-1.142640)


# Layers


@pytest.mark.parametrize(
    ("config", "layer", "message"),
    [
        (GEMMA_3, None, "pass layer=.*'full_attention', 'sliding_attention'"),
        ({"model_type": "llama4"}, None, "pass layer="),
        (GEMMA_3, 26, "layer must be from 0 to 25, got 26"),
        (GEMMA_3, -1, "layer must be from 0 to 25, got -1"),
        (GEMMA_3, "global", "layer must be an index or one of"),
        ({**LLAMA, "num_hidden_layers": 2}, 2, "layer must be from 0 to 1"),
        (LLAMA, "all", "layer must be an index or one of"),
        ({"model_type": "smollm3"}, "full_attention", "pass an index"),
    ],
)
def test_bad_layer(config, layer, message):
    with pytest.raises(ValueError, match=message):
        RopeSpec.from_config(config, layer=layer)


@pytest.mark.parametrize("model_type", ["smollm3", "gemma3_text", "llama4", "deepseek_v4", "lara_mini"])
def test_the_advice_on_layers_works(model_type):
    config = {"model_type": model_type} | ({"compress_ratios": [0, 4]} if model_type == "deepseek_v4" else {})
    with pytest.raises(ValueError, match="pass layer=, an index") as caught:
        RopeSpec.from_config(config)
    names = re.findall(r"'(\w+)'", str(caught.value))
    assert bool(names) == (model_type != "smollm3")
    for layer in (0, *names):
        RopeSpec.from_config(config, layer=layer)


def test_layer_is_optional_where_layers_are_alike():
    assert len({RopeSpec.from_config(LLAMA, layer=layer) for layer in (None, 5, np.int64(0), "full_attention")}) == 1
    assert RopeSpec.from_config({"model_type": "olmo3"}).rotary_dim == 128


def test_linear_attention_does_not_make_layer_necessary():
    dims = [RopeSpec.from_config({"model_type": "qwen3_5"}, layer=layer).rotary_dim for layer in (None, 0, 3)]
    assert dims == [64, 0, 64]


@pytest.mark.parametrize(
    ("config", "layer"),
    [
        ({"model_type": "llama4_text"}, 3),
        ({"model_type": "llama4_text", "no_rope_layers": [0, 1]}, "full_attention"),
        ({"model_type": "cohere2", "sliding_window": None}, None),
        ({"model_type": "nemotron_h", "rope_theta": 1e4}, None),
        ({"model_type": "kimi_linear", "mla_use_nope": True, "qk_rope_head_dim": 128, "rope_theta": 1e4}, None),
        ({"model_type": "falcon", "alibi": True, "hidden_size": 256, "num_attention_heads": 2}, None),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"], "position_embedding_type": "nope"}, None),
    ],
)
def test_layer_without_rotation(config, layer):
    spec = RopeSpec.from_config(config, layer=layer)
    assert spec.table(5).shape == (5, 0)
    assert rotate(spec, range(128)).tolist() == list(range(128))


# The table


@pytest.mark.parametrize("length", [0, 1, 256, 257, 131072])
def test_table_is_float64_rounded_once(length):
    table = RopeSpec.from_config({**LLAMA, "head_dim": 16}).table(length)
    angles = np.outer(np.arange(length), 1e4 ** -(np.arange(8) / 8))
    assert (table.dtype, table.shape, table.flags.c_contiguous) == (np.float32, (length, 16), True)
    np.testing.assert_allclose(table, np.hstack([np.cos(angles), np.sin(angles)]), rtol=6e-8, atol=1e-10)


def test_table_needs_little_more_memory_than_itself():
    spec = RopeSpec.from_config(LLAMA_3_1)
    tracemalloc.start()
    try:
        table = spec.table(131072)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.1 * table.nbytes


@pytest.mark.parametrize(
    "config", [PHI_3, {**LLAMA, "max_position_embeddings": 4096, "rope_scaling": {"type": "dynamic", "factor": 2}}]
)
def test_table_past_the_trained_context_needs_seq_len(config):
    spec = RopeSpec.from_config(config)
    with pytest.raises(ValueError, match=r"^seq_len is needed.*seq_len=4097"):
        spec.table(4097)
    short, long = (spec.table(4097, seq_len=seq_len) for seq_len in (4096, 4097))
    np.testing.assert_array_equal(short[:4096], spec.table(4096))
    assert not np.allclose(long, short)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda spec: spec.table(-1), ValueError, "length"),
        (lambda spec: spec.table(2**29 + 1), ValueError, "length must be at most 536870912"),
        (lambda spec: spec.table(4.0), TypeError, "length"),
        (lambda spec: spec.table(4, seq_len=-1), ValueError, "seq_len"),
        (lambda spec: spec.from_config(None), TypeError, "config"),
        (lambda spec: spec.from_config(LLAMA, layer=True), TypeError, "layer"),
        (lambda spec: spec.from_config(LLAMA, is_neox="false"), TypeError, "is_neox"),
    ],
)
def test_bad_argument(call, error, message):
    with pytest.raises(error, match=f"^{message}"):
        call(RopeSpec.from_config(LLAMA))


# The object


def test_op_takes_options():
    spec = RopeSpec.from_config(LLAMA)
    query, _ = spec.op(inverse=True)(rotate(spec, [1, 2, 3, 4])[None, None], None, [1], spec.table(2))
    assert query[0, 0] == approx([1, 2, 3, 4])


def test_spec_is_a_frozen_value():
    spec = RopeSpec.from_config(PHI_3)
    assert {pickle.loads(pickle.dumps(spec))} == {spec}
    assert spec != RopeSpec.from_config({**PHI_3, "rope_theta": 5})
    with pytest.raises(dataclasses.FrozenInstanceError):
        spec.head_size = 8


def test_repr_leaves_out_what_is_usual():
    assert repr(RopeSpec.from_config(LLAMA)) == "RopeSpec(head_size=4, rotary_dim=4, is_neox=True)"
    spec = RopeSpec.from_config({"model_type": "deepseek_v4"})
    assert repr(spec) == "RopeSpec(head_size=512, rotary_dim=64, is_neox=False, rotary_offset=448)"


def test_public_names():
    fields = {"head_size", "rotary_dim", "rotary_offset", "is_neox", "softmax_scale_factor"}
    fields |= {"mrope_section", "mrope_interleaved"}
    assert {name for name in dir(RopeSpec.from_config(LLAMA)) if name[0] != "_"} == {
        "from_config",
        "table",
        "op",
        *fields,
    }


def test_needs_neither_torch_nor_transformers():
    code = f"import sys, cuops; cuops.RopeSpec.from_config({LLAMA}).table(2); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert "cuops" in modules
    assert not {"torch", "transformers"} & set(modules)
