"""Functions with which attention modules rotate their queries and keys."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cuops._integrations.transformers import formulas
from cuops._integrations.transformers.bindings import Bindings
from cuops._integrations.transformers.plain_gradients import OTHER_GRADIENT, has_plain_gradient
from cuops._integrations.transformers.probing import agree, normal, outcome
from cuops._integrations.transformers.tensors import (
    MIXED_DTYPES,
    OTHER_ARGUMENTS,
    OTHER_LAYOUT,
    attempt,
    refusal,
    widens,
)
from cuops._ops.rotary.by_token import RotaryByToken

_HEAD_SIZE = 24
_HEAD_AXIS = "unsqueeze_dim"
"""The keyword by which a caller says where the heads are."""
_OPS = [
    RotaryByToken(source, target, *angles, token_major)
    for token_major, source, target, angles in itertools.product(
        (False, True),
        ("halves", "neighbours"),
        ("halves", "neighbours"),
        (("halves", 2), ("neighbours", 2), ("shared", 2), ("shared", 1)),
    )
]


@dataclass(frozen=True)
class Signature:
    """A function takes a query, perhaps a key, and then cosines and sines or else one complex array of both."""

    has_key: bool
    is_complex: bool

    @property
    def length(self) -> int:
        return 3 + self.has_key - self.is_complex

    def arguments(self, query: Any, key: Any, cos: Any, sin: Any) -> tuple[Any, ...]:
        heads = (query, key) if self.has_key else (query,)
        return (*heads, torch.complex(cos, sin)) if self.is_complex else (*heads, cos, sin)

    def values(self, arguments: Sequence[Any]) -> tuple[Any, ...] | None:
        """The inverse of `arguments`, for the op. None if they are of another kind."""
        if self.is_complex and not (isinstance(arguments[-1], torch.Tensor) and arguments[-1].is_complex()):
            return None
        cos, sin = (arguments[-1].real, arguments[-1].imag) if self.is_complex else arguments[-2:]
        if not (isinstance(cos, torch.Tensor) and isinstance(sin, torch.Tensor)):
            return None
        return arguments[0], arguments[1] if self.has_key else None, cos.contiguous(), sin.contiguous()


_SIGNATURES = Signature(True, False), Signature(False, False), Signature(True, True)


@dataclass(frozen=True)
class Variant:
    """What a function computes for one value of `unsqueeze_dim`."""

    head_axis: int | None
    """That value, or None for a call without it."""
    op: RotaryByToken
    is_partial_too: bool
    """Whether it also agrees with the op when only the start of a head is rotated."""
    mixed_dtype: torch.dtype | None
    """The results' dtype for bfloat16 heads and float32 angles. OLMo 2 gives bfloat16, and Llama float32."""
    has_plain_gradient: bool

    def run(self, values: tuple[Any, ...]) -> Sequence[torch.Tensor] | str:
        query, key, cos, sin = values
        if not (self.is_partial_too or 2 * cos.shape[-1] == query.shape[-1] * self.op.columns_per_pair):
            return OTHER_LAYOUT
        if not self.has_plain_gradient and torch.is_grad_enabled():
            return OTHER_GRADIENT
        if not (cos.dtype == query.dtype or self.mixed_dtype == torch.bfloat16):
            if not (self.mixed_dtype == torch.float32 and widens(query, cos) and (key is None or widens(key, cos))):
                return MIXED_DTYPES
            values = query.float(), None if key is None else key.float(), cos, sin
        return attempt(self.op, values, self._refusal, formulas.rotation)

    def _refusal(self, query: Any, key: Any, cos: Any, sin: Any) -> str | None:
        if reason := refusal(query, key, cos, sin):
            return reason
        key, tokens = query if key is None else key, 1 if self.op.token_major else 2
        has_axes = (query.ndim, key.ndim, cos.ndim) == (4, 4, 3)
        has_angles_for_each_token = has_axes and query.shape[tokens] == key.shape[tokens] == cos.shape[1]
        if not has_angles_for_each_token:
            return OTHER_LAYOUT
        return None if query.dtype == key.dtype and cos.dtype == sin.dtype else MIXED_DTYPES


@dataclass(frozen=True)
class Rotation:
    function: Any
    bindings: Bindings
    signature: Signature
    variants: tuple[Variant, ...]

    def stand_in(self, count: Callable[[str | None], None]) -> Callable[..., Any]:
        """The function that runs in its place. It calls `count` each time, with the reason for a fallback or None."""
        own, change, signature = self.function, self.bindings.change, self.signature
        length, variants = signature.length, {variant.head_axis: variant for variant in self.variants}

        def in_cuops(arguments: tuple[Any, ...], options: dict[str, Any]) -> Sequence[torch.Tensor] | str:
            variant = variants.get(options.get(_HEAD_AXIS)) if len(options) == (_HEAD_AXIS in options) else None
            if variant is None or len(arguments) != length or (values := signature.values(arguments)) is None:
                return OTHER_ARGUMENTS
            return variant.run(values)

        def rotate(*arguments: Any, **options: Any) -> Any:
            new = change() or in_cuops(arguments, options)
            if isinstance(new, str):
                count(new)
                return own(*arguments, **options)
            count(None)
            return tuple(new) if signature.has_key else new[0]

        return rotate


def recognise_rotation(function: Any) -> Rotation | None:
    """Takes any global that an attention module's forward refers to. None if it is not a rotation."""
    if inspect.isfunction(function) or isinstance(function, torch.nn.Module):
        return _probe(function, Bindings.of_code(function))
    return None


@functools.lru_cache(maxsize=256)
def _probe(function: Any, bindings: Bindings) -> Rotation | None:
    for signature in _SIGNATURES:
        if plain := _variant(function, signature, None):
            others = [_variant(function, signature, head_axis) for head_axis in (1, 2)]
            return Rotation(function, bindings, signature, (plain, *filter(None, others)))
    return None


def _variant(function: Any, signature: Signature, head_axis: int | None) -> Variant | None:
    options = {} if head_axis is None else {_HEAD_AXIS: head_axis}

    def inputs(op: RotaryByToken, pairs: int) -> list[Any]:
        heads = [normal(2, count, 3, _HEAD_SIZE) for count in (4, 2)]
        query, key = [each.transpose(1, 2).contiguous() for each in heads] if op.token_major else heads
        angles = normal(2, 2, 3, pairs * op.columns_per_pair)  # no cosines and sines, so no identity hides a difference
        return [query, key if signature.has_key else None, *angles]

    def own(*values: Any) -> tuple[Any, ...]:
        result = outcome(function, *signature.arguments(*values), **options)
        results = result if signature.has_key else (result,)
        return results if isinstance(results, tuple) and all(map(torch.is_tensor, results)) else ()

    def agrees(op: RotaryByToken, pairs: int) -> bool:
        values = inputs(op, pairs)
        return len(results := own(*values)) == 1 + signature.has_key and all(map(agree, results, op(*values)))

    def dtype_with(op: RotaryByToken, dtype: torch.dtype) -> Any:
        query, key, cos, sin = inputs(op, _HEAD_SIZE // 2)
        results = own(query.bfloat16(), key if key is None else key.bfloat16(), cos.to(dtype), sin.to(dtype))
        return results[0].dtype if len({each.dtype for each in results}) == 1 else None

    usual_angles = torch.float32 if signature.is_complex else torch.bfloat16
    for op in _OPS:
        if agrees(op, _HEAD_SIZE // 2) and dtype_with(op, usual_angles) == torch.bfloat16:
            is_plain = has_plain_gradient(own, *inputs(op, _HEAD_SIZE // 2))
            return Variant(head_axis, op, agrees(op, 4), dtype_with(op, torch.float32), is_plain)
    return None
