"""The functions of `cuops.compat.vllm` that choose each row's largest logits.

As with `TopK`, the indices are in ascending order, and a logit of NaN or -inf is never chosen, even in a short row.
"""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.indexer.top_k_per_row import PersistentTopK, TopKOfDecode, TopKOfPrefill
from cuops.compat._shared import _op


def top_k_per_row_prefill(
    logits: Array,
    rowStarts: Array,
    rowEnds: Array,
    indices: Array,
    numRows: int,
    stride0: int,
    stride1: int,
    topK: int,
) -> None:
    """`TopK` of `logits[r, rowStarts[r]:rowEnds[r]]` for the first `numRows` rows. Indices count from a row's start."""
    _op(TopKOfPrefill, k=topK)._run((_with_strides(logits, stride0, stride1), rowStarts, rowEnds, indices, numRows))


def top_k_per_row_decode(
    logits: Array, next_n: int, seq_lens: Array, indices: Array, numRows: int, stride0: int, stride1: int, topK: int
) -> None:
    """`TopK` of the first `numRows` rows, of which each sequence has `next_n`.

    `seq_lens` `[B, next_n]` has each row's length. `[B]` has the length of each sequence's last row, and each earlier
    row is one shorter.
    """
    _op(TopKOfDecode, k=topK)._run((_with_strides(logits, stride0, stride1), next_n, seq_lens, indices, numRows))


def persistent_topk(logits: Array, lengths: Array, output: Array, workspace: Array, k: int, max_seq_len: int) -> None:
    """`TopK` into `output`. `lengths` may have two axes, and are cut to `max_seq_len`. `workspace` is not used."""
    _op(PersistentTopK, k=k)._run((logits, lengths, output, max_seq_len))


def _with_strides(logits: Array, stride0: int, stride1: int) -> Array:
    """vLLM reads a tensor by these strides. Other libraries' arrays are read by their own."""
    if not (hasattr(logits, "as_strided") and hasattr(logits, "stride") and len(logits.shape) == 2):
        return logits
    if (stride0, stride1) != (logits.stride(0), logits.stride(1)):
        logits = logits.as_strided(logits.shape, (stride0, stride1))
    return logits if stride1 == 1 else logits.contiguous()
