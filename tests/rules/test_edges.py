"""Values at the ends of their ranges, and memory on the host."""

import re
import tracemalloc

import numpy as np
import pytest
import samples
from backends import FP8, assert_same_bits

import cuops
from cuops._ops import pieces
from cuops._ops.attention.base import AttentionOp


@pytest.mark.parametrize("name", ["cache_append_fp8", "rotary_append_fp8"])
@pytest.mark.parametrize("argument", ["k_scale", "v_scale"])
@pytest.mark.parametrize("value", [0, np.nan, np.inf, 1e-40])
def test_bad_scale_in_an_array_is_reported(backend, name, argument, value):
    placed = samples.make(name).replace(**{argument: np.float32([value])}).on(backend)
    with pytest.raises(IndexError, match=f"{argument} holds {np.float32(value)!s} at"):
        backend.run(placed)
    for key in placed.written:
        assert_same_bits(backend.get(placed.arrays[key]), placed.origin.arrays[key])


def test_number_that_is_no_float():
    with pytest.raises(ValueError, match="k_scale is too large"):
        samples.make("cache_append_fp8").replace(k_scale=10**400)()
    with pytest.raises(ValueError, match="norm_eps is too large"):
        cuops.RotaryAppend(cuops.FusedRotary(2), norm_eps=10**400)


def test_smallest_exponent_is_a_scale(backend):
    values, scales = backend.put(np.full((1, 128), 256, FP8)), backend.put(np.zeros((1, 1), np.uint8))
    assert (backend.get(backend.run(cuops.BlockQuant().dequantize, values, scales)) == 2.0**-119).all()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("tokens", [1, 130])
@pytest.mark.parametrize(
    ("value", "exponents", "expected"),
    [(448, (-70, -60), 128 * 448**2 * 2.0**-130), (0, (55, 55), 0), (1, (120, -120), 128)],
)
def test_products_of_scales_at_the_ends_of_their_range(backend, portable, tokens, value, exponents, expected):
    def operand(shape, scale_shape, exponent):
        return backend.put(np.full(shape, value, FP8)), backend.put(np.full(scale_shape, 2.0**exponent, np.float32))

    a, w = operand((tokens, 1, 128), (tokens, 1, 1), exponents[1]), operand((1, 8, 128), (1, 1, 1), exponents[0])
    result = backend.run(cuops.Fp8Einsum(out_dtype="float32", portable=portable), a, w)
    np.testing.assert_allclose(backend.get(result), expected, rtol=1e-3)


@pytest.mark.parametrize("value", [3e38, 1.3e-38])
def test_merge_of_the_largest_and_smallest_values(backend, value):
    merge = cuops.MergeStates(lse_layout="TH", lse_base="e")
    values, lses = backend.put(np.full((5, 1, 1, 4), value, np.float32)), backend.put(np.zeros((5, 1, 1), np.float32))
    for merged, _ in (
        backend.run(merge, values[0], lses[0], values[1], lses[1]),
        backend.run(merge.many, values, lses),
    ):
        np.testing.assert_allclose(backend.get(merged), value, rtol=2e-6)


@pytest.mark.parametrize("stops", [None, [0, 1] * 5])
def test_offsets_are_checked_even_for_a_mask_of_no_keys(backend, stops):
    with pytest.raises(IndexError, match=r"cu_seqlens_[qk] holds [03] at entry 2"):
        backend.run(cuops.AttnMaskQ(), backend.put([0, 5, 3]), [0, 9, 0], stops)


def test_position_of_no_heads_is_not_read(backend):
    query = backend.put(np.zeros((1, 0, 2), np.float32))
    assert backend.run(cuops.FusedRotary(2), query, None, [7], backend.put(np.eye(2)))[0] is query


def test_masked_elements_are_refused():
    positions = np.ma.masked_array([1], [True])
    with pytest.raises(ValueError, match="position_ids has masked elements"):
        cuops.FusedRotary(2)(np.ones((1, 2)), None, positions, np.eye(2))


@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_pieces_do_not_change_a_result(monkeypatch, name):
    sample = samples.make(name, 530 if "einsum" in name else 70)
    expected = sample.expected()
    monkeypatch.setattr(pieces, "PIECE", 11 if re.match("mask(?!ed)|flex", name) else 300)
    monkeypatch.setattr("cuops._ops.fp8.einsum_reference._QUANTIZED_BYTES", 5000)
    for actual, wanted in zip(sample.outputs(sample()), expected, strict=True):
        if isinstance(sample.op, AttentionOp):  # whose pieces of keys decide the order of a sum
            np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-6)
        else:
            assert_same_bits(actual, wanted)


@pytest.mark.parametrize("name", samples.one_for_each_op(samples.KERNEL_NAMES))
def test_temporaries_on_the_host_do_not_grow_with_the_tokens(monkeypatch, name):
    """With small pieces, so that small inputs are many pieces. A benchmark has the figures at full size."""
    monkeypatch.setattr(pieces, "PIECE", 2**13)
    monkeypatch.setattr("cuops._ops.fp8.einsum_reference._QUANTIZED_BYTES", 2**17)

    def temporaries(tokens):
        sample = samples.make(name, tokens)
        tracemalloc.start()
        try:
            results = sample.new_arrays(sample())
            return tracemalloc.get_traced_memory()[1] - sum(array.nbytes for array in results)
        finally:
            tracemalloc.stop()

    # A few integers for each token, but none of its data. Attention's gradients of keys and values add up in float32.
    assert temporaries(4096) - temporaries(2048) < 2048 * (100 + 512 * name.endswith("attention_backward"))
