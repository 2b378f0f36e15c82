"""A launch as a value: which kernel, on what grid, with which arguments."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from cuops._arrays import Layout
from cuops._runtime.fields import Fields, field_checks
from cuops._runtime.source import Module, assemble

MAX_GRID = 65535
MAX_INT = 2**31 - 1


class Gpu(NamedTuple):
    """What a plan may know about the GPU."""

    arch: int
    """The compute capability, times ten."""
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that a block may have."""


H100 = Gpu(arch=90, multiprocessors=132, shared_bytes=227 * 1024)
"""The GPU that `op.plan` plans for when the arrays are in host memory."""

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
    _fields: Fields = field(repr=False, hash=False)
    _cluster: int = field(repr=False)
    _shared_bytes: int = field(repr=False)
    _scratch: tuple[Layout, ...] = field(repr=False, hash=False)
    _read_early: tuple[str, ...] = field(repr=False)
    _least_l1: bool = field(repr=False)

    @property
    def source(self) -> str:
        """The CUDA text that is compiled for this launch, with its constants and headers."""
        return assemble(self._module)


def _constant(kernel: str, name: str, value: int | str) -> tuple[str, int | str]:
    if isinstance(value, (bool, str)):
        return name, value
    if abs(value := operator.index(value)) > MAX_INT:
        raise ValueError(f"the arguments have a {name.lower()} of {value}, but {kernel} takes at most {MAX_INT}")
    return name, value


def plan_launch(
    gpu: Gpu,
    file: str,
    kernel: str,
    constants: Constants,
    fields: Fields,
    *,
    thread_blocks: int,
    threads: int,
    cluster: int = 1,
    shared_bytes: int = 0,
    scratch: tuple[Layout, ...] = (),
    hopper_only: bool = False,
    read_early: tuple[str, ...] = (),
    least_l1: bool = False,
) -> Plan:
    """`THREADS` is added to the constants.

    Args:
        cluster: The blocks of a cluster, from sm_90 on.
        shared_bytes: The dynamic shared memory of a block.
        scratch: Allocated for each call.
        read_early: The fields whose arrays the kernel reads before its PDL wait, since the call's previous kernel has
            waited.
        least_l1: Gives as much of the L1 cache as possible to shared memory. Kernels can overlap on a multiprocessor
            only if they split it in the same way.
    """
    threads, cluster, shared_bytes = map(operator.index, (threads, cluster, shared_bytes))
    columns, rows = thread_blocks, 1
    if thread_blocks > MAX_GRID:
        line = MAX_GRID // cluster * cluster  # each has to hold whole clusters
        if thread_blocks > (most := line * MAX_GRID):
            raise ValueError(f"the arguments need {thread_blocks} blocks of {kernel}, but a grid holds {most}")
        rows = ceil_div(thread_blocks, line)
        columns = ceil_div(thread_blocks, rows * cluster) * cluster
    declared = [_constant(kernel, *item) for item in {**constants, "THREADS": threads}.items()]
    module = Module(file, gpu.arch, tuple(declared), field_checks(fields), hopper_only)
    return Plan(
        kernel,
        (columns, rows, 1),
        (threads, 1, 1),
        module,
        fields,
        cluster,
        shared_bytes,
        scratch,
        read_early,
        least_l1,
    )


def scratch_of(plans: Iterable[Plan]) -> list[Layout]:
    """The launches of a call share the scratch of one name, which is as large as any of them needs."""
    largest: dict[str, Layout] = {}
    for layout in (layout for plan in plans for layout in plan._scratch):
        known = largest.setdefault(layout.name, layout)
        if known is not layout and layout.size > known.size:
            largest[layout.name] = layout
    return list(largest.values())


def ceil_div(a: int, b: int) -> int:
    return (a + (b - 1)) // b


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least n."""
    power = 1
    while power < n:
        power *= 2
    return power
