"""A GPU: its loaded kernels, and the launch."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import struct
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, byref, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, TypeAlias

from cuops._runtime import compiler, driver
from cuops._runtime.context import Context
from cuops._runtime.faults import RECORD_BYTES, FaultRecord, check_faults, warn_of_all_unread
from cuops._runtime.held import Held
from cuops._runtime.plan import Gpu, Plan
from cuops._runtime.source import Module

OLDEST_ARCH = 75

Kernel: TypeAlias = Callable[[int, int, int, bool, bytes], None]
"""Launches on a grid's x and y, on a stream, with or without PDL, with the bytes of `Params`."""

# CUlaunchConfig: the grid's x and y; its z, the block and the shared bytes; the stream; the attributes and their count.
_LAUNCH_CONFIG, _BLOCK = struct.Struct("2I24sQ8sI4x"), struct.Struct("5I4x")
_MAX_DYNAMIC_SHARED, _CARVEOUT = 8, 9  # CUfunction_attribute
# One CUlaunchAttribute: programmatic stream serialization (6), switched on.
_PDL_ATTRIBUTE = ctypes.create_string_buffer(struct.pack("I4xI60x", 6, 1))


class _PerThread(threading.local):
    def __init__(self) -> None:
        """The driver takes an array of pointers to a kernel's parameters. Making one would cost 5% of a call."""
        pointer = c_char_p()
        self.pointers = pointer, byref(pointer)


_PER_THREAD = _PerThread()


class Device:
    def __init__(self, index: int) -> None:
        import cupy

        major, minor, multiprocessors, shared_bytes = [
            cupy.cuda.runtime.deviceGetAttribute(attribute, index) for attribute in (75, 76, 16, 97)
        ]
        self._arch = 10 * major + minor
        self.gpu = Gpu(self._arch, multiprocessors, shared_bytes)
        if self._arch < OLDEST_ARCH:
            raise RuntimeError(f"GPU {index} is sm_{self._arch}, but cuops needs sm_{OLDEST_ARCH} or later")

        self._context = Context(index)
        self._held = Held(self._context)
        self._modules: dict[Module, Any] = {}
        self._module_locks: dict[Module, threading.Lock] = {}

        record, portable_and_mapped = c_void_p(), 3
        with self._context.entered():
            driver.call("cuMemHostAlloc", byref(record), c_size_t(RECORD_BYTES), portable_and_mapped)
        self.faults = FaultRecord(record.value or 0, record.value or 0)  # unified addressing: one address for both

    def _module(self, module: Module) -> Any:
        with self._module_locks.setdefault(module, threading.Lock()):
            if module not in self._modules:
                with self._context.entered():
                    self._modules[module] = compiler.load(module, self._arch)
        return self._modules[module]

    def compile(self, plans: Iterable[Plan]) -> None:
        """In parallel: NVRTC runs without Python's lock."""
        missing = {plan._module for plan in plans} - self._modules.keys()
        if len(missing) > 1:
            with ThreadPoolExecutor() as threads:
                list(threads.map(self._module, missing))
        for module in missing:
            self._module(module)

    def load(self, plan: Plan) -> Kernel:
        module, context = self._module(plan._module), self._context
        with context.entered():
            function = module.get_function(plan.kernel).ptr
            for attribute_id, value in ((_MAX_DYNAMIC_SHARED, plan._shared_bytes), (_CARVEOUT, 100 * plan._least_l1)):
                if value:
                    driver.call("cuFuncSetAttribute", c_void_p(function), attribute_id, value)
        name, handle = plan.kernel, c_void_p.from_param(function)
        block, attribute = _BLOCK.pack(1, *plan.block, plan._shared_bytes), bytes(c_void_p(addressof(_PDL_ATTRIBUTE)))
        configure, launch_kernel = _LAUNCH_CONFIG.pack, driver.library().cuLaunchKernelEx
        current, primary = context.current, context.handle

        def launch(columns: int, rows: int, stream: int, pdl: bool, parameters: bytes) -> None:
            pointer, pointers = _PER_THREAD.pointers
            pointer.value = parameters
            if current() == primary:
                status = launch_kernel(configure(columns, rows, block, stream, attribute, pdl), handle, pointers, None)
            else:
                with context.in_callers_order():
                    config = configure(columns, rows, block, stream, attribute, pdl)
                    status = launch_kernel(config, handle, pointers, None)
            if status:
                raise driver.failure(f"launching {name}", status)

        return launch

    def tensor_map_encoder(self, itemsize: int, rank: int) -> Callable[..., bytes]:
        return driver.tensor_map_encoder(itemsize, rank, self._context.entered)

    def _call(self, function: str, *arguments: object) -> None:
        with self._context.in_callers_order():
            driver.call(function, *arguments)

    def is_capturing(self, stream: int) -> bool:
        status = c_int()
        self._call("cuStreamIsCapturing", c_void_p(stream), byref(status))
        return status.value != 0

    def upload(self, address: int, data: bytes, stream: int) -> None:
        """The driver has its own copy of `data` when this returns. Past 64 KiB, it may wait for the stream."""
        self._call("cuMemcpyHtoDAsync_v2", c_void_p(address), data, c_size_t(len(data)), c_void_p(stream))

    def download(self, address: int, size: int, stream: int) -> bytes:
        buffer = ctypes.create_string_buffer(size)
        self._call("cuMemcpyDtoHAsync_v2", buffer, c_void_p(address), c_size_t(size), c_void_p(stream))
        self._call("cuStreamSynchronize", c_void_p(stream))
        return buffer.raw

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work that is queued on `earlier`. The host does not wait."""
        with self._context.in_callers_order():
            event = driver.record_event(earlier)
            driver.call("cuStreamWaitEvent", c_void_p(later), event, 0)
            driver.call("cuEventDestroy_v2", event)  # which the driver puts off until the wait is over

    def hold(self, owner: object, stream: int) -> None:
        """Keeps `owner` alive until the work that is queued on `stream` has run."""
        if self.is_capturing(stream):
            self._held.for_graphs.append(owner)
        else:
            self._held.add(owner, stream)

    def synchronize(self) -> None:
        with self._context.entered():
            driver.call("cuCtxSynchronize")
            self._held.release_finished()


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
        with contextlib.suppress(RuntimeError):  # a context that is broken
            device.synchronize()
    warn_of_all_unread()
