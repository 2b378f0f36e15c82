"""From the options of FlashAttention and FlashMLA to an attention op."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from cuops._arrays.library import NoGradientError
from cuops._ops.attention.base import AttentionOp
from cuops.compat._shared import _cached, _new_op

_Op = TypeVar("_Op", bound=AttentionOp)


def _refuse_dropout_and_alibi(dropout_p: float, alibi_slopes: object) -> None:
    if dropout_p != 0:
        if not hasattr(dropout_p, "__float__"):
            raise TypeError(f"dropout_p is {dropout_p!r}, but needs to be a number: pass 0.0")
        raise NotImplementedError(f"dropout_p is {dropout_p}, but cuops has no dropout: pass 0.0")
    if alibi_slopes is not None:
        raise NotImplementedError("alibi_slopes is given, but cuops has no ALiBi: pass None")


def _refuse_arrays(name: str, *values: object) -> None:
    for value in values:
        if not (value is None or isinstance(value, (int, float))) and hasattr(value, "__dlpack__"):
            raise NotImplementedError(f"{name} is or holds an array, but cuops takes only Python's numbers for it")


def _window(window_size: Any) -> Any:
    """In a form that can be hashed."""
    return tuple(window_size) if isinstance(window_size, list) else window_size


@_cached
def _flash_op(kind: type[_Op], version: int, scale: Any, causal: Any, window: Any, softcap: Any, **others: Any) -> _Op:
    """An op with the conventions of that version of FlashAttention, which takes any negative limit as none."""
    sides = window if isinstance(window, tuple) else (window,)
    _refuse_arrays("window_size", *sides)
    for name, value in (("softmax_scale", scale), ("causal", causal), ("softcap", softcap)):
        _refuse_arrays(name, value)
    if window is not None and not isinstance(window, tuple):
        raise TypeError(f"window_size is {window!r}, but needs to be a pair: (left, right)")
    window = window and tuple([-1 if isinstance(side, int) and side < 0 else side for side in window])
    softcap = None if not softcap or (isinstance(softcap, (int, float)) and softcap < 0) else softcap
    causal = bool(causal) if isinstance(causal, int) else causal
    return _new_op(kind, _flash_version=version, scale=scale, causal=causal, window=window, softcap=softcap, **others)


@_cached
def _latent_op(kind: type[_Op], value_size: int, **settings: Any) -> _Op:
    if isinstance(value_size, int) and (value_size % 64 or value_size > 512):
        raise NotImplementedError(f"the values have heads of {value_size}, but cuops has multiples of 64 up to 512")
    return _new_op(kind, value_size=value_size, **settings)


def _without_gradient(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Calls an op in place of a function that has a gradient. One that this call lacks is not implemented."""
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
    """It only helps to choose kernels, so one in a tensor is not worth a wait."""
    return max_seqlen_q if isinstance(max_seqlen_q, int) else None


def _last_length(array: Any) -> int:
    """For a default that follows from a head size. If there is none, the op says what is wrong with the array."""
    shape: Any = getattr(array, "shape", ())
    return max(operator.index(shape[-1]), 1) if len(shape) else 64
