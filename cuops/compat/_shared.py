"""What the modules share."""

from __future__ import annotations

import operator
from typing import Any, TypeVar

from cuops._core import Op, is_traced
from cuops._integrations.paddle import not_converted, untranslated

_Op = TypeVar("_Op", bound=Op)
_OPS: dict[object, Any] = {}
_MOST_OPS = 256
"""Some models compute another softmax scale for every length."""


@not_converted
def _op(kind: type[_Op], **settings: Any) -> _Op:
    """An op whose new arrays are of the caller's own library. It is made once for each combination of settings."""
    if is_traced():
        return _new_op(kind, settings)  # the graph keeps its own, and must not depend on what `_OPS` holds
    key = (kind, *settings.items(), *map(type, settings.values()))  # True equals 1, but is checked differently
    try:
        return _OPS[key]  # type: ignore[no-any-return]
    except KeyError:
        if len(_OPS) >= _MOST_OPS:
            _OPS.clear()
        return _OPS.setdefault(key, untranslated(_new_op, kind, settings))  # type: ignore[no-any-return]
    except TypeError:  # a list among the settings
        return _new_op(kind, settings)


def _new_op(kind: type[_Op], settings: dict[str, Any]) -> _Op:
    op = kind._from_settings(settings)
    op._set(_own_results=True)
    return op


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given, but cuops does not have this option: pass None")


def _require(**outputs: object) -> None:
    for name, value in outputs.items():
        if value is None:
            raise TypeError(f"{name} is None, but needs to be the array for the result")


def _hint(max_seqlen_q: object) -> int | None:
    """It only helps to choose kernels, so one in a tensor is not worth a wait."""
    return max_seqlen_q if isinstance(max_seqlen_q, int) else None


def _last_length(array: Any) -> int:
    """For a default that follows from a head size. If there is none, the op says what is wrong with the array."""
    shape: Any = getattr(array, "shape", ())
    return max(operator.index(shape[-1]), 1) if len(shape) else 64


def _flash_settings(
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window: Any,
    softcap: float,
    alibi_slopes: object,
    version: int = 2,
) -> dict[str, Any]:
    """Those of an attention op, from FlashAttention's options."""
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p is {dropout_p}, but cuops has no dropout: pass 0.0")
    _refuse(alibi_slopes=alibi_slopes)
    window = tuple(window) if isinstance(window, list) else window
    if window is not None and not isinstance(window, tuple):
        raise TypeError(f"window_size is {window!r}, but needs to be a pair: (left, right)")
    return {"_flash_version": version, "scale": scale, "causal": causal, "window": window, "softcap": softcap or None}
