"""The signatures of all functions, and the argument orders of those that several libraries have."""

import inspect

import numpy as np
import pytest
from backends import run_python
from compat_calls import FUNCTIONS
from samples import INTERLEAVED, NEOX, X, rope_table

from cuops import compat
from cuops.compat import fastdeploy, flashinfer, vllm

FLASH = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
VARLEN = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
FLASH_3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0, "
    "return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn.flash_attn_func": f"q, k, v, {FLASH}",
    "flash_attn.flash_attn_qkvpacked_func": f"qkv, {FLASH}",
    "flash_attn.flash_attn_kvpacked_func": f"q, kv, {FLASH}",
    "flash_attn.flash_attn_varlen_func": f"q, k, v, {VARLEN}, {FLASH}, block_table=None",
    "flash_attn.flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {FLASH}",
    "flash_attn.flash_attn_varlen_kvpacked_func": f"q, kv, {VARLEN}, {FLASH}",
    "flash_attn.flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
    "flash_attn_3.flash_attn_func": f"q, k, v, {FLASH_3}",
    "flash_attn_3.flash_attn_varlen_func": f"q, k, v, {VARLEN}, seqused_q=None, seqused_k=None, {FLASH_3}",
    "flash_attn_3.flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, "
    "rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None, "
    "cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, q_descale=None, k_descale=None, "
    "v_descale=None, softmax_scale=None, causal=False, window_size=(-1, -1), attention_chunk=0, softcap=0.0, "
    "rotary_interleaved=True, scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, "
    "return_softmax_lse=False",
    "paddle.flashmask_attention": "query, key, value, startend_row_indices=None, dropout=0.0, causal=False, "
    "window_size=None, return_softmax_lse=False, return_seed_offset=False, fixed_seed_offset=None, rng_name='', "
    "training=True, name=None, softmax_scale=None, block_mask=None",
    "vllm.flash_attn_varlen_func": "q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k=None, "
    "seqused_k=None, q_v=None, dropout_p=0.0, softmax_scale=None, causal=False, window_size=None, softcap=0.0, "
    "alibi_slopes=None, deterministic=False, return_attn_probs=False, block_table=None, return_softmax_lse=False, "
    "out=None, scheduler_metadata=None, q_descale=None, k_descale=None, v_descale=None, num_splits=0, "
    "output_scale=None, fa_version=2, s_aux=None, cp_world_size=1, cp_rank=0, cp_tot_seqused_k=None, mask_mod=None, "
    "block_sparse_tensors=None, aux_tensors=None, aux_tensor_leading_dims=None, dynamic_causal=None, "
    "gather_kv_indices=None, gather_kv_valid_length=None",
    "fastdeploy.get_attn_mask_q": "cu_seqlens_q, cu_seqlens_k, attn_mask_kv=None, kv_token_num=0, columns=2",
    "fastdeploy.fused_rotary_position_encoding": "query, key, position_ids, cos_sin_cache, head_size, is_neox",
    "fastdeploy.merge_prefill_decode_output": "encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, "
    "seq_lens_this_time, cu_seq_q, head_num, head_dim, max_token",
    "vllm.rotary_embedding": "positions, query, key, head_size, cos_sin_cache, is_neox, rope_dim_offset=0, "
    "inverse=False",
    "vllm.fused_qk_norm_rope": "qkv, num_heads_q, num_heads_k, num_heads_v, head_dim, eps, q_weight, k_weight, "
    "cos_sin_cache, is_neox, position_ids, forced_token_heads_per_warp=-1",
    "flash_mla.flash_mla_with_kvcache": "q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, "
    "num_splits=None, softmax_scale=None, causal=False, is_fp8_kvcache=False, indices=None, attn_sink=None, "
    "extra_k_cache=None, extra_indices_in_kvcache=None, topk_length=None, extra_topk_length=None, out=None, "
    "enable_batch_invariant=False",
    "flash_mla.flash_mla_sparse_fwd": "q, kv, indices, sm_scale, d_v=512, attn_sink=None, topk_length=None, out=None",
    "vllm.concat_and_cache_mla": "kv_c, k_pe, kv_cache, slot_mapping, kv_cache_dtype, scale, skip_scale=False",
    "vllm.indexer_k_quant_and_cache": "k, kv_cache, slot_mapping, quant_block_size, kv_cache_dtype",
    "vllm.cp_gather_indexer_k_quant_cache": "kv_cache, dst_k, dst_scale, block_table, cu_seq_lens",
    "vllm.top_k_per_row_prefill": "logits, rowStarts, rowEnds, indices, numRows, stride0, stride1, topK",
    "vllm.top_k_per_row_decode": "logits, next_n, seq_lens, indices, numRows, stride0, stride1, topK",
    "vllm.persistent_topk": "logits, lengths, output, workspace, k, max_seq_len",
    "vllm.rms_norm": "out, input, weight, epsilon",
    "vllm.fused_add_rms_norm": "input, residual, weight, epsilon",
    "vllm.silu_and_mul": "out, x",
    "vllm.merge_attn_states": "output, prefix_output, prefix_lse, suffix_output, suffix_lse, output_lse=None, "
    "prefill_tokens_with_context=None, output_scale=None",
    "vllm.reshape_and_cache_flash": "key, value, key_cache, value_cache, slot_mapping, kv_cache_dtype, "
    "k_scale, v_scale",
    "vllm.fused_inv_rope_fp8_quant": "o, positions, cos_sin_cache, n_groups, heads_per_group, nope_dim=448, "
    "rope_dim=64, quant_group_size=128, tma_aligned_scales=False, quantize=True",
    "flashinfer.apply_rope_with_cos_sin_cache": "positions, query, key, head_size, cos_sin_cache, is_neox=True",
    "flashinfer.apply_rope_with_cos_sin_cache_inplace": "positions, query, key, head_size, cos_sin_cache, is_neox=True",
    "flashinfer.merge_state": "v_a, s_a, v_b, s_b",
    "flashinfer.merge_state_in_place": "v, s, v_other, s_other, mask=None",
    "flashinfer.merge_states": "v, s",
    "deep_gemm.fp8_einsum": "expr, a, b, d, c=None, recipe=(1, 128, 128), epilogue=None, use_128x4_sfd_layout=False",
    "deep_gemm.fp8_mqa_logits": "q, kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits=True, "
    "max_seqlen_k=0",
    "deep_gemm.fp8_paged_mqa_logits": "q, kv_cache, weights, context_lens, block_table, schedule_meta, "
    "max_context_len, clean_logits=False, indices=None",
}
ROTARIES = {
    "fastdeploy": lambda p, q, k, table, neox: fastdeploy.fused_rotary_position_encoding(q, k, p, table, 4, neox),
    "vllm": lambda p, q, k, table, neox: vllm.rotary_embedding(p, q, k, 4, table, neox),
    "flashinfer": lambda p, q, k, table, neox: flashinfer.apply_rope_with_cos_sin_cache_inplace(
        p, q, k, 4, table, neox
    ),
}


def signature(function):
    return ", ".join(str(p.replace(annotation=p.empty)) for p in inspect.signature(function).parameters.values())


@pytest.mark.parametrize("name", FUNCTIONS)
def test_signatures_are_upstreams(name):
    assert signature(FUNCTIONS[name]) == SIGNATURES[name]
    assert FUNCTIONS[name].__doc__


def test_the_package_holds_provide_and_the_modules():
    code = "import cuops; print(*[getattr(cuops.compat, name).__name__ for name in cuops.compat.__all__])"
    modules = {f"cuops.compat.{name.partition('.')[0]}" for name in FUNCTIONS}
    assert set(run_python(code).split()) == {"provide", *modules}
    assert not {name.partition(".")[2] for name in FUNCTIONS} & set(vars(compat))


@pytest.mark.parametrize("library", ROTARIES)
def test_rotary_works_in_place_and_returns_none(backend, library):
    for is_neox, expected in ((True, NEOX), (False, INTERLEAVED)):
        query, key = backend.put(np.float32([X + X, X + X])), backend.put(-np.float32([X, X]))
        arguments = (backend.put([1, 0]), query, key, backend.put(rope_table(2, 4)), is_neox)
        assert backend.run(ROTARIES[library], *arguments) is None
        np.testing.assert_allclose(backend.get(query), [expected + expected, X + X], atol=1e-6)
        np.testing.assert_allclose(-backend.get(key), [expected, X], atol=1e-6)


def test_vllm_rotary_with_an_offset_backwards_and_without_a_key(backend):
    query, table = backend.put(np.float32([[9, 9, *NEOX]])), backend.put(rope_table(2, 4))
    backend.run(vllm.rotary_embedding, backend.put([1]), query, None, 6, table, True, 2, True)
    np.testing.assert_allclose(backend.get(query), [[9, 9, *X]], atol=2e-6)


@pytest.mark.parametrize(("pairs", "firsts"), [(None, [0, 0, 1]), ([0, 0, 0, 2], [1, 1, 2])])
def test_get_attn_mask_q(backend, pairs, firsts):
    offsets, pairs = (backend.put(np.int32([0, 2])), backend.put(np.int32([0, 3]))), pairs and backend.put(pairs)
    mask = backend.get(backend.run(fastdeploy.get_attn_mask_q, *offsets, pairs, 3, columns=4))
    assert mask.dtype == np.int32
    assert mask.tolist() == [[[[2, 2, 0, first] for first in firsts]]]


def test_merge_prefill_decode_output(backend):
    target, source = backend.put(np.zeros((11, 160), np.float16)), backend.put(np.ones((11, 160), np.float16))
    vectors = [backend.put(np.int32(values)[:, None]) for values in ([2, 0], [0, 30], [2, 9], [0, 2, 11])]
    assert backend.run(fastdeploy.merge_prefill_decode_output, target, source, *vectors, 2, 80, 1) is None
    assert backend.get(target).tolist() == [[0] * 160] * 2 + [[1] * 160] * 9


@pytest.mark.parametrize(("head_size", "is_neox", "name"), [([4], True, "head_size"), (4, "yes", "is_neox")])
def test_bad_settings_are_named(head_size, is_neox, name):
    with pytest.raises(TypeError, match=name):
        vllm.rotary_embedding([1], np.float32([X]), None, head_size, rope_table(2, 4), is_neox)
