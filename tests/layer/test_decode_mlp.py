"""The MLP of a patched model's decode steps, against float64."""

import numpy as np
import pytest
import samples
from backends import BFLOAT16, Emulator

import cuops
from cuops._ops.layer.decode_mlp import DecodeMlp


@pytest.mark.parametrize(
    ("tokens", "width", "inner", "dtype", "limit"),
    [((3, 1), 1184, 32, BFLOAT16, None), ((11,), 32, 160, np.float16, 0.5), ((), 128, 64, np.float16, None)],
)
def test_formula(backend, monkeypatch, tokens, width, inner, dtype, limit):
    if isinstance(backend, Emulator):
        monkeypatch.setattr("emulator.EMULATOR.gpu", samples.gpu(80))  # for bfloat16
    rng = np.random.default_rng(0)
    x = rng.standard_normal((*tokens, width)).astype(dtype)
    shapes = (inner, width), (inner, width), (64, inner)
    weights = [(rng.standard_normal(shape) / shape[1] ** 0.5).astype(dtype) for shape in shapes]
    op = DecodeMlp(cuops.GatedActivation(limit=limit))
    (result,) = backend.run(op._run, tuple(backend.put(array, gaps=8) for array in (x, *weights)))

    bound = limit or np.inf
    gate, up = (np.einsum("...i,oi", x.astype(float), weight.astype(float)) for weight in weights[:2])
    gate, up = gate.clip(max=bound), up.clip(-bound, bound)
    expected = np.einsum("...i,oi", gate * (1 + np.tanh(gate / 2)) / 2 * up, weights[2].astype(float))
    tolerance = (8e-3 if dtype == BFLOAT16 else 1e-3) * abs(expected).max()
    np.testing.assert_allclose(backend.get(result).astype(float), expected, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "shape"), [("x", (1, 96)), ("gate_weight", (96, 64)), ("up_weight", (32, 32)), ("down_weight", (48, 32))]
)
def test_shapes_that_do_not_fit(name, shape):
    shapes = {"x": (1, 64), "gate_weight": (32, 64), "up_weight": (32, 64), "down_weight": (64, 32), name: shape}
    with pytest.raises(ValueError, match="weight has shape"):
        DecodeMlp(cuops.GatedActivation())._run(tuple(np.zeros(each, np.float16) for each in shapes.values()))
