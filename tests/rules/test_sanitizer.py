"""Every op under compute-sanitizer's memcheck, on arrays that are allocations of their exact size."""

import itertools

import numpy as np
import pytest
import samples
from backends import CuPy
from sanitizer import needs_sanitizer, report_of, tight

import cuops

pytestmark = [pytest.mark.gpu, needs_sanitizer]
PARTS = 6


def memcheck(call):
    return report_of("memcheck", "test_sanitizer", call, "--padding", "256")


def with_wild_indices(sample):
    """The sample with every other entry of one index argument far out of bounds, for each argument and value."""
    for name in sample.indices:
        limits = np.iinfo(sample.arrays[name].dtype)
        for value in (limits.min, -2, 100_000, limits.max):
            array = sample.arrays[name].copy()
            array.flat[1::2] = value
            yield sample.replace(**{name: array})


def exercise(backend, names):
    def place(sample):
        return sample.map(lambda array: tight(backend, array))

    faults = 0
    for name in names:
        for tokens in (1, 131):
            placed = place(samples.make(name, tokens))
            placed.check(backend.run(placed), backend.get)
        sample = samples.make(name)
        if sample.bad:
            with pytest.raises(IndexError, match=sample.bad[0]):
                backend.run(place(sample.spoiled()))
        for wild in with_wild_indices(sample):
            try:
                backend.run(place(wild), placed.op)
            except IndexError:  # not always: a negative slot is padding, and any stop is allowed
                faults += 1
    print(f"ran {len(names)} ops, and met {faults} faults")


def exercise_part(part):
    exercise(CuPy(), samples.KERNEL_NAMES[part::PARTS])


def exercise_einsums():
    """Every tiling on an H100, with ragged edges. All codes stand for 1, so each sum is its length."""
    backend, kernels = CuPy(), set()

    def operand(shape, scale_shape):
        return tight(backend, np.full(shape, 0x38, np.uint8)), tight(backend, np.ones(scale_shape, np.float32))

    for groups, blocks, token_counts in ((1, 33, [5]), (2, 17, [5, 40, 70, 300]), (8, 9, [5, 100, 200, 500])):
        w = operand((groups, 1000, 128 * blocks), (groups, 8, blocks))
        for tokens, portable in itertools.product(token_counts, (False, True)):
            a = operand((tokens, groups, 128 * blocks), (tokens, groups, blocks))
            op = cuops.Fp8Einsum(portable=portable)
            assert (backend.get(op(a, w)).astype(np.float32) == 128 * blocks).all()
            kernels.add(op.plan(a, w).kernel)
    print("ran", *sorted(kernels))


def read_past_a_table():
    """A table that claims one row more than it has."""
    import cupy

    backend = CuPy()
    memory = backend.buffer(16)
    claimed = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.data.ptr, 32, memory), 0)
    table = cupy.ndarray((2, 4), np.float32, claimed)
    backend.run(cuops.FusedRotary(4), backend.put(np.ones((1, 4), np.float32)), None, [1], table)


@pytest.mark.parametrize("part", range(PARTS))
def test_memcheck_is_clean(part):
    report = memcheck(f"exercise_part({part})")
    assert f"ran {len(samples.KERNEL_NAMES[part::PARTS])} ops" in report
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


def test_memcheck_is_clean_in_each_einsum_configuration():
    report = memcheck("exercise_einsums()")
    assert "einsum_streaming einsum_tiled" in report
    assert "ERROR SUMMARY: 0 errors" in report, report[:4000]


def test_memcheck_sees_these_launches():
    try:
        report = memcheck("read_past_a_table()")
    except AssertionError as stopped:  # the sanitizer may end the context, and so the process
        report = str(stopped)
    assert "Invalid __global__ read" in report, report
