"""Philox4x32-10 (Salmon et al., 2011) with a key of 0, a counter-based generator. The counterpart of philox.cuh."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 2**32 - 1

Words: TypeAlias = NDArray[Any]
"""Words of 32 bits, held as uint64 to have room for their products."""


def philox(a: Words, b: Words, c: Words, d: Words) -> tuple[Words, Words, Words, Words]:
    for step in range(_ROUNDS):
        first, second = a * _MULTIPLIERS[0], c * _MULTIPLIERS[1]
        a = (second >> 32) ^ b ^ (step * _KEY_STEPS[0] & _WORD)
        c = (first >> 32) ^ d ^ (step * _KEY_STEPS[1] & _WORD)
        b, d = second & _WORD, first & _WORD
    return a, b, c, d


def random_words(seeds: NDArray[Any], positions: NDArray[Any], count: int) -> Words:
    """`[B, count]`: the start of the stream of each seed and position."""
    seeds, positions = (array.astype(np.int64).view(np.uint64)[:, None] for array in (seeds, positions))
    _, *stream = philox(seeds & _WORD, seeds >> 32, positions & _WORD, positions >> 32)
    words = philox(np.arange(-(-count // 4), dtype=np.uint64), *stream)
    return np.stack(words, axis=-1).reshape(len(seeds), -1)[:, :count]
