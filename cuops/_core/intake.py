"""Converts the caller's arguments to plain numbers, and to arrays of known libraries on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import HOST, Array, Description, Layout, library_of
from cuops._arrays.dlpack import GUEST, Guest, guest_device
from cuops._arrays.exchange import exchange_of
from cuops._arrays.layout import dense_strides
from cuops._arrays.library import Place
from cuops._arrays.numpy_arrays import NUMPY, host_view
from cuops._core import guests
from cuops._core.arguments import Argument, read
from cuops._integrations.paddle import refuse_static
from cuops._runtime.device import get_device

LISTS = (list, tuple, range)


def _where(device: int) -> str:
    return "in host memory" if device == HOST else f"on GPU {device}"


def describe(name: str, array: Array) -> Description:
    """Describes an array that has been through `adopt`."""
    library = library_of(array)
    assert library is not None
    try:
        return library.describe(name, array)
    except RuntimeError as error:  # sparse and nested tensors have no address or no strides
        raise TypeError(f"{name} needs to be a dense, strided array: {error}") from error


def locate(arguments: Sequence[Argument], values: Sequence[Any], own_results: bool = False) -> Place:
    """Checks that each array argument is of a kind that it may be, and that all are on one device."""
    place, first = None, ""
    for argument, value in zip(arguments, values, strict=True):
        name, takes_lists = argument.name, argument.role == "index"
        if (value is None and argument.optional) or argument.is_number(value):
            continue
        if library := library_of(value):
            device = describe(name, value).device
        elif hasattr(value, "__dlpack__") and not hasattr(value, "__torch_dispatch__"):
            library, device = GUEST, guest_device(name, value)
        elif takes_lists and isinstance(value, LISTS):
            continue
        else:
            refuse_static(name, value)
            needed = "a NumPy, CuPy, PyTorch or DLPack array" + (", or a list of integers" if takes_lists else "")
            raise TypeError(f"{name} is {'None' if value is None else f'a {type(value).__name__}'}, but needs {needed}")
        if place is None:
            library = guests.library_for(value, device, own_results) if library is GUEST else library
            place, first = Place(library, device), name
        elif device != place.device:
            raise ValueError(f"{name} is {_where(device)}, but needs to be {_where(place.device)}, like {first}")
    return place or Place(NUMPY, HOST)


def _integers(name: str, values: Sequence[object]) -> NDArray[np.int64]:
    try:
        array = np.array(values)
    except ValueError as error:
        raise ValueError(f"{name} is a ragged list, but needs rows of one length") from error
    if array.size and (array.dtype.kind not in "iu" or array.dtype == np.uint64):
        raise TypeError(f"{name} is a list of {array.dtype}, but needs integers that fit int64")
    return array.astype(np.int64)


def _refuse_capture(place: Place, problem: str) -> None:
    if get_device(place.device).is_capturing(place.stream()):
        raise RuntimeError(f"{problem}, which a CUDA graph cannot capture")


def _upload(name: str, values: NDArray[Any], place: Place, reason: str = "is a list") -> Array:
    if place.library.is_tracing():
        raise TypeError(f"{name} {reason} and needs an upload, which PyTorch cannot trace: make the tensor beforehand")
    if place.device != HOST:
        _refuse_capture(place, f"{name} {reason} and needs an upload")
    array = place.library.home.allocator(values.dtype.name, place.device)(values.shape, dense_strides(values.shape))
    layout = describe(name, array).layout
    if place.device == HOST:
        host_view(layout, layout.address)[...] = values
    elif values.size:
        get_device(place.device).upload(layout.address, values.tobytes(), place.stream())
    return array


def copy_like(name: str, like: Array, values: NDArray[Any]) -> Array:
    """`values` in the library and on the device of `like`, which is the argument `name`."""
    place = locate([read(name)], [like], own_results=True)
    return guests.in_library_of(
        like, values if place.library is NUMPY else _upload(name, values, place, "asks for a new array")
    )


def adopt(
    arguments: Sequence[Argument], values: Sequence[Any], own_results: bool = False
) -> tuple[Place, tuple[Any, ...]]:
    """The values with lists uploaded and guests imported."""
    place = locate(arguments, values, own_results)

    def convert(argument: Argument, value: Any) -> Any:
        if value is None or library_of(value) or argument.is_number(value):
            return value
        if isinstance(value, LISTS):
            return _upload(argument.name, _integers(argument.name, value), place)
        return Guest.imported(argument.name, value, place, exchange_of(value))

    adopted = tuple(map(convert, arguments, values))
    guests.arrive(place, adopted)
    return place, adopted


def describe_all(arguments: Sequence[Argument], values: Sequence[Any]) -> list[Any]:
    """For each adopted value, a description, a plain number or None."""

    def convert(argument: Argument, value: Any) -> Any:
        if argument.is_number(value):
            return argument.as_number(value)
        return None if value is None else describe(argument.name, value)

    return list(map(convert, arguments, values))


def layout_of(argument: Argument, array: Array) -> Layout:
    return describe(argument.name, adopt([argument], [array])[1][0]).layout


def last_value(arguments: Sequence[Argument], arrays: Sequence[Array], purpose: str) -> int | None:
    """The last element of the last of a call's first `arrays`, or None if that is no vector of indices. Waits."""
    if isinstance(arrays[-1], LISTS):  # a list can be read without an upload
        arguments, arrays = arguments[-1:], arrays[-1:]
    place, arrays = adopt(arguments, arrays)
    layout = describe(arguments[-1].name, arrays[-1]).layout
    if layout.ndim != 1 or layout.size == 0 or layout.dtype not in ("int32", "int64"):
        return None
    last = layout.select(0, layout.size - 1)
    if place.device == HOST:
        return int(host_view(last, last.address))
    _refuse_capture(place, f"without {purpose}, the call waits for {last.name}[-1]")
    data = get_device(place.device).download(last.address + last.offset, last.itemsize, place.stream())
    return int.from_bytes(data, "little", signed=True)
