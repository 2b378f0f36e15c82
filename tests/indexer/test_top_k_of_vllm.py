"""vLLM's three top-k functions in `cuops.compat.vllm`."""

import numpy as np
import pytest
import top_k_oracle as oracle
from top_k_oracle import spread_rows

from cuops.compat import vllm

K, COLUMNS = 40, 1001
LOGITS = spread_rows(COLUMNS, names=["normal", "ties of a few", "not finite"] * 2)


def chosen_by(backend, call):
    """`call` takes the logits, and a slice of a wider buffer for the indices."""
    out = backend.put(np.full((6, K), 7, np.int32), gaps=(0, 5))
    backend.run(call, backend.put(LOGITS), out)
    return backend.get(out)


def prefill(backend, starts, ends, rows=6):
    starts, ends = backend.put(np.int32(starts)), backend.put(np.int32(ends))
    return chosen_by(backend, lambda x, out: vllm.top_k_per_row_prefill(x, starts, ends, out, rows, COLUMNS, 1, K))


def decode(backend, next_n, lengths):
    lengths = backend.put(np.int32(lengths))
    return chosen_by(backend, lambda x, out: vllm.top_k_per_row_decode(x, next_n, lengths, out, 6, COLUMNS, 1, K))


def test_prefill_counts_from_each_start_and_leaves_later_rows(backend):
    starts, ends = [0, 301, 998, 7, 500, 0], [1001, 902, 1001, 7, 3, 9]
    expected = [oracle.top_k(row[None, start:end], K)[0] for row, start, end in zip(LOGITS, starts, ends, strict=True)]
    np.testing.assert_array_equal(prefill(backend, starts, ends, rows=5), [*expected[:5], [7] * K])


@pytest.mark.parametrize(
    ("next_n", "given", "lengths"),
    [
        (1, [1001, 5, 0, -1, 41, 40], [1001, 5, 0, 0, 41, 40]),
        (3, [41, 1], [39, 40, 41, 0, 0, 1]),
        (2, [[9, 4], [700, 0], [33, 1001]], [9, 4, 700, 0, 33, 1001]),
    ],
)
def test_decode_takes_a_length_for_each_sequence_or_each_row(backend, next_n, given, lengths):
    np.testing.assert_array_equal(decode(backend, next_n, given), oracle.top_k(LOGITS, K, lengths))


@pytest.mark.parametrize("longest", [800, 5000])
def test_persistent_topk_cuts_lengths(backend, longest):
    lengths = np.int32([[9, 900], [2**31 - 1, -1], [33, 801]])
    placed = backend.put(lengths)
    chosen = chosen_by(backend, lambda x, out: vllm.persistent_topk(x, placed, out, None, K, longest))
    np.testing.assert_array_equal(chosen, oracle.top_k(LOGITS, K, np.minimum(lengths.ravel(), longest)))


def test_bad_starts_and_ends_are_reported(backend):
    with pytest.raises(IndexError, match="rowStarts holds -1 at row 2"):
        prefill(backend, [0, 0, -1, 0, 0, 0], [9] * 6)
    with pytest.raises(IndexError, match="rowEnds holds 1002 at row 5"):
        prefill(backend, [0] * 6, [9] * 5 + [1002])
    with pytest.raises(IndexError, match="seq_lens holds 1002 at entry 1"):
        decode(backend, 3, [9, 1002])


def test_a_tensor_is_read_by_the_given_strides():
    torch = pytest.importorskip("torch")
    logits, out, lengths = torch.tensor(LOGITS), torch.zeros(3, K, dtype=torch.int32), torch.tensor([500] * 3)
    vllm.top_k_per_row_decode(logits[:3, :500], 1, lengths, out, 3, 2 * COLUMNS, 2, K)
    np.testing.assert_array_equal(out, oracle.top_k(LOGITS[::2, :1000:2], K))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"numRows": 7}, "numRows is 7"),
        ({"next_n": 0}, "next_n is 0"),
        ({"next_n": 2}, r"seq_lens has shape \[2\], but needs at least 3 entries"),
        ({"seq_lens": np.ones((2, 2), np.int32)}, r"seq_lens has shape \[2, 2\], but needs at least 6 entries"),
        ({"topK": 0}, "^topK is 0"),
        ({"topK": K + 1}, r"indices has shape \[6, 40\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arrays = {"logits": LOGITS, "seq_lens": np.int32([5, 5]), "indices": np.zeros((6, K), np.int32)}
    numbers = {"next_n": 3, "numRows": 6, "stride0": COLUMNS, "stride1": 1, "topK": K}
    with pytest.raises(ValueError, match=message):
        vllm.top_k_per_row_decode(**arrays | numbers | change)
