"""The ops under the names and argument orders of FastDeploy, vLLM, FlashInfer and DeepGEMM.

Each function returns what its upstream returns. An upstream option that cuops lacks raises `NotImplementedError`.
"""

from __future__ import annotations

from typing import Any, TypeVar

from cuops._arrays import Array
from cuops._dispatch import Op, is_traced
from cuops._ops.mask import AttnMaskQ
from cuops._ops.merge import MergePrefillDecode
from cuops._ops.rotary import FusedRotary

__all__ = [
    "apply_rope_with_cos_sin_cache_inplace",
    "fused_rotary_position_encoding",
    "get_attn_mask_q",
    "merge_prefill_decode_output",
    "rotary_embedding",
]

_Op = TypeVar("_Op", bound=Op)
_OPS: dict[object, Any] = {}


def _op(kind: type[_Op], **settings: Any) -> _Op:
    """One op for each combination of settings, so that its plans outlive the call."""
    if is_traced():
        return kind(**settings)  # the graph keeps its own, and must not depend on what `_OPS` holds
    key = (kind, *settings.items())
    try:
        return _OPS[key]  # type: ignore[no-any-return]
    except (KeyError, TypeError):
        pass
    op = _OPS[key] = kind(**settings)
    return op


# FastDeploy


def get_attn_mask_q(cu_seqlens_q: Array, cu_seqlens_k: Array, attn_mask_kv: Array | None, kv_token_num: int) -> Array:
    """`AttnMaskQ` with four columns."""
    return _op(AttnMaskQ)(cu_seqlens_q, cu_seqlens_k, attn_mask_kv, kv_token_num)


def fused_rotary_position_encoding(
    query: Array, key: Array, position_ids: Array, cos_sin_cache: Array, head_size: int, is_neox: bool
) -> None:
    """`FusedRotary` in place."""
    _op(FusedRotary, head_size=head_size, is_neox=is_neox)(query, key, position_ids, cos_sin_cache)


def merge_prefill_decode_output(
    encoder_res: Array,
    decoder_res: Array,
    seq_lens_encoder: Array,
    seq_lens_decoder: Array,
    seq_lens_this_time: Array,
    cu_seq_q: Array,
    head_num: int,
    head_dim: int,
    max_token: int,
) -> None:
    """`MergePrefillDecode`."""
    merge = _op(MergePrefillDecode, head_num=head_num, head_dim=head_dim)
    merge(encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q, max_token)


# vLLM


def rotary_embedding(
    positions: Array,
    query: Array,
    key: Array | None,
    head_size: int,
    cos_sin_cache: Array,
    is_neox: bool,
    rope_dim_offset: int = 0,
    inverse: bool = False,
) -> None:
    """`FusedRotary` in place."""
    rotary = _op(FusedRotary, head_size=head_size, is_neox=is_neox, rotary_offset=rope_dim_offset, inverse=inverse)
    rotary(query, key, positions, cos_sin_cache)


# FlashInfer


def apply_rope_with_cos_sin_cache_inplace(
    positions: Array, query: Array, key: Array, head_size: int, cos_sin_cache: Array, is_neox: bool = True
) -> None:
    """`FusedRotary` in place."""
    _op(FusedRotary, head_size=head_size, is_neox=is_neox)(query, key, positions, cos_sin_cache)
