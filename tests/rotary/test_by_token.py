"""The rotation behind `cuops.patch`, against a loop over pairs."""

import numpy as np
import pytest
from backends import BFLOAT16, assert_same_bits

from cuops._ops.rotary.by_token import RotaryByToken


@pytest.mark.parametrize(
    ("op", "dtype", "table_dtype", "table_shape", "shift"),
    [
        (RotaryByToken(), BFLOAT16, np.float32, (2, 3, 16), 0),
        (RotaryByToken("halves", "halves", "shared", 1), np.float32, np.float32, (1, 3, 20), 0),
        (RotaryByToken("neighbours", "halves", "shared"), np.float16, np.float16, (1, 3, 32), 0),
        (RotaryByToken("neighbours", "neighbours", "neighbours"), BFLOAT16, np.float32, (2, 3, 32), 0),
        (RotaryByToken("neighbours", "neighbours", "shared"), np.float16, np.float32, (2, 3, 6), 1),
    ],
)
def test_pairings(backend, op, dtype, table_dtype, table_shape, shift):
    rng, pairs = np.random.default_rng(0), table_shape[2] // op.columns_per_pair
    heads = [rng.standard_normal((2, count, 3, 40)).astype(dtype) for count in (3, 1)]
    tables = rng.standard_normal((2, *table_shape)).astype(table_dtype)
    placed = [backend.put(array, order=(0, 2, 1, 3), shift=shift) for array in heads]
    results = backend.run(op, *placed, *map(backend.put, tables))

    cos, sin = tables.astype(np.float32)[:, :, None]
    for before, result in zip(heads, results, strict=True):
        x, expected = before.astype(np.float32), before.copy()
        for i in range(pairs):
            places = {"halves": (i, i + pairs), "neighbours": (2 * i, 2 * i + 1), "shared": (i, i)}
            (a, b), (c, d), (e, f) = places[op.source], places[op.target], places[op.angles]
            expected[..., c] = x[..., a] * cos[..., e] - x[..., b] * sin[..., e]
            expected[..., d] = x[..., b] * cos[..., f] + x[..., a] * sin[..., f]
        assert_same_bits(backend.get(result), expected)


@pytest.mark.parametrize("op", [RotaryByToken(), RotaryByToken("neighbours", "halves", "neighbours", 2, True)])
def test_backward_op_is_the_transpose(backend, op):
    """Small integers, so that the products are exact. The two copies of an angle differ."""
    rng = np.random.default_rng(0)
    (*heads, d_query, d_key), tables = rng.integers(-9, 9, (4, 2, 3, 3, 40)), rng.integers(-9, 9, (2, 2, 3, 32))

    def run(op, *arrays):
        return [backend.get(each) for each in backend.run(op, *[backend.put(np.float32(each)) for each in arrays])]

    rotated, gradients = run(op, *heads, *tables), run(op._backward_op(), d_query, d_key, *tables)
    for before, after, incoming, gradient in zip(heads, rotated, (d_query, d_key), gradients, strict=True):
        np.testing.assert_array_equal((after * incoming).sum(-1), (before * gradient).sum(-1))


@pytest.mark.parametrize("shape", [(3, 4, 8), (2, 5, 8), (2, 4, 10), (2, 4, 7), (2, 4, 0), (4, 8)])
def test_angles_that_do_not_fit(shape):
    heads, table = np.zeros((2, 1, 4, 8), np.float32), np.zeros(shape, np.float32)
    with pytest.raises(ValueError, match="cos has shape"):
        RotaryByToken()(heads, heads, table, table)
