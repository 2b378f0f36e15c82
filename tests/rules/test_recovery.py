"""After a call that fails or is interrupted, the next one is right."""

import contextlib
import itertools

import numpy as np
import pytest
import samples
from backends import CuPy, assert_same_bits
from stress import is_interrupted_at, places_in

import cuops
from cuops._core.specialise import forget_calls

pytestmark = pytest.mark.gpu


def check_a_good_call(backend, sample, op):
    good = sample.on(backend)
    good.check(backend.run(good, op), backend.get)


def bad_calls(backend, sample, placed):
    """Each with the error that it has to raise."""
    name, array = next(iter(sample.arrays.items()))
    yield TypeError, placed.replace(**{name: "no array"})
    yield TypeError, placed.replace(**{name: backend.put(np.zeros(array.shape, np.int16))})
    yield ValueError, placed.replace(**{name: backend.put(np.zeros((1, 1, 1) if array.ndim == 1 else 1, array.dtype))})
    if len(sample.arrays) > 1:
        yield ValueError, placed.replace(**{name: array})  # in host memory
    if sample.bad:
        yield IndexError, sample.spoiled().on(backend)


@pytest.mark.parametrize("name", samples.NAMES)
def test_good_call_after_every_kind_of_bad_one(gpu_backend, name):
    sample = samples.make(name)
    op = sample.on(gpu_backend).op
    for error, bad in bad_calls(gpu_backend, sample, sample.on(gpu_backend)):
        with pytest.raises(error):
            gpu_backend.run(bad, op)
        check_a_good_call(gpu_backend, sample, op)


def wild_values(array):
    """Negative, too large and out of order. Some are valid for some arguments, such as -1 for padding."""
    limits = np.iinfo(array.dtype)
    yield from (np.full_like(array, value) for value in (-1, 1000, limits.min, limits.max))
    yield np.flip(array).copy()


@pytest.mark.parametrize("name", samples.names_with("indices"))
def test_good_call_after_wild_values_in_each_index_array(gpu_backend, name):
    sample = samples.make(name)
    op = sample.on(gpu_backend).op
    for argument in sample.indices:
        for values in wild_values(sample.arrays[argument]):
            with contextlib.suppress(IndexError):
                gpu_backend.run(sample.replace(**{argument: values}).on(gpu_backend), op)
        check_a_good_call(gpu_backend, sample, op)


@pytest.mark.parametrize("name", samples.NAMES)
def test_good_call_after_an_interrupt_anywhere_in_a_call(gpu_backend, name):
    """That includes the places between two of its kernels."""
    sample = samples.make(name)
    placed = sample.on(gpu_backend)
    placed()
    for place in places_in(placed):
        assert is_interrupted_at(place, placed)
        check_a_good_call(gpu_backend, sample, placed.op)


def test_good_call_after_an_interrupt_anywhere_in_a_first_call():
    """A first call is checked, traced and remembered. None of that may be left half done."""
    backend, sample = CuPy(), samples.make("rotary_new")
    placed = sample.on(backend)

    def first_call():
        forget_calls()
        placed()

    first_call()
    interrupts = 0
    for place in places_in(first_call):
        interrupts += is_interrupted_at(place, first_call)
        placed.check(backend.run(placed), backend.get)
    assert interrupts > 100


@pytest.mark.parametrize("name", samples.NAMES)
def test_any_allocation_may_fail_and_nothing_is_written(name):
    import cupy

    backend, sample = CuPy(), samples.make(name, 33)
    placed = sample.on(backend)
    op = placed.op
    spare = sample.on(backend)
    for failing in range(backend.allocations(lambda: spare(op))):
        with cupy.cuda.using_allocator(allocator_that_fails(failing)), pytest.raises(MemoryError):
            placed(op)
        for argument in sample.written:
            assert_same_bits(backend.get(placed.arrays[argument]), sample.arrays[argument])
    placed.check(backend.run(placed, op), backend.get)


def allocator_that_fails(after):
    import cupy

    sizes = itertools.chain(itertools.repeat(0, after), itertools.repeat(2**50))
    return lambda size: cupy.get_default_memory_pool().malloc(size + next(sizes))


def test_good_call_after_running_out_of_memory(gpu_backend):
    placed = samples.make("mask_to_dense", 1000).on(gpu_backend)
    with pytest.raises((MemoryError, RuntimeError), match=r"(?i)out of memory"):
        cuops.mask_to_dense(placed.arrays["indices"], 2**31 - 1)  # 2 TB
    placed.check(gpu_backend.run(placed), gpu_backend.get)
