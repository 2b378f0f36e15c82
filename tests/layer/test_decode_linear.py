"""The linear layers of a patched model's decode steps, against float64."""

import numpy as np
import pytest
import samples
from backends import BFLOAT16, Emulator

import cuops
from cuops._core.call import Call
from cuops._core.intake import adopt, describe_all
from cuops._ops.layer.decode_linear import DecodeLinear
from cuops._runtime.plan import H100

GATED = {"activation": cuops.GatedActivation(limit=0.5)}


@pytest.mark.parametrize(
    ("tokens", "width", "outputs", "dtype", "extras", "settings"),
    [
        ((3, 1), 1184, (21, 9, 7), BFLOAT16, "norm bias", {"weight_offset": 1.0, "weights_are_settled": True}),
        ((11,), 40, (19, 19), np.float16, "norm bias", GATED),
        ((), 512, (50,), np.float16, "residual", {}),
        ((18,), 2568, (17, 1), np.float16, "residual", {"tokens": 16}),  # x takes two segments
        ((9,), 72, (5,), np.float16, "norm", {"tokens": 16, "eps": 0.5}),
        ((2,), 8200, (9, 9), BFLOAT16, "", GATED),
    ],
)
def test_formula(backend, monkeypatch, tokens, width, outputs, dtype, extras, settings):
    if isinstance(backend, Emulator):
        monkeypatch.setattr("emulator.EMULATOR.gpu", samples.gpu(90)._replace(multiprocessors=2))
    rng, op = np.random.default_rng(0), DecodeLinear(**settings)

    def normal(*shape, scale=1, extra=""):
        return (scale * rng.standard_normal(shape)).astype(dtype) if extra in extras else None

    x, gain = normal(*tokens, width), normal(width, extra="norm")
    parts = [(normal(count, width, scale=width**-0.5), normal(count, extra="bias")) for count in outputs]
    residual = normal(*tokens, sum(outputs), extra="residual")
    values = [
        None if each is None else backend.put(each, gaps=8 * (width < 100))
        for each in op.values(x, parts, gain, residual)
    ]
    (result,) = backend.run(op._run, tuple(values))

    x = x.astype(float)
    if gain is not None:
        x = x / np.sqrt((x * x).mean(-1, keepdims=True) + op.eps) * (gain.astype(float) + op.weight_offset)
    sums = [np.einsum("...i,oi", x, w.astype(float)) + (0 if b is None else b.astype(float)) for w, b in parts]
    if op.activation:
        gate, up = sums[0].clip(max=0.5), sums[1].clip(-0.5, 0.5)
        expected = gate * (1 + np.tanh(gate / 2)) / 2 * up
    else:
        expected = np.concatenate(sums, -1) + (0 if residual is None else residual.astype(float))
    tolerance = (8e-3 if dtype == BFLOAT16 else 1.5e-3) * abs(expected).max()
    np.testing.assert_allclose(backend.get(result).astype(float), expected, atol=tolerance)


def test_large_inputs_are_normalised_before_they_are_rounded(backend):
    x, gain, weight = np.full((1, 40), 6e4, np.float16), np.full(40, 8, np.float16), np.eye(19, 40, dtype=np.float16)
    op = DecodeLinear(cuops.GatedActivation(limit=100.0))
    values = [None if each is None else backend.put(each) for each in op.values(x, [(weight, None)] * 2, gain)]
    np.testing.assert_allclose(backend.get(backend.run(op._run, tuple(values))[0]), 64, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("x", (1, 60)), ("norm_weight", (32,)), ("residual", (1, 8)), ("second_weight", (8, 32)), ("first_bias", (9,))],
)
def test_shapes_that_do_not_fit(name, shape):
    shapes = {"x": (1, 64), "first_weight": (8, 64), "second_weight": (8, 64), name: shape}
    values = [
        np.zeros(shapes[each.name], np.float16) if each.name in shapes else None for each in DecodeLinear._ARGUMENTS
    ]
    with pytest.raises(ValueError, match=f"{name} has shape"):
        DecodeLinear()._run(tuple(values))


@pytest.mark.parametrize("tokens", [8, 16])
def test_a_plain_call_shares_a_multiprocessor_with_its_neighbours_and_not_with_itself(tokens):
    def zeros(*shape):
        return np.zeros(shape, BFLOAT16)

    def linear(norm_weight):
        op = DecodeLinear(tokens=tokens)
        values = op.values(zeros(tokens, 512), [(zeros(1024, 512), None)], norm_weight)
        return Call(op, *adopt(op._ARGUMENTS, values), describe_all(op._ARGUMENTS, values)).job.plans(H100)[0]

    def fit(*plans):
        return sum(plan._shared_bytes + 1024 for plan in plans) <= H100.shared_bytes + 1024

    cache, table = zeros(64, 16, 8, 128), np.zeros((1, 64), np.int32)
    attention = cuops.PagedAttention().plan(zeros(1, 32, 128), cache, cache, table, np.int32([1024]))
    plain, with_norm = linear(None), linear(zeros(512))
    assert fit(attention, plain) and fit(plain, with_norm) and not fit(plain, plain)
