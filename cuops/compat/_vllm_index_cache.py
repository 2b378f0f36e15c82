"""The functions of `cuops.compat.vllm` that write and read the index cache."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.indexer.append import IndexAppend
from cuops._ops.indexer.cache import KEY_SIZE
from cuops._ops.indexer.gather import IndexGather
from cuops.compat._shared import _op


def indexer_k_quant_and_cache(
    k: Array, kv_cache: Array, slot_mapping: Array, quant_block_size: int, kv_cache_dtype: str
) -> None:
    """`IndexAppend`. Scales are powers of two if `kv_cache_dtype` is "ue8m0", and are not rounded otherwise."""
    if quant_block_size != KEY_SIZE:
        raise NotImplementedError(f"quant_block_size is {quant_block_size}, but cuops has only {KEY_SIZE}")
    if kv_cache_dtype in ("mxfp8", "mxfp4"):
        raise NotImplementedError(f"kv_cache_dtype is {kv_cache_dtype!r}, but cuops has only float32 scales")
    _op(IndexAppend, _exact_scales=kv_cache_dtype != "ue8m0", _spare_entries=True)(k, kv_cache, slot_mapping)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Array, dst_k: Array, dst_scale: Array, block_table: Array, cu_seq_lens: Array
) -> None:
    """Packs each sequence's keys into `dst_k` `[N, 128]`, and their scales into `dst_scale`, bytes `[N, 4]`.

    Rows past `cu_seq_lens[-1]` stay as they are.
    """
    _op(IndexGather)._run((kv_cache, dst_k, dst_scale, block_table, cu_seq_lens))
