"""Dropout's seed and mask. The counterpart of dropout.cuh, which explains the generator."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._core import Argument
from cuops._ops import checks
from cuops._ops.sampling.philox import Words, philox
from cuops._runtime.fields import Fields

SEED = Argument("seed", "read", optional=True, number_type=int)
_WORD = 2**32 - 1


def checked_seed(seed: Layout | int | None, chance: float) -> Layout | int:
    if isinstance(seed, Layout):
        checks.dtype(seed, ("int64",))
        if seed.size != 1:
            raise checks.wrong_shape(seed, "one element")
        return seed.view((1,), (1,))
    if seed is None and chance:
        raise ValueError(f"dropout is {chance}, so the call needs a seed: an int, or an int64 array of one element")
    return 0 if seed is None else checks.within("seed", seed, -(2**63), 2**63 - 1)


def dropout_fields(chance: float, seed: Layout | int) -> Fields:
    """The fields of the `Dropout` struct."""
    array, number = (seed, 0) if isinstance(seed, Layout) else (Layout.null("int64"), seed)
    return {"seed_array": array, "seed": number, "chance": chance, "gain": 1 / (1 - chance)}


def _mix(a: Words, b: Words | int) -> Words:
    product = (a & _WORD) * (b & _WORD)
    return (product >> 32) ^ (product & _WORD)


def gains(chance: float, seed: Any, sequence: int, heads: int, queries: Words, keys: Words) -> NDArray[np.float64]:
    """Returns each probability's factor, `[head, query, key]`: 0 if it is dropped, and otherwise 1 / (1 - chance)."""
    seed, keys = np.asarray(seed, np.int64).view(np.uint64), keys.astype(np.uint64)
    all_heads = np.arange(heads, dtype=np.uint64)[:, None, None]
    of_query, of_key, _, _ = philox(seed & _WORD, seed >> 32, np.full(1, sequence, np.uint64), all_heads)
    of_query, of_key = (
        of_query + queries.astype(np.uint64)[:, None] * 0x9E3779B9,
        of_key + (keys ^ keys & 8) * 0xBB67AE85,
    )
    words = _mix(_mix(of_query, of_key), 0xD2511F53)
    is_kept = np.where(keys & 8, words, words << 16 & _WORD) >= int(float(np.float32(chance)) * 2**32)
    return is_kept / (1 - chance)
