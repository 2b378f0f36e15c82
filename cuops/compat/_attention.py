"""Turns the options of FlashAttention and FlashMLA into an attention op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from cuops._arrays.library import NoGradientError
from cuops._ops.attention.base import AttentionOp
from cuops.compat._shared import _cached, _new_op

_Op = TypeVar("_Op", bound=AttentionOp)


class Rules(NamedTuple):
    """The options of FlashAttention that decide the scores and the mask, in a form that can be hashed."""

    version: int
    scale: Any
    causal: Any
    window: Any
    softcap: Any


def _number(value: Any) -> Any:
    """FlashAttention takes an array of one element wherever it takes a number. Reading one on a GPU waits."""
    return value if isinstance(value, (int, float)) or not hasattr(value, "item") else value.item()


def _rules(version: int, q: Any, scale: Any, causal: Any, window: Any, softcap: Any) -> Rules:
    if window is not None:
        if not hasattr(window, "__getitem__") or getattr(window, "ndim", 1) != 1 or len(window) != 2:
            raise TypeError(f"window_size is {window!r}, but needs to be a pair: (left, right)")
        window = _number(window[0]), _number(window[1])
    scale = _last_length(q) ** -0.5 if scale is None else _number(scale)  # the head size before any padding
    return Rules(version, scale, _number(causal), window, _number(softcap))


def _chance(dropout_p: Any) -> float:
    """A probability too small ever to drop anything counts as 0. diffusers passes 1e-30, to get the LSE."""
    if not isinstance(chance := _number(dropout_p), (int, float)):
        raise TypeError(f"dropout_p is {dropout_p!r}, but needs to be a number")
    return 0.0 if 0 <= chance < 2**-32 else chance


@_cached
def _flash_op(kind: type[_Op], version: int, scale: Any, causal: Any, window: Any, softcap: Any, **others: Any) -> _Op:
    """An op with the conventions of that version of FlashAttention, for which a negative limit means no limit."""
    window = window and tuple([-1 if isinstance(side, int) and side < 0 else side for side in window])
    softcap = None if not softcap or (isinstance(softcap, (int, float)) and softcap < 0) else softcap
    causal = bool(causal) if causal is None or isinstance(causal, int) else causal
    return _new_op(kind, _flash_version=version, scale=scale, causal=causal, window=window, softcap=softcap, **others)


@_cached
def _latent_op(kind: type[_Op], value_size: int, **settings: Any) -> _Op:
    if isinstance(value_size, int) and (value_size % 64 or value_size > 512):
        raise NotImplementedError(f"the values have heads of {value_size}, but cuops has multiples of 64 up to 512")
    return _new_op(kind, value_size=value_size, **settings)


def _without_gradient(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls an op for an upstream function that has a gradient. If the op has none, raises `NotImplementedError`."""
    try:
        return function(*arguments, **options)
    except ValueError as error:
        # Paddle refuses by itself to share a tensor that needs a gradient.
        arrays = [array for each in arguments for array in (each if isinstance(each, tuple) else (each,))]
        needs_one = any([getattr(array, "stop_gradient", True) is False for array in arrays])
        if isinstance(error, NoGradientError) or (needs_one and isinstance(error.__cause__, BufferError)):
            raise NotImplementedError(str(error)) from None
        raise


def _hint(max_seqlen_q: object) -> int | None:
    """The longest length only helps to choose kernels, so it is not worth a wait for the GPU to read a tensor."""
    return max_seqlen_q if isinstance(max_seqlen_q, int) else None


def _last_length(array: Any) -> int:
    """The head size, for defaults that follow from it. If the array has none, the op will say what is wrong."""
    shape: Any = getattr(array, "shape", ())
    return max(operator.index(shape[-1]), 1) if len(shape) else 64
