"""MergeStates against float64, and against attention over all the keys at once."""

import math

import numpy as np
import pytest
from backends import BFLOAT16, assert_same_bits
from hypothesis import given, seed
from hypothesis import strategies as st

from cuops import MergeStates
from cuops.compat import flashinfer, vllm

HALF_STEP = {np.dtype(np.float16): 2**-11, BFLOAT16: 2**-8, np.dtype(np.float32): 2**-24}
BASES = {"e": math.e, "2": 2.0}
each_base = pytest.mark.parametrize("base", BASES)
each_form = pytest.mark.parametrize("form", ["pair", "in place", "many"])


def states(sides=2, tokens=3, heads=2, size=16, dtype=np.float32):
    """Values `[sides, T, H, D]` and LSEs `[sides, T, H]`."""
    rng = np.random.default_rng([sides, tokens, heads, size])
    values = rng.normal(size=(sides, tokens, heads, size)).astype(dtype)
    return values, rng.normal(0, 3, (sides, tokens, heads)).astype(np.float32)


def in_layout(lse, layout):
    """From "TH" to `layout`, or back."""
    return lse.swapaxes(-1, -2) if layout == "HT" else lse


def merge(backend, values, lses, form="pair", layout="TH", base="e"):
    """The value and LSE `[T, H]` from one of the three ways to call the op."""
    op, lses = MergeStates(lse_layout=layout, lse_base=base), in_layout(lses, layout)
    if form == "many":
        value, lse = backend.run(op.many, backend.put(values), backend.put(lses))
    else:
        arrays = [backend.put(array) for array in (values[0], lses[0], values[1], lses[1])]
        value, lse = backend.run(op, *arrays, out=tuple(arrays[:2]) if form == "in place" else None)
        assert (value is arrays[0]) == (lse is arrays[1]) == (form == "in place")
    return backend.get(value), in_layout(backend.get(lse), layout)


def assert_merged(value, lse, values, lses, base="e"):
    """Compares with the definition. The masses are not normalised first, so the LSEs need to be moderate."""
    empty = np.isinf(lses)
    masses = np.where(empty, 0, BASES[base] ** lses.astype(float))
    total = masses.sum(axis=0)
    weighted = (masses[..., None] * np.where(empty[..., None], 0, values.astype(float))).sum(axis=0)
    assert (value.dtype, value.shape) == (values.dtype, values.shape[1:])
    expected = weighted / np.where(total == 0, 1, total)[..., None]
    np.testing.assert_allclose(value.astype(float), expected, rtol=HALF_STEP[values.dtype], atol=1e-5)
    if lse is not None:
        assert (lse.dtype, lse.shape) == (np.float32, lses.shape[1:])
        with np.errstate(divide="ignore"):
            np.testing.assert_allclose(lse, np.log(total) / math.log(BASES[base]), rtol=1e-6, atol=2e-6)


def merge_numbers(backend, sides, form, base="e"):
    """Merges (value, LSE) pairs of numbers, in a head whose neighbours have ordinary ones."""
    values, lses = states()
    values[:, 1, 1], lses[:, 1, 1] = np.float32(sides)[:, :1], np.float32(sides)[:, 1]
    value, lse = merge(backend, values, lses, form, base=base)
    others = np.arange(6).reshape(3, 2) != 3
    assert_merged(value[others], lse[others], values[:, others], lses[:, others], base)
    assert_same_bits(value[1, 1], np.full(16, value[1, 1, 0]))
    return float(value[1, 1, 0]), float(lse[1, 1])


@each_base
@pytest.mark.parametrize("layout", ["TH", "HT"])
@pytest.mark.parametrize(("form", "cuts"), [("pair", [4]), ("in place", [9]), ("many", [1, 5, 6])])
def test_parts_of_the_keys_give_attention_over_all(backend, form, cuts, layout, base):
    rng = np.random.default_rng(0)
    scores, rows = rng.normal(0, 2, (3, 2, 11)), rng.normal(size=(11, 2, 16))

    def attend(keys):
        masses = np.exp(scores[..., keys])
        value = np.einsum("thk,khd->thd", masses / masses.sum(axis=2, keepdims=True), rows[keys])
        return value, np.log(masses.sum(axis=2)) / math.log(BASES[base])

    values, lses = map(np.float32, zip(*map(attend, np.split(np.arange(11), cuts)), strict=True))
    for actual, expected in zip(merge(backend, values, lses, form, layout, base), attend(range(11)), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@each_form
@each_base
def test_masses_of_three_and_one(backend, form, base):
    result = merge_numbers(backend, [(1, math.log(3, BASES[base])), (0, 0)], form, base)
    assert result == pytest.approx((0.75, math.log(4, BASES[base])), abs=1e-6)


@each_form
@pytest.mark.parametrize("empty", [(np.nan, -np.inf), (np.nan, np.inf), (np.inf, -np.inf)], ids=str)
def test_an_empty_side_is_ignored(backend, form, empty):
    assert merge_numbers(backend, [empty, (2, 0)], form) == (2, 0)
    assert merge_numbers(backend, [(2, 0), empty], form) == (2, 0)
    assert merge_numbers(backend, [empty, (np.nan, -np.inf)], form) == (0, -np.inf)
    assert merge_numbers(backend, [empty, (np.nan, np.inf)], form) == (0, -np.inf)


@each_form
@pytest.mark.parametrize("other", [0, -np.inf, np.inf, np.nan])
def test_a_nan_lse_propagates(backend, form, other):
    assert np.isnan(merge_numbers(backend, [(1, np.nan), (2, other)], form)).all()
    assert np.isnan(merge_numbers(backend, [(2, other), (1, np.nan)], form)).all()


@each_form
@each_base
def test_extreme_lses(backend, form, base):
    doubling = math.log(2, BASES[base])
    for lse in (1000, -1000, 3e38, -3e38):
        assert merge_numbers(backend, [(1, lse), (2, lse)], form, base) == pytest.approx((1.5, lse + doubling))
    for high, low in [(1000, 0), (0, -1000), (3e38, -3e38)]:
        assert merge_numbers(backend, [(1, low), (2, high)], form, base) == pytest.approx((2, high))


def test_the_largest_float16_values_do_not_overflow(backend):
    values, lses = states(dtype=np.float16)
    values[:] = 65504
    assert (merge(backend, values, lses)[0] == 65504).all()


def test_one_side_is_a_slice_of_wider_heads(backend):
    values, lses = states(size=128, dtype=BFLOAT16)
    arrays = backend.put(values[0], gaps=(0, 0, 64)), *map(backend.put, (lses[0], values[1], lses[1]))
    result = backend.run(MergeStates(lse_layout="TH", lse_base="e"), *arrays)
    for actual, expected in zip(result, merge(backend, values, lses), strict=True):
        assert_same_bits(backend.get(actual), expected)
    assert_merged(*map(backend.get, result), values, lses)


@pytest.mark.parametrize("size", [1, 80, 129, 576, 4104])
def test_in_place_for_any_head_size(backend, size):
    # All the threads of a head read the LSE that one of them overwrites.
    values, lses = states(2, 5, 3, size, BFLOAT16)
    assert_merged(*merge(backend, values, lses, "in place"), values, lses)


@pytest.mark.parametrize("sides", [0, 1, 2, 3, 8, 33, 70])
def test_any_number_of_sides(backend, sides):
    values, lses = states(sides)
    lses[::3, 0], lses[1::2, 1, 0], lses[:, 2, 1] = -np.inf, np.inf, -np.inf
    values[np.isinf(lses)] = np.nan
    assert_merged(*merge(backend, values, lses, "many"), values, lses)


@each_form
def test_no_tokens(backend, form):
    values, lses = states(tokens=0)
    assert_merged(*merge(backend, values, lses, form), values, lses)


def placements(ndim, rows_contiguous):
    orders = st.permutations(range(ndim - rows_contiguous)).map(lambda order: order + [ndim - 1] * rows_contiguous)
    return st.fixed_dictionaries(
        {"order": orders, "gaps": st.sampled_from([0, 8, 1]), "shift": st.sampled_from([0, 2])}
    )


@seed(1)
@given(
    shape=st.tuples(st.integers(1, 9), st.sampled_from([2, 1, 5]), st.sampled_from([64, 8, 6, 72, 256])),
    dtype=st.sampled_from(list(HALF_STEP)),
    layout=st.sampled_from(["TH", "HT"]),
    base=st.sampled_from(list(BASES)),
    sides=st.sampled_from([None, 3, 1]),
    data=st.data(),
)
def test_any_shape_and_layout(backend, shape, dtype, layout, base, sides, data):
    def put(value, lse):
        value = backend.put(value, **data.draw(placements(value.ndim, True)))
        return value, backend.put(in_layout(lse, layout), **data.draw(placements(lse.ndim, False)))

    op, (values, lses) = MergeStates(lse_layout=layout, lse_base=base), states(sides or 2, *shape, dtype)
    out = put(np.full_like(values[0], np.nan), np.full_like(lses[0], np.nan))
    if sides:
        result = backend.run(op.many, *put(values, lses), out=out)
    else:
        result = backend.run(op, *put(values[0], lses[0]), *put(values[1], lses[1]), out=out)
    assert result[0] is out[0] and result[1] is out[1]
    assert_merged(backend.get(out[0]), in_layout(backend.get(out[1]), layout), values, lses, base)
    backend.check_guards()


@each_form
@pytest.mark.parametrize(("heads", "size"), [(16, 128), (7, 80), (3, 576)])
def test_many_tokens(gpu_backend, form, heads, size):
    values, lses = states(2, 2051, heads, size, BFLOAT16)
    assert_merged(*merge(gpu_backend, values, lses, form, "HT"), values, lses)


@pytest.mark.parametrize("layout", ["TH", "HT"])
def test_no_token_count_changes_the_module(layout):
    op, plans = MergeStates(lse_layout=layout, lse_base="e"), []
    for tokens in (1, 2, 3, 4, 7, 64, 129, 1000, 20000):
        value = np.empty((tokens, 16, 128), BFLOAT16)
        lse = np.empty((tokens, 16) if layout == "TH" else (16, tokens), np.float32)
        plans.append(op.plan(value, lse, value, lse))
    assert len({plan._module for plan in plans}) == 1


@pytest.mark.parametrize("with_lse", [False, True])
def test_vllm_s_merge_attn_states(backend, with_lse):
    values, lses = states()
    output, output_lse = backend.put(np.zeros_like(values[0])), backend.put(np.zeros((2, 3), np.float32))
    sides = map(backend.put, (values[0], lses[0].T, values[1], lses[1].T))
    assert backend.run(vllm.merge_attn_states, output, *sides, output_lse if with_lse else None) is None
    assert_merged(backend.get(output), backend.get(output_lse).T if with_lse else None, values, lses, "e")


def test_flashinfer_s_merge_state(backend):
    values, lses = states()
    result = backend.run(flashinfer.merge_state, *map(backend.put, (values[0], lses[0], values[1], lses[1])))
    assert_merged(*map(backend.get, result), values, lses, "2")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"lse_base": "e"}, TypeError, "lse_layout"),
        ({"lse_layout": "TH"}, TypeError, "lse_base"),
        ({"lse_layout": "th", "lse_base": "e"}, ValueError, "lse_layout is 'th', but needs"),
        ({"lse_layout": "TH", "lse_base": "10"}, ValueError, "lse_base is '10', but needs"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        MergeStates(**options)


VALUE, LSE = np.zeros((3, 2, 16), np.float32), np.zeros((3, 2), np.float32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value_a": VALUE.astype(np.int32)}, TypeError, "^value_a has dtype int32"),
        ({"value_b": VALUE.astype(np.float16)}, TypeError, "^value_b has dtype float16, but needs float32"),
        ({"lse_a": LSE.astype(BFLOAT16)}, TypeError, "^lse_a has dtype bfloat16, but needs float32"),
        ({"value_a": VALUE.reshape(3, 32)}, ValueError, r"^value_a has shape \[3, 32\]"),
        ({"value_b": VALUE[:2]}, ValueError, r"^value_b has shape \[2, 2, 16\], but needs \[3, 2, 16\]"),
        ({"value_b": VALUE.repeat(2, axis=2)[..., ::2]}, ValueError, "^value_b has a stride of 2"),
        ({"lse_b": LSE.T}, ValueError, r"^lse_b has shape \[2, 3\], but needs \[3, 2\]"),
        ({"out": VALUE}, TypeError, "^out is a ndarray, but needs to be a pair"),
        ({"out": (VALUE.astype(np.float16), LSE)}, TypeError, "^out.* has dtype float16"),
        ({"out": (VALUE, LSE.T)}, ValueError, r"^out.* has shape \[2, 3\]"),
    ],
)
def test_bad_input(change, error, message):
    values, lses = states()
    arguments = {"value_a": values[0], "lse_a": lses[0], "value_b": values[1], "lse_b": lses[1], **change}
    with pytest.raises(error, match=message):
        MergeStates(lse_layout="TH", lse_base="e")(**arguments)


def test_bad_input_to_many():
    op, (values, lses) = MergeStates(lse_layout="TH", lse_base="e"), states(3)
    with pytest.raises(ValueError, match=r"^values has shape \[3, 2, 16\]"):
        op.many(values[0], lses[0])
    with pytest.raises(ValueError, match=r"^lses has shape \[2, 3, 2\], but needs \[3, 3, 2\]"):
        op.many(values, lses[:2])
