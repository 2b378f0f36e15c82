"""vLLM's kernels, from `vllm._custom_ops`, `vllm.vllm_flash_attn` and `vllm.models.deepseek_v4.common.ops`."""

from cuops.compat.vllm._attention import flash_attn_varlen_func, merge_attn_states
from cuops.compat.vllm._caches import (
    concat_and_cache_mla,
    cp_gather_indexer_k_quant_cache,
    indexer_k_quant_and_cache,
    reshape_and_cache_flash,
)
from cuops.compat.vllm._layer import fused_add_rms_norm, rms_norm, silu_and_mul
from cuops.compat.vllm._rotary import fused_inv_rope_fp8_quant, fused_qk_norm_rope, rotary_embedding
from cuops.compat.vllm._top_k import persistent_topk, top_k_per_row_decode, top_k_per_row_prefill

__all__ = [
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "flash_attn_varlen_func",
    "fused_add_rms_norm",
    "fused_inv_rope_fp8_quant",
    "fused_qk_norm_rope",
    "indexer_k_quant_and_cache",
    "merge_attn_states",
    "persistent_topk",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "silu_and_mul",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
]
