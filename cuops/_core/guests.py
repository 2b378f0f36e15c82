"""Chooses the stream and allocator for a call with guests, and orders the call against its other libraries.

A guest whose library has DLPack's exchange API runs on that library's stream. Any other runs on CuPy's.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuops._arrays import HOST, Array, Library, library_of
from cuops._arrays.dlpack import Guest, GuestLibrary
from cuops._arrays.exchange import Exchange, exchange_of
from cuops._arrays.layout import span
from cuops._arrays.library import Allocator, Place
from cuops._arrays.numpy_arrays import NUMPY
from cuops._core.arguments import Argument
from cuops._integrations.paddle import is_plain_tensor
from cuops._runtime.device import get_device

_NO_ARRAYS = frozenset([type(None), bool, int, float])


def _cupy() -> Any:
    from cuops._arrays.cupy_arrays import CUPY

    return CUPY


class _WithCuPyResults(GuestLibrary):
    """A guest's own stream and scratch memory, but new arrays of CuPy's."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self.address_source = exchange, _cupy().address_source

    @property
    def home(self) -> Library:
        return self._exchange

    def stream(self, device: int) -> int:
        return self._exchange.stream(device)

    def allocator(self, dtype: str, device: int) -> Allocator:
        cupy, gpu = _cupy(), get_device(device)
        from_pool, from_guest = cupy.allocator(dtype, device), self._exchange.allocator(dtype, device)

        def allocate(shape: tuple[int, ...], strides: tuple[int, ...]) -> Array:
            if gpu.is_capturing(stream := self.stream(device)):  # only the guest's allocator knows of the graph
                return cupy.wrap(from_guest(shape, strides))
            array = from_pool(shape, strides)
            gpu.order(cupy.stream(device), stream)  # work on CuPy's stream may still use that memory
            return array

        return allocate


_with_cupy_results = functools.cache(_WithCuPyResults)


def library_for(guest: Array, device: int, own_results: bool) -> Library:
    """The library that has the stream and allocates, for a call whose first array is this guest."""
    exchange = guest.exchange if isinstance(guest, Guest) else exchange_of(guest)
    if exchange and own_results:
        return exchange
    if device == HOST:
        return NUMPY
    return _with_cupy_results(exchange) if exchange else _cupy()


def adopt_paddle(
    arguments: Sequence[Argument], values: Sequence[Any], own_results: bool
) -> tuple[Place, tuple[Any, ...]] | None:
    """A short cut for `adopt` if every array is a plain Paddle tensor. The checks are left to the next step."""
    adopted, place = list(values), None
    for slot, value in enumerate(values):
        if type(value) not in _NO_ARRAYS and arguments[slot].role != "number":
            if not (is_plain_tensor(value) and (exchange := exchange_of(value)) and (guest := exchange.borrow(value))):
                return None
            adopted[slot], place = guest, place or Place(library_for(guest, guest.device, own_results), guest.device)
    return place and (place, tuple(adopted))


def _other_libraries(place: Place, values: Sequence[Any]) -> set[Library | None]:
    """None stands for guests without the exchange API, whose libraries order themselves as they export."""
    arrays = [value for value in values if type(value) not in _NO_ARRAYS]
    return {array.exchange if type(array) is Guest else library_of(array) for array in arrays} - {place.library.home}


def _other_streams(place: Place, others: set[Library | None]) -> set[int]:
    """The streams to order the call against, if it involves the exchange API. No stream can join a capture."""
    if not any(isinstance(library, Exchange) for library in (place.library.home, *others)):
        return set()
    if get_device(place.device).is_capturing(place.stream()):
        return set()
    return {library.stream(place.device) for library in others if library} - {place.stream()}


def arrive(place: Place, values: Sequence[Any]) -> None:
    """Before a call on adopted values: its stream waits for the work that produces them."""
    if place.device != HOST and (others := _other_libraries(place, values)):
        for stream in _other_streams(place, others):
            get_device(place.device).order(stream, place.stream())


def depart(place: Place, values: Sequence[Any], new: Sequence[Array]) -> None:
    """After a call: lets each library use its arrays on its own stream, and keeps the guests' memory valid."""
    if place.device != HOST and (others := _other_libraries(place, [*values, *new])):
        for stream in _other_streams(place, others):
            get_device(place.device).order(place.stream(), stream)
        if guests := [value for value in values if isinstance(value, Guest) and value.exchange in others]:
            _protect(guests, place)


def _protect(guests: Sequence[Guest], place: Place) -> None:
    """Keeps the guests' libraries, which use other streams, from touching them before the call has finished.

    Without the exchange API, a library's stream is unknown. If it can change its arrays, the host has to wait.
    """
    device, stream = get_device(place.device), place.stream()
    if any(guest.writable and not guest.exchange for guest in guests) and not device.is_capturing(stream):
        device.wait_for(stream)
    else:
        device.hold(guests, stream)


def in_library_of(first: Array, array: Array) -> Array:
    """A new array as one of the library of `first`, if that has the exchange API or the array API."""
    if isinstance(array, Guest):
        return array.array
    if library_of(first) or not hasattr(first, "__array_namespace__"):
        return array
    if isinstance(array, np.ndarray):  # NumPy cannot export bfloat16 or FP8 through DLPack
        return first.__array_namespace__().asarray(array, device=first.device)
    has_gaps = span(array.shape, array.strides) > array.nbytes  # JAX refuses such an array
    return first.__array_namespace__().from_dlpack(array.copy() if has_gaps else array)
