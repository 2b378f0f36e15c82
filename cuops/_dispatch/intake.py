"""From whatever the caller passed to arrays of known libraries on one device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import HOST, Array, Description, Layout, Library, library_of
from cuops._arrays.dlpack import GUEST, Guest, guest_device
from cuops._arrays.numpy_arrays import NUMPY, host_view
from cuops._dispatch.contract import Input
from cuops._runtime.device import get_device

LISTS = (list, tuple, range)


class Place(NamedTuple):
    """Where a call runs: with the library and on the device of its first array."""

    library: Library
    device: int

    def stream(self) -> int | None:
        return None if self.device == HOST else self.library.stream(self.device)


def _where(device: int) -> str:
    return "in host memory" if device == HOST else f"on GPU {device}"


def _describe(name: str, array: Array, library: Library) -> Description:
    try:
        return library.describe(name, array)
    except RuntimeError as error:  # sparse and nested tensors have no address or no strides
        raise TypeError(f"{name} needs to be a dense, strided array: {error}") from error


def locate(inputs: Sequence[Input], arrays: Sequence[Array]) -> Place:
    """Checks that each argument is of a kind that it may be, and that all are on one device."""
    place, first = None, ""
    for (name, optional, integers, _), array in zip(inputs, arrays, strict=True):
        if library := library_of(array):
            device = _describe(name, array, library).device
        elif hasattr(array, "__dlpack__") and not hasattr(array, "__torch_dispatch__"):
            library, device = GUEST, guest_device(name, array)
        elif (array is None and optional) or (integers and isinstance(array, LISTS)):
            continue
        else:
            needed = "a NumPy, CuPy, PyTorch or DLPack array" + (", or a list of integers" if integers else "")
            raise TypeError(f"{name} is {'None' if array is None else f'a {type(array).__name__}'}, but needs {needed}")
        if place is None:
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
    if get_device(place.device).is_capturing(place.library.stream(place.device)):
        raise RuntimeError(f"{problem}, which a CUDA graph cannot capture")


def _upload(name: str, values: NDArray[Any], place: Place) -> Array:
    if place.device != HOST:
        _refuse_capture(place, f"{name} is a list and needs an upload")
    layout = Layout.new(name, "int64", values.shape)
    array = place.library.empty(layout, place.device)
    address = address_of(array)
    if place.device == HOST:
        host_view(layout, address)[...] = values
    elif values.size:
        get_device(place.device).upload(address, values.tobytes(), place.library.stream(place.device))
    return array


def adopt(inputs: Sequence[Input], arrays: Sequence[Array]) -> tuple[Array, ...]:
    """The arguments with lists uploaded and guests imported."""
    place = locate(inputs, arrays)

    def convert(name: str, array: Array) -> Array:
        if array is None or library_of(array):
            return array
        if isinstance(array, LISTS):
            return _upload(name, _integers(name, array), place)
        return Guest(name, array, place.stream())

    return tuple(convert(argument.name, array) for argument, array in zip(inputs, arrays, strict=True))


def known_library(array: Array) -> Library:
    library = library_of(array)
    assert library is not None, "adopt() comes first"
    return library


def address_of(array: Array) -> int:
    return known_library(array).address(array)


def describe_all(inputs: Sequence[Input], arrays: Sequence[Array]) -> tuple[Place, list[Description | None]]:
    """The place and the descriptions of adopted arrays."""
    found = [
        None if array is None else known_library(array).describe(argument.name, array)
        for argument, array in zip(inputs, arrays, strict=True)
    ]
    devices = {description.device for description in found if description}
    absent = any(array is None and not argument.optional for argument, array in zip(inputs, arrays, strict=True))
    if absent or len(devices) != 1:
        locate(inputs, arrays)  # raises, naming the argument
    return Place(known_library(next(array for array in arrays if array is not None)), devices.pop()), found


def describe_one(argument: Input, array: Array) -> Layout:
    (array,) = adopt([argument], [array])
    return known_library(array).describe(argument.name, array).layout


def last_value(inputs: Sequence[Input], arrays: Sequence[Array], purpose: str) -> int | None:
    """The last element of the last of a call's first `arrays`, or None if that is no vector of indices. Waits."""
    if isinstance(arrays[-1], LISTS):  # which needs no upload to be read
        inputs, arrays = inputs[-1:], arrays[-1:]
    library, device = locate(inputs, arrays)
    name, array = inputs[-1].name, adopt(inputs, arrays)[-1]
    layout = known_library(array).describe(name, array).layout
    if layout.ndim != 1 or layout.size == 0 or layout.dtype not in ("int32", "int64"):
        return None
    last = layout.select(0, layout.size - 1)
    if device == HOST:
        return int(host_view(last, address_of(array)))
    _refuse_capture(Place(library, device), f"without {purpose}, the call waits for {name}[-1]")
    data = get_device(device).download(address_of(array) + last.offset, last.itemsize, library.stream(device))
    return int.from_bytes(data, "little", signed=True)
