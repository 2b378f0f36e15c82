"""Reports bad offsets of packed sequences, as an op does. The mask that is made from them would hide the fault."""

from __future__ import annotations

from typing import Any

import torch

from cuops._integrations.transformers.internals import is_in_a_mode, is_transformed
from cuops._integrations.transformers.tensors import has_ops
from cuops._ops.mask.attn_mask_q import AttnMaskQ
from cuops._ops.offsets import checked_offsets
from cuops._runtime.faults import IndexRule

_REQUIREMENT = "offsets need to start at 0, never decrease and stay within the batch's tokens"
_BAD_QUERY_OFFSET = IndexRule("cu_seq_lens_q", "entry", _REQUIREMENT)
_BAD_KEY_OFFSET = IndexRule("cu_seq_lens_k", "entry", _REQUIREMENT)
_MASK = AttnMaskQ()


def check_offsets(query_offsets: Any, key_offsets: Any, queries: int, keys: int) -> None:
    """Raises for bad offsets in host memory. On a GPU, a kernel records the fault. A compiled graph has no check."""
    if torch.compiler.is_compiling() or is_in_a_mode() or is_transformed():
        return
    sides = [(query_offsets, queries, _BAD_QUERY_OFFSET), (key_offsets, keys, _BAD_KEY_OFFSET)]
    for offsets, limit, rule in sides[:1] if key_offsets is query_offsets and queries <= keys else sides:
        if type(offsets) is torch.Tensor and has_ops(offsets):
            if offsets.is_cpu:
                checked_offsets(offsets.numpy(), limit, rule)
            else:
                _MASK(*arguments_that_check(offsets, limit))


def arguments_that_check(offsets: Any, limit: int) -> tuple[Any, ...]:
    """Arguments for a mask of no keys. `AttnMaskQ` still checks the offsets, against the number of pairs it gets."""
    return offsets, offsets, offsets.new_zeros((limit, 2)), 0
