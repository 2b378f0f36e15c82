"""Writes the function that launches a traced call: its guards and arithmetic, then allocation, packing and launch."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from cuops._arrays import Array, Layout
from cuops._arrays.library import tuple_source
from cuops._core.call import Call
from cuops._core.symbols import Symbol, Trace, text_of
from cuops._runtime.device import get_device
from cuops._runtime.fields import FAULT_RECORD, PDL_SWITCH, TensorMap, lay_out
from cuops._runtime.pdl import OFF, PDL
from cuops._runtime.plan import Plan, scratch_of

Launcher: TypeAlias = Callable[..., Sequence[Array] | None]
"""Takes a call's values and the numbers that were symbols. Returns the new arrays, or None if a guard fails."""


def _tuple(numbers: Iterable[Any]) -> str:
    return tuple_source(map(text_of, numbers))


class _Writer:
    def __init__(self, trace: Trace, call: Call) -> None:
        self.trace, self.bind = trace, trace.bind
        self.library, self.index = call.place
        self.device = get_device(self.index)
        self.lines: list[str] = []
        self.allocated: dict[str, str] = {}
        """The variables with the addresses of new arrays and of scratch memory, by their names."""

    def new_array(self, layout: Layout) -> str:
        array = f"new_{len(self.allocated)}"
        allocate = self.bind(self.library.allocator(layout.dtype, self.index))
        self.lines.append(f"{array} = {allocate}({_tuple(layout.shape)}, {_tuple(layout.strides)})")
        self.lines.append(f"{array}_address = {self.library.address_source.format(array)}")
        self.allocated[layout.name] = f"{array}_address"
        return array

    def scratch(self, layout: Layout) -> None:
        """Scratch memory is freed on return. That is safe, because the allocator reuses it in stream order."""
        owner, size = f"scratch_{len(self.allocated)}", text_of(layout.size * layout.itemsize)
        self.lines.append(f"{owner}, {owner}_address = {self.bind(self.library.home.scratch)}({size}, {self.index})")
        self.allocated[layout.name] = f"{owner}_address"

    def _address(self, layout: Layout) -> Any:
        start: Any = Symbol(self.trace, self.allocated.get(layout.name) or text_of(layout.address), 0)
        offset = text_of(layout.offset)
        return start if offset == "0" else Symbol(self.trace, f"{start.name} + {offset}", 0)

    def _value(self, value: Any) -> Any:
        """A field's value: a number if it is the same for every call, or else a symbol."""
        if isinstance(value, Layout):
            return self._address(value) if value.name else 0
        if isinstance(value, TensorMap):
            array = value.array
            strides = [stride * array.itemsize for stride in array.strides[:-1]]
            sizes = [text_of(size) for axes in (array.shape, strides, value.box) for size in reversed(axes)]
            encode = self.bind(self.device.tensor_map_encoder(array.itemsize, array.ndim))
            return Symbol(self.trace, f"{encode}({self._address(array).name}, {', '.join(sizes)})", 0)
        return self.device.faults.device_address if value is FAULT_RECORD else value

    def pack(self, plan: Plan, release: str) -> str:
        """Source for the bytes of `Params`. Each run of members that never change is packed now."""
        members, size = lay_out(plan._fields)
        pairs = [
            (member.format, Symbol(self.trace, release, 0) if member.value is PDL_SWITCH else self._value(member.value))
            for member in members
        ]
        layout, values = "<", list[str]()
        for varies, run in itertools.groupby(pairs, lambda pair: isinstance(pair[1], Symbol)):
            formats, numbers = zip(*run, strict=True)
            if varies:
                layout += "".join(formats)
                values += map(text_of, numbers)
            else:
                fixed = struct.pack("<" + "".join(formats), *numbers)
                layout += f"{len(fixed)}s"
                values.append(self.bind(fixed))
        return f"{self.bind(struct.Struct(f'{layout}{size - struct.calcsize(layout)}x').pack)}({', '.join(values)})"


def write_launcher(trace: Trace, call: Call, parameters: Sequence[str]) -> Launcher:
    """Plans the call and compiles its kernels. `parameters` are the names of the symbols that it was checked on."""
    writer = _Writer(trace, call)
    device, lines, bind = writer.device, writer.lines, trace.bind
    plans = [plan for plan in call.job.plans(device.gpu) if plan.grid[0]]
    device.compile(plans)

    lines.append(f"if {bind(device.faults.words)}[0]: {bind(device.faults.warn_once)}()")
    new = [writer.new_array(layout) for layout in call.job.new]
    for layout in scratch_of(plans):
        writer.scratch(layout)
    lines.append(f"stream = {bind(writer.library.stream)}({writer.index})")
    lines.append("pdl, inner, last = " + (f"{bind(PDL)}.setting" if device.gpu.arch >= 90 else f"False, {OFF}, {OFF}"))
    # Everything is packed before the first launch, so that a value that does not fit its field stops the call in time.
    for i, plan in enumerate(plans):
        lines.append(f"packed_{i} = {writer.pack(plan, 'last' if plan is plans[-1] else 'inner')}")
    for i, plan in enumerate(plans):
        columns, rows, _ = map(text_of, plan.grid)
        lines.append(f"{bind(device.load(plan))}({columns}, {rows}, stream, pdl, packed_{i})")
    for mark_written, slots in call.markers.items():
        lines.append(f"{bind(mark_written)}({tuple_source(f'values[{slot}]' for slot in slots)})")
    return trace.define("launch", ["values", *parameters], [*lines, f"return {tuple_source(new)}"])  # type: ignore[no-any-return]
