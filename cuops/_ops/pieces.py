"""The references work through an array piece by piece, so that their temporaries stay small whatever its size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

PIECE = 2**18
"""The elements of a piece. A reference may have ten temporaries of that size in float64, which is 20 MiB."""


def pieces(shape: Sequence[int], elements: int = 1) -> Iterator[tuple[slice, ...]]:
    """Yields the slices that cut axes of this shape into pieces, if each entry stands for `elements` elements."""
    if not shape:
        yield ()
        return
    step = max(PIECE // max(math.prod(shape[1:]) * elements, 1), 1)
    for start in range(0, shape[0], step):
        for rest in pieces(shape[1:], elements):
            yield slice(start, min(start + step, shape[0])), *rest
