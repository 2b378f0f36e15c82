"""Paddle's attention, from `paddle.nn.functional`."""

from __future__ import annotations

import numbers
from typing import Any

from cuops._arrays import Array
from cuops._ops.attention.masked import MaskedAttention
from cuops._ops.attention.packed import Attention
from cuops.compat._attention import _without_gradient
from cuops.compat._shared import _op, _refuse

__all__ = ["flashmask_attention"]


def flashmask_attention(
    query: Array,
    key: Array,
    value: Array,
    startend_row_indices: Array | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, int] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Array | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Array | None = None,
) -> Any:
    """`MaskedAttention` on `[B, S, H, D]`, or without indices, `Attention`. `window_size=W` means `(W, W)`.

    With `return_softmax_lse`, it returns a list of the result and the LSE `[B, H, S]`.
    """
    if dropout != 0 and training:
        raise NotImplementedError(f"dropout is {dropout}, but this function has none: pass 0.0, or training=False")
    _refuse(block_mask=block_mask, return_seed_offset=return_seed_offset or None)
    if startend_row_indices is None:
        window = (window_size, window_size) if isinstance(window_size, numbers.Integral) else window_size
        op = _op(Attention, causal=causal, scale=softmax_scale, window=window, _flash_version=2)
        result = _without_gradient(op, query, key, value, return_lse=return_softmax_lse)
    elif window_size is not None:
        raise ValueError("window_size is given, so startend_row_indices needs to be None")
    else:
        masked = _op(MaskedAttention, causal=causal, scale=softmax_scale, _flash_version=2)
        result = _without_gradient(masked, query, key, value, startend_row_indices, return_lse=return_softmax_lse)
    return list(result) if return_softmax_lse else result
