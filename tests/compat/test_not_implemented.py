"""What an upstream takes and cuops lacks raises NotImplementedError, on which a caller can fall back."""

import inspect

import ml_dtypes
import numpy as np
import pytest
from backends import BFLOAT16, FP8
from compat_calls import calls
from paddle_arrays import to_paddle

from cuops.compat._attention import _without_gradient
from cuops.compat.flash_attn import flash_attn_varlen_func, flash_attn_with_kvcache

PAGED, Q_V = "vllm.flash_attn_varlen_func", "vllm.flash_attn_varlen_func q_v"
DENSE, SPARSE = "flash_mla.flash_mla_with_kvcache", "flash_mla.flash_mla_with_kvcache sparse"
FLASH, VARLEN = "flash_attn.flash_attn_func", "flash_attn.flash_attn_varlen_func"
FLASH_3, KVCACHE_3 = "flash_attn_3.flash_attn_func", "flash_attn_3.flash_attn_with_kvcache"
APPEND, EINSUM = "vllm.concat_and_cache_mla", "deep_gemm.fp8_einsum"
OFFSETS = np.int32([0, 1, 5])


def zeros(*shape, dtype=BFLOAT16):
    return np.zeros(shape, dtype)


def each(names, *shape, dtype=BFLOAT16):
    return {name: zeros(*shape, dtype=dtype) for name in names.split()}


PACKED = {**each("k v", 5, 2, 32), "block_table": None}
LACKING = [
    *[(PAGED, {name: 2}, name) for name in ("cp_world_size", "dropout_p", "mask_mod", "output_scale")],
    (PAGED, {"cp_tot_seqused_k": OFFSETS[1:]}, "cp_tot_seqused_k"),
    (PAGED, PACKED, "seqused_k"),
    (PAGED, {**PACKED, "cu_seqlens_k": OFFSETS, "fa_version": 4}, "seqused_k"),
    (PAGED, {**PACKED, **each("k v", 5, 2, 32, dtype=FP8), "cu_seqlens_k": OFFSETS, "seqused_k": None}, "float8"),
    (PAGED, each("k v", 2, 7, 2, 32, dtype=ml_dtypes.float8_e5m2), "float8_e5m2"),
    (PAGED, {"q": zeros(5, 2, 576), "k": zeros(2, 7, 1, 576), "v": zeros(2, 7, 1, 512)}, "up to 512"),
    (Q_V, {"q_v": zeros(5, 2, 1024), "v": zeros(5, 2, 1, 1024)}, "heads of 1024"),
    (Q_V, {"q": zeros(5, 2, 16), "k": zeros(5, 2, 1, 16)}, "total head size of 80"),
    (Q_V, {"k": zeros(5, 2, 2, 32), "v": zeros(5, 2, 2, 64)}, "v has 2 heads"),
    (Q_V, {"gather_kv_indices": OFFSETS, "cu_seqlens_k": OFFSETS, "block_table": None}, "gather_kv_indices"),
    (DENSE, {"k_cache": zeros(5, 2, 2, 96)}, "k_cache has 2 heads"),
    (SPARSE, {"q": zeros(1, 5, 2, 512), "k_cache": zeros(5, 2, 1, 528, dtype="u1")}, "V4.1"),
    (SPARSE, {"q": zeros(1, 5, 2, 576), "k_cache": zeros(5, 2, 1, 352, dtype="u1")}, "NVFP4"),
    (SPARSE, {"extra_k_cache": zeros(5, 2, 1, 288, dtype="u1"), "extra_indices_in_kvcache": [[[0]] * 5]}, "FP4"),
    (APPEND, {"kv_c": zeros(5, 1024), "kv_cache": zeros(5, 2, 1056, dtype=FP8)}, "up to 576"),
    ("vllm.indexer_k_quant_and_cache", {"kv_cache_dtype": "mxfp8"}, "mxfp8"),
    (APPEND, {"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
    (f"{APPEND} no tail", {"kv_c": zeros(5, 512, dtype="f2"), "k_pe": zeros(5, 0, dtype="f2")}, "float16"),
    (EINSUM, {"b": (zeros(2, 12, 256, dtype=FP8), zeros(2, 1, 2, dtype="f4"))}, "multiples of 8 rows"),
    (EINSUM, {"b": (zeros(2, 256, 8, dtype=FP8).swapaxes(1, 2), zeros(2, 1, 2, dtype="f4"))}, "last axis"),
    (FLASH, each("q k v", 1, 5, 2, 516), "up to 512"),
    (FLASH, each("q k v", 1, 5, 2, 32, dtype=FP8), "query is float8_e4m3fn"),
    (VARLEN, {"block_table": OFFSETS[:2, None], "dropout_p": 0.1}, "with block_table, dropout_p"),
    (FLASH_3, {"attention_chunk": 4}, "attention_chunk"),
    (FLASH_3, {"qv": zeros(1, 5, 2, 32)}, "qv"),
    (KVCACHE_3, {"rotary_seqlens": OFFSETS[:1]}, "rotary_seqlens"),
    (KVCACHE_3, {"cu_seqlens_q": OFFSETS}, "with cu_seqlens_q, k"),
    (KVCACHE_3, {"v_cache": zeros(2, 7, 2, 64), "v": zeros(1, 5, 2, 64)}, "v_cache"),
    ("paddle.flashmask_attention", each("query key value", 1, 5, 2, 36), "multiple of 8"),
]


@pytest.mark.parametrize(("name", "change", "message"), LACKING, ids=[f"{name}: {text}" for name, _, text in LACKING])
def test_options_and_arrays(name, change, message):
    call = calls()[name]
    before, given = call.map(np.ndarray.tobytes), inspect.signature(call.function).bind(*call.arguments).arguments
    with pytest.raises(NotImplementedError, match=message):
        call.function(**given | change)
    assert call.map(np.ndarray.tobytes) == before


def test_gradient_of_attention_over_pages():
    torch = pytest.importorskip("torch")
    query, pages, offsets = torch.ones(1, 1, 8, requires_grad=True), torch.ones(1, 4, 1, 8), torch.arange(2)
    paged = flash_attn_varlen_func(query, pages, pages, offsets, offsets, 1, 1, block_table=offsets[None, :1])
    for out in (
        paged,
        flash_attn_with_kvcache(query[None], pages, pages.clone(), query[None], query[None], cache_seqlens=1),
    ):
        assert out.eq(1).all()
        with pytest.raises(NotImplementedError, match="gradient"):
            out.sum().backward()


def test_gradients_in_paddle():
    paddle = pytest.importorskip("paddle")
    call = calls()["paddle.flashmask_attention"].map(lambda array: to_paddle(paddle, array))
    call.arguments[0].stop_gradient = False
    with pytest.raises(NotImplementedError, match="gradient"):
        call()


@pytest.mark.parametrize(("name", "option"), [(EINSUM, "recipe"), (FLASH, "dropout_p"), (PAGED, "dropout_p")])
def test_none_is_a_wrong_type_and_no_missing_option(name, option):
    call = calls()[name]
    given = inspect.signature(call.function).bind(*call.arguments).arguments
    with pytest.raises(TypeError, match=f"^{option} is None"):
        call.function(**given | {option: None})


def test_other_error_that_mentions_a_gradient():
    with pytest.raises(ValueError, match="gradient"):
        _without_gradient(float, "gradient")
