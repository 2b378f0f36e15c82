"""One call, after its op's own checks and the checks that all ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from cuops._arrays import HOST, LIBRARIES, Array, Description, Layout
from cuops._arrays.layout import WIDEST_ACCESS
from cuops._arrays.library import Place
from cuops._arrays.numpy_arrays import host_view
from cuops._core.intake import describe
from cuops._core.symbols import are_distinct

if TYPE_CHECKING:
    from cuops._core.op import Op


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
    if layout.address % WIDEST_ACCESS and layout.address % min(layout.itemsize, 8):
        raise ValueError(f"{layout.name} starts between two {layout.dtype} elements, but a GPU needs it aligned")


def same_view(a: Layout, b: Layout) -> bool:
    if b.ndim == a.ndim + 1:  # a stack starts with its first member
        b = b.select(0)
    strides = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.address, a.dtype, a.shape) == (b.address, b.dtype, b.shape) and all(
        n == 1 or s == t for n, s, t in strides
    )


class Call:
    def __init__(self, op: Op, place: Place, values: Sequence[Any], described: Sequence[Any]) -> None:
        """`described` is `describe_all` of the adopted `values`, or that with symbols for some of its numbers."""
        self.place, self._arguments = place, op._ARGUMENTS
        self.job = op._prepare(*[each.layout if isinstance(each, Description) else each for each in described])
        arrays = {slot: each for slot, each in enumerate(described) if isinstance(each, Description)}
        written = [slot for slot in op._written(described) if slot in arrays]
        for slot in written:
            _check_written(arrays[slot])
        layouts = {slot: description.layout for slot, description in arrays.items()}
        if place.device != HOST:
            for layout in layouts.values():
                _check_aligned(layout)
        if written and not are_distinct([layout.address for layout in layouts.values()]):
            self._check_aliases(written, layouts)

        self.markers: dict[Callable[..., None], list[int]] = {}
        """Each library's `mark_written`, and the positions among the values of its arrays that the call writes."""
        for slot in written:
            if mark_written := LIBRARIES[type(values[slot])].mark_written:
                self.markers.setdefault(mark_written, []).append(slot)

    def _check_aliases(self, written: Sequence[int], layouts: dict[int, Layout]) -> None:
        for slot in written:
            target = layouts[slot]
            for other, layout in layouts.items():
                if other == slot or layout.address != target.address or not (layout.size and target.size):
                    continue
                if layout.name not in self._arguments[slot].may_be or not same_view(target, layout):
                    raise ValueError(
                        f"{target.name} starts at the same address as {layout.name}, but is written to, "
                        "so it needs memory of its own"
                    )

    def run_on_host(self, values: Sequence[Any]) -> list[Array]:
        """Returns the new arrays."""
        allocator = self.place.library.allocator
        new = {layout.name: allocator(layout.dtype, HOST)(layout.shape, layout.strides) for layout in self.job.new}
        addresses = {name: describe(name, array).layout.address for name, array in new.items()}
        with np.errstate(all="ignore"):  # NaN and infinity are data here, as they are on a GPU
            self.job.reference(lambda layout: host_view(layout, addresses.get(layout.name, layout.address)))
        for mark_written, slots in self.markers.items():
            mark_written([values[slot] for slot in slots])
        return list(new.values())
