"""Compressor against a loop in float64."""

import numpy as np
import pytest
import samples
from backends import BFLOAT16, assert_same_bits
from compressor_oracle import Case
from hypothesis import given
from hypothesis import strategies as st

from cuops import Compressor


@given(st.lists(st.tuples(st.integers(0, 11), st.integers(0, 30)), max_size=40), st.integers(0, 9), st.booleans())
def test_ragged_batches(backend, lengths, padding, packed):
    Case(lengths if packed else [(1, tokens) for _, tokens in lengths], packed=packed, padding=padding).check(backend)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 512, "dtype": "float32"},
        {"ratio": 128, "size": 512, "groups": 1, "page_size": 64},
        {"ratio": 1, "size": 2, "rotary": 2, "page_size": 1, "dtype": "float64"},
        {"ratio": 11, "size": 150, "rotary": 6, "page_size": 5, "dtype": "float16"},
        pytest.param({"ratio": 6, "size": 1024, "rotary": 0, "groups": 1}, marks=pytest.mark.variant),
        pytest.param({"ratio": 20, "size": 1022, "rotary": 1022, "page_size": 12}, marks=pytest.mark.variant),
    ],
    ids=str,
)
def test_shapes(backend, options):
    ratio = options.get("ratio", 4)
    lengths = [(2 * ratio + 1, 2 * ratio + 1), (1, 3 * ratio), (0, ratio), (2, ratio - 1), (3, 2 * ratio + 1)]
    Case(lengths, padding=2, **options).check(backend)


def test_first_key_comes_with_the_fourth_token(backend):
    assert Case([(4, 4)]).run(backend).any(axis=1).tolist() == [False, False, False, True]


def test_bits_do_not_depend_on_the_batch(backend):
    whole = Case([(24, 24)])
    keys, arrays = whole.run(backend), whole.arrays()
    decodes = {"block_table": arrays["block_table"].repeat(24, 0), "seq_lens": np.arange(1, 25, dtype=np.int32)}
    whole.packed = False
    assert_same_bits(whole.run(backend, **decodes), keys)


def test_gates_of_any_size_and_hidden_tokens(backend):
    case = Case([(8, 8), (1, 8)])
    case.tokens[0][1] *= 1000
    case.tokens[1][1, :7] = -np.inf
    case.weights["bias"][:] = 0  # which float32 would lose beside such gates
    case.check(backend)


def test_nan_stays_in_the_keys_that_read_it(backend):
    case = Case([(16, 16)])
    case.tokens[0][0, 1, 0] = case.tokens[0][1, 13, -1] = np.nan
    assert np.isnan(case.run(backend)).any(axis=1).nonzero()[0].tolist() == [7, 15]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_result_is_rounded_once(backend, dtype):
    case = Case([(9, 12)])
    exact, case.op = case.run(backend), Compressor(4, out_dtype=dtype)
    assert_same_bits(case.run(backend), exact.astype(dtype))


def test_other_forms_of_the_arguments():
    case = Case([(9, 12)])
    arrays = case.arrays()
    others = {
        "kv_cache": arrays["kv_cache"][:, :, None],
        "gate_cache": arrays["gate_cache"].astype(np.float32),
        "cos_sin_cache": tuple(np.split(arrays["cos_sin_cache"], 2, axis=1)),
    }
    assert_same_bits(case.op(**{**arrays, **others}), case.op(**arrays))


def test_eps(backend):
    case = Case([(4, 4)])
    case.tokens[0][0], case.op = 3, Compressor(4, eps=16, out_dtype="float32")
    np.testing.assert_allclose(case.run(backend)[3], 3 / 5 * case.weights["norm_weight"], rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"block_table": np.int32([[-1, 0]])}, "block_table holds -1 at element 0"),  # of the group before
        ({"block_table": np.int32([[0, 3]])}, "block_table holds 3 at element 1"),
        ({"seq_lens": np.int32([17])}, "seq_lens holds 17"),
        ({"seq_lens": np.int32([-4])}, "seq_lens holds -4"),
        ({"cu_seqlens_q": np.int32([0, 99])}, "cu_seqlens_q holds 99"),
        ({"cu_seqlens_q": np.int32([-7, 2])}, "cu_seqlens_q holds -7"),
        ({"cos_sin_cache": samples.rope_table(8, 64)}, "seq_lens holds 13 at sequence 0, .* row of cos_sin_cache"),
    ],
)
def test_bad_indices(backend, changes, message):
    with pytest.raises(IndexError, match=message):
        Case([(2, 13)], padding=1).run(backend, **changes)


def test_last_row_of_the_table_is_enough(backend):
    case = Case([(2, 13)])
    case.weights["cos_sin_cache"] = case.weights["cos_sin_cache"][:9]
    case.check(backend)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"kv_cache": np.zeros((3, 8, 384), BFLOAT16)}, ValueError, "kv_cache .* 128 or 256.* norm_weight"),
        ({"kv_cache": np.zeros((3, 8, 2, 128), BFLOAT16)}, ValueError, "kv_cache has shape"),
        ({"kv_cache": np.zeros((3, 8, 256), np.uint8)}, TypeError, "kv_cache has dtype"),
        ({"gate_cache": np.zeros((2, 8, 256), BFLOAT16)}, ValueError, r"gate_cache .* needs \[3, 8, 256\]"),
        ({"bias": np.zeros((8, 256))}, ValueError, r"bias .* needs \[4, 256\]"),
        ({"norm_weight": np.zeros(127)}, ValueError, "norm_weight .* an even D"),
        ({"cos_sin_cache": np.zeros((20, 130))}, ValueError, "cos_sin_cache .* at most 128"),
        ({"seq_lens": [13, 13]}, ValueError, "seq_lens has shape"),
        ({"token_num": -1}, ValueError, "token_num is -1"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        Compressor(4)(**{**Case([(2, 13)]).arrays(), **changes})


@pytest.mark.parametrize("settings", [{"ratio": 0}, {"ratio": 4.0}, {"eps": -1}, {"out_dtype": "int8"}], ids=str)
def test_bad_settings(settings):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(settings))} is"):
        Compressor(**{"ratio": 4, **settings})
