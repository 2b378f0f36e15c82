"""A GPU: its context, its loaded kernels, and the launch."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import os
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

from cuops._runtime import compiler, driver
from cuops._runtime.faults import RECORD_BYTES, FaultRecord, check_faults, warn_unread
from cuops._runtime.parameters import Parameters
from cuops._runtime.plan import Gpu, Plan
from cuops._runtime.source import Module

OLDEST_ARCH = 75

# CUlaunchConfig: grid, block, shared bytes, attributes' address and count, with the stream in between.
_LAUNCH_CONFIG = struct.Struct("7I4xQQI4x")
# One CUlaunchAttribute: programmatic stream serialization (6), switched on.
_PDL_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("I4xI60x", 6, 1))
_PDL_ADDRESS = ctypes.addressof(_PDL_ATTRIBUTE)

_pdl = os.environ.get("CUOPS_PDL", "1").strip().lower() not in ("0", "false", "off", "no")


def set_pdl(enabled: bool) -> None:
    """Turns programmatic dependent launch on or off, for all later calls. `CUOPS_PDL=0` starts with it off.

    With it, on sm_90 and later, a kernel is set up while the one before it still runs. Results are the same.
    """
    global _pdl
    if not isinstance(enabled, bool):
        raise TypeError(f"enabled is {enabled!r}, but needs to be True or False")
    _pdl = enabled


@dataclass(eq=False, slots=True)
class Launch:
    """A plan with its kernel loaded."""

    name: str
    function: c_void_p
    config: Callable[[int, int, int], bytes]
    pack: Callable[[Sequence[int]], bytes]


@functools.lru_cache(maxsize=1024)
def _driver_arguments(launch: Launch, stream: int, pdl: bool, *addresses: int) -> tuple[object, ...]:
    """What cuLaunchKernelEx takes. It is cached because caching allocators bring the same addresses up again."""
    parameters = byref(c_char_p(launch.pack(addresses)))
    return launch.config(stream, _PDL_ADDRESS, pdl), launch.function, parameters, None


class Device:
    def __init__(self, index: int) -> None:
        import cupy

        attribute = cupy.cuda.runtime.deviceGetAttribute
        major, minor, multiprocessors = attribute(75, index), attribute(76, index), attribute(16, index)
        self.gpu = Gpu(10 * major + minor, multiprocessors)
        if self.gpu.arch < OLDEST_ARCH:
            raise RuntimeError(f"GPU {index} is sm_{self.gpu.arch}, but cuops needs sm_{OLDEST_ARCH} or later")

        context = c_void_p()
        driver.call("cuDevicePrimaryCtxRetain", byref(context), index)
        self._context = context.value
        self._current_context = cupy.cuda.driver.ctxGetCurrent
        self._launch_kernel = driver.library().cuLaunchKernelEx
        self._modules: dict[Module, Any] = {}
        self._functions: dict[tuple[Module, str], c_void_p] = {}
        self._held: deque[tuple[c_void_p, object]] = deque()
        self._held_for_graphs: list[object] = []
        self._compile_lock, self._held_lock = threading.Lock(), threading.RLock()

        record, portable_and_mapped = c_void_p(), 3
        self._call("cuMemHostAlloc", byref(record), c_size_t(RECORD_BYTES), portable_and_mapped)
        self.faults = FaultRecord(record.value or 0, record.value or 0)  # unified addressing: one address for both

    @contextlib.contextmanager
    def _as_current(self) -> Iterator[None]:
        """A new thread has no context, and any thread may be on another GPU."""
        driver.call("cuCtxPushCurrent_v2", c_void_p(self._context))
        try:
            yield
        finally:
            driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, function: str, *arguments: object) -> None:
        with self._as_current():
            driver.call(function, *arguments)

    def _function(self, plan: Plan) -> c_void_p:
        with self._compile_lock, self._as_current():
            if plan._module not in self._modules:
                self._modules[plan._module] = compiler.load(plan._module)
            function = c_void_p(self._modules[plan._module].get_function(plan.kernel).ptr)
            if plan._shared_bytes:
                max_dynamic_shared_bytes = 8
                driver.call("cuFuncSetAttribute", function, max_dynamic_shared_bytes, plan._shared_bytes)
            self._functions[plan._module, plan.kernel] = function
            return function

    def load(self, plan: Plan, parameters: Parameters) -> Launch:
        function = self._functions.get((plan._module, plan.kernel)) or self._function(plan)
        config = functools.partial(_LAUNCH_CONFIG.pack, *plan.grid, *plan.block, plan._shared_bytes)
        return Launch(plan.kernel, function, config, parameters.pack)

    def launch(self, launches: Sequence[Launch], addresses: Sequence[int], stream: int) -> None:
        if self._current_context() != self._context:
            with self._as_current():
                return self.launch(launches, addresses, stream)
        pdl = _pdl and self.gpu.arch >= 90
        for launch in launches:
            if status := self._launch_kernel(*_driver_arguments(launch, stream, pdl, *addresses)):
                raise driver.failure(f"launching {launch.name}", status)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self._call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return status.value != 0

    def upload(self, address: int, data: bytes, stream: int) -> None:
        """The driver has its own copy of `data` when this returns."""
        self._call("cuMemcpyHtoDAsync_v2", c_void_p(address), data, c_size_t(len(data)), c_void_p(stream))

    def download(self, address: int, size: int, stream: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoHAsync_v2", buffer, c_void_p(address), c_size_t(size), c_void_p(stream))
        self._call("cuStreamSynchronize", c_void_p(stream))
        return buffer.raw

    def hold(self, owner: object, stream: int) -> None:
        """Keeps memory whose allocator knows nothing of `stream` alive until the work queued there has run."""
        if self.is_capturing(stream):
            return self.hold_for_graph(owner)
        event, no_timing = c_void_p(), 2
        with self._held_lock, self._as_current():
            self._release_finished()
            driver.call("cuEventCreate", byref(event), no_timing)
            driver.call("cuEventRecord", event, c_void_p(stream))
            self._held.append((event, owner))

    def hold_for_graph(self, owner: object) -> None:
        """Keeps memory alive for good, since a graph may be replayed at any time."""
        self._held_for_graphs.append(owner)

    def _release_finished(self) -> None:
        while self._held and driver.library().cuEventQuery(self._held[0][0]) == 0:
            driver.call("cuEventDestroy_v2", self._held.popleft()[0])

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")
        with self._held_lock, self._as_current():
            self._release_finished()


DEVICES: dict[int, Device] = {}
"""The GPUs that have been used."""
_DEVICES_LOCK = threading.Lock()


def get_device(index: int) -> Device:
    with _DEVICES_LOCK:
        if index not in DEVICES:
            DEVICES[index] = Device(index)
        return DEVICES[index]


def synchronize() -> None:
    """Waits for every GPU that cuops has used, then raises `IndexError`, once, if a kernel met a bad index."""
    for device in list(DEVICES.values()):
        device.synchronize()
    check_faults()


@atexit.register
def _report_unread_faults() -> None:
    for device in DEVICES.values():
        with contextlib.suppress(RuntimeError):  # a context that is broken, or was inherited through fork
            device.synchronize()
        if error := device.faults.take():
            warn_unread(error)
