"""The backward kernel of MergeStates, against PyTorch's autograd in float64."""

import math

import numpy as np
import pytest
from backends import BFLOAT16
from test_merge_states import BASES, HALF_STEP, in_layout, states

from cuops._ops.merge.backward import MergeBackward

torch = pytest.importorskip("torch")


def exact_gradients(d_value, d_lse, values, lses, base):
    inputs = [torch.tensor(array.astype(float), requires_grad=True) for array in (values, lses)]
    natural = inputs[1] * math.log(BASES[base])
    results = (natural.softmax(0)[..., None] * inputs[0]).sum(0), natural.logsumexp(0) / math.log(BASES[base])
    incoming = [torch.tensor(array.astype(float)) for array in (d_value, d_lse)]
    return [each.numpy() for each in torch.autograd.grad(results, inputs, incoming)]


def gradients(backend, d_value, d_lse, values, lses, layout="TH", base="e"):
    """Two sides go as a pair, and any other number as a stack."""
    lses = in_layout(lses, layout)
    sides = (values[0], lses[0], values[1], lses[1]) if len(values) == 2 else (values, lses)
    incoming = backend.put(d_value), None if d_lse is None else backend.put(in_layout(d_lse, layout))
    op = MergeBackward(lse_layout=layout, lse_base=base)
    results = [backend.get(each) for each in backend.run(op, *incoming, *map(backend.put, sides))]
    d_values, d_lses = (np.stack(results[0::2]), np.stack(results[1::2])) if len(values) == 2 else results
    return d_values, in_layout(d_lses, layout)


@pytest.mark.parametrize(
    ("sides", "size", "dtype", "layout", "base", "through_lse"),
    [
        (2, 128, BFLOAT16, "HT", "e", True),
        (2, 3, np.float16, "TH", "2", False),
        (5, 200, np.float32, "HT", "2", True),  # more vectors than lanes
        (1, 16, np.float64, "TH", "e", True),
    ],
)
def test_formula(backend, sides, size, dtype, layout, base, through_lse):
    values, lses = states(sides + 1, 7, 3, size, dtype)
    d_value, d_lse, values, lses = values[0], lses[0], values[1:], lses[1:] + 300  # whose plain powers overflow
    d_values, d_lses = gradients(backend, d_value, d_lse if through_lse else None, values, lses, layout, base)
    expected = exact_gradients(d_value, d_lse * through_lse, values, lses, base)
    assert (d_values.dtype, d_lses.dtype) == (dtype, np.float32)
    np.testing.assert_allclose(d_values.astype(float), expected[0], HALF_STEP.get(d_values.dtype, 0) + 2e-6, 1e-7)
    np.testing.assert_allclose(d_lses, expected[1], 1e-5, 2e-5)


def test_empty_sides_get_zeros_whatever_they_hold(backend):
    values, lses = states(2, 3, 3, 128, BFLOAT16)
    d_value, d_lse = values[0].copy(), lses[0].copy()
    lses[1], lses[0, 2], values[1], values[0, 2] = [-np.inf, np.inf, -np.inf], -np.inf, np.nan, np.nan
    d_values, d_lses = gradients(backend, d_value, d_lse, values, lses)
    d_value[2], d_lse[2] = 0, 0  # both of that token's sides are empty
    np.testing.assert_array_equal(d_values.astype(float), [d_value.astype(float), np.zeros(d_value.shape)])
    np.testing.assert_allclose(d_lses, [d_lse, 0 * d_lse], 0, 1e-5)
