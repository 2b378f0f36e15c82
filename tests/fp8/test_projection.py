"""OutputProjection, which is InverseRopeQuant and Fp8Einsum on a checkpoint's weights."""

import fp8_oracle as fp8
import numpy as np
import pytest
from backends import BFLOAT16, FP8, assert_same_bits
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from cuops import Fp8Einsum, InverseRopeQuant, OutputProjection

TABLE = fp8.rotary_table(16, 64)


def checkpoint(groups=2, columns=128, depth=256, scale_format="float32"):
    """The codes and float32 scales of `wo_a`."""
    rng = np.random.default_rng(0)
    scales = fp8.random_scales(rng, (groups * columns // 128, depth // 128), scale_format)
    return fp8.random_codes(rng, (groups * columns, depth)), scales


def attention(tokens, heads=4, size=128, dtype=BFLOAT16):
    rng = np.random.default_rng(tokens)
    return rng.normal(size=(tokens, heads, size)).astype(dtype), rng.integers(len(TABLE), size=tokens)


def project(o, positions, codes, scales, groups=2, quantized=True):
    a = fp8.unrotate(o, positions, TABLE).reshape(len(o), groups, codes.shape[1])
    w = fp8.dequantize(codes, scales, 128).reshape(groups, -1, codes.shape[1])
    return np.einsum("bhr,hdr->bhd", fp8.dequantize(*fp8.quantize(a)) if quantized else a, w)


def assert_close(actual, expected, error=4e-3):
    """By relative L2 error, for each token and group."""
    assert (actual.dtype, actual.shape) == (BFLOAT16, expected.shape)
    assert (np.linalg.norm(actual.astype(float) - expected, axis=2) <= error * np.linalg.norm(expected, axis=2)).all()


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("tokens", [0, 1, 5, 70])
def test_against_float64(backend, tokens, portable):
    (codes, scales), (o, positions) = checkpoint(), attention(tokens)
    op, source = (
        OutputProjection(backend.put(codes.view(FP8)), backend.put(scales), 2, portable=portable),
        backend.put(o),
    )
    result = backend.get(backend.run(op, source, backend.put(positions), backend.put(TABLE)))
    assert_close(result, project(o, positions, codes, scales))
    assert_close(result, project(o, positions, codes, scales, quantized=False), error=5e-2)
    assert_same_bits(backend.get(source), o)


@seed(1)
@settings(max_examples=settings().max_examples // 2)
@given(
    tokens=st.sampled_from([3, 1, 18]),
    sizes=st.sampled_from([(2, 256, 1, 128), (1, 128, 5, 128), (3, 128, 1, 256)]),
    dtype=st.sampled_from(fp8.FLOATS),
    scale_format=st.sampled_from(fp8.SCALE_FORMATS),
    gaps=st.sampled_from([0, 1, 8]),
    transposed=st.booleans(),
)
def test_any_layout(backend, tokens, sizes, dtype, scale_format, gaps, transposed):
    groups, columns, heads_per_group, size = sizes
    codes, scales = checkpoint(groups, columns, heads_per_group * size, scale_format)
    o, positions = attention(tokens, groups * heads_per_group, size, dtype)
    stored = backend.put(fp8.in_format(scales, scale_format), gaps=gaps, order=(1, 0) if transposed else None)
    op = OutputProjection(backend.put(codes, gaps=16 * gaps), stored, groups)
    placement = {"gaps": gaps, "shift": gaps, "order": (1, 0, 2) if transposed else None}
    out = backend.put(np.full((tokens, groups, columns), np.nan, BFLOAT16), **placement)
    assert backend.run(op, backend.put(o, **placement), positions.tolist(), backend.put(TABLE), out=out) is out
    assert_close(backend.get(out), project(o, positions, codes, scales, groups))
    backend.check_guards()


@pytest.mark.parametrize("portable", [False, True])
def test_it_equals_its_two_halves_at_model_size(gpu_backend, portable):
    put, (codes, scales) = gpu_backend.put, checkpoint(2, 1024, 4096)
    op = OutputProjection(put(codes), put(scales), 2, portable=portable)
    w, table = (put(codes.reshape(2, 1024, 4096)), put(scales.reshape(2, 8, 32))), put(TABLE)
    # Only the projection pairs the small tiles of 191 and 383 tokens, where one block of a pair has no tokens.
    inputs = [(*map(put, attention(tokens, 16, 512)), table) for tokens in (1, 7, 65, 191, 383, 1031)]
    # No wait between the calls: each reuses the workspace that the one before may still be reading.
    results = [op(*arguments) for arguments in inputs * 3]
    expected = [Fp8Einsum(portable=portable)(InverseRopeQuant(2)(*arguments), w) for arguments in inputs]
    for result, halves in zip(results, expected * 3, strict=True):
        assert_same_bits(gpu_backend.get(result), gpu_backend.get(halves))
    assert_close(gpu_backend.get(results[1]), project(*attention(7, 16, 512), codes, scales))


def test_weights_are_held_by_reference(backend):
    (codes, scales), (o, positions) = checkpoint(), attention(3)
    buffers = [backend.buffer(array.nbytes) for array in (codes, scales)]
    views = [
        backend.view(b, x.dtype, x.shape, (x.shape[1], 1), 0) for b, x in zip(buffers, (codes, scales), strict=True)
    ]
    op = OutputProjection(*views, 2)
    for weights in [(codes, scales), (codes[::-1], scales * 3)]:
        for buffer, array in zip(buffers, weights, strict=True):
            backend.write(buffer, 0, array.ravel().view(np.uint8))
        result = backend.run(op, *map(backend.put, (o, positions, TABLE)))
        assert_close(backend.get(result), project(o, positions, *weights))


@pytest.mark.parametrize("position", [16, -1, 2**32])
def test_a_bad_position(backend, position):
    (codes, scales), (o, positions) = checkpoint(), attention(3)
    op = OutputProjection(backend.put(codes), backend.put(scales), 2)
    out = backend.put(np.zeros((3, 2, 128), BFLOAT16))
    with pytest.raises(IndexError, match=f"position_ids holds {position} at token 2"):
        backend.run(op, backend.put(o), [*positions[:2].tolist(), position], backend.put(TABLE), out=out)
    if backend.on_device:
        assert_close(backend.get(out)[:2], project(o, positions, codes, scales)[:2])
    else:
        assert not backend.get(out).any()


@pytest.mark.parametrize("portable", [False, True])
def test_it_needs_no_more_modules_than_the_einsum(portable):
    weight, scales = np.empty((2048, 4096), FP8), np.empty((16, 32), np.float32)
    o, positions = np.empty((16384, 16, 512), BFLOAT16), np.zeros(16384, np.int64)
    op, counts = OutputProjection(weight, scales, 2, portable=portable), [*range(1, 200), *range(200, 16384, 61)]
    modules = {op.plan(o[:tokens], positions[:tokens], TABLE)._module for tokens in counts}
    assert len(modules) <= 12
    assert {module.hopper_only for module in modules} == {not portable}


WEIGHT, SCALES = np.zeros((256, 256), FP8), np.ones((2, 2), np.float32)


@pytest.mark.parametrize(
    ("weight", "scales", "groups", "error", "message"),
    [
        (WEIGHT.astype(BFLOAT16), SCALES, 2, TypeError, "^weight has dtype bfloat16"),
        (None, SCALES, 2, TypeError, "^weight is None"),
        (WEIGHT.reshape(2, 128, 256), SCALES, 2, ValueError, r"^weight has shape \[2, 128, 256\]"),
        (WEIGHT, SCALES, 4, ValueError, r"^weight has shape \[256, 256\].*128"),
        (WEIGHT[:, :192], SCALES, 2, ValueError, r"^weight has shape \[256, 192\].*128"),
        (WEIGHT, SCALES.astype(np.float64), 2, TypeError, "^weight_scales has dtype float64"),
        (WEIGHT, SCALES[:1], 2, ValueError, r"^weight_scales has shape \[1, 2\].*\[2, 2\]"),
        (WEIGHT, SCALES, 0, ValueError, "^groups is 0"),
    ],
)
def test_bad_weights(weight, scales, groups, error, message):
    with pytest.raises(error, match=message):
        OutputProjection(weight, scales, groups)(*attention(3), TABLE)


@pytest.mark.parametrize(
    ("heads", "out", "error", "message"),
    [
        (2, None, ValueError, r"^o has shape \[3, 2, 128\]"),
        (4, np.empty((3, 2, 128), np.float32), TypeError, "^out has dtype float32, but needs bfloat16"),
        (4, np.empty((3, 256), BFLOAT16), ValueError, r"^out has shape \[3, 256\], but needs \[3, 2, 128\]"),
    ],
)
def test_bad_input(heads, out, error, message):
    with pytest.raises(error, match=message):
        OutputProjection(WEIGHT, SCALES, 2)(*attention(3, heads), TABLE, out=out)
