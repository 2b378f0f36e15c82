"""Packs the tokens of a padded batch and pads them again, in the array's own library."""

from __future__ import annotations

import importlib
from typing import Any

from cuops._arrays import Array
from cuops.compat._arrays import after_zero, count, module_of, zeros

__all__ = [
    "IndexFirstAxis",
    "IndexFirstAxisResidual",
    "IndexPutFirstAxis",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Array, indices: Array) -> Array:
    """The rows with these indices."""
    return input[indices]


def index_first_axis_residual(input: Array, indices: Array) -> tuple[Array, Array]:
    """The rows with these indices, and all rows."""
    return input[indices], input


def index_put_first_axis(values: Array, indices: Array, first_axis_dim: int) -> Array:
    """`first_axis_dim` rows: `values` at these indices, and zeros elsewhere."""
    rows = zeros(values, (first_axis_dim, *values.shape[1:]))
    rows[indices] = values
    return rows


# Indexing has a gradient by itself, so of upstream's autograd functions only `apply` is left.


class IndexFirstAxis:
    apply = staticmethod(index_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


def pad_input(hidden_states: Array, indices: Array, batch: int, seqlen: int) -> Array:
    """`[batch, seqlen, ...]` from what `unpad_input` gave, with zeros for padding."""
    rows = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return rows.reshape((batch, seqlen, *hidden_states.shape[1:]))


def _packed(hidden_states: Array, kept: Array, lengths: Array) -> tuple[Array, Array, Array, int]:
    if tuple(kept.shape) != tuple(hidden_states.shape[:2]):
        needed = list(hidden_states.shape[:2])
        raise ValueError(f"the attention mask has shape {list(kept.shape)}, but needs {needed}, like hidden_states")
    module = module_of(kept)
    indices = module.where(kept.reshape((-1,)))[0]
    offsets = module.cumsum(after_zero(lengths), 0, dtype=module.int32)
    rows = hidden_states.reshape((kept.shape[0] * kept.shape[1], *hidden_states.shape[2:]))
    return rows[indices], indices, offsets, int(lengths.max()) if len(lengths) else 0


def unpad_input(
    hidden_states: Array, attention_mask: Array, unused_mask: Array | None = None
) -> tuple[Array, Array, Array, int, Array]:
    """The tokens of `[B, S, ...]` that either mask `[B, S]` marks.

    Then come their flat indices, their offsets, the longest length, and each sequence's tokens in `attention_mask`.
    """
    used, int32 = attention_mask != 0, module_of(attention_mask).int32
    kept = used if unused_mask is None else used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(-1)), used.sum(-1, dtype=int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Array, attention_mask_in_length: Array
) -> tuple[Array, Array, Array, int]:
    """The first four results of `unpad_input`, for rows that each hold sequences of the lengths in the mask's row."""
    lengths = attention_mask_in_length
    kept = count(lengths, lengths.shape[1])[None] < lengths.sum(-1)[:, None]
    return _packed(hidden_states, kept, lengths[lengths != 0])


def __getattr__(name: str) -> Any:
    """Upstream's module imports two functions of einops, and programs such as OpenRLHF take them from there."""
    if name in ("rearrange", "repeat"):
        return getattr(importlib.import_module("einops"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
