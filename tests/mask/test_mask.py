"""AttnMaskQ and mask_to_dense against loops over sequences, queries and keys."""

import contextlib
import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from backends import BFLOAT16, assert_same_bits
from hypothesis import given, settings
from hypothesis import strategies as st

from cuops import AttnMaskQ, mask_to_dense
from cuops._ops.mask.flex import MaskToBlocks

more_examples = settings(max_examples=max(settings().max_examples, 30))  # these compile few kernels
sequences = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12) | st.integers(0, 300)), max_size=40)
TWO_LAUNCHES = 513
"""So many stops are scanned by a kernel of their own, even if most belong to no sequence."""


def offsets(lengths, dtype=np.int32):
    return np.array([0, *itertools.accumulate(lengths)], dtype)


def expected_rows(cu_q, cu_k, keys, *, stops=None, window=None, columns=4):
    cu_q, cu_k, ranges = cu_q.tolist(), cu_k.tolist(), []
    for (qs, qe), (ks, ke) in zip(itertools.pairwise(cu_q), itertools.pairwise(cu_k), strict=True):
        first = qs
        for j in range(ke - ks):
            own_query = qe - (ke - ks - j)
            if stops is None:
                first = max(qs, own_query)
            while stops is not None and first < qe and stops[first] <= j:
                first += 1
            ranges.append((first, qe if window is None else min(qe, max(first, own_query + window))))
    ranges += [(cu_q[:2][-1],) * 2] * (keys - len(ranges))
    rows = [[end, cu_q[-1], 0, first] if columns == 4 else [end, first] for first, end in ranges[:keys]]
    return np.array(rows, np.int32).reshape(1, 1, keys, columns)


@pytest.mark.parametrize(
    ("cu_q", "cu_k", "pairs", "window", "rows"),
    [
        ([0, 2, 3], [0, 3, 5], None, None, [[2, 3, 0, 0], [2, 3, 0, 0], [2, 3, 0, 1], [3, 3, 0, 2], [3, 3, 0, 2]]),
        ([0, 3], [0, 2], None, None, [[3, 3, 0, 1], [3, 3, 0, 2]]),
        ([0, 2], [0, 2], [[0, 0], [0, 2]], None, [[2, 2, 0, 1], [2, 2, 0, 1]]),
        ([0, 4], [0, 4], None, 2, [[2, 4, 0, 0], [3, 4, 0, 1], [4, 4, 0, 2], [4, 4, 0, 3]]),
        ([0, 3], [0, 3], [9, 2, 9, 1, 9, 3], None, [[3, 3, 0, 0], [3, 3, 0, 0], [3, 3, 0, 2]]),
        ([0, 2], [0, 2], None, 2**63 - 1, [[2, 2, 0, 0], [2, 2, 0, 1]]),
        ([0, 2**31 - 1], [0, 1], None, None, [[2**31 - 1, 2**31 - 1, 0, 2**31 - 2]]),
    ],
    ids=["packed", "more queries", "stop of 0", "window", "unsorted flat stops", "huge window", "largest offset"],
)
def test_known_values(backend, cu_q, cu_k, pairs, window, rows):
    arrays = [backend.put(np.int32(values)) for values in (cu_q, cu_k, pairs) if values]
    assert_same_bits(backend.get(backend.run(AttnMaskQ(window=window), *arrays)), np.int32([[rows]]))


@pytest.mark.parametrize(("cu_q", "cu_k", "padding"), [([0, 2, 3], [0, 1, 2], [2, 3, 0, 2]), ([0], [0], [0, 0, 0, 0])])
def test_padding_keys(backend, cu_q, cu_k, padding):
    mask = backend.get(backend.run(AttnMaskQ(), backend.put(cu_q), cu_k, None, 4))
    assert mask[0, 0, cu_k[-1] :].tolist() == [padding] * (4 - cu_k[-1])


def test_key_count_smaller_than_out(backend):
    out = backend.put(np.full((1, 1, 4, 2), -1, np.int32))
    assert backend.run(AttnMaskQ(columns=2), [0, 4], [0, 4], None, 2, out=out) is out
    assert backend.get(out)[0, 0].tolist() == [[4, 0], [4, 1], [-1, -1], [-1, -1]]


@more_examples
@given(sequences, st.data())
def test_any_batch_and_layout(backend, lengths, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    def strided(values):
        return backend.put(values.astype(pick(np.int32, np.int64))[..., None], gaps=pick(0, 2))[..., 0]

    cu_q, cu_k = offsets(q for q, _ in lengths), offsets(k for _, k in lengths)
    keys, columns = max(int(cu_k[-1]) + pick(0, 5, -3, 300), 0), pick(4, 2)
    window, stops, pairs = pick(None, None, 1, 3, 100), None, None
    if pick(True, False):
        values = np.random.default_rng(keys).integers(-2, pick(14, 320), (cu_q[-1] + pick(0, 3, TWO_LAUNCHES), 2))
        stops, pairs = values[:, 1], strided(pick(values, values.ravel()))
    placement = pick(None, {}, {"shift": 1}, {"gaps": (0, 0, 1, 2)})
    out = None if placement is None else backend.put(np.zeros((1, 1, keys, columns), np.int32), **placement)

    op = AttnMaskQ(columns=columns, window=window)
    mask = backend.run(op, strided(cu_q), strided(cu_k), pairs, keys if out is None else None, out=out)
    assert_same_bits(backend.get(mask), expected_rows(cu_q, cu_k, keys, stops=stops, window=window, columns=columns))
    backend.check_guards()


@pytest.mark.parametrize("with_stops", [False, True])
def test_thousands_of_short_and_empty_sequences(backend, with_stops):
    rng = np.random.default_rng(0)
    cu_q, cu_k = offsets(rng.integers(0, 3, 2500)), offsets(rng.integers(0, 3, 2500) * (rng.random(2500) < 0.5))
    pairs = rng.integers(0, 3, (cu_q[-1], 2))
    mask = backend.run(AttnMaskQ(), backend.put(cu_q), backend.put(cu_k), backend.put(pairs) if with_stops else None)
    assert_same_bits(backend.get(mask), expected_rows(cu_q, cu_k, cu_k[-1], stops=pairs[:, 1] if with_stops else None))


@pytest.mark.parametrize(("queries", "kernel"), [(512, "few_stops"), (1500, "scan"), (140_000, "scan")])
def test_stops_of_sequences_that_span_many_tiles(backend, queries, kernel):
    cu_q, cu_k = offsets([300, queries - 400, 100]), offsets([40, 900, 7])
    stops = np.arange(queries) * 900 // queries + np.random.default_rng(0).integers(-20, 5, queries)
    stops[queries // 3] = 600  # hides all the stops of the next third
    pairs = backend.put(np.stack([stops, stops], 1))
    arguments = backend.put(cu_q), backend.put(cu_k), pairs, 947
    assert AttnMaskQ().plan(*arguments).kernel == f"mask_from_{kernel}"
    assert_same_bits(backend.get(backend.run(AttnMaskQ(), *arguments)), expected_rows(cu_q, cu_k, 947, stops=stops))


@pytest.mark.parametrize("spare", [0, TWO_LAUNCHES])
def test_causal_stops_with_images_between_them(backend, spare):
    cu_q, cu_k = offsets([400, 0, 1, 100]), offsets([400, 5, 90, 1000])
    stops = np.concatenate([np.arange(1, 401), [90], np.arange(901, 1001), np.full(spare, 10**6)])
    stops[100:333], stops[333:340], stops[430:501] = 333, 340, 1000
    arguments = backend.put(cu_q), backend.put(cu_k), backend.put(np.stack([stops, stops], 1)), 1900
    assert_same_bits(backend.get(backend.run(AttnMaskQ(), *arguments)), expected_rows(cu_q, cu_k, 1900, stops=stops))


@given(sequences, st.sampled_from([None, 1, 4]), st.sampled_from([2, 4]))
def test_dense_mask_is_what_each_query_may_see(backend, lengths, window, columns):
    lengths = lengths[:8]
    cu_q, cu_k = offsets(q for q, _ in lengths), offsets(k for _, k in lengths)
    expected = np.zeros((cu_q[-1] + 2, cu_k[-1] + 3), bool)  # with padding of both kinds
    for (queries, keys), query_start, key_start in zip(lengths, cu_q, cu_k, strict=False):
        for i, j in itertools.product(range(queries), range(keys)):
            expected[query_start + i, key_start + j] = 0 <= i + keys - queries - j < (window or keys)

    mask = AttnMaskQ(columns=columns, window=window)(backend.put(cu_q), backend.put(cu_k), None, expected.shape[1])
    assert_same_bits(backend.get(backend.run(mask_to_dense, mask, len(expected))), expected)


def test_dense_mask_of_strided_int64_with_any_values(backend):
    rows = np.array([[[[2**40, -(2**40)], [1, 2], [2, 1], [-1, -5], [2**32 + 1, 2**32]]]])
    dense = backend.run(mask_to_dense, backend.put(rows, gaps=1, order=(3, 2, 1, 0)), 3)
    assert backend.get(dense).T.tolist() == [[1, 1, 1], [0, 0, 0], [0, 1, 0], [0, 0, 0], [0, 0, 0]]


def test_window_with_an_image_whose_tokens_see_each_other(backend):
    offsets, pairs = backend.put(np.int32([0, 7])), [[0, stop] for stop in (1, 5, 5, 5, 5, 6, 7)]
    dense = backend.get(backend.run(mask_to_dense, AttnMaskQ(window=3)(offsets, offsets, pairs), 7))
    seen = [(0, 0), (0, 4), (0, 4), (1, 4), (2, 4), (3, 5), (4, 6)]
    assert [np.flatnonzero(row).tolist() for row in dense] == [[*range(first, last + 1)] for first, last in seen]


@pytest.mark.parametrize(
    ("dtype", "lowest"), [(BFLOAT16, -(2.0**128) + 2.0**120), (np.float64, -1.7976931348623157e308)]
)
def test_additive_mask(backend, dtype, lowest):
    mask = AttnMaskQ()(backend.put([0, 2]), [0, 3])
    expected = np.array([[0, 0, lowest], [0, 0, 0], [lowest] * 3], dtype)
    assert_same_bits(backend.get(backend.run(mask_to_dense, mask, 3, dtype=dtype)), expected)


def test_additive_mask_keeps_packed_sequences_apart_in_transformers():
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    q, k, v = torch.randn(3, 1, 2, 7, 8, generator=torch.Generator().manual_seed(0))
    mask = mask_to_dense(AttnMaskQ()(torch.tensor([0, 3, 7]), [0, 3, 7]), 7, dtype=q.dtype)
    layer = SimpleNamespace(num_key_value_groups=1, training=False)
    out, _ = llama.eager_attention_forward(layer, q, k, v, mask[None, None], 8**-0.5)
    for part in (slice(0, 3), slice(3, 7)):
        alone = torch.nn.functional.scaled_dot_product_attention(*(x[:, :, part] for x in (q, k, v)), is_causal=True)
        torch.testing.assert_close(out[:, part].transpose(1, 2), alone)


def test_all_four_columns_of_a_flashmask(backend):
    rows = [[1, 2, 0, 0], *itertools.product([-(2**40), 0, 1, 3, 2**32 + 1], repeat=4)]
    dense = backend.get(backend.run(mask_to_dense, backend.put([[rows]], gaps=1), 4, flashmask=True))
    assert dense[:, 0].tolist() == [True, False, True, True]
    assert dense.T.tolist() == [
        [q not in range(a, b) and q not in range(c, d) for q in range(4)] for a, b, c, d in rows
    ]
    two_columns = backend.run(mask_to_dense, backend.put([[[[3, 1]]]]), 4, flashmask=True)
    assert backend.get(two_columns)[:, 0].tolist() == [False, True, True, False]


@pytest.mark.parametrize(("row", "value"), [([1, 2, 0, 0], 2), ([3, 3, 1, 2], 1)])
def test_a_mask_that_attn_mask_q_cannot_have_made_is_not_read_as_one(backend, row, value):
    indices = backend.put([[[[3, 3, 0, 0], [3, 3, 0, 1], row]]])
    for read in (lambda: mask_to_dense(indices, 3), lambda: MaskToBlocks()._run((indices, 3, 2))):
        with pytest.raises(IndexError, match=f"^indices holds {value} at key 2, but .* flashmask=True"):
            backend.run(read)


@pytest.mark.parametrize("values", [[1, 2, 4], [0, -1, 4], [0, 3, 2], [0, 2, 2**31], [0, 2, 2**32 + 4]], ids=str)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
def test_bad_offsets(backend, name, values):
    good = {"cu_seqlens_q": backend.put([0, 2, 4]), "cu_seqlens_k": backend.put([0, 2, 4]), "kv_token_num": 4}
    with pytest.raises(IndexError, match=f"{name} holds"):
        backend.run(AttnMaskQ(), **{**good, name: backend.put(values)})


def test_more_queries_than_stops(backend):
    with pytest.raises(IndexError, match=r"cu_seqlens_q holds 3 at entry 1, .* attn_mask_kv"):
        backend.run(AttnMaskQ(), backend.put([0, 3]), [0, 3], [[0, 1], [0, 2]])


@pytest.mark.parametrize("last", [-1, 2**31])
def test_bad_default_key_count(backend, last):
    with pytest.raises(IndexError, match=f"cu_seqlens_k holds {last}"):
        backend.run(AttnMaskQ(), backend.put([0, 3]), backend.put([0, last]))


def test_bad_offset_far_from_the_keys_that_are_built(backend):
    cu_k = np.arange(3000)
    cu_k[2718] = 0
    with pytest.raises(IndexError, match="cu_seqlens_k holds 0 at entry 2718"):
        backend.run(AttnMaskQ(), backend.put(np.arange(3000)), backend.put(cu_k), None, 1)


wild = st.integers(-3, 40) | st.sampled_from([-(2**63), -(2**31), 2**31 - 1, 2**31, 2**63 - 1])
wild_stops = st.builds(list.__add__, st.lists(wild, max_size=30), st.sampled_from([[], [7] * TWO_LAUNCHES]))


@more_examples
@given(st.lists(st.tuples(wild, wild), min_size=1, max_size=5), st.none() | wild_stops)
def test_any_offsets_stay_within_the_arrays(backend, entries, stops):
    cu_q, cu_k = np.array([(0, 0), *entries]).T
    pairs = None if stops is None else backend.put(np.repeat(np.int64(stops), 2))
    valid = all(
        sorted(values) == list(values) and values[-1] <= limit
        for values, limit in ((cu_q, 2**31 - 1 if stops is None else len(stops)), (cu_k, 2**31 - 1))
    )
    out = backend.put(np.zeros((1, 1, 50, 4), np.int32))
    with contextlib.nullcontext() if valid else pytest.raises(IndexError, match="cu_seqlens_"):
        backend.run(AttnMaskQ(), backend.put(cu_q), backend.put(cu_k), pairs, out=out)
    backend.check_guards()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"columns": 3}, ValueError, "columns is 3, but needs to be 2 or 4"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"window": 2.5}, TypeError, "window is 2.5"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        AttnMaskQ(**options)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"cu_seqlens_q": []}, ValueError, r"cu_seqlens_q has shape \[0\], but needs \[B \+ 1\]"),
        ({"cu_seqlens_q": [[0, 2]]}, ValueError, r"cu_seqlens_q has shape \[1, 2\]"),
        ({"cu_seqlens_k": [0, 1, 2]}, ValueError, r"cu_seqlens_k has shape \[3\], but needs \[2\]"),
        ({"cu_seqlens_k": np.float32([0, 2])}, TypeError, "cu_seqlens_k has dtype float32"),
        ({"attn_mask_kv": [0, 1, 0]}, ValueError, r"attn_mask_kv has shape \[3\], but needs \[Tq, 2\]"),
        ({"attn_mask_kv": np.ones((2, 2))}, TypeError, "attn_mask_kv has dtype float64"),
        ({"kv_token_num": -1}, ValueError, "kv_token_num is -1"),
        ({"kv_token_num": 2**31}, ValueError, "kv_token_num is 2147483648"),
        ({"kv_token_num": 2.0}, TypeError, "kv_token_num is 2.0"),
        ({"out": np.zeros((1, 1, 2, 4), np.int64)}, TypeError, "out has dtype int64, but needs int32"),
        ({"out": np.zeros((1, 1, 2, 2), np.int32)}, ValueError, r"out has shape \[1, 1, 2, 2\]"),
        ({"out": np.zeros((1, 1, 2, 8), np.int32)[..., ::2]}, ValueError, "out has a stride of 2"),
        ({"out": np.zeros((1, 1, 2, 4), np.int32), "kv_token_num": 3}, ValueError, r"out .* needs \[1, 1, 3, 4\]"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        AttnMaskQ()(**{"cu_seqlens_q": [0, 2], "cu_seqlens_k": [0, 2], **change})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [({"dtype": "int32"}, ValueError, "^dtype is 'int32'"), ({"flashmask": 1}, TypeError, "^flashmask is 1")],
)
def test_bad_options_of_mask_to_dense(options, error, message):
    with pytest.raises(error, match=message):
        mask_to_dense([[[[1, 0]]]], 1, **options)


@pytest.mark.parametrize(
    ("indices", "queries", "error", "message"),
    [
        (np.zeros((3, 4), np.int32), 1, ValueError, r"indices has shape \[3, 4\]"),
        (np.zeros((1, 1, 3, 3), np.int32), 1, ValueError, "2 or 4"),
        (np.zeros((1, 1, 3, 4)), 1, TypeError, "indices has dtype float64"),
        (np.zeros((1, 1, 3, 4), np.int32), -1, ValueError, "q_token_num is -1"),
    ],
)
def test_bad_arguments_of_mask_to_dense(indices, queries, error, message):
    with pytest.raises(error, match=message):
        mask_to_dense(indices, queries)


@pytest.mark.parametrize("with_stops", [False, True])
def test_one_module_and_a_legal_grid_for_every_size(with_stops):
    plans = [
        AttnMaskQ().plan([0] * entries, [0] * entries, np.broadcast_to(0, (keys, 2)) if with_stops else None, keys)
        for entries in (1, 2, 1000)
        for keys in (1, 1000, 70_000, 2**31 - 1)
    ]
    assert len({plan.source for plan in plans}) == 1
    assert all(max(plan.grid) <= 65535 for plan in plans)
    assert plans[-1].grid[1] > 1
