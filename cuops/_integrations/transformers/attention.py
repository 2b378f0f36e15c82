"""The call of the attention op, on the arrays that a transformers model hands to its attention function."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import torch

from cuops._integrations.transformers import formulas
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.functions import globals_of
from cuops._integrations.transformers.masks import Contents
from cuops._integrations.transformers.tensors import MIXED_DTYPES, OTHER_LAYOUT, attempt, products_take, refusal
from cuops._integrations.transformers.visibility import Visibility
from cuops._ops.attention.arguments import MAX_HEAD_SIZE
from cuops._ops.layer.head_major import HeadMajorAttention

OTHER_DROPOUT = "its dropout is not one that cuops can apply"
WEIGHTS = "its weights are asked for"
DENSE_MASK = "its mask is the caller's own, or follows a rule that cuops lacks"
_MOST_DROPOUT = 0.999


def _new_op(scale: float | None, softcap: float | None, window: tuple[int, int], dropout: float) -> HeadMajorAttention:
    return HeadMajorAttention(scale=scale, softcap=softcap, causal=False, window=window, dropout=dropout)


_known_op = functools.lru_cache(maxsize=256)(_new_op)


def attend_in_cuops(
    query: Any, key: Any, value: Any, seen: Visibility, scale: Any, softcap: Any, sinks: Any, dropout: Any
) -> Any:
    """Takes `[B, H, S, D]`. Returns `[B, S, H, Dv]`, or a string that says why it cannot."""
    if isinstance(scale, torch.Tensor) or isinstance(softcap, torch.Tensor) or (softcap is not None and softcap <= 0):
        return "its scale or its softcap is not a number that the op takes"
    device = "cuda" if query.is_cuda else "cpu"
    if torch.is_autocast_enabled(device):  # as for SDPA, or the products of eager attention
        dtype = torch.get_autocast_dtype(device)
        query, key, value = [each if each.dtype == torch.float64 else each.to(dtype) for each in (query, key, value)]
    values, seed = (query, key, value, seen.lengths, seen.left_pads, seen.ranges, sinks, None), None
    if dropout:
        if type(dropout) is not float or not 0 < dropout <= _MOST_DROPOUT or type(query) is Deferred:
            return OTHER_DROPOUT
        if reason := _refusal(*values, None):  # before the draw, so that the model's own dropout gets its usual numbers
            return reason
        # From PyTorch's generator, so that the mask follows `manual_seed`, and a checkpoint draws it again.
        seed = torch.randint(2**63 - 1, (1,), device=query.device)
    op = (_new_op if torch.compiler.is_dynamo_compiling() else _known_op)(scale, softcap, seen.window, dropout or 0.0)
    new = attempt(op, (*values, seed), _refusal, formulas.attention)
    return new if isinstance(new, str) else new[0]


def _refusal(query: Any, key: Any, value: Any, *others: Any) -> str | None:
    *_, sinks, _, _ = others
    if reason := refusal(query, key, value, sinks):
        return reason
    if not query.dtype == key.dtype == value.dtype:
        return MIXED_DTYPES
    if not products_take(query):
        return "tensor cores need float16, or from sm_80 on, bfloat16"
    if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0]):
        return OTHER_LAYOUT
    return head_size_refusal(query.shape[-1]) or head_size_refusal(value.shape[-1])


def head_size_refusal(size: int) -> str | None:
    fits = size % 8 == 0 and size <= MAX_HEAD_SIZE
    return None if fits else f"its heads have {int(size)} elements, and not a multiple of 8 up to {MAX_HEAD_SIZE}"


def mask_refusal(contents: Contents, query: Any, key: Any) -> str | None:
    if contents.is_exposed:
        return "the model has read, edited or moved its mask"
    fits = contents.visibility.shape == (query.shape[0], query.shape[-2], key.shape[-2])
    return None if fits else "its mask has another shape than its scores"


def is_causal(module: Any, options: dict[str, Any]) -> bool:
    """Whether SDPA is causal when it gets no mask."""
    return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _place_of_eager(kind: Any) -> tuple[int, str] | None:
    """Which base's `forward` names the eager function, and that name. Dynamo takes no function as a constant."""
    for index, base in enumerate(kind.__mro__):
        for name in globals_of(vars(base).get("forward")):
            if "eager_attention" in name:
                return index, name
    return None


def eager_of(kind: Any) -> Any:
    """The attention function that a class of modules has for `attn_implementation="eager"`, or None."""
    place = _place_of_eager(kind)
    return None if place is None else inspect.unwrap(kind.__mro__[place[0]].forward).__globals__[place[1]]
