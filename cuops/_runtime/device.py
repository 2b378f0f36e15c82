"""A GPU: its loaded kernels, and the launch."""

from __future__ import annotations

import atexit
import contextlib
import functools
import struct
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from ctypes import Array, addressof, byref, c_char, c_char_p, c_void_p, create_string_buffer, string_at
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
_LAUNCH_CONFIG, _BLOCK = struct.Struct("2I24sQQI4x"), struct.Struct("5I4x")
_ATTRIBUTE_BYTES = 72  # of a CUlaunchAttribute


class _PerThread(threading.local):
    def __init__(self) -> None:
        """The driver takes an array of pointers to a kernel's parameters. Making one would cost 5% of a call."""
        pointer = c_char_p()
        self.pointers = pointer, byref(pointer)


_PER_THREAD = _PerThread()


@functools.cache
def _launch_attributes(cluster: int) -> Array[c_char]:
    """The size of a cluster if there is one, and last PDL, which a launch turns off by counting one fewer."""
    cuda = driver.bindings()
    size, pdl = cuda.CUlaunchAttribute(), cuda.CUlaunchAttribute()
    size.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    size.value.clusterDim.x, size.value.clusterDim.y, size.value.clusterDim.z = cluster, 1, 1
    pdl.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    attributes = [size, pdl] if cluster > 1 else [pdl]
    return create_string_buffer(b"".join(string_at(each.getPtr(), _ATTRIBUTE_BYTES) for each in attributes))


class Device:
    def __init__(self, index: int) -> None:
        cuda = driver.bindings()
        driver.call("cuInit", 0)
        major, minor, multiprocessors, shared_bytes = [
            driver.call("cuDeviceGetAttribute", attribute, index)
            for attribute in (
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )
        ]
        self._arch = 10 * major + minor
        self.gpu = Gpu(self._arch, multiprocessors, shared_bytes)
        if self._arch < OLDEST_ARCH:
            raise RuntimeError(f"GPU {index} is sm_{self._arch}, but cuops needs sm_{OLDEST_ARCH} or later")

        self.context = Context(index)
        self._held = Held(self.context)
        self._modules: dict[Module, Any] = {}
        self._module_locks: dict[Module, threading.Lock] = {}
        self._attributes_lock = threading.Lock()
        self.capture_lock = threading.RLock()
        """Held while cuops captures a graph, during which CUDA refuses to wait for the whole GPU."""

        flags = cuda.CU_MEMHOSTALLOC_PORTABLE | cuda.CU_MEMHOSTALLOC_DEVICEMAP
        with self.context.entered():
            record = int(driver.call("cuMemHostAlloc", RECORD_BYTES, flags))
        self.faults = FaultRecord(record, record)  # unified addressing: one address for both

    def _module(self, module: Module) -> Any:
        with self._module_locks.setdefault(module, threading.Lock()):
            if module not in self._modules:
                with self.context.entered():
                    self._modules[module] = compiler.load(module, self._arch)
        return self._modules[module]

    def compile(self, plans: Iterable[Plan]) -> None:
        """Compiles the missing modules in parallel. NVRTC releases the GIL."""
        missing = {plan._module for plan in plans} - self._modules.keys()
        if len(missing) > 1:
            with ThreadPoolExecutor() as threads:
                list(threads.map(self._module, missing))
        for module in missing:
            self._module(module)

    def _function(self, plan: Plan) -> int:
        """Returns the handle of the plan's kernel, after allowing it the shared memory that the plan needs."""
        module, attributes = self._module(plan._module), driver.bindings().CUfunction_attribute
        most_shared = attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._attributes_lock, self.context.entered():
            function: int = module.get_function(plan.kernel).ptr
            # Never lowered, since another plan may launch the same kernel with more.
            if plan._shared_bytes > driver.call("cuFuncGetAttribute", most_shared, function):
                driver.call("cuFuncSetAttribute", function, most_shared, plan._shared_bytes)
            if plan._least_l1:
                carveout = attributes.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                driver.call("cuFuncSetAttribute", function, carveout, 100)  # percent
        return function

    def load(self, plan: Plan) -> Kernel:
        name, handle, context = plan.kernel, c_void_p.from_param(self._function(plan)), self.context
        block = _BLOCK.pack(1, *plan.block, plan._shared_bytes)
        attributes, always = _launch_attributes(plan._cluster), int(plan._cluster > 1)
        configure, launch_kernel = _LAUNCH_CONFIG.pack, driver.library().cuLaunchKernelEx
        current, primary = context.current, context.handle

        def launch(columns: int, rows: int, stream: int, pdl: bool, parameters: bytes) -> None:
            pointer, pointers = _PER_THREAD.pointers
            pointer.value = parameters
            config = configure(columns, rows, block, stream, addressof(attributes), always + pdl)
            if current() == primary:
                status = launch_kernel(config, handle, pointers, None)
            else:
                with context.in_callers_order():
                    status = launch_kernel(config, handle, pointers, None)
            if status:
                raise driver.failure(f"launching {name}", status)

        return launch

    def tensor_map_encoder(self, itemsize: int, rank: int) -> Callable[..., bytes]:
        return driver.tensor_map_encoder(itemsize, rank, self.context.entered)

    def on_stream(self, stream: int, function: str, *arguments: object) -> Any:
        """Calls a function of the driver whose last argument is a stream."""
        with self.context.in_callers_order():
            return driver.call(function, *arguments, driver.stream_handle(stream))

    def is_capturing(self, stream: int) -> bool:
        status = self.on_stream(stream, "cuStreamIsCapturing")
        return bool(status != driver.bindings().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def upload(self, address: int, data: bytes, stream: int) -> None:
        """The driver has its own copy of `data` when this returns. Past 64 KiB, it may wait for the stream."""
        self.on_stream(stream, "cuMemcpyHtoDAsync", address, data, len(data))

    def download(self, address: int, size: int, stream: int) -> bytes:
        buffer = bytearray(size)
        self.on_stream(stream, "cuMemcpyDtoHAsync", buffer, address, size)
        self.wait_for(stream)
        return bytes(buffer)

    def wait_for(self, stream: int) -> None:
        self.on_stream(stream, "cuStreamSynchronize")

    def order(self, earlier: int, later: int) -> None:
        """Makes the stream `later` wait for the work that is queued on `earlier`. The host does not wait."""
        with self.context.in_callers_order():
            event = driver.record_event(earlier)
            driver.call("cuStreamWaitEvent", driver.stream_handle(later), event, 0)
            driver.call("cuEventDestroy", event)  # the driver defers this until the wait is over

    def hold(self, owner: object, stream: int) -> None:
        """Keeps `owner` alive until the work that is queued on `stream` has run."""
        if self.is_capturing(stream):
            self._held.for_graphs.append(owner)
        else:
            self._held.add(owner, stream)

    def synchronize(self) -> None:
        with self.capture_lock, self.context.entered():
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
        with contextlib.suppress(RuntimeError):  # the context may be broken
            device.synchronize()
    warn_of_all_unread()
