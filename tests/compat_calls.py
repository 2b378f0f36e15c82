"""A small call of each function in the modules of `cuops.compat`, with the options that its engine may pass."""

import dataclasses
import re
from collections.abc import Callable

import numpy as np
from backends import FP8, assert_same_bits

from cuops._core import Inputs
from cuops._ops.indexer.scores import example_arguments
from cuops.compat import deep_gemm, fastdeploy, flash_attn, flash_attn_3, flash_mla, flashinfer, paddle, vllm


@dataclasses.dataclass
class Call:
    function: Callable
    arguments: tuple

    def map(self, convert):
        """The same call on `convert(array)` of each array."""

        def each(value):
            if isinstance(value, tuple):
                return tuple(map(each, value))
            return convert(value) if hasattr(value, "shape") else value

        return Call(self.function, each(self.arguments))

    def __call__(self, function=None):
        """Returns the new arrays."""
        result = (function or self.function)(*self.arguments)
        return [] if result is None else list(result) if isinstance(result, tuple) else [result]

    def check(self, placed, new, get):
        """Fails unless `placed`, a copy of this NumPy call that has returned `new`, did what this one does."""
        host, actual, expected = self.map(np.copy), list(new), []
        expected += host()
        placed.map(actual.append), host.map(expected.append)
        for array, wanted in zip(actual, expected, strict=True):
            assert_same_bits(get(array), wanted)


def calls(tokens=5):
    inputs, t = Inputs(tokens), tokens
    positions, table = inputs.rope(64).values()
    query, key, other = (inputs.normal(t, 2, 128) for _ in range(3))
    lse, other_lse = inputs.normal(2, t, 2, dtype="float32")
    offsets, ones = np.int32([0, 1, t]), np.ones(t + 3, np.int32)
    caches, scales = np.zeros((2, t, 2, 2, 128), FP8), np.float32([0.5, 0.03])
    unrotate = (inputs.normal(t, 4, 512), positions, table, 2, 2, 448, 64, 128)
    qkv, pages = inputs.normal(t, 3, 2, 32), inputs.normal(2, 2, t + 2, 2, 32)
    q, k, v = (np.ascontiguousarray(qkv[:, i]) for i in range(3))
    latent, rows, slots = inputs.normal(t, 2, 96), inputs.normal(t, 2, 1, 96), np.arange(2 * t, dtype=np.int32)
    logits, chosen = inputs.normal(t, 40, dtype="float32"), np.zeros((t, 8), np.int32)
    ends = inputs.rng.integers(1, 41, t, np.int32)
    index, (index_keys, index_scales) = example_arguments(Inputs(t), 32, False), Inputs(t).quantised(2 * t, 128)
    listed = {
        "flash_mla.flash_mla_with_kvcache": (latent[None], rows, slots[None, :2], ones[:1] + 2, 64, None),
        "flash_mla.flash_mla_with_kvcache sparse": (
            *(latent[None], rows, None, None, 64, None, None, 0.1, False, True),
            *(slots.reshape(1, t, 2), lse[0].copy()),
        ),
        "flash_mla.flash_mla_sparse_fwd": (latent, rows.reshape(-1, 1, 96), slots.reshape(t, 1, 2), 0.1, 64),
        "vllm.concat_and_cache_mla": (
            *(inputs.normal(t, 64), inputs.normal(t, 32), np.zeros((t, 2, 96), FP8)),
            *(2 * np.arange(t), "fp8", scales[:1]),
        ),
        "vllm.flash_attn_varlen_func q_v": (
            *(q, rows[..., 64:].copy(), rows[..., :64].copy(), t, offsets, t, None, np.int32([2, 1])),
            *(latent[..., :64].copy(), 0.0, None, True, None, 0.0, None, False, False, np.int32([[1], [0]])),
        ),
        "flash_attn.flash_attn_func": (q[None], k[None], v[None], 0.0, None, True, (2, -1), 0.0, None, False, True),
        "flash_attn.flash_attn_qkvpacked_func": (qkv[None],),
        "flash_attn.flash_attn_kvpacked_func": (q[None], qkv[None, :, 1:].copy()),
        "flash_attn.flash_attn_varlen_func": (q, k, v, offsets, offsets, 9, 9),
        "flash_attn.flash_attn_varlen_qkvpacked_func": (qkv, offsets, 9),
        "flash_attn.flash_attn_varlen_kvpacked_func": (q, qkv[:, 1:].copy(), offsets, offsets, 9, 9),
        "flash_attn.flash_attn_with_kvcache": (
            *(q[None], *pages, k[None], v[None], table[:, :8].copy(), table[:, 32:40].copy()),
            *(ones[:1].copy(), ones[:1].copy()),
        ),
        "flash_attn.flash_attn_func odd heads": tuple(array[None, ..., :20].copy() for array in (q, k, v)),
        "flash_attn_3.flash_attn_func": (q[None], k[None], v[None], None, True),
        "flash_attn_3.flash_attn_varlen_func": (q, k, v, offsets, offsets.copy(), 9, 9),
        "flash_attn_3.flash_attn_with_kvcache": (q[None], *pages, k[None], v[None], None, None, None, ones[:1].copy()),
        "paddle.flashmask_attention": (q[None], k[None], v[None], np.tile(np.int32([t - 1, 1]), (1, 1, t, 1))),
        "vllm.flash_attn_varlen_func": (
            *(q, *pages, t, offsets, t, None, np.int32([2, t]), None, 0.0, None, True, [-1, -1], 0.0, None, False),
            *(False, np.int32([[1], [0]]), True),
        ),
        "fastdeploy.get_attn_mask_q": (np.int32([0, 1, 3, 0, 0, 0, 0]), offsets, None, t),
        "fastdeploy.fused_rotary_position_encoding": (query, key, np.append(positions, [-1, -1]), table, 128, False),
        "fastdeploy.merge_prefill_decode_output": (
            *(query, other[:, None], 0 * ones, ones, ones[:t], np.arange(t + 1, dtype=np.int32)),
            *(4, 64, 1),
        ),
        "flashinfer.apply_rope_with_cos_sin_cache": (positions, query, key, 128, table),
        "flashinfer.apply_rope_with_cos_sin_cache_inplace": (positions, query, key, 128, table),
        "flashinfer.merge_state": (query, lse.astype(np.float16), other, other_lse),
        "flashinfer.merge_state_in_place": (query, lse, other, other_lse, positions % 2 == 0),
        "flashinfer.merge_states": (inputs.normal(t, 3, 2, 128), inputs.normal(t, 3, 2, dtype="float16")),
        "vllm.rotary_embedding": (positions, query, None, 128, table, True),
        "vllm.rms_norm": (np.zeros_like(query), query, inputs.normal(128), 1e-5),
        "vllm.concat_and_cache_mla no tail": (
            *(inputs.normal(t, 512), inputs.normal(t, 64)[:, :0].copy(), np.zeros((t, 2, 528), np.uint8)),
            *(2 * np.arange(t), "fp8_ds_mla", scales[:1], False),
        ),
        "vllm.rms_norm layers": (*inputs.normal(2, 3, t, 128), inputs.normal(3, 128), 1e-5),
        "vllm.fused_add_rms_norm": (query, other, inputs.normal(128), 1e-5),
        "vllm.silu_and_mul": (np.zeros_like(query), inputs.normal(t, 2, 256)),
        "vllm.fused_qk_norm_rope": (
            *(inputs.normal(t, 8 * 128), 4, 2, 2, 128, 1e-5),
            *(inputs.normal(128), inputs.normal(128), table, True, positions),
        ),
        "vllm.merge_attn_states": (
            *(np.zeros(query.shape, FP8), query, lse.T.copy(), other, other_lse.T.copy()),
            *(np.zeros((2, t), np.float32), t - 2, scales[1:]),
        ),
        "vllm.reshape_and_cache_flash": (key, other, *caches, 2 * np.arange(t), "fp8", scales, scales[::-1].copy()),
        "vllm.indexer_k_quant_and_cache": (
            *(inputs.normal(t, 128), np.zeros((t, 4, 132), np.uint8), 3 * np.arange(t), 128, "ue8m0"),
        ),
        "vllm.cp_gather_indexer_k_quant_cache": (
            *(inputs.rng.integers(0, 120, (t, 4, 132), np.uint8), np.zeros((t, 128), FP8), np.zeros((t, 4), np.uint8)),
            *(slots.reshape(2, t) // 2, offsets),
        ),
        "vllm.top_k_per_row_prefill": (logits, ones[:t], ends, chosen, t, 40, 1, 8),
        "vllm.top_k_per_row_decode": (logits, 1, ends, chosen, t, 40, 1, 8),
        "vllm.persistent_topk": (logits, ends, chosen, np.zeros(16, np.uint8), 8, 40),
        "vllm.fused_inv_rope_fp8_quant": unrotate,
        "vllm.fused_inv_rope_fp8_quant packed": (*unrotate, True),
        "vllm.fused_inv_rope_fp8_quant plain": (*unrotate, False, False),
        "deep_gemm.fp8_mqa_logits": (
            *(index["query"], (index_keys, index_scales[:, 0]), index["weights"]),
            *(slots[:t] % 3, slots[t:].copy()),
        ),
        "deep_gemm.fp8_paged_mqa_logits": (
            *(index["query"][:, None], index["cache"][:, :, None], index["weights"], index["seq_lens"][:, None]),
            *(index["block_table"], None, 83, True),
        ),
        "deep_gemm.fp8_einsum": (
            *("bhr,hdr->bhd", inputs.quantised(t, 2, 256), inputs.quantised(2, 8, 256, block_rows=128)),
            np.zeros((t, 2, 8), np.float32),
        ),
        "deep_gemm.fp8_einsum row scales": (
            *("bhr,hdr->bhd", inputs.quantised(t, 2, 256), inputs.quantised(2, 8, 256)),
            *(np.zeros((t, 2, 8), np.float32), None, (1, 1, 128)),
        ),
    }
    return {name: Call(FUNCTIONS[name.split()[0]], arguments) for name, arguments in listed.items()}


FUNCTIONS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": getattr(module, name)
    for module in (deep_gemm, fastdeploy, flash_attn, flash_attn_3, flash_mla, flashinfer, paddle, vllm)
    for name in module.__all__
    if name not in ("FlashMLASchedMeta", "get_mla_metadata", "get_paged_mqa_logits_metadata")  # which read no arrays
}
NAMES = tuple(calls())
ALLOCATING = tuple(
    name
    for name in NAMES
    if FUNCTIONS[name.split()[0]].__annotations__["return"] != "None" and not re.search("kvcache|odd", name)
)
"""Those that write neither an argument nor a copy of one."""
