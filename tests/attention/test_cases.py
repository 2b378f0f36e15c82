"""Small inputs with known values, each a kind of fault that attention kernels have had, and bad arguments."""

import math

import numpy as np
import pytest
import samples
from attention_oracle import Case
from backends import FP8, assert_same_bits

from cuops import Attention, PagedAttention

pytestmark = pytest.mark.parametrize(
    "backend",
    ["numpy", "emulator", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))],
    indirect=True,
)


def column(values, dtype="float16"):
    """`[n, 1, 8]` with the values in the first element."""
    array = np.zeros((len(values), 1, 8), np.float32)
    array[:, 0, 0] = values
    return array.astype(dtype)


def attend(backend, scores, *, queries=1, values=None, sink=-np.inf, **settings):
    """One head with a scale of 1. Key 0 has the value 1 and the others 0. Gives each query's result and LSE."""
    values = [1] + [0] * (len(scores) - 1) if values is None else values
    arrays = [backend.put(column(each)) for each in ([1] * queries, scores, values)]
    op = Attention(**{"causal": True, "scale": 1.0, **settings})
    out, lse = backend.run(op, *arrays, sinks=backend.put(np.float32([sink])), return_lse=True)
    return backend.get(out)[:, 0, 0].tolist(), backend.get(lse)[:, 0].tolist()


def near(*values):
    return pytest.approx(list(values), rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("queries", [1, 17], ids=["decode", "prefill"])
@pytest.mark.parametrize(
    ("scores", "options", "value", "lse"),
    [
        ([-60000, -60000], {}, 0.5, -60000 + math.log(2)),
        ([60000, 60000], {"scale": 1e6}, 0.5, 6e10),
        ([0], {"sink": 0}, 0.5, math.log(2)),
        ([0], {"sink": np.inf}, 0, np.inf),
        ([5, 0], {"scale": 0.0}, 0.5, math.log(2)),
        ([10000, 5000], {"softcap": 50}, 0.5, 50.693),
        ([1, 0], {"softcap": 1e20}, 0.73106, 1.31326),
        ([0], {"scale": 0.5, "softcap": 1, "sink": 3}, 0.04743, 3.04859),
        ([0] * 4, {"window": 4}, 0.25, math.log(4)),
        ([0] * 4, {"window": 3}, 0, math.log(3)),
    ],
)
def test_last_query(backend, queries, scores, options, value, lse):
    out, lses = attend(backend, scores, queries=queries, **options)
    assert [out[-1], lses[-1]] == near(value, lse)


def test_queries_that_see_no_key(backend):
    assert attend(backend, [2], queries=3) == ([0, 0, 1], near(-np.inf, -np.inf, 2))
    assert attend(backend, [2], queries=2, sink=1)[1][0] == pytest.approx(1)
    assert attend(backend, [2], queries=2, values=[np.nan])[0][0] == 0


def test_hidden_key_does_not_come_back_through_the_cap(backend):
    assert attend(backend, [5, 0, 9], queries=2, softcap=1)[0][:1] == near(0.73104)


def test_nan_that_a_query_sees_reaches_its_result(backend):
    assert np.isnan(attend(backend, [0, np.nan])).all()
    assert np.isnan(attend(backend, [0], sink=np.nan)).all()


def paged(backend, scores, values, *, queries=1, query=1, dtype="float16", **options):
    """The same over an FP8 cache."""
    pages = -(-len(scores) // 16)
    caches = [column(np.resize(each, 16 * pages), FP8).reshape(pages, 16, 1, 8) for each in (scores, values)]
    indices = np.arange(pages, dtype=np.int32)[None], np.int32([len(scores)]), np.int32([0, queries])
    arrays = map(backend.put, (column([query] * queries, dtype), *caches, *indices))
    out = backend.run(
        PagedAttention(scale=1.0), *arrays, sinks=backend.put(np.float32([options.pop("sink", -np.inf)])), **options
    )
    return float(backend.get(out)[-1, 0, 0])


@pytest.mark.parametrize("queries", [1, 17], ids=["decode", "prefill"])
def test_scales_of_an_fp8_cache(backend, queries):
    assert [paged(backend, [0, 4], [0, 2], queries=queries, k_scale=0.25, v_scale=0.5)] == near(0.7311)
    assert math.isnan(paged(backend, [0, np.nan], [0, 2], queries=queries))


@pytest.mark.parametrize("size", [2.0**-100, 2.0**100])
def test_bfloat16_query_outside_float16s_range_meets_fp8_keys(backend, pretend, size):
    pretend(backend, 90)
    assert [paged(backend, [0, 4], [0, 1], query=size, dtype="bfloat16", k_scale=0.25 / size)] == near(0.73047)


def test_sink_counts_once_however_the_keys_are_split(backend, pretend):
    pretend(backend, 80, 40)
    assert [paged(backend, [0] + [-448] * 700, [1] + [0] * 700, sink=0)] == near(0.5)


def test_one_key_far_above_131072_others(backend):
    scores, values = np.zeros(131072), np.zeros(131072)
    scores[77777], values[77777] = 80, 2
    assert paged(backend, scores, values, k_scale=0.25, v_scale=0.5) == pytest.approx(0.99973, abs=3e-4)
    assert paged(backend, scores, values, k_scale=0.25, v_scale=0.5) < 1


def test_no_pages_and_a_table_of_width_0(backend):
    arrays = column([1, 1]), np.zeros((0, 16, 1, 8), "float16"), np.zeros((0, 16, 1, 8), "float16")
    out, lse = backend.run(
        PagedAttention(), *map(backend.put, (*arrays, np.zeros((2, 0), np.int32), np.int32([0, 0]))), return_lse=True
    )
    assert (backend.get(out) == 0).all()
    assert (backend.get(lse) == -np.inf).all()


@pytest.mark.variant("emulator")
def test_65537_sequences_of_one_key(backend):
    count = 65537
    cache = backend.put(np.ones((1, 16, 1, 8), "float16"))
    indices = backend.put(np.zeros((count, 1), np.int32)), backend.put(np.ones(count, np.int32))
    assert (
        backend.get(backend.run(PagedAttention(), backend.put(column([1] * count)), cache, cache, *indices)) == 1
    ).all()


@pytest.mark.parametrize("page_size", [0, 4])
def test_nan_that_no_query_sees_gives_the_bits_of_zeros(backend, page_size):
    case = Case([(1, 45), (0, 3), (30, 50)], page_size=page_size, settings={"window": 9})
    names = ("key_cache", "value_cache") if page_size else ("key", "value")
    assert all(np.isnan(case.arrays[name]).any() for name in names)
    zeros = {name: backend.put(np.nan_to_num(case.arrays[name])) for name in names}
    for actual, expected in zip(case.run(backend), case.run(backend, **zeros), strict=True):
        assert_same_bits(actual, expected)


def test_page_past_2_to_the_32_bytes(backend):
    pages, size = 4100, 2**20
    buffer = backend.buffer(pages * size)
    for page, value in ((1, 3), (pages - 1, 5)):
        backend.write(buffer, page * size, column([value] * 16).view(np.uint8).ravel())
    cache = backend.view(buffer, np.dtype("float16"), (pages, 16, 1, 8), (size // 2, 8, 8, 1), 0)
    indices = backend.put(np.int32([[pages - 1, 1]])), backend.put(np.int32([32]))
    assert backend.get(backend.run(PagedAttention(), backend.put(column([0])), cache, cache, *indices))[0, 0, 0] == 4


# Bad indices


def spoiled(name, index, value):
    case = Case([(1, 45), (20, 30), (2, 9)], page_size=0 if name == "cu_seqlens_k" else 4, settings={"window": 9})
    array = case.arrays[name].copy()
    array.flat[index] = value
    return case, array


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("cu_seqlens_q", 0, 1),
        ("cu_seqlens_q", 1, -(2**31)),
        ("cu_seqlens_q", 3, 24),
        ("cu_seqlens_q", 3, 2**31 - 1),
        ("cu_seqlens_k", 0, -1),
        ("cu_seqlens_k", 2, 44),
        ("cu_seqlens_k", 3, 2**40),
        ("seq_lens", 0, -1),
        ("seq_lens", 1, 53),
        ("block_table", 11, -1),
        ("block_table", 13 + 7, 16),
        ("block_table", 26, 2**31 - 1),
    ],
)
def test_bad_index_is_reported_and_the_next_call_is_right(backend, name, index, value):
    case, array = spoiled(name, index, value)
    with pytest.raises(IndexError, match=rf"{name} holds {value} at [\w ]+ {index}, but"):
        case.run(backend, **{name: backend.put(array)})
    case.check(backend)


def test_bad_scale_is_reported(backend):
    with pytest.raises(IndexError, match=r"v_scale holds 0\.0"):
        paged(backend, [0], [1], v_scale=backend.put(np.float32([0])))


def test_example_is_refused_in_a_dtype_that_the_gpu_lacks(backend, pretend):
    pretend(backend, 75)
    for dtype, needed in (("bfloat16", "float16 on sm_75"), ("float32", "float16 on sm_75")):
        arrays = [backend.put(column([1], dtype))] * 3
        if backend.on_device:
            with pytest.raises(TypeError, match=f"query has dtype {dtype}, but needs {needed}"):
                Attention(causal=True)(*arrays)
        else:
            assert Attention(causal=True)(*arrays)[0, 0, 0] == 1


def test_misaligned_rows_are_refused(backend):
    sample = samples.make("paged_mixed_fp8")
    for name in sample.aligned:
        for placement in ({"shift": 4}, {"gaps": (0,) * (sample.arrays[name].ndim - 1) + (4,)}):
            with pytest.raises(ValueError, match=f"{name} .* but needs each row aligned"):
                sample.on(backend).replace(**{name: backend.put(sample.arrays[name], **placement)})()
