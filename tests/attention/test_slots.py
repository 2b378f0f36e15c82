"""paged_slots against a loop, and as the link between RotaryAppend and PagedAttention."""

import numpy as np
import pytest
from attention_oracle import assert_close, attend
from hypothesis import given
from hypothesis import strategies as st

import cuops
from cuops import paged_slots


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 12)), max_size=40), st.integers(0, 3), st.booleans())
def test_against_a_loop(backend, lengths, padding, packed):
    lengths = lengths if packed else [(1, keys) for _, keys in lengths]
    table, expected = np.full((len(lengths), 4), -5), []
    for b, (queries, keys) in enumerate(lengths):
        for position in range(keys - queries, keys):
            if position >= 0:
                table[b, position // 3] = 2**30 + 4 * b + position // 3
            expected.append((position, table[b, position // 3] * 3 + position % 3) if position >= 0 else (0, -1))
    expected += [(0, -1)] * padding
    offsets = backend.put(np.cumsum([0, *[queries for queries, _ in lengths]])) if packed else None
    arrays = backend.put(table), backend.put(np.int32([keys for _, keys in lengths])), offsets
    results = backend.run(paged_slots, *arrays, page_size=3, token_num=len(expected) if padding else None)
    assert [backend.get(array).dtype for array in results] == [np.int64] * 2
    assert list(zip(*[backend.get(array).tolist() for array in results], strict=True)) == expected


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 27)), max_size=20))
def test_with_a_ratio_against_a_loop(backend, lengths):
    """Six keys fill a row of the table, and three more tokens need no page."""
    table, expected = np.full((len(lengths), 2), -5), []
    for b, (queries, tokens) in enumerate(lengths):
        for position in range(tokens - queries, tokens):
            key, completes = position // 4, position >= 0 and position % 4 == 3
            if completes:
                table[b, key // 3] = 7 + 2 * b + key // 3
            expected.append((max(position, 0), table[b, key // 3] * 3 + key % 3 if completes else -1))
    offsets = backend.put(np.cumsum([0, *[queries for queries, _ in lengths]]))
    arrays = backend.put(table), backend.put(np.int32([tokens for _, tokens in lengths])), offsets
    results = backend.run(paged_slots, *arrays, page_size=3, ratio=4)
    assert list(zip(*[backend.get(array).tolist() for array in results], strict=True)) == expected


def test_lengths_that_a_table_allows_with_a_ratio(backend):
    def slots(table, length):
        arrays = backend.put([table]), backend.put(np.int32([length])), backend.put([0, 4])
        return backend.get(backend.run(paged_slots, *arrays, page_size=3, ratio=4)[1]).tolist()

    assert slots([1, 5], 4) == [-1, -1, -1, 3]
    assert slots([-1, 5], 27) == [17, -1, -1, -1]
    with pytest.raises(IndexError, match="seq_lens holds 28"):
        slots([1, 5], 28)
    with pytest.raises(IndexError, match="block_table holds -1 at element 1"):
        slots([1, -1], 16)
    with pytest.raises(ValueError, match="ratio is 0"):
        paged_slots([[0]], [1], page_size=3, ratio=0)


@pytest.mark.parametrize(
    ("table", "length", "offsets", "message"),
    [
        ([3, -1], 5, [0, 2], "block_table holds -1 at element 1"),
        ([3, 2**62], 5, [0, 2], "block_table holds 4611686018427387904"),
        ([3, 1], 7, [0, 2], "seq_lens holds 7"),
        ([3, 1], 5, [0, 3], "cu_seqlens_q holds 3"),
    ],
)
def test_bad_indices(backend, table, length, offsets, message):
    with pytest.raises(IndexError, match=message):
        backend.run(
            paged_slots, backend.put([table]), backend.put(np.int32([length])), offsets, page_size=3, token_num=2
        )


def test_chunks_through_the_cache_equal_one_prefill(backend):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal((23, heads, 32)).astype("float16") for heads in (2, 1, 1))
    caches = [backend.put(np.full((8, 4, 1, 32), np.nan, "float16")) for _ in "kv"]
    table, results = backend.put(np.int32([[5, 0, 7, 2, 1, 6]])), []
    for start, end in ((0, 13), (13, 22), (22, 23)):
        indices = table, backend.put(np.int32([end])), backend.put(np.int32([0, end - start]))
        _, slots = paged_slots(*indices, page_size=4)
        cuops.CacheAppend()(backend.put(key[start:end]), backend.put(value[start:end]), *caches, slots)
        new = backend.run(cuops.PagedAttention(), backend.put(query[start:end]), *caches, *indices, return_lse=True)
        results.append([backend.get(array) for array in new])
    assert_close([np.concatenate(each) for each in zip(*results, strict=True)], attend(query, key, value), "float16")


def test_graph_reads_the_token_count_from_the_offsets():
    torch = pytest.importorskip("torch")
    arrays = torch.tensor([[2], [0]]), torch.tensor([5, 3]), torch.tensor([0, 1, 4])
    compiled = torch.compile(lambda *own: cuops.paged_slots(*own, page_size=8), fullgraph=True, backend="aot_eager")
    assert [array.tolist() for array in compiled(*arrays)] == [[4, 0, 1, 2], [20, 0, 1, 2]]
