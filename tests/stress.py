"""What the stress tests share: measuring memory, interrupting a call, and limiting the GPU's memory."""

import contextlib
import gc
import itertools
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest

import cuops
from cuops._runtime.device import get_device

PACKAGE = str(Path(cuops.__file__).parent)
MIB = 2**20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def _empty_bounded_caches():
    """They fill too slowly for a warm-up: Python's of 4096 attribute names, and cuops' of 512 tensor maps each."""
    getattr(sys, "_clear_internal_caches", getattr(sys, "_clear_type_cache", None))()
    for itemsize, rank in itertools.product((1, 2, 4), range(1, 6)):
        get_device(0).tensor_map_encoder(itemsize, rank).cache_clear()


def assert_memory_stays_flat(backend, warm_up, work):
    """Fails if the process holds more memory after `work` than it did after `warm_up`.

    The GPU's own count of free memory would include other processes. What the driver holds, such as graphs and events,
    shows in this process's resident memory.
    """

    def measure_after(function):
        function()
        cuops.synchronize()
        gc.collect()
        _empty_bounded_caches()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return np.array([resident, sys.getallocatedblocks(), *backend.memory()])

    before = measure_after(warm_up)
    resident, objects, used, reserved = (measure_after(work) - before).tolist()
    print(f"growth: {resident} resident bytes, {objects} objects; on the GPU {used} bytes used, {reserved} reserved")
    assert resident < 8 * MIB
    assert objects < 1000
    assert used <= 0
    assert reserved <= 4 * MIB


def _place(frame, event):
    """Python handles Ctrl-C where a function starts, and where one that is written in C returns."""
    file = frame.f_code.co_filename
    if event in ("call", "c_return") and file.startswith((PACKAGE, "<cuops")):
        return file, frame.f_code.co_name, frame.f_lineno, event
    return None


@contextlib.contextmanager
def _profiled(function):
    sys.setprofile(function)
    try:
        yield
    finally:
        sys.setprofile(None)


def places_in(function):
    """Calls `function`, and returns the places in cuops' own code at which Ctrl-C could have interrupted it."""
    places = {}
    with _profiled(lambda frame, event, _: places.setdefault(_place(frame, event))):
        function()
    return [place for place in places if place]


def is_interrupted_at(place, function):
    """Calls `function`, and raises KeyboardInterrupt in it when it first gets to `place`, if it does."""

    def interrupt(frame, event, _):
        if _place(frame, event) == place:
            raise KeyboardInterrupt

    try:
        with _profiled(interrupt):
            function()
    except KeyboardInterrupt:
        return True
    return False


def shortages(function, step):
    """Calls `function` under a limit on PyTorch's GPU memory that rises by `step` bytes, until the call succeeds.

    Yields after each call that has run out of memory, with the limit lifted.
    """
    import torch

    total = torch.cuda.get_device_properties(0).total_memory
    for spare in itertools.count(0, step):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
        try:
            function()
            return
        except torch.OutOfMemoryError:
            pass
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        yield
