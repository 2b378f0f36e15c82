"""A launch as a value: which kernel, on what grid, with which arguments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from cuops._arrays import Layout
from cuops._runtime.faults import IndexRule
from cuops._runtime.source import Module, assemble

MAX_GRID = 65535


class Gpu(NamedTuple):
    """What a plan may know about the GPU."""

    arch: int
    """The compute capability, times ten."""
    multiprocessors: int


H100 = Gpu(arch=90, multiprocessors=132)
"""The GPU that `op.plan` plans for when the arrays are in host memory."""


class TensorMap(NamedTuple):
    """Has Hopper's copy engine fetch [rows, 128] tiles of `array`, a [group, row, byte] view."""

    array: Layout
    rows: int


Argument: TypeAlias = int | float | Layout | IndexRule | TensorMap
"""A field of a kernel's parameter struct: an `i64`, a `float`, a `View`, a `Fault` or a `TensorMap`."""

Constants: TypeAlias = Mapping[str, int | str]


@dataclass(frozen=True, slots=True)
class Plan:
    """How one kernel is launched. The values may change with tuning.

    Attributes:
        kernel: The name of the `__global__` function.
        grid: Blocks along x, y and z, none above 65535. Empty (x = 0) if there is nothing to do.
        block: Threads along x, y and z.
    """

    kernel: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    _module: Module = field(repr=False)
    _arguments: tuple[Argument, ...] = field(repr=False, hash=False)
    _shared_bytes: int = field(repr=False)
    _scratch: tuple[Layout, ...] = field(repr=False, hash=False)

    @property
    def source(self) -> str:
        """The CUDA text that is compiled for this launch, with its constants and headers."""
        return assemble(self._module)


def plan_launch(
    gpu: Gpu,
    file: str,
    kernel: str,
    constants: Constants,
    arguments: tuple[Argument, ...],
    *,
    blocks: int,
    threads: int,
    shared_bytes: int = 0,
    scratch: tuple[Layout, ...] = (),
    hopper_only: bool = False,
) -> Plan:
    """A launch of `blocks` blocks. `THREADS` is added to the constants, and `scratch` is allocated for each call."""
    rows = max(ceil_div(blocks, MAX_GRID), 1)
    if rows > MAX_GRID:
        raise ValueError(f"the arguments need {blocks} blocks of {kernel}, but a grid holds {MAX_GRID**2}")
    module = Module(file, gpu.arch, (*constants.items(), ("THREADS", threads)), hopper_only)
    return Plan(kernel, (ceil_div(blocks, rows), rows, 1), (threads, 1, 1), module, arguments, shared_bytes, scratch)


def indices(array: Layout) -> tuple[Argument, ...]:
    """The arguments for an `Indices` field."""
    return array.elements().as_bytes(), array.itemsize


def ceil_div(a: int, b: int) -> int:
    return (a + b - 1) // b


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least n."""
    return 1 << max(n - 1, 0).bit_length()
