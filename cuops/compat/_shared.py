"""The cache of ops, and the refusals, that all modules of `cuops.compat` use."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from cuops._core import Op, is_traced
from cuops._integrations.paddle import not_converted, untranslated

_Op = TypeVar("_Op", bound=Op)
_P = ParamSpec("_P")
_MOST_OPS = 256
"""The cache is bounded, since some models compute another softmax scale for every length."""


def _cached(make: Callable[_P, _Op]) -> Callable[_P, _Op]:
    """Makes an op once for each combination of arguments. Types count too, since an op may take 1 and refuse True."""

    @functools.lru_cache(maxsize=_MOST_OPS, typed=True)
    def remembered(*arguments: Any, **settings: Any) -> _Op:
        return untranslated(functools.partial(make, *arguments, **settings))

    @not_converted
    def get(*arguments: Any, **settings: Any) -> _Op:
        if not is_traced():  # a graph keeps its own op, and must not depend on the cache
            try:
                return remembered(*arguments, **settings)
            except TypeError:  # an argument cannot be hashed
                pass
        return make(*arguments, **settings)

    return get


def _new_op(kind: type[_Op], **settings: Any) -> _Op:
    """An op whose new arrays are of the caller's own library. The settings may be private ones."""
    op = kind._from_settings(settings)
    op._set(_own_results=True)
    return op


_op = _cached(_new_op)


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise NotImplementedError(f"{name} is given, but cuops does not have this option: leave it out")


def _refuse_with(given: str, **options: object) -> None:
    """Refuses options that cuops has, but not together with what is `given`."""
    _refuse(**{f"with {given}, {name}": value for name, value in options.items()})


def _require(**outputs: object) -> None:
    for name, value in outputs.items():
        if value is None:
            raise TypeError(f"{name} is None, but needs to be the array for the result")
