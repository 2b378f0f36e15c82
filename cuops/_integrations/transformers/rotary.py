"""Functions with which attention modules rotate their queries and keys."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.transformers.probing import agree, normal, outcome
from cuops._integrations.transformers.tensors import attempt, ops_take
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
        op, covers, recognised = self.op, self._covers, space[name]

        def rotate(*arguments: Any, **options: Any) -> Any:
            own = space[name]
            if own is recognised and len(arguments) == 4 and not options and covers(*arguments):
                query, key, cos, sin = arguments
                if new := attempt(op, (query, key, cos.contiguous(), sin.contiguous()), _op_takes):
                    return tuple(new)
            return own(*arguments, **options)

        return rotate

    def _covers(self, query: Any, key: Any, cos: Any, sin: Any) -> bool:
        """Whether the function has been checked on such a call."""
        is_whole = 2 * cos.shape[-1] == query.shape[-1] * self.op.columns_per_pair
        return bool((is_whole or self.is_partial_too) and (self.mixes_dtypes or cos.dtype == query.dtype))


def _op_takes(query: Any, key: Any, cos: Any, sin: Any) -> bool:
    if not ops_take(query, key, cos, sin) or (query.ndim, key.ndim, cos.ndim) != (4, 4, 3):
        return False
    return bool(query.dtype == key.dtype and cos.dtype == sin.dtype and query.shape[2] == key.shape[2] == cos.shape[1])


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
