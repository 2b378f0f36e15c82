"""Indexer against a stable sort of the formula's scores."""

import numpy as np
import pytest
from index_oracle import IndexBatch
from numpy.testing import assert_array_equal

import cuops
from cuops._ops.indexer import indexer
from cuops._runtime.plan import H100, scratch_of

MIXED = [70, 200, 0, 131, 3, 64, 90], [1, 9, 0, 4, 5, 2, 0]


def slots_of(batch, chosen, table, page_size):
    sequences = np.array([sequence for sequence, _ in batch.rows])[:, None]
    return np.where(chosen < 0, -1, table[sequences, chosen // page_size] * page_size + chosen % page_size)


@pytest.mark.parametrize("arch", [pytest.param(80, marks=pytest.mark.variant), 90])
@pytest.mark.parametrize("packed", [pytest.param(False, marks=pytest.mark.variant), True])
@pytest.mark.parametrize("rows_at_once", [99, 5])
def test_slots_of_a_mixed_batch_in_one_pass_or_several(backend, pretend, monkeypatch, arch, packed, rows_at_once):
    pretend(backend, arch, 1)
    batch = IndexBatch(*MIXED[: 1 + packed], heads=24, page_size=16, ratio=2, padding=2)
    monkeypatch.setattr(indexer, "SCRATCH_BYTES", rows_at_once * (4 * batch.columns + 8))
    table = np.random.default_rng(0).permutation(70).astype(np.int32).reshape(7, 10)
    out = backend.put(np.zeros((len(batch.rows), 16), np.int32), gaps=1)
    backend.run(cuops.Indexer(16, ratio=2), *batch.arguments(backend), to_slots=(backend.put(table), 10), out=out)
    assert_array_equal(backend.get(out), slots_of(batch, batch.choice(16), table, 10))


def test_ties_at_zero_go_to_the_first_keys_and_nan_is_never_chosen(backend):
    batch = IndexBatch([300, 5], heads=32, page_size=16)
    batch.keys[0][:290], batch.keys[0][1, 0], batch.weights[:] = 0, np.nan, 1
    batch.store()
    chosen = backend.get(backend.run(cuops.Indexer(16), *batch.arguments(backend)))
    assert chosen.dtype == np.int32
    assert chosen.tolist() == [[0, 2, 3, 4, 5, 6, *range(290, 300)], [0, 1, 2, 3, 4] + [-1] * 11]


def test_bad_page_of_the_other_cache_is_reported(backend):
    batch, out = IndexBatch([9, 12], heads=32, page_size=16), backend.put(np.ones((2, 16), np.int32))
    to_slots = backend.put(np.int32([[0, 1], [2, -3]])), 8
    with pytest.raises(IndexError, match=r"^to_slots\[0\] holds -3 at element 3"):
        backend.run(cuops.Indexer(16), *batch.arguments(backend), to_slots=to_slots, out=out)
    assert backend.on_device or (out == 1).all()


def job_of(rows, keys):
    """Of arrays that are never touched."""
    layouts = [("uint8", rows, 64, 128), ("float32", rows, 64), ("uint8", 9, 64, 132), ("int32", 1, keys // 64)]
    layouts += [("int32", 1), ("int32", 2)]
    arguments = [indexer.Layout.new(f"argument {i}", each[0], each[1:]) for i, each in enumerate(layouts)]
    return cuops.Indexer(2048)._prepare(*arguments, None, None, None)


@pytest.mark.parametrize(("rows", "keys"), [(1, 2**20), (2048, 2**15), (16384, 163840), (16384, 2**20), (2**21, 64)])
def test_scratch_is_at_most_256_mib(rows, keys):
    plans = job_of(rows, keys).plans(H100)
    assert sum(-(-each.size * each.itemsize // 512) * 512 for each in scratch_of(plans)) <= 2**28
    passes = [plan._fields["rows"] for plan in plans[::2]]
    assert np.cumsum([0] + [each["count"].number for each in passes]).tolist() == [
        *[each["first"].number for each in passes],
        rows,
    ]
    assert len(passes) <= 1.05 * rows * (keys + 2) / 2**26 + 1


def test_row_that_alone_passes_the_scratch_is_refused():
    with pytest.raises(ValueError, match="has rows of 67108864 keys"):
        job_of(1, 2**26)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"to_slots": [[0]]}, TypeError, "^to_slots is a list of 1"),
        ({"to_slots": ([[0]], None)}, TypeError, "^to_slots holds None"),
        ({"to_slots": ([[0]], 0)}, ValueError, r"^to_slots\[1\] is 0"),
        ({"to_slots": ([[0], [0]], 4)}, ValueError, r"^to_slots\[0\] has shape \[2, 1\]"),
        ({"to_slots": (np.zeros((1, 1)), 4)}, TypeError, r"^to_slots\[0\] has dtype float64"),
        ({"out": np.zeros((1, 3), np.int64)}, TypeError, "^out has dtype int64"),
        ({"out": np.zeros((1, 4), np.int32)}, ValueError, r"^out has shape \[1, 4\], but needs \[1, 3\]"),
    ],
)
def test_wrong_argument_is_named(options, error, message):
    batch = IndexBatch([3])
    with pytest.raises(error, match=message):
        cuops.Indexer(3)(batch.query, batch.weights, batch.cache, batch.table, [3], **options)


@pytest.mark.parametrize("k", [0, 8193, 2.0])
def test_wrong_k_is_named(k):
    with pytest.raises((TypeError, ValueError), match=r"^k is"):
        cuops.Indexer(k)
