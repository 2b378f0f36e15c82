"""What the merges of attention states share with their backward pass: settings, checks and the grid."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Literal

from cuops._arrays import Layout
from cuops._core import Op
from cuops._ops import checks
from cuops._runtime.plan import Constants, ceil_div, power_of_two_above

THREADS = 128

State = tuple[Layout, Layout]
"""Values `[..., T, H, D]` and their LSE `[..., T, H]`."""


@dataclass(frozen=True, kw_only=True)
class Merge(Op):
    lse_layout: Literal["HT", "TH"]
    lse_base: Literal["e", "2"]
    _any_lse_dtype: bool = field(default=False, init=False, repr=False)
    """An LSE may also be float16 or bfloat16, as in FlashInfer."""
    _by_token: bool = field(default=False, init=False, repr=False)
    """The sides of a stack are its second axis, as in FlashInfer."""

    def _lse_shape(self, *shape: int) -> tuple[int, ...]:
        """The shape of the LSE that goes with values of `shape`."""
        *sides, tokens, heads, _ = shape
        return (*sides, heads, tokens) if self.lse_layout == "HT" else (*sides, tokens, heads)

    def _lse(self, lse: Layout, shape: tuple[int, ...]) -> Layout:
        """Checks the LSE of values of `shape`, and returns it as `[..., T, H]`."""
        checks.dtype(lse, ("float32", "float16", "bfloat16") if self._any_lse_dtype else ("float32",))
        checks.shape(lse, *self._lse_shape(*shape))
        *sides, heads, tokens = range(lse.ndim)
        return lse.permute(*sides, tokens, heads) if self.lse_layout == "HT" else lse

    def _state(self, value: Layout, lse: Layout, like: Layout) -> State:
        lse = self._lse(lse, like.shape)
        checks.dtype(value, checks.FLOATS)
        checks.same_dtype(value, like)
        return checked_values(value, like.shape), lse

    def _two_states(self, value_a: Layout, lse_a: Layout, value_b: Layout, lse_b: Layout) -> list[State]:
        checks.shape(value_a, "T", "H", "D")
        return [self._state(value_a, lse_a, value_a), self._state(value_b, lse_b, value_a)]

    def _stack(self, values: Layout, lses: Layout) -> State:
        if self._by_token:
            checks.shape(values, "T", "sides", "H", "D")
            checks.shape(lses, *values.shape[:3])
            values, lses = values.permute(1, 0, 2, 3), lses.permute(1, 0, 2)
        checks.shape(values, "sides", "T", "H", "D")
        checks.within("the number of sides in values", values.shape[0], 0)
        return self._state(values, lses, values)


def checked_values(value: Layout, shape: tuple[int, ...]) -> Layout:
    checks.shape(value, *shape)
    if shape[-1] == 0:
        raise checks.wrong_shape(value, "heads of at least one element")
    return checks.contiguous_rows(value)


def spread_heads(first: Layout, *others: Layout) -> tuple[Constants, int]:
    """The constants and the blocks of a kernel that gives a few lanes to each head of these values."""
    tokens, heads, head_size = first.shape[-3:]
    checks.row_size(first, heads, head_size)
    vec = math.gcd(head_size, first.width, *[values.width for values in others])
    lanes = min(power_of_two_above(head_size // vec), 32)
    constants: Constants = {"Data": first.dtype, "HEADS": heads, "HEAD_SIZE": head_size, "VEC": vec, "LANES": lanes}
    return constants, ceil_div(tokens * heads * lanes, THREADS)
