"""One adapter per array library, found by an array's type. A library is imported only once its arrays turn up."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable

import numpy as np

from cuops._arrays.dlpack import GUEST, Guest
from cuops._arrays.layout import Layout
from cuops._arrays.library import HOST, Array, Description, Library, Matcher, picker
from cuops._arrays.numpy_arrays import NUMPY

__all__ = [
    "HOST",
    "PROBES",
    "Array",
    "Description",
    "Layout",
    "Library",
    "Matcher",
    "library_of",
    "matcher",
    "picker",
    "register",
]

_LIBRARIES: dict[type, Library] = {}

PROBES: dict[type, Callable[[Array], tuple[Hashable, int]]] = {type(None): lambda _: (None, 0)}
"""`Library.probe` for each type of array seen so far, and for an absent argument."""


def register(kind: type, library: Library) -> None:
    _LIBRARIES[kind] = library
    PROBES[kind] = library.probe


def library_of(array: object) -> Library | None:
    """None for what is not an array, or has to come in as a guest."""
    kind = type(array)
    if kind not in _LIBRARIES and (library := _recognise(kind)):
        register(kind, library)
    return _LIBRARIES.get(kind)


def matcher(arrays: tuple[Array, ...]) -> Matcher:
    """The quickest matcher for arrays whose types have been seen. It keeps none of them alive."""
    present = {slot: array for slot, array in enumerate(arrays) if array is not None}
    library, *others = {_LIBRARIES[type(array)] for array in present.values()}
    match = None if others else library.matcher(present, [slot for slot in range(len(arrays)) if slot not in present])
    return match if match and match(arrays) else _match_by_probing(arrays)


def _match_by_probing(examples: tuple[Array, ...]) -> Matcher:
    expected = [(slot, type(array), PROBES[type(array)](array)[0]) for slot, array in enumerate(examples)]

    def match(arrays: tuple[Array, ...]) -> list[int] | None:
        addresses = []
        for slot, kind, key in expected:
            if type(arrays[slot]) is not kind:
                return None
            found, address = PROBES[kind](arrays[slot])
            if found != key:
                return None
            addresses.append(address)
        return addresses

    return match


def _recognise(kind: type) -> Library | None:
    if issubclass(kind, np.ndarray):
        return NUMPY
    if (cupy := sys.modules.get("cupy")) and issubclass(kind, cupy.ndarray):
        from cuops._arrays.cupy_arrays import CUPY

        return CUPY
    if (torch := sys.modules.get("torch")) and issubclass(kind, torch.Tensor):
        from cuops._arrays.torch_arrays import TORCH, holds_own_data

        return TORCH if holds_own_data(kind) else None
    return None


register(Guest, GUEST)
