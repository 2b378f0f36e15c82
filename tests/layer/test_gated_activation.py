"""GatedActivation against the textbook formulas in float64."""

import math
import statistics

import ml_dtypes
import numpy as np
import pytest
from backends import BFLOAT16

import cuops
from cuops.compat import vllm

FORMULAS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "gelu": lambda x: x * np.vectorize(statistics.NormalDist().cdf)(x),
    "gelu_tanh": lambda x: x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
}


def inputs(shape, dtype):
    return (3 * np.random.default_rng(0).standard_normal((2, *shape))).astype(dtype)


def assert_is_gated(result, gate, up, kind="silu", limit=None):
    """Within one rounding to its dtype, and a few of float32."""
    assert (result.dtype, result.shape) == (gate.dtype, gate.shape)
    gate, up, limit = gate.astype(float), up.astype(float), limit or np.inf
    expected = FORMULAS[kind](np.where(gate > limit, limit, gate)) * np.where(abs(up) > limit, np.sign(up) * limit, up)
    half_ulp = float(ml_dtypes.finfo(result.dtype).eps) / 2
    np.testing.assert_allclose(result.astype(float), expected, rtol=half_ulp + 2e-6, atol=4e-6)


@pytest.mark.parametrize(
    ("kind", "limit", "shape", "dtype"),
    [
        ("silu", None, (3, 1000), np.float32),
        ("silu", 2.3, (2, 3, 264), BFLOAT16),
        ("gelu", None, (301,), np.float32),
        ("gelu_tanh", None, (5, 130), np.float32),
        ("gelu_tanh", 4, (5, 4, 3, 7), np.float16),
    ],
)
def test_formula_from_two_arrays_from_halves_and_in_place(backend, kind, limit, shape, dtype):
    op, (gate, up) = cuops.GatedActivation(kind, limit=limit), inputs(shape, dtype)
    assert_is_gated(backend.get(backend.run(op, backend.put(np.concatenate([gate, up], -1)))), gate, up, kind, limit)
    for side in (0, 1):
        placed = backend.put(gate), backend.put(up)
        backend.run(op, *placed, out=placed[side])
        assert_is_gated(backend.get(placed[side]), gate, up, kind, limit)


@pytest.mark.parametrize("kind", FORMULAS)
def test_large_gates_saturate(backend, kind):
    gate = np.float32([-3e38, -1e4, -200, 0, 200, 1e4, 3e38])
    result = backend.run(cuops.GatedActivation(kind), backend.put(gate), backend.put(np.ones_like(gate)))
    np.testing.assert_allclose(backend.get(result), np.maximum(gate, 0), rtol=1e-6)


def test_limit_keeps_nan_and_bounds_infinity(backend):
    gate, up = np.float32([np.nan, 1, np.inf, 30]), np.float32([1, np.nan, -np.inf, np.inf])
    result = backend.run(cuops.GatedActivation(limit=20), backend.put(gate), backend.put(up))
    np.testing.assert_allclose(backend.get(result), [np.nan, np.nan, -400, 400], rtol=1e-6)


def test_rows_of_no_elements(backend):
    assert tuple(backend.run(cuops.GatedActivation(), backend.put(np.zeros((3, 0), np.float32))).shape) == (3, 0)


def test_vllms_function(backend):
    gate, up = inputs((5, 128), BFLOAT16)
    out = backend.put(np.zeros_like(gate))
    assert backend.run(vllm.silu_and_mul, out, backend.put(np.hstack([gate, up]))) is None
    assert_is_gated(backend.get(out), gate, up)


@pytest.mark.parametrize(
    "name", ["swish", "gelu_python", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"]
)
def test_names_in_configs(name):
    torch, activations = pytest.importorskip("torch"), pytest.importorskip("transformers.activations")
    gate = torch.linspace(-6, 6, 101)
    result = cuops.GatedActivation(name)(gate, torch.ones_like(gate))
    torch.testing.assert_close(result, activations.ACT2FN[name](gate), rtol=0, atol=1e-5)  # the GELUs differ by 5e-4


def test_wrong_arguments():
    op, gate = cuops.GatedActivation(), np.ones((2, 6), np.float32)
    for arguments, options, error, message in [
        ((gate[:, :5],), {}, ValueError, "gate has shape .* even length"),
        ((gate, gate[:1]), {}, ValueError, r"up has shape \[1, 6\], but needs \[2, 6\]"),
        ((gate, gate.astype(np.float16)), {}, TypeError, "up has dtype float16"),
        ((gate,), {"out": gate.copy()}, ValueError, r"out has shape \[2, 6\], but needs \[2, 3\]"),
        ((gate,), {"out": gate[:, :3]}, ValueError, "out starts at the same address as gate"),
    ]:
        with pytest.raises(error, match=message):
            op(*arguments, **options)
    assert (gate == 1).all()


@pytest.mark.parametrize("setting", [{"kind": "relu"}, {"limit": 0}, {"limit": np.nan}])
def test_wrong_settings(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        cuops.GatedActivation(**setting)
