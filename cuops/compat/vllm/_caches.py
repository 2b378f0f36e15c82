"""vLLM's functions that write and read paged caches."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.attention.latent.append import LatentAppend
from cuops._ops.cache.append import CacheAppend
from cuops._ops.indexer.append import QuantAndCache
from cuops._ops.indexer.cache import KEY_SIZE
from cuops._ops.indexer.gather import IndexGather
from cuops.compat._shared import _op

_MLA_CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_ds_mla")


def reshape_and_cache_flash(
    key: Array,
    value: Array,
    key_cache: Array,
    value_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str,
    k_scale: Array,
    v_scale: Array,
) -> None:
    """`CacheAppend`. The scales count only if `kv_cache_dtype` is "fp8" or "fp8_e4m3"."""
    if kv_cache_dtype in ("auto", "float16", "bfloat16"):
        return _op(CacheAppend, _unquantized=True)(key, value, key_cache, value_cache, slot_mapping)
    if kv_cache_dtype not in ("fp8", "fp8_e4m3"):
        raise NotImplementedError(f"kv_cache_dtype is {kv_cache_dtype!r}, but cuops has only 'auto' and 'fp8_e4m3'")
    _op(CacheAppend)(key, value, key_cache, value_cache, slot_mapping, k_scale=k_scale, v_scale=v_scale)


def concat_and_cache_mla(
    kv_c: Array,
    k_pe: Array,
    kv_cache: Array,
    slot_mapping: Array,
    kv_cache_dtype: str,
    scale: Array,
    skip_scale: bool = False,
) -> None:
    """`LatentAppend` of the pair. `scale` counts only for "fp8" and "fp8_e4m3", and not with `skip_scale`.

    With "fp8_ds_mla" and an empty `k_pe`, a row of 656 bytes ends with zeros, and one of 528 with its scales.
    """
    if kv_cache_dtype not in _MLA_CACHE_DTYPES:
        raise NotImplementedError(
            f"kv_cache_dtype is {kv_cache_dtype!r}, but cuops has only {', '.join(_MLA_CACHE_DTYPES)}"
        )
    is_scaled = kv_cache_dtype in ("fp8", "fp8_e4m3") and not skip_scale
    _op(LatentAppend, _kv_cache_dtype=kv_cache_dtype)._run(
        (kv_c, k_pe, kv_cache, slot_mapping, scale if is_scaled else None)
    )


def indexer_k_quant_and_cache(
    k: Array, kv_cache: Array, slot_mapping: Array, quant_block_size: int, kv_cache_dtype: str
) -> None:
    """`IndexAppend`. Scales are powers of two if `kv_cache_dtype` is "ue8m0", and are not rounded otherwise."""
    if quant_block_size != KEY_SIZE:
        raise NotImplementedError(f"quant_block_size is {quant_block_size}, but cuops has only {KEY_SIZE}")
    if kv_cache_dtype in ("mxfp8", "mxfp4"):
        raise NotImplementedError(f"kv_cache_dtype is {kv_cache_dtype!r}, but cuops has only float32 scales")
    _op(QuantAndCache, exact_scales=kv_cache_dtype != "ue8m0")._run((k, kv_cache, slot_mapping))


def cp_gather_indexer_k_quant_cache(
    kv_cache: Array, dst_k: Array, dst_scale: Array, block_table: Array, cu_seq_lens: Array
) -> None:
    """Packs each sequence's keys into `dst_k` `[N, 128]`, and their scales into `dst_scale`, bytes `[N, 4]`.

    Rows past `cu_seq_lens[-1]` stay as they are.
    """
    _op(IndexGather)._run((kv_cache, dst_k, dst_scale, block_table, cu_seq_lens))
