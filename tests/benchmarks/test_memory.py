"""What a call on the host needs besides its arguments and results, at ten times a long batch's 16384 tokens."""

import tracemalloc

import pytest
import samples

# The dense mask's result alone would be 25 GiB, and the long einsum takes minutes.
_LEFT_OUT = ("mask_to_dense", "fp8_einsum_long", "flex_blocks")
NAMES = [name for name in samples.KERNEL_NAMES if name not in _LEFT_OUT]


@pytest.mark.parametrize("name", NAMES)
def test_temporaries_on_the_host(name):
    sample = samples.make(name, 163_840)
    tracemalloc.start()
    try:
        results = sample.new_arrays(sample())
        mebibytes = (tracemalloc.get_traced_memory()[1] - sum(array.nbytes for array in results)) / 2**20
    finally:
        tracemalloc.stop()
    if name.endswith("attention_backward"):  # which adds up dK and dV in float32
        mebibytes -= 4 * (results[1].size + results[2].size) / 2**20
    assert mebibytes < 64
