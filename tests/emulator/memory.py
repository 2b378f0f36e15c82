"""The emulated GPU's memory and arrays. Each allocation is a sparse file that a launch maps at its own address."""

import itertools
import mmap
import os
import weakref

import numpy as np
from numpy.lib.array_utils import byte_bounds

from cuops._arrays import Description, Library
from cuops._arrays.layout import span
from cuops._arrays.library import numpy_like_layout

DEVICE = 1000
"""The emulated GPU's number."""

_FIRST_ADDRESS, _SPACING, _SLOTS = 0x2000_0000_0000, 2**35, 2**10  # a range that ASan leaves alone
_next_slot = itertools.count()
_allocations = weakref.WeakValueDictionary()
_arrays = weakref.WeakSet()


class Allocation:
    def __init__(self, size):
        self.size = max(size, 1)
        self.file = os.memfd_create("emulated")
        weakref.finalize(self, os.close, self.file)
        os.ftruncate(self.file, self.size)
        self.bytes = np.frombuffer(mmap.mmap(self.file, self.size), np.uint8)
        slot = next(s for n in itertools.islice(_next_slot, _SLOTS) if (s := n % _SLOTS) not in _allocations)
        self.address = _FIRST_ADDRESS + slot * _SPACING
        _allocations[slot] = self

    def device_address(self, host_address):
        return self.address + host_address - self.bytes.ctypes.data


def bytes_at(address, size):
    slot, offset = divmod(address - _FIRST_ADDRESS, _SPACING)
    return _allocations[slot].bytes[offset : offset + size]


class EmulatedArray:
    """`host` is a NumPy view of the allocation. A kernel may touch the bytes from its first to its last element."""

    def __init__(self, allocation, host):
        self.allocation, self.host = allocation, host
        self.address = allocation.device_address(host.ctypes.data)
        self.shape, self.dtype = host.shape, host.dtype
        self.strides = tuple(stride // host.itemsize for stride in host.strides)
        _arrays.add(self)

    def __getitem__(self, index):
        return EmulatedArray(self.allocation, self.host[index])

    def reshape(self, shape):
        return EmulatedArray(self.allocation, self.host.reshape(shape))


def views_at(words):
    """What machine.cpp has to know of the arrays that any of these words points into."""
    for array in list(_arrays):
        memory = array.allocation
        low, high = map(memory.device_address, byte_bounds(array.host))
        if array.host.size and any(low <= word < high for word in words):
            yield memory.file, memory.address, memory.size, low, high


class EmulatedLibrary(Library):
    def describe(self, name, array):
        return Description(numpy_like_layout(name, array.host, array.address), DEVICE)

    def kind(self, array):
        return array.dtype

    def allocator(self, dtype, device):
        def allocate(shape, strides):
            memory = Allocation(span(shape, strides) * all(shape) * np.dtype(dtype).itemsize)
            memory.bytes[:] = 0xFD  # so that an element that is never written shows
            in_bytes = [stride * np.dtype(dtype).itemsize for stride in strides] if all(shape) else None
            return EmulatedArray(memory, np.ndarray(shape, dtype, memory.bytes, strides=in_bytes))

        return allocate

    def stream(self, device):
        return 0
