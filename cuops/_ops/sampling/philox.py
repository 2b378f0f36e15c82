"""Philox4x32-10 (Salmon et al., 2011), a counter-based random number generator. The counterpart of philox.cuh."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 2**32 - 1


def philox(key: NDArray[np.uint64], low: NDArray[np.uint64], high: NDArray[np.uint64]) -> NDArray[np.uint32]:
    """Four random words, on a new last axis, for each key and counter. The counter comes as two halves of 64 bits."""
    a, b, c, d = low & _WORD, low >> 32, high & _WORD, high >> 32
    for step in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a = (second >> 32) ^ b ^ ((key + step * _KEY_STEPS[0]) & _WORD)
        c = (first >> 32) ^ d ^ (((key >> 32) + step * _KEY_STEPS[1]) & _WORD)
        b, d = second & _WORD, first & _WORD
    return np.stack([a, b, c, d], axis=-1).astype(np.uint32)
