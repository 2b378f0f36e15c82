"""RmsNorm against its formula in float64."""

import re

import ml_dtypes
import numpy as np
import pytest
from backends import BFLOAT16, assert_same_bits

import cuops
from cuops._runtime import compiler
from cuops.compat import vllm


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def assert_is_norm(result, x, factor, eps):
    """Within one rounding to its dtype, and a few of float32."""
    assert (result.dtype, result.shape) == (x.dtype, x.shape)
    x, half_ulp = x.astype(float), float(ml_dtypes.finfo(x.dtype).eps) / 2
    expected = x * factor / np.sqrt((x * x).sum(-1, keepdims=True) / x.shape[-1] + eps)
    np.testing.assert_allclose(result.astype(float), expected, rtol=half_ulp + 2e-6, atol=6e-8)


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype", "adds"),
    [
        ((1,), np.float32, np.float16, True),
        ((2, 3, 7, 24), np.float16, np.float32, False),  # many rows to a warp
        ((3, 7168), BFLOAT16, BFLOAT16, True),  # a block to a row
        ((2, 2051), np.float32, None, True),  # too wide for registers, and of single elements
        ((2, 20000), np.float16, BFLOAT16, False),
    ],
)
def test_formula(backend, shape, dtype, weight_dtype, adds):
    x, earlier = normal(shape, dtype), normal(shape, dtype, 1)
    weight = weight_dtype and normal(shape[-1], weight_dtype, 2)
    placed, residual = backend.put(x), backend.put(earlier) if adds else None
    op = cuops.RmsNorm(eps=0.25, weight_offset=1)
    assert backend.run(op, placed, weight_dtype and backend.put(weight), residual=residual, out=placed) is placed
    if adds:
        x = (x.astype(float) + earlier.astype(float)).astype(dtype)
        assert_same_bits(backend.get(residual), x)
    assert_is_norm(backend.get(placed), x, 1 + weight.astype(float) if weight_dtype else 1, 0.25)


@pytest.mark.parametrize("shape", [(3, 640), (2, 2051)])
def test_sum_in_a_new_array(backend, shape):
    x, earlier, weight = normal(shape, np.float32), normal(shape, np.float32, 1), normal(shape[1], np.float32, 2)
    arrays, residual = (backend.put(x), backend.put(weight)), backend.put(earlier)
    for out in (None, arrays[0]):
        normed, total = backend.run(cuops.RmsNorm(), *arrays, residual=residual, out=out, inplace=False)
        assert out is None or normed is out
        assert_same_bits(backend.get(residual), earlier)
        assert_same_bits(backend.get(total), x + earlier)
        assert_is_norm(backend.get(normed), x + earlier, weight, 1e-6)


def test_rows_at_the_ends_of_the_range_do_not_reach_each_other(backend):
    x = np.float16([[60000] * 24, [0] * 24, [np.nan] + [1] * 23, [-1e-3] * 24]).reshape(1, 1, 4, 24)
    result = backend.get(backend.run(cuops.RmsNorm(eps=1e-12), backend.put(x), backend.put(np.ones(24, np.float32))))
    np.testing.assert_array_equal(result[0, 0], np.float16([[1], [0], [np.nan], [-1]]).repeat(24, 1))


def test_rows_of_no_elements(backend):
    assert tuple(backend.run(cuops.RmsNorm(), backend.put(np.zeros((3, 0), np.float32)), None).shape) == (3, 0)


def test_vllms_functions(backend):
    x, earlier, weight = normal((5, 640), np.float16), normal((5, 640), np.float16, 1), normal(640, np.float16, 2)
    out, placed, residual, factor = map(backend.put, (0 * x, x, earlier, weight))
    assert backend.run(vllm.rms_norm, out, placed, factor, 0.5) is None
    assert_is_norm(backend.get(out), x, weight, 0.5)
    assert backend.run(vllm.fused_add_rms_norm, placed, residual, factor, 0.5) is None
    assert_same_bits(backend.get(residual), x + earlier)
    assert_is_norm(backend.get(placed), x + earlier, weight, 0.5)
    with pytest.raises(TypeError, match="residual is None"):
        vllm.fused_add_rms_norm(placed, None, factor, 0.5)


@pytest.mark.parametrize("width", [4096, 7168, 16384, 50000])
def test_wide_rows_stay_in_registers(width):
    x, residual = np.empty((2, 2, width), BFLOAT16)
    plan = cuops.RmsNorm().plan(x, np.empty(width, np.float32), residual=residual)
    assert set(re.findall(r"(\d+) bytes spill", compiler.compile_cubin(plan.source, "sm_90", "-Xptxas=-v")[1])) == {"0"}


def test_missing_barrier_is_noticed(emulator_backend, plant):
    x = normal((3, 7168), BFLOAT16)
    plant("__syncthreads();", "")
    with pytest.raises(AssertionError):
        assert_is_norm(emulator_backend.get(cuops.RmsNorm()(emulator_backend.put(x), None)), x, 1, 1e-6)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": np.ones(7, np.float32)}, ValueError, r"weight has shape \[7\], but needs \[8\]"),
        ({"weight": np.ones(8)}, TypeError, "weight has dtype float64"),
        ({"x": np.ones((2, 8))}, TypeError, "x has dtype float64"),
        ({"x": np.ones((1, 8), np.float32)}, ValueError, r"residual has shape \[2, 8\], but needs \[1, 8\]"),
        ({"out": np.ones((2, 8), np.float16)}, TypeError, "out has dtype float16, but needs float32, like x"),
    ],
)
def test_wrong_arguments_leave_the_residual(change, error, message):
    residual = np.ones((2, 8), np.float32)
    with pytest.raises(error, match=message):
        cuops.RmsNorm()(**{"x": residual.copy(), "weight": None, "residual": residual, **change})
    assert (residual == 1).all()


@pytest.mark.parametrize("setting", [{"eps": -1e-6}, {"eps": np.nan}, {"weight_offset": np.inf}])
def test_wrong_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        cuops.RmsNorm(**setting)
