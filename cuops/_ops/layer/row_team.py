"""The threads that share a row of a norm. The counterpart of row_team.cuh."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._runtime.plan import Constants, ceil_div, power_of_two_above

_HELD, _MOST_HELD = 2, 4
"""The vectors of a thread: usually enough loads to saturate memory, and at most what its registers hold."""
_THREADS, _MOST_THREADS = 128, 512
"""The threads of a block that takes several rows, and the most of a block that takes one."""


class RowTeam(NamedTuple):
    width: int
    vec: int
    """Elements per access."""
    threads: int
    held: int
    """The vectors that a thread holds at once."""

    @staticmethod
    def of(x: Layout, *others: Layout) -> RowTeam:
        """The team for the rows of these arrays, which have the same shape."""
        checks.row_size(x, x.shape[-1])
        width = operator.index(x.shape[-1])
        vec = math.gcd(width, x.width, *[array.width for array in others])
        vectors = max(width // vec, 1)
        wanted = ceil_div(vectors, _HELD)
        threads = power_of_two_above(wanted) if wanted <= 32 else min(ceil_div(wanted, 32) * 32, _MOST_THREADS)
        return RowTeam(width, vec, threads, min(ceil_div(vectors, threads), _MOST_HELD))

    @property
    def block(self) -> int:
        """The threads of a block."""
        return self.threads if self.threads > 32 else _THREADS

    def blocks(self, x: Layout) -> int:
        """The number of blocks that gives each row a team of its own."""
        return ceil_div(math.prod(x.shape[:-1]), self.block // self.threads) if self.width else 0

    def constants(self, x: Layout, weight: Layout | None) -> Constants:
        """The constants that a norm and its backward pass share."""
        return {
            "Data": x.dtype,
            "Weight": (weight or x).dtype,
            "WEIGHTED": weight is not None,
            "AXES": x.ndim - 1,
            "WIDTH": self.width,
            "VEC": self.vec,
            "WEIGHT_VEC": weight.width if weight else 1,
            "TEAM": self.threads,
            "HELD": self.held,
        }
