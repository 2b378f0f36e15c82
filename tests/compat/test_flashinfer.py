"""The calls that FlashInfer's cascade wrappers make, against float64."""

import numpy as np
from backends import BFLOAT16, assert_same_bits
from samples import INTERLEAVED, X, rope_table

from cuops.compat import flashinfer


def states(sides, lse_dtype):
    """Values `[T, sides, H, D]`, their LSEs, and the merged value and LSE."""
    rng = np.random.default_rng(sides)
    values, lses = rng.normal(size=(5, sides, 2, 16)).astype(np.float16), rng.normal(0, 3, (5, sides, 2))
    masses = 2 ** lses.astype(lse_dtype).astype(float)
    total = masses.sum(1)
    return values, lses.astype(lse_dtype), (masses[..., None] * values).sum(1) / total[..., None], np.log2(total)


def assert_state(backend, result, value, lse):
    assert [backend.get(array).dtype for array in result] == [np.float16, np.float32]
    np.testing.assert_allclose(backend.get(result[0]), value, rtol=2**-11, atol=1e-5)
    np.testing.assert_allclose(backend.get(result[1]), lse, rtol=1e-6, atol=2e-6)


def test_merge_state_with_lses_in_float16(backend):
    values, lses, *expected = states(2, np.float16)
    sides = [backend.put(array) for array in (values[:, 0], lses[:, 0], values[:, 1], lses[:, 1].astype(np.float32))]
    assert_state(backend, backend.run(flashinfer.merge_state, *sides), *expected)


def test_merge_states_has_its_sides_second(backend):
    values, lses, *expected = states(7, BFLOAT16)
    assert_state(backend, backend.run(flashinfer.merge_states, backend.put(values), backend.put(lses)), *expected)


def test_merge_state_in_place_leaves_masked_tokens(backend):
    values, lses, value, lse = states(2, np.float16)
    mask = np.array([True, False, True, True, False])
    lses[1, 0, 0], values[4, 1], lses[4, 1] = np.inf, np.nan, np.nan
    v, s, *other = (backend.put(array[:, side]) for side in (0, 1) for array in (values, lses))
    assert backend.run(flashinfer.merge_state_in_place, v, s, *other, backend.put(mask[:, None], gaps=2)[:, 0]) is None
    for array, expected, before in ((v, value, values), (s, lse, lses)):
        np.testing.assert_allclose(backend.get(array)[mask], expected[mask], rtol=2**-11, atol=1e-5)
        assert_same_bits(backend.get(array)[~mask], before[~mask, 0])


def test_rotary_into_new_arrays(backend):
    query, key = backend.put(np.float32([X + X, X + X])), backend.put(-np.float32([X, X]))
    arguments = backend.put([1, 0]), query, key, 4, backend.put(rope_table(2, 4))
    new_query, new_key = map(backend.get, backend.run(flashinfer.apply_rope_with_cos_sin_cache, *arguments, False))
    np.testing.assert_allclose(new_query, [INTERLEAVED * 2, X + X], atol=1e-6)
    np.testing.assert_allclose(-new_key, [INTERLEAVED, X], atol=1e-6)
    assert backend.get(query).tolist() == [X + X] * 2
