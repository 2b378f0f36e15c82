"""FastDeploy's custom ops, from `fastdeploy.model_executor.ops.gpu`.

FastDeploy keeps its lengths, offsets and positions in buffers for the largest batch. The extra entries are ignored.
"""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.mask.attn_mask_q import AttnMaskQ
from cuops._ops.merge.prefill_decode import MergePrefillDecode
from cuops._ops.rotary.fused import FusedRotary
from cuops.compat._shared import _op

__all__ = ["fused_rotary_position_encoding", "get_attn_mask_q", "merge_prefill_decode_output"]


def get_attn_mask_q(
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    attn_mask_kv: Array | None = None,
    kv_token_num: int = 0,
    *,
    columns: int = 2,
) -> Array:
    """`AttnMaskQ` for the sequences of `cu_seqlens_k`. Older versions of FastDeploy have `columns=4`.

    Example:
        >>> get_attn_mask_q([0, 2, 3, 0, 0], [0, 3, 5], kv_token_num=5)[0, 0].tolist()
        [[2, 0], [2, 0], [2, 1], [3, 2], [3, 2]]
    """
    mask = _op(AttnMaskQ, columns=columns, _spare_entries=True)
    return mask(cu_seqlens_q, cu_seqlens_k, attn_mask_kv, kv_token_num)


def fused_rotary_position_encoding(
    query: Array, key: Array, position_ids: Array, cos_sin_cache: Array, head_size: int, is_neox: bool
) -> None:
    """`FusedRotary` in place, for the tokens of `query`."""
    rotary = _op(FusedRotary, head_size=head_size, is_neox=is_neox, _spare_entries=True)
    rotary(query, key, position_ids, cos_sin_cache)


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
    """`MergePrefillDecode` for the sequences of `seq_lens_this_time`, on any rows of `head_num * head_dim` elements."""
    merge = _op(MergePrefillDecode, head_num=head_num, head_dim=head_dim, _spare_entries=True)
    merge(encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q, max_token)
