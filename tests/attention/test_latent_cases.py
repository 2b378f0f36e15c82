"""Latent attention on small inputs with known values, bad indices and bad arguments."""

import math

import numpy as np
import pytest
from backends import BFLOAT16, FP8
from latent_oracle import Cache

from cuops import LatentAttention, SparseAttention

on_both_loops = pytest.mark.parametrize("heads", [1, 17])
SPARSE, DENSE = SparseAttention(1.0, value_size=128), LatentAttention(1.0, value_size=128)


@pytest.fixture(autouse=True)
def wide_loop_for_any_list(monkeypatch):
    monkeypatch.setattr("cuops._ops.attention.plan.FEW_LISTED_STEPS", 0)


def on_backends(test):
    backends = ["numpy", "emulator", pytest.param("cupy", marks=pytest.mark.gpu)]
    return pytest.mark.usefixtures("emulate_hopper")(pytest.mark.parametrize("backend", backends, indirect=True)(test))


def cache_of(values, scores=0, page_size=4, dtype="float16"):
    """Key j has this value in element 0, and gets this score from `query`."""
    rows = np.zeros((len(values), 128), np.float32)
    rows[:, 0], rows[:, 1] = values, scores
    return rows.reshape(-1, page_size, 128).astype(dtype)


def query(tokens, heads):
    return np.broadcast_to(np.arange(128) == 1, (tokens, heads, 128)).astype(np.float16)


def run(backend, op, *arrays, extra=None, **options):
    """The last head's results and LSEs."""

    def put(array):
        return backend.put(np.int32(array) if isinstance(array, list) else array)

    options = {name: put(value) if np.ndim(value) else value for name, value in options.items()}
    options |= {"extra": tuple(map(put, extra))} if extra else {}
    out, lse = backend.run(op, *map(put, arrays), **options, return_lse=True)
    return backend.get(out)[:, -1, 0].tolist(), backend.get(lse)[:, -1].tolist()


def near(*values):
    return pytest.approx(list(values), rel=1e-3, abs=1e-5)


@on_backends
@on_both_loops
def test_only_named_slots_count(backend, heads):
    cache = cache_of([np.nan, *range(1, 8)])
    assert run(backend, SPARSE, query(1, heads), cache, [[-1] * 128 + [3]]) == ([3], near(0))
    assert run(backend, SPARSE, query(1, heads), cache, [[1, 1, 1, 5]]) == ([2], near(math.log(4)))
    extra = cache, [[5, 2**30]], [1]
    assert run(backend, SPARSE, query(1, heads), cache, [[1, 3, 7]], [2], extra=extra) == ([3], near(math.log(3)))


@on_backends
@on_both_loops
@pytest.mark.parametrize(
    ("scores", "sink", "value", "lse"),
    [
        ([-60000, -60000], -np.inf, 0.5, -60000 + math.log(2)),
        ([0], 0, 0.5, math.log(2)),
        ([0], np.inf, 0, np.inf),
        ([20] + [0] * 299, -np.inf, 1, 20),
        ([0] + [-1] * 200 + [30] + [0] * 98, -np.inf, 0, 30),
        ([60000] + [-60000] * 299, -np.inf, 1, 60000),
    ],
)
def test_scores_of_any_size(backend, heads, scores, sink, value, lse):
    cache = cache_of([1] + [0] * 299, np.resize(scores, 300))
    sinks = np.full(heads, sink, np.float32)
    assert run(backend, SPARSE, query(1, heads), cache, [list(range(len(scores)))], sinks=sinks) == (
        near(value),
        near(lse),
    )


@on_backends
@on_both_loops
def test_pages(backend, heads):
    cache = cache_of([1, np.nan, np.nan, np.nan], 2)
    assert run(backend, DENSE, query(3, heads), cache, [[0]], [1], [0, 3]) == ([0, 0, 1], near(-np.inf, -np.inf, 2))
    nothing = np.zeros((0, 4, 128), np.float16), np.zeros((2, 0), np.int32)
    assert run(backend, DENSE, query(2, heads), *nothing, [0, 0]) == ([0, 0], [-np.inf] * 2)


@on_backends
@on_both_loops
@pytest.mark.parametrize("scale", [0.25, np.float32([0.25])])
def test_scale_of_plain_fp8(backend, heads, scale):
    cache = cache_of([0, 4], [0, 4], 2, FP8)
    assert run(backend, DENSE, query(1, heads), cache, [[0]], [2], k_scale=scale)[0] == near(0.7311)


@on_backends
@on_both_loops
@pytest.mark.parametrize(
    ("op", "arrays", "extra", "message"),
    [
        (SPARSE, ([[0, 1], [2, 8]],), None, "slots holds 8 at element 3"),
        (SPARSE, ([[0, 1], [2, 3]], [1, 3]), None, "lengths holds 3 at query 1"),
        (SPARSE, ([[0, 1], [2, 3]], [-1, 2]), None, "lengths holds -1 at query 0"),
        (SPARSE, ([[0], [7]],), ([[0, 1], [4, 2]],), r"extra\[1\] holds 4 at element 2"),
        (SPARSE, ([[0], [7]],), ([[0], [3]], [1, 2]), r"extra\[2\] holds 2 at query 1"),
        (DENSE, ([[0, 9], [1, -1]], [4, 5]), None, "block_table holds -1 at element 3"),
        (DENSE, ([[0, 1], [2, 0]], [4, 1]), None, "block_table holds 2 at element 2"),
        (DENSE, ([[0, 1], [1, 0]], [4, 9]), None, "seq_lens holds 9 at sequence 1"),
        (DENSE, ([[0, 1], [1, 0]], [4, 4], [0, 3, 2]), None, "cu_seqlens_q holds"),
    ],
)
def test_bad_indices_are_reported(backend, heads, op, arrays, extra, message):
    with pytest.raises(IndexError, match=message):
        run(backend, op, query(2, heads), cache_of(range(8)), *arrays, extra=extra and (cache_of(range(4)), *extra))


@on_backends
def test_slot_past_int32(backend):
    with pytest.raises(IndexError, match=f"slots holds {2**32 + 1} at element 0"):
        run(backend, SPARSE, query(1, 1), cache_of(range(8)), np.int64([[2**32 + 1]]))


@on_backends
def test_smallest_and_nan_exponents(backend):
    cache = Cache("v4", 1, 2, 512, BFLOAT16)
    for slot, exponent in enumerate((0, 255)):
        cache.write(slot, np.full(512, 256.0))
        cache.array.reshape(-1)[2 * 576 + 8 * slot] = exponent
    out, _ = run(backend, SparseAttention(1.0), np.zeros((2, 1, 512), BFLOAT16), cache.array, [[0], [1]])
    assert out[0] == 2.0**-119 and math.isnan(out[1])


def zeros(*shape, dtype="float16"):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": zeros(2, 128)}, ValueError, "query has shape"),
        ({"query": zeros(2, 0, 128)}, ValueError, "query .* at least one head"),
        ({"query": zeros(2, 3, 96)}, ValueError, "query .* at least value_size"),
        ({"query": zeros(2, 3, 608)}, ValueError, "query .* up to 576"),
        ({"query": zeros(2, 3, 132)[..., :128]}, ValueError, "query .* aligned to 16"),
        ({"query": (zeros(2, 3, 64), zeros(2, 1, 64))}, ValueError, r"query\[1\] has shape"),
        ({"query": (zeros(2, 3, 64), zeros(2, 3, 64, dtype="float32"))}, TypeError, r"query\[1\] has dtype"),
        ({"query": (zeros(2, 3, 128),)}, TypeError, "query .* pair"),
        ({"cache": zeros(2, 4, 132)[..., :128]}, ValueError, "cache .* aligned to 16"),
        ({"cache": zeros(2, 4, 528, dtype=FP8)}, ValueError, "cache has rows of 528"),
        ({"query": zeros(2, 3, 512, dtype="bfloat16"), "cache": zeros(2, 3, 584, dtype=FP8)}, ValueError, "even page"),
        ({"cache": zeros(2, 0, 128)}, ValueError, "page size of cache"),
        ({"slots": zeros(3, 1, dtype="int32")}, ValueError, "slots has shape"),
        ({"slots": zeros(2, 1)}, TypeError, "slots has dtype"),
        ({"lengths": [1]}, ValueError, "lengths has shape"),
        ({"extra": zeros(2, 4, 128)}, TypeError, r"extra needs to be \(cache, slots\)"),
        ({"extra": (zeros(2, 4, 128, dtype=FP8), [[0], [0]])}, ValueError, r"extra\[0\] .* the format of cache"),
        ({"extra": (zeros(2, 4, 128), [[0]])}, ValueError, r"extra\[1\] has shape"),
        ({"sinks": zeros(2)}, ValueError, "sinks has shape"),
        ({"k_scale": 2.0}, ValueError, "k_scale is given"),
        ({"out": zeros(2, 3, 64)}, ValueError, "out has shape"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        SPARSE(**{"query": zeros(2, 3, 128), "cache": zeros(2, 4, 128), "slots": [[0], [1]], **changes})


@pytest.mark.parametrize("kind", [LatentAttention, SparseAttention])
@pytest.mark.parametrize("settings", [{"scale": None}, {"scale": np.nan}, {"value_size": 96}, {"value_size": 576}])
def test_bad_settings(kind, settings):
    with pytest.raises((TypeError, ValueError), match=next(iter(settings))):
        kind(**{"scale": 1.0, **settings})
