"""A NaN or an infinity reaches the queries that see it and no others, though the tensor cores multiply it for all."""

import dataclasses
import itertools

import numpy as np
import pytest
from attention_oracle import Case, assert_close, attend
from backends import FP8
from schedules import force, require_teams
from test_attention import VARIANTS, like
from test_latent import variant

import cuops

pytestmark = pytest.mark.parametrize(
    "backend",
    ["numpy", "emulator", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))],
    indirect=True,
)


def assert_same_where_finite(actual, expected, dtype, spoiled_rows):
    """`expected` is the oracle's, which gathers a row's keys before it multiplies."""
    finite = np.isfinite(expected[0]).all(axis=-1)
    assert (~finite).sum() == spoiled_rows
    assert not np.isfinite(actual[0][~finite].astype(np.float32)).all(axis=-1).any()
    assert_close([array[finite] for array in actual], [array[finite] for array in expected], dtype)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("rows", [8, 80], ids=["thin", "wide"])
@pytest.mark.parametrize(("row", "bad", "spoiled"), [(7, np.nan, 0), (4, np.inf, 2)])
def test_one_document_does_not_spoil_another(backend, pretend, arch, rows, row, bad, spoiled):
    pretend(backend, arch)
    query, key, value = np.random.default_rng(0).standard_normal((3, rows, 1, 32)).astype(np.float16)
    value[row], key[6] = bad, bad
    mask = cuops.AttnMaskQ()([0, 3, 6], [0, 3, 6], None, rows)
    results = backend.run(cuops.MaskedAttention(), *map(backend.put, (query, key, value, mask)), return_lse=True)
    with np.errstate(invalid="ignore"):
        expected = [attend(query[own], key[own], value[own]) for own in (slice(0, 3), slice(3, 6))]
    expected = [np.concatenate(parts) for parts in zip(*expected, strict=True)]
    assert_same_where_finite([backend.get(array)[:6] for array in results], expected, "float16", spoiled)


@pytest.mark.parametrize(
    ("name", "way"),
    [
        *itertools.product(
            ["drafts", "mixed, FP8 values", "heads of 512", "Hopper, pages", "Hopper, FP8"], ["whole", "shares"]
        ),
        ("drafts", "teams"),
        ("Hopper, drafts", "teams"),
    ],
)
def test_later_token_does_not_spoil_earlier_ones(backend, pretend, monkeypatch, name, way):
    arch, case = like(name, [(5 if "drafts" in name else 19, 300), (2, 9)], padding=0)
    case.keys[0][1][-2, 0, -3] = np.nan
    pretend(backend, arch, 9)
    require_teams(monkeypatch) if way == "teams" else force(monkeypatch, way)
    assert_same_where_finite(case.run(backend), case.expected, case.dtype, 2 * case.heads[0] // case.heads[1])


@pytest.mark.parametrize("name", ["ALiBi, dropout", "Hopper, ALiBi, dropout"])
def test_row_that_is_done_again_keeps_its_bias_and_its_dropout(backend, pretend, name):
    arch, case = like(name, [(19, 300), (2, 9)], padding=0, settings=VARIANTS[name][1].settings | {"causal": True})
    case.keys[0][1][-2, 0, -3] = np.nan
    pretend(backend, arch)
    assert_same_where_finite(case.run(backend), case.expected, case.dtype, 2 * case.heads[0])


@pytest.mark.parametrize("name", ["mixed", "FP8, bfloat16, odd heads", "V3.2, pages", "wide, mixed"])
def test_later_latent_row_does_not_spoil_earlier_ones(backend, pretend, name):
    arch, case = variant(name)
    case = dataclasses.replace(case, lengths=[(3, 40)], offsets=True, padding=0)
    pretend(backend, arch)
    before = case.run(backend)
    page, row = divmod(39, case.page_size)
    cache = case.cache.array.copy()
    (cache.view(FP8) if cache.itemsize == 1 else cache)[case.table[0, page], row, 5] = np.nan
    out, lse = case.run(backend, cache=backend.put(cache))
    assert np.isnan(out[2].astype(np.float32)).all()
    assert_close((out[:2], lse[:2]), [array[:2].astype(np.float64) for array in before], out.dtype.name)


def siblings(backend, values, **settings):
    """Three draft tokens after six keys, with equal scores."""
    cache = np.zeros((2, 1, 16, 1, 8), np.float16)
    cache[1, 0, :9, 0, 0] = values
    arrays = np.zeros((3, 1, 8), np.float16), *cache, *map(np.int32, ([[0]], [9], [0, 3]))
    tree = backend.put(np.eye(3, dtype=bool))
    out = backend.run(cuops.PagedAttention(**settings), *map(backend.put, arrays), tree_mask=tree)
    return backend.get(out)[:, 0, 0].tolist()


def test_sibling_does_not_spoil_another(backend):
    assert siblings(backend, [1] * 7 + [np.nan, 1]) == pytest.approx([1, np.nan, 1], nan_ok=True)


def test_siblings_share_a_position_in_a_window(backend):
    assert siblings(backend, np.arange(9) == 3, window=4) == [0.25] * 3


def test_image_block_keeps_its_positions_in_a_window(backend):
    case = Case([(9, 30)], page_size=8, tree=9, settings={"window": (4, 2)})
    case.tree_mask[...] = True
    case.keys = Case([(9, 30)], page_size=8, settings={"causal": False}).keys
    expected = attend(case.query, *case.keys[0], causal=False, window=(4, 2))
    assert_close(case.run(backend), expected, "float16")


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("column", [3, 12])
def test_row_that_sees_an_infinity_is_kept_from_a_hidden_nan(backend, pretend, arch, column):
    pretend(backend, arch)
    query, key, value = np.random.default_rng(0).standard_normal((3, 40, 1, 16)).astype(np.float16)
    value[0, 0, 1], value[5, 0, column] = np.inf, np.nan
    out = backend.get(backend.run(cuops.Attention(causal=True), *map(backend.put, (query, key, value))))
    expected = np.zeros(out.shape, bool)
    expected[:, 0, 1] = expected[5:, 0, column] = True
    assert (~np.isfinite(out) == expected).all()
