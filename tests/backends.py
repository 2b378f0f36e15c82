"""The places where an op can run, behind one interface, so that a test has one body."""

import contextlib
import functools
import gc
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import cuops

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
GUARD = 0xA5
STALL_CYCLES = 40_000_000
"""About 20 ms, in which the host can queue hundreds of calls."""


@functools.cache
def gpu_problem():
    """Why there is no GPU to test on, or None."""
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "no CUDA GPU"
    except Exception as error:
        return f"no CUDA GPU ({type(error).__name__})"


def python_environment(**variables):
    """The environment of a Python process that imports cuops and the tests' helpers from this checkout."""
    tests = Path(__file__).parent
    folders = tests, tests / "rules", tests / "attention", tests / "indexer"
    path = filter(None, [str(tests.parent), *map(str, folders), os.environ.get("PYTHONPATH")])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(path), **variables}


def run_python(code, *, under=(), **variables):
    """Runs `code` in a new process, which has to succeed, and returns all that it printed."""
    result = subprocess.run(
        [*under, sys.executable, "-c", code],
        env=python_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=150,
    )
    assert result.returncode == 0, f"{result.stdout[:3000]}\n...\n{result.stdout[-3000:]}"
    return result.stdout


@contextlib.contextmanager
def _no_garbage_collection():
    """Destroying an earlier test's graph in the middle of a capture would invalidate it."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class Backend:
    """Arrays are views of byte buffers, so that tests choose strides and alignment, and can see stray writes."""

    on_device = True
    """Whether kernels run. If so, a bad index is raised by `cuops.synchronize()` and not by the call."""

    def __init__(self):
        self._guarded = []

    def put(self, values, *, gaps=0, shift=0, order=None):
        """A copy of a NumPy array, with guard bytes around it that `check_guards` looks at.

        `gaps` elements are left free at the end of each axis (one number, or one per axis), the array starts `shift`
        elements after an aligned address, and `order` lists the axes from outermost to innermost in memory.
        """
        values = np.asarray(values)
        order = list(range(values.ndim) if order is None else order)
        padded = np.array(values.shape, np.int64) + gaps
        strides, span = [0] * values.ndim, 1
        for axis in reversed(order):
            strides[axis], span = span, span * max(int(padded[axis]), 1)
        offset = 256 + shift * values.itemsize
        image = np.full(offset + span * values.itemsize + 256, GUARD, np.uint8)
        outside = np.ones(image.size, bool)
        in_bytes = [stride * values.itemsize for stride in strides]
        np.ndarray(values.shape, values.dtype, image, offset, in_bytes)[...] = values
        np.ndarray((*values.shape, values.itemsize), bool, outside, offset, [*in_bytes, 1])[...] = False

        buffer = self.buffer(image.size)
        self.write(buffer, 0, image)
        self._guarded.append((buffer, outside))
        return self.view(buffer, values.dtype, values.shape, strides, offset)

    def check_guards(self):
        """Fails if a byte outside any array from `put` has changed. The fixture calls it after each test."""
        guarded, self._guarded = self._guarded, []
        for buffer, outside in guarded:
            image = self.get(self.view(buffer, np.dtype(np.uint8), outside.shape, [1], 0))
            assert (image[outside] == GUARD).all(), "a byte outside a view has changed"

    def run(self, op, *arguments, **options):
        """Calls an op and waits, so that a bad index raises here on every backend."""
        result = op(*arguments, **options)
        cuops.synchronize()
        return result

    # What each backend provides:
    #   buffer(size)                                  uninitialised bytes, untouched until written
    #   write(buffer, offset, bytes)
    #   view(buffer, dtype, shape, strides, offset)   strides in elements, offset in bytes
    #   get(array)                                    a NumPy copy. CuPy's FP8 arrays come back as uint8
    #   problem()                                     why it cannot run here, or None
    # And each GPU backend:
    #   side_stream()                                 a context with a stream that does not wait for the default one
    #   stall()                                       keeps the current stream busy, so that later work queues up
    #   copy(target, source)                          queues a copy between contiguous arrays
    #   capture(function)                             on a side stream: its result, and a function to replay its graph
    #   synchronize()
    #   allocations(function)                         how often it allocates
    #   memory()                                      the bytes that the library's pool has in use, and has reserved
    #   release()                                     gives the pool's free memory back


class NumPy(Backend):
    on_device = False

    def problem(self):
        return None

    def buffer(self, size):
        return np.empty(size, np.uint8)

    def write(self, buffer, offset, data):
        buffer[offset : offset + data.size] = data

    def view(self, buffer, dtype, shape, strides, offset):
        return np.ndarray(shape, dtype, buffer, offset, [stride * dtype.itemsize for stride in strides])

    def get(self, array):
        assert isinstance(array, np.ndarray)
        return array.copy()


class Emulator(NumPy):
    on_device = True
    backwards = False

    def problem(self):
        return None if sys.platform == "linux" and shutil.which("g++") else "the emulator needs Linux and g++"

    def buffer(self, size):
        from emulator import EMULATOR, Allocation

        EMULATOR.backwards = self.backwards
        return Allocation(size)

    def write(self, buffer, offset, data):
        super().write(buffer.bytes, offset, data)

    def view(self, buffer, dtype, shape, strides, offset):
        from emulator import EmulatedArray

        return EmulatedArray(buffer, super().view(buffer.bytes, dtype, shape, strides, offset))

    def get(self, array):
        return array.host.copy()


class EmulatorBackwards(Emulator):
    backwards = True


class CuPy(Backend):
    def __init__(self):
        super().__init__()
        self._streams = []

    def problem(self):
        return gpu_problem()

    def buffer(self, size):
        import cupy

        return cupy.empty(size, np.uint8)

    def write(self, buffer, offset, data):
        buffer[offset : offset + data.size].set(data)

    def view(self, buffer, dtype, shape, strides, offset):
        import cupy

        dtype = np.dtype(np.uint8) if dtype.name.startswith("float8") else dtype
        return cupy.ndarray(shape, dtype, buffer.data + offset, tuple(stride * dtype.itemsize for stride in strides))

    def get(self, array):
        import cupy

        assert isinstance(array, cupy.ndarray)
        if array.size == 0 or array.itemsize > 8:
            return array.get() if array.size else np.empty(array.shape, array.dtype)
        # As integers, since CuPy's copy kernels need toolkit headers for bfloat16.
        return cupy.ndarray(array.shape, f"u{array.itemsize}", array.data, array.strides).get().view(array.dtype)

    def side_stream(self):
        import cupy

        # Held, so that the stream outlives the arrays that were allocated on it.
        self._streams.append(stream := cupy.cuda.Stream(non_blocking=True))
        return stream

    def stall(self):
        import cupy

        spin = f"for (const long long start = clock64(); clock64() - start < {STALL_CYCLES};) {{}}"
        cupy.RawKernel(f'extern "C" __global__ void stall() {{ {spin} }}', "stall")((1,), (1,), ())

    def copy(self, target, source):
        import cupy

        target.data.copy_from_device_async(source.data, source.nbytes, cupy.cuda.get_current_stream())

    @_no_garbage_collection()
    def capture(self, function):
        import cupy

        stream = cupy.cuda.get_current_stream()
        stream.begin_capture()
        try:
            result = function()
        finally:
            graph = stream.end_capture()
        return result, lambda: graph.launch(stream)

    def synchronize(self):
        import cupy

        cupy.cuda.runtime.deviceSynchronize()

    def allocations(self, function):
        import cupy

        requests = []

        class Counter(cupy.cuda.MemoryHook):
            name = "Counter"

            def malloc_preprocess(self, **request):
                requests.append(request)

        with Counter():
            function()
        return len(requests)

    def memory(self):
        import cupy

        pool = cupy.get_default_memory_pool()
        return pool.used_bytes(), pool.total_bytes()

    def release(self):
        import cupy

        cupy.get_default_memory_pool().free_all_blocks()


class Torch(Backend):
    device = "cuda"

    def problem(self):
        if importlib.util.find_spec("torch") is None:
            return "PyTorch is not installed"
        import torch

        if self.device == "cuda":
            return gpu_problem() or (None if torch.cuda.is_available() else "this PyTorch has no CUDA")
        return None

    def buffer(self, size):
        import torch

        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def write(self, buffer, offset, data):
        import torch

        buffer[offset : offset + data.size] = torch.from_numpy(data)

    def view(self, buffer, dtype, shape, strides, offset):
        import torch

        empty = torch.empty(0, dtype=getattr(torch, dtype.name), device=self.device)
        return empty.set_(buffer.untyped_storage(), offset // dtype.itemsize, tuple(shape), tuple(strides))

    def get(self, array):
        import torch

        assert array.device.type == self.device
        dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        if dtype.kind in "biuc" or dtype.name in ("float16", "float32", "float64"):
            return array.detach().cpu().numpy().copy()
        return array.detach().view({1: torch.uint8, 2: torch.int16}[dtype.itemsize]).cpu().numpy().copy().view(dtype)

    def side_stream(self):
        import torch

        return torch.cuda.stream(torch.cuda.Stream())

    def stall(self):
        import torch

        torch.cuda._sleep(STALL_CYCLES)

    def copy(self, target, source):
        target.copy_(source)

    @_no_garbage_collection()
    def capture(self, function):
        import torch

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
            result = function()
        return result, graph.replay

    def synchronize(self):
        import torch

        torch.cuda.synchronize()

    def allocations(self, function):
        import torch

        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        function()
        return torch.cuda.memory_stats()["allocation.all.allocated"] - before

    def memory(self):
        import torch

        return torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    def release(self):
        import torch

        torch.cuda.empty_cache()


class TorchCpu(Torch):
    device = "cpu"
    on_device = False


BACKENDS = {
    "numpy": NumPy,
    "torch_cpu": TorchCpu,
    "emulator": Emulator,
    "emulator_backwards": EmulatorBackwards,
    "cupy": CuPy,
    "torch": Torch,
}
GPU_BACKENDS = ("cupy", "torch")


def assert_same_bits(actual, expected):
    """Equality that tells -0 from 0. A NaN equals any NaN, since their payloads are not specified."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.shape, actual.itemsize) == (expected.shape, expected.itemsize)
    assert actual.dtype == expected.dtype or {actual.dtype, expected.dtype} == {FP8, np.dtype(np.uint8)}
    actual = actual.view(expected.dtype)
    differs = actual.view(f"V{actual.itemsize}") != expected.view(f"V{actual.itemsize}")
    if "float" in expected.dtype.name:
        with np.errstate(invalid="ignore"):
            differs &= ~(np.isnan(actual) & np.isnan(expected))
    where = np.argwhere(differs)
    assert not len(where), f"{len(where)} differ; at {where[0]}: {actual[differs][0]} for {expected[differs][0]}"
