"""IndexScores against the formula."""

import numpy as np
import pytest
from backends import FP8, Emulator
from hypothesis import given, settings
from hypothesis import strategies as st
from index_oracle import IndexBatch
from numpy.testing import assert_array_equal

import cuops

MIXED = [70, 200, 0, 131, 3, 64, 90], [1, 9, 0, 4, 5, 2, 0]
"""A decode, a chunk, drafts, queries before their first key, and sequences without queries."""


def variant(*values):
    return pytest.param(*values, marks=pytest.mark.variant)


@pytest.fixture(params=[80, 90], ids=["portable", "hopper"])
def kernels(request, backend, pretend):
    """With three multiprocessors, whose shares end within sequences."""
    if not backend.on_device and request.param == 90:
        pytest.skip("NumPy has one path")
    pretend(backend, request.param)
    return backend


def check(backend, batch, **placement):
    scores = backend.run(cuops.IndexScores(ratio=batch.ratio), *batch.arguments(backend, **placement))
    assert_array_equal(backend.get(scores), batch.scores(), strict=True)


def test_decodes(kernels):
    check(kernels, IndexBatch([1, 0, 65, 3300, 128], heads=32, page_size=16, padding=2))


def test_decodes_drafts_and_prefills_in_one_call(kernels):
    check(kernels, IndexBatch(*MIXED, padding=3))


def test_one_long_chunk_goes_round_the_rings(kernels):
    check(kernels, IndexBatch([1300], [7]))


@pytest.mark.variant
def test_more_work_tiles_than_threads(kernels):
    lengths = [i % 7 * (i % 50 == 3) for i in range(600)]
    check(kernels, IndexBatch(lengths, [min(length, 2) for length in lengths]))


def test_ratio_few_heads_small_pages_and_gaps(kernels):
    batch = IndexBatch([4, 400, 35], [4, 15, 1], heads=5, page_size=12, ratio=4)
    assert np.isfinite(batch.scores()[:4]).sum(1).tolist() == [0, 0, 0, 1]
    check(kernels, batch, index_dtype=np.int64, gaps=True)


@pytest.mark.variant
@pytest.mark.parametrize(("heads", "page_size"), [(1, 4), (32, 256), (33, 8), (100, 96), (128, 32)])
@pytest.mark.parametrize("packed", [False, True])
def test_other_sizes(kernels, heads, page_size, packed):
    check(kernels, IndexBatch(*MIXED[: 1 + packed], heads=heads, page_size=page_size))


@pytest.mark.parametrize("arch", [variant(75), variant(120)])
def test_plans_of_other_gpus(backend, pretend, arch):
    pretend(backend, arch)
    check(backend, IndexBatch(*MIXED))


@settings(max_examples=max(settings.default.max_examples // 2, 1))
@given(st.lists(st.tuples(st.integers(0, 400), st.integers(0, 14)), max_size=6), st.integers(0, 2))
def test_any_batch(kernels, sequences, padding):
    check(kernels, IndexBatch([n for n, _ in sequences], [count for _, count in sequences], padding=padding))


WAITS = {
    "queries": (90, "      shared.query_ring.wait_until_filled(n);\n"),
    "keys": (90, "      shared.key_ring.wait_until_filled(steps);\n"),
    "products": (90, "      wait_for<0>(products);\n"),
    "an empty buffer": (90, "emptied[n % SIZE].wait(n / SIZE % 2 ^ 1),"),
    "staged queries": (80, "  __syncthreads();\n  for (int step"),
    "the last task": (80, "  __syncthreads();  // the next task overwrites the queries\n"),
}


@pytest.mark.variant
@pytest.mark.parametrize("name", WAITS)
def test_emulator_notices_a_missing_wait(emulator_backend, pretend, plant, name):
    arch, text = WAITS[name]
    pretend(emulator_backend, arch, 1)
    plant(text, text.partition("\n")[2])
    with pytest.raises(AssertionError, match=r"not equal|index_scores on"):
        for emulator_backend.backwards in (False, True):
            check(emulator_backend, IndexBatch([700, 70], [7, 3]))


def test_real_values_and_any_scales(kernels):
    batch = IndexBatch(*MIXED, real=True)
    scores, expected = kernels.get(kernels.run(cuops.IndexScores(), *batch.arguments(kernels))), batch.scores()
    seen = np.isfinite(expected)
    assert_array_equal(scores[~seen], -np.inf)
    # Hopper's tensor cores keep about 14 bits of a sum of FP8 products.
    tolerance = 1e-6 if isinstance(kernels, Emulator) or not kernels.on_device else 5e-4
    assert np.linalg.norm(scores[seen] - expected[seen]) < tolerance * np.linalg.norm(expected[seen])


def test_extreme_codes_and_nan_stay_in_their_row_and_column(kernels):
    batch = IndexBatch([90], [5])
    batch.query[0], batch.keys[0][0], batch.keys[0][1], batch.keys[0][2] = 448, 448, -448, 2**-9
    batch.query[2, 7, 100] = batch.keys[0][40, 3] = np.nan
    batch.store()
    scores, expected = kernels.get(kernels.run(cuops.IndexScores(), *batch.arguments(kernels))), batch.scores()
    assert np.isnan(expected).sum() == 88 + 4
    np.testing.assert_allclose(scores, expected, rtol=1e-6)


@pytest.mark.variant
def test_without_fill_only_what_a_query_sees_is_written(kernels):
    batch = IndexBatch(*MIXED, padding=1)
    out = kernels.put(np.full((len(batch.rows), batch.columns), 7.5, np.float32), gaps=3, shift=1)
    assert kernels.run(cuops.IndexScores(fill=False), *batch.arguments(kernels), out=out) is out
    assert_array_equal(kernels.get(out), batch.scores(unseen=7.5))


def test_fill_of_wide_rows_at_any_alignment(kernels):
    batch = IndexBatch([1, 2, 3, 4, 4099], [1] * 5, padding=1)
    out = kernels.put(np.zeros((6, batch.columns), np.float32), gaps=1, shift=1)
    kernels.run(cuops.IndexScores(), *batch.arguments(kernels), out=out)
    assert_array_equal(kernels.get(out), batch.scores())


@pytest.mark.parametrize(("lengths", "queries", "padding"), [([], [], 0), ([], [], 2), ([0], [2], 0), ([9], [0], 0)])
def test_nothing_to_score(kernels, lengths, queries, padding):
    check(kernels, IndexBatch(lengths, queries, padding=padding))


BAD = [
    ("table", (1, 2), 99, "^block_table holds 99 at element 7"),
    ("table", (0, 1), -1, "^block_table holds -1 at element 1"),
    ("lengths", 1, 321, "^seq_lens holds 321 at sequence 1"),
    ("lengths", 3, -1, "^seq_lens holds -1 at sequence 3"),
    ("offsets", 0, 1, "^cu_seqlens_q holds 1 at entry 0"),
    ("offsets", 2, -5, "^cu_seqlens_q holds -5 at entry 2"),
    ("offsets", 5, 2, "^cu_seqlens_q holds 2 at entry 5"),
    ("offsets", 7, 2**31 - 1, "^cu_seqlens_q holds 2147483647 at entry 7"),
]


@pytest.mark.parametrize(("name", "place", "value", "message"), BAD)
def test_bad_index_is_reported_and_touches_nothing_else(kernels, name, place, value, message):
    batch = IndexBatch(*MIXED)
    indices = {"table": batch.table, "lengths": np.int32(MIXED[0]), "offsets": np.cumsum([0, *MIXED[1]], dtype="i4")}
    indices[name][place] = value
    out = kernels.put(np.ones((len(batch.rows), batch.columns), np.float32))
    with pytest.raises(IndexError, match=message):
        kernels.run(cuops.IndexScores(), *batch.arguments(kernels)[:3], *map(kernels.put, indices.values()), out=out)
    if not kernels.on_device:
        assert (out == 1).all()
    elif name != "offsets":
        assert_array_equal(kernels.get(out)[14:], batch.scores()[14:])


def test_cache_without_pages(kernels):
    batch = IndexBatch([5], [2])
    batch.cache = batch.cache[:0]
    with pytest.raises(IndexError, match=r"^block_table holds"):
        kernels.run(cuops.IndexScores(), *batch.arguments(kernels))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.zeros((2, 4, 128), np.float16)}, TypeError, "^query has dtype float16"),
        ({"query": np.zeros((2, 4, 64), FP8)}, ValueError, r"^query has shape \[2, 4, 64\]"),
        ({"query": np.zeros((2, 129, 128), FP8)}, ValueError, "^the number of query's heads is 129"),
        ({"query": np.zeros((2, 4, 136), FP8)[..., :128]}, ValueError, "^query has strides"),
        ({"weights": np.zeros((2, 4))}, TypeError, "^weights has dtype float64"),
        ({"weights": np.zeros((2, 5), np.float32)}, ValueError, r"^weights has shape \[2, 5\], but needs \[2, 4\]"),
        ({"cache": np.zeros((1, 6, 132), np.uint8)}, ValueError, "^cache has shape .* a multiple of 4"),
        ({"seq_lens": [1]}, ValueError, "^seq_lens has shape"),
        ({"out": np.zeros((2, 4), np.float16)}, TypeError, "^out has dtype float16"),
        ({"out": np.zeros((2, 5), np.float32)}, ValueError, r"^out has shape \[2, 5\], but needs \[2, 4\]"),
    ],
)
def test_wrong_argument_is_named(changes, error, message):
    arguments = {"query": np.zeros((2, 4, 128), FP8), "weights": np.zeros((2, 4), np.float32)}
    arguments |= {"cache": np.zeros((1, 4, 132), np.uint8), "block_table": [[0], [0]], "seq_lens": [1, 1]}
    with pytest.raises(error, match=message):
        cuops.IndexScores()(**arguments | changes)


@pytest.mark.parametrize(("name", "value"), [("ratio", 0), ("ratio", 1.5), ("fill", 1), ("portable", "yes")])
def test_wrong_setting_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} is"):
        cuops.IndexScores(**{name: value})
