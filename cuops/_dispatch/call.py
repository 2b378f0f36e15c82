"""A checked and planned call, which can be repeated on any arrays with the same descriptions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import HOST, Array, Description, Layout, picker
from cuops._arrays.numpy_arrays import host_view
from cuops._dispatch.contract import Input, Job
from cuops._dispatch.intake import Place, address_of, known_library
from cuops._runtime.device import Device, get_device
from cuops._runtime.parameters import Parameters


def _check_written(description: Description) -> None:
    layout = description.layout
    if not description.writable:
        raise ValueError(f"{layout.name} is read-only or immutable, but is written to")
    if layout.overlaps_itself():
        raise ValueError(
            f"{layout.name} is broadcast or overlaps itself (shape {layout.shape}, strides {layout.strides}), "
            "but is written to, so each element needs its own memory"
        )


def _check_aligned(layout: Layout) -> None:
    if layout.misalignment % min(layout.itemsize, 8):
        raise ValueError(f"{layout.name} starts between two {layout.dtype} elements, but a GPU needs whole ones")


def _same_view(a: Layout, b: Layout) -> bool:
    if b.ndim == a.ndim + 1:  # a stack starts with its first member
        b = b.select(0)
    strides = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.dtype, a.shape) == (b.dtype, b.shape) and all(n == 1 or s == t for n, s, t in strides)


class Call:
    def __init__(
        self,
        inputs: Sequence[Input],
        arrays: Sequence[Array],
        descriptions: Sequence[Description | None],
        place: Place,
        written: Sequence[str],
        job: Job,
    ) -> None:
        self.job, self.place, self._inputs = job, place, inputs
        present = {slot: description for slot, description in enumerate(descriptions) if description}
        self._layouts = {slot: description.layout for slot, description in present.items()}
        self._written = [slot for slot in present if inputs[slot].name in written]
        for slot in self._written:
            _check_written(present[slot])
        if place.device != HOST:
            for layout in self._layouts.values():
                _check_aligned(layout)

        self.gradients = [(inputs[i].name, known_library(arrays[i])) for i in present if present[i].requires_grad]
        """The arguments that require a gradient."""
        libraries = {slot: known_library(arrays[slot]) for slot in self._written}
        self._markers = [
            (library.mark_written, picker([slot for slot in libraries if libraries[slot] is library]))
            for library in set(libraries.values())
            if library.mark_written
        ]
        # Absent arguments share the address 0. With fewer addresses than this, two arrays may start at the same one.
        self._distinct = len(present) + (len(present) < len(inputs)) if self._written else 0
        self._names = [argument.name for argument in inputs] + [layout.name for layout in job.new]
        self._device: Device | None = None

    def load(self) -> None:
        """Plans the launches, and compiles their kernels if this is their first use."""
        if self.place.device == HOST:
            return
        device = self._device = get_device(self.place.device)
        self._current_stream = partial(self.place.library.stream, self.place.device)
        plans = [plan for plan in self.job.plans(device.gpu) if plan.grid[0]]
        self._scratch = list({layout.name: layout for plan in plans for layout in plan._scratch}.values())
        slots = {name: slot for slot, name in enumerate(self._names + [layout.name for layout in self._scratch])}
        record = device.faults.device_address
        self._launches = [device.load(plan, Parameters(plan._arguments, slots, record)) for plan in plans]

    def check_overlap(self, addresses: Sequence[int]) -> None:
        for slot in self._written:
            target = self._layouts[slot]
            for other, layout in self._layouts.items():
                if other == slot or addresses[other] != addresses[slot] or not (layout.size and target.size):
                    continue
                if layout.name not in self._inputs[slot].may_be or not _same_view(target, layout):
                    raise ValueError(
                        f"{target.name} starts at the same address as {layout.name}, but is written to, "
                        "so it needs memory of its own"
                    )

    def _allocate(self, layouts: Sequence[Layout], addresses: list[int]) -> list[Array]:
        library, device = self.place
        arrays = []
        for layout in layouts:
            array = library.empty(layout, device)
            arrays.append(array)
            addresses.append(address_of(array))
        return arrays

    def _host_view(self, addresses: Sequence[int], layout: Layout) -> NDArray[Any]:
        return host_view(layout, addresses[self._names.index(layout.name)])

    def run(self, arrays: Sequence[Array], addresses: list[int]) -> Sequence[Array]:
        """Returns the new arrays."""
        if len(set(addresses)) < self._distinct:
            self.check_overlap(addresses)
        new = self.job.new and self._allocate(self.job.new, addresses)

        if (device := self._device) is None:
            with np.errstate(all="ignore"):  # NaN and infinity are data here, as they are on a GPU
                self.job.reference(partial(self._host_view, addresses))
        else:
            if device.faults.words[0]:
                device.faults.warn_once()
            stream = self._current_stream()
            if self._scratch:
                # Freed on return, which is safe because the allocator hands it on in the order of this stream.
                scratch = self._allocate(self._scratch, addresses)
                if not self.place.library.graphs_own_memory and device.is_capturing(stream):
                    device.hold_for_graph(scratch)
            device.launch(self._launches, addresses, stream)

        for mark_written, pick in self._markers:
            mark_written(pick(arrays))
        return new
