"""The merge of prefill and decode outputs."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.pieces import pieces
from cuops._runtime.faults import IndexRule

_ARRAYS = "encoder_res and decoder_res"
BAD_LENGTH = IndexRule(
    "seq_lens_this_time", "sequence", f"a length needs to be from 0 to the number of rows of {_ARRAYS}"
)
BAD_START = IndexRule("cu_seq_q", "sequence", f"the seq_lens_this_time rows from there need to lie within {_ARRAYS}")


def merge_prefill_decode(
    target: NDArray[Any],
    source: NDArray[Any],
    encoder_lengths: NDArray[Any],
    decoder_lengths: NDArray[Any],
    lengths: NDArray[Any],
    starts: NDArray[Any],
) -> None:
    rows = min(len(target), len(source))
    lengths, starts = lengths.astype(np.int64), starts.astype(np.int64)
    copied = (encoder_lengths <= 0) & (decoder_lengths != 0) & (lengths != 0)
    BAD_LENGTH.enforce(lengths, copied & ((lengths < 0) | (lengths > rows)))
    BAD_START.enforce(starts, copied & ((starts < 0) | (starts > rows - lengths)))

    # A row is copied where more sequences have started than ended.
    starts, ends = starts[copied], (starts + lengths)[copied]
    steps = np.zeros(rows + 1, np.int32)
    np.add.at(steps, starts, 1)
    np.add.at(steps, ends, -1)
    chosen = steps.cumsum(dtype=np.int32) > 0
    for piece in pieces([rows], target.shape[1] * target.shape[2]):
        target[piece][chosen[piece]] = source[piece][chosen[piece]]
