"""DeepGEMM's scores for the indexer, against the formula."""

import numpy as np
import pytest
from index_oracle import IndexBatch, scores_of
from numpy.testing import assert_array_equal

from cuops.compat import deep_gemm

VARIANT = pytest.mark.variant
on_both_kernels = pytest.mark.parametrize("arch", [pytest.param(80, marks=VARIANT), 90])
STARTS, ENDS = np.int32([[0, 0, 70, 67, 67, 130, 9, 0, 200], [1, 67, 131, 67, 68, 203, 5, 999, 203]])


def packed(backend, size=128):
    """The arguments of fp8_mqa_logits, and the scores of every key."""
    batch = IndexBatch([203], [9], size=size)
    kv = batch.keys[0], batch.scales[0]
    every = np.float32([scores_of(*row, *kv) for row in zip(batch.query, batch.weights, strict=True)])
    put = backend.put
    return (put(batch.query), tuple(map(put, kv)), put(batch.weights), put(STARTS), put(ENDS)), every


@on_both_kernels
@pytest.mark.parametrize("size", [128, pytest.param(32, marks=VARIANT)])
def test_packed_keys_with_any_ranges(backend, pretend, arch, size):
    pretend(backend, arch)
    (arguments, every), key = packed(backend, size), np.arange(203)
    expected = np.where((STARTS[:, None] <= key) & (key < ENDS[:, None]), every, -np.inf)
    assert_array_equal(backend.get(backend.run(deep_gemm.fp8_mqa_logits, *arguments)), expected)


@on_both_kernels
def test_max_seqlen_k_moves_each_row_to_its_start(backend, pretend, arch):
    pretend(backend, arch)
    arguments, every = packed(backend)
    logits = backend.get(backend.run(deep_gemm.fp8_mqa_logits, *arguments, True, 205))
    for row, scores, start, end in zip(logits, every, STARTS, ENDS, strict=True):
        assert row.tolist() == [*scores[start:end], *[-np.inf] * 205][:205]
    with pytest.raises(IndexError, match=r"^cu_seq_len_k_end holds 999 at row 7"):
        backend.run(deep_gemm.fp8_mqa_logits, *arguments, True, 73)


def paged(backend, lengths, columns, size=128):
    """The logits of three queries for each of three sequences, and what they are under the causal rule."""
    batch, put = IndexBatch([150, 3, 64], [3] * 3, size=size), backend.put
    lengths, query = put(np.int32(lengths)), put(batch.query.reshape(3, 3, 64, size))
    schedule = deep_gemm.get_paged_mqa_logits_metadata(np.int32([[1]]), 64, 132)
    assert (schedule.shape, schedule.dtype) == ((133, 2), np.int32)
    arguments = query, put(batch.cache[:, :, None]), put(batch.weights), lengths, put(batch.table), schedule
    logits = backend.get(backend.run(deep_gemm.fp8_paged_mqa_logits, *arguments, columns, True))
    return logits, np.pad(batch.scores(), [(0, 0), (0, columns)], constant_values=-np.inf)[:, :columns]


@on_both_kernels
@pytest.mark.parametrize(("columns", "size"), [(151, 128), (999, 128), pytest.param(150, 64, marks=VARIANT)])
def test_paged_keys_with_a_length_for_each_query(backend, pretend, arch, columns, size):
    pretend(backend, arch)
    lengths = np.array([[148, 20, 0], [-1, 2, 3], [62, 63, 64]])
    logits, causal = paged(backend, lengths, columns, size)
    assert_array_equal(logits, np.where(np.arange(columns) < lengths.reshape(-1, 1), causal, -np.inf))


def test_paged_keys_with_a_length_for_each_sequence(backend):
    assert_array_equal(*paged(backend, [150, 3, 64], 160))


@pytest.mark.parametrize("lengths", [[[1, 2, 150]] + [[0] * 3] * 2, [0, 0, 150]])
def test_length_past_max_context_len_is_reported(backend, lengths):
    with pytest.raises(IndexError, match=r"^context_lens holds 150 at element 2"):
        paged(backend, lengths, 149)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("kv_cache", np.zeros((1, 6, 1, 132), np.uint8), r"^kv_cache has shape \[1, 6, 1, 132\]"),
        (
            "kv_cache",
            np.zeros((2, 532), np.uint8)[:, :528].reshape(2, 4, 1, 132),
            r"^kv_cache has strides \(532, 132, ",
        ),
        ("q", np.zeros((1, 2, 2, 136), np.uint8)[..., :128], r"^q has strides \(544, 272, 136, 1\)"),
    ],
)
def test_errors_have_the_caller_s_shapes_and_strides(name, array, message):
    arrays = {"q": np.zeros((1, 2, 2, 128), np.uint8), "kv_cache": np.zeros((1, 4, 1, 132), np.uint8), name: array}
    with pytest.raises(ValueError, match=message):
        deep_gemm.fp8_paged_mqa_logits(*arrays.values(), np.ones((2, 2), np.float32), [2], [[0]], None, 4)
