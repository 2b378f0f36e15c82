"""Functions with which attention modules rotate their queries and keys."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.transformers.probing import agree, normal, outcome
from cuops._integrations.transformers.tensors import ops_take
from cuops._ops.rotary.by_token import RotaryByToken

_HEAD_SIZE = 24
_OPS = [
    RotaryByToken(source, target, *angles)
    for source, target, angles in itertools.product(
        ("halves", "neighbours"),
        ("halves", "neighbours"),
        (("halves", 2), ("neighbours", 2), ("shared", 2), ("shared", 1)),
    )
]


@dataclass(frozen=True)
class Rotation:
    op: RotaryByToken
    is_partial_too: bool
    """Whether it agrees also if there are angles for only the start of a head."""
    mixes_dtypes: bool
    """Whether angles of another dtype leave the result that of the heads, as in OLMo 2."""

    def in_place_of(self, space: dict[str, Any], name: str) -> Callable[..., Any]:
        """Stands in for a module's global, for as long as nobody assigns another function to that."""
        op, suits, recognised = self.op, self._suits, space[name]

        def rotate(*arguments: Any, **options: Any) -> Any:
            own = space[name]
            if own is recognised and len(arguments) == 4 and not options and ops_take(*arguments) and suits(*arguments):
                return op(*arguments)
            return own(*arguments, **options)

        return rotate

    def _suits(self, query: Any, key: Any, cos: Any, sin: Any) -> bool:
        shape, key_shape, angles = query.shape, key.shape, cos.shape
        if len(shape) != 4 or len(angles) != 3 or angles != sin.shape:
            return False
        (batch, _, length, head_size), (pairs, odd) = shape, divmod(angles[2], self.op.columns_per_pair)
        return bool(
            key_shape[:1] + key_shape[2:] == (batch, length, head_size)
            and (angles[0] == 1 or angles[0] == batch)
            and angles[1] == length
            and not odd
            and (2 * pairs == head_size or (self.is_partial_too and 0 < 2 * pairs < head_size))
            and query.dtype == key.dtype
            and cos.dtype == sin.dtype
            and (self.mixes_dtypes or cos.dtype == query.dtype)
        )


def recognise_rotation(function: Any) -> Rotation | None:
    """Of anything that an attention module's forward refers to."""
    if not (inspect.isfunction(function) or isinstance(function, torch.nn.Module)):
        return None
    heads = normal(2, 4, 3, _HEAD_SIZE), normal(2, 2, 3, _HEAD_SIZE)

    def agrees(op: RotaryByToken, pairs: int) -> bool:
        angles = normal(2, 2, 3, pairs * op.columns_per_pair)  # no cosines and sines, so no identity hides a difference
        own = outcome(function, *heads, *angles)
        return isinstance(own, tuple) and len(own) == 2 and all(map(agree, own, op(*heads, *angles)))

    def keeps_dtype(op: RotaryByToken, dtype: torch.dtype) -> bool:
        angles = normal(2, 2, 3, _HEAD_SIZE // 2 * op.columns_per_pair).to(dtype)
        own = outcome(function, *[each.bfloat16() for each in heads], *angles)
        return own is not None and all(each.dtype == torch.bfloat16 for each in own)

    for op in _OPS:
        if agrees(op, _HEAD_SIZE // 2) and keeps_dtype(op, torch.bfloat16):
            return Rotation(op, agrees(op, 4), keeps_dtype(op, torch.float32))
    return None
