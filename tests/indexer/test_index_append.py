"""IndexAppend's bytes against an encoder that is written from the format's definition, and vLLM's two functions."""

import math

import numpy as np
import pytest
from backends import BFLOAT16, FP8, assert_same_bits

from cuops import IndexAppend
from cuops.compat import vllm


def encoded(key, rounds_up=True):
    """The 128 codes and the 4 bytes of the scale."""
    key = key.astype(np.float32)
    scale = max(np.abs(key).max(), np.float32(1e-4)) / np.float32(448)
    scale = np.float32(2.0 ** math.ceil(math.log2(scale))) if rounds_up else scale
    return (key / scale).astype(FP8).view(np.uint8), np.float32([scale]).view(np.uint8)


def places(cache, slot):
    """Views of a key's codes and scale."""
    page_size = cache.shape[1]
    page, row = cache[slot // page_size].reshape(-1), slot % page_size
    return page[128 * row :][:128], page[128 * page_size + 4 * row :][:4]


def appended(cache, keys, slots, rounds_up=True):
    cache = cache.copy()
    for key, slot in zip(keys, slots, strict=False):
        if slot >= 0:
            codes, scale = places(cache, slot)
            codes[:], scale[:] = encoded(key, rounds_up)
    return cache


def random_keys(tokens, dtype=BFLOAT16):
    rng = np.random.default_rng(0)
    return (rng.standard_normal((tokens, 128)) * 2.0 ** rng.integers(-20, 12, (tokens, 1))).astype(dtype)


def random_cache(pages, page_size):
    return np.random.default_rng(1).integers(0, 256, (pages, page_size, 132), np.uint8)


@pytest.mark.parametrize(
    ("dtype", "page_size", "gap", "shift"), [("bfloat16", 64, 0, 0), ("float16", 4, 4, 0), ("float32", 3, 1, 1)]
)
def test_bytes(backend, dtype, page_size, gap, shift):
    before, keys = random_cache(8, page_size), random_keys(21, dtype)
    slots = np.random.default_rng(2).permutation(8 * page_size)[:19]
    slots[[3, 11]] = -1, -9
    cache, op = backend.put(before, gaps=(0, gap, 0)), IndexAppend(skip_slot=int(slots[5]))
    assert backend.run(op, backend.put(keys, gaps=shift, shift=shift), cache, backend.put(slots)) is None
    slots[5] = -1
    assert_same_bits(backend.get(cache), appended(before, keys, slots))


def test_scales_of_zeros_of_the_ends_of_a_binade_and_of_keys_that_are_not_finite(backend):
    keys = np.zeros((6, 128), BFLOAT16)
    keys[1:, 0] = 448, -450, 2.0**127, 7, 7
    keys[4:, 77] = np.nan, np.inf
    cache = backend.put(random_cache(1, 64))
    backend.run(IndexAppend(), backend.put(keys), cache, backend.put(np.arange(6)))
    codes, scales = zip(*[places(backend.get(cache), slot) for slot in range(6)], strict=True)
    assert np.concatenate(scales).view(np.float32).tolist() == [2.0**-22, 1, 2, 2.0**119, 2.0**-6, 2.0**-6]
    values = np.stack(codes).view(FP8).astype(np.float32)
    assert values[:, 0].tolist() == [0, 448, -224, 256, 448, 448]
    assert np.argwhere(np.isnan(values)).tolist() == [[4, 77], [5, 77]]


def test_slot_past_the_cache(backend):
    cache = backend.put(before := random_cache(2, 64))
    with pytest.raises(IndexError, match="slot_mapping holds 128 at token 1"):
        backend.run(IndexAppend(), backend.put(random_keys(2)), cache, backend.put(np.int32([-1, 128])))
    assert_same_bits(backend.get(cache), before)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"keys": np.zeros((2, 64), BFLOAT16)}, ValueError, r"keys has shape \[2, 64\], but needs \[T, 128\]"),
        ({"keys": np.zeros((1, 128), BFLOAT16)}, ValueError, "keys .* at least 2 rows"),
        ({"keys": np.zeros((2, 128), FP8)}, TypeError, "keys has dtype"),
        ({"cache": np.zeros((2, 4, 128), FP8)}, ValueError, r"cache has shape .* \[pages, page_size, 132\]"),
        ({"cache": np.zeros((2, 4, 132), BFLOAT16)}, TypeError, "cache has dtype"),
        ({"cache": np.zeros((2, 4, 144), FP8)[..., :132]}, ValueError, "cache .* each page contiguous"),
        ({"cache": np.zeros((2, 529), FP8)[:, :528].reshape(2, 4, 132)}, ValueError, "cache .* aligned to 4 bytes"),
        ({"slot_mapping": np.zeros(2)}, TypeError, "slot_mapping has dtype"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"keys": random_keys(2), "cache": random_cache(2, 4), "slot_mapping": [0, 1], **changes}
    with pytest.raises(error, match=message):
        IndexAppend()(**arguments)


@pytest.mark.parametrize("scale_format", ["ue8m0", "fp8"])
def test_vllm_append_takes_spare_slots_and_either_kind_of_scale(backend, scale_format):
    cache, keys, slots = backend.put(before := random_cache(2, 64)), random_keys(5), np.int64([70, -1, 3, 9, 127, 4])
    backend.run(vllm.indexer_k_quant_and_cache, backend.put(keys), cache, backend.put(slots), 128, scale_format)
    assert_same_bits(backend.get(cache), appended(before, keys, slots, scale_format == "ue8m0"))


def test_vllm_append_refuses_by_vllm_s_names():
    with pytest.raises(ValueError, match=r"^k has shape \[1, 64\]"):
        vllm.indexer_k_quant_and_cache(random_keys(1)[:, :64], random_cache(1, 4), [0], 128, "ue8m0")
    with pytest.raises(ValueError, match=r"^kv_cache has shape \[4, 132\]"):
        vllm.indexer_k_quant_and_cache(random_keys(1), random_cache(1, 4)[0], [0], 128, "ue8m0")
    with pytest.raises(NotImplementedError, match="quant_block_size is 64"):
        vllm.indexer_k_quant_and_cache(random_keys(1), random_cache(1, 4), [0], 64, "ue8m0")


TABLE, OFFSETS = [[5, 0, 2], [-1, -1, -1], [1, 4, -1]], [0, 12, 12, 17]
SLOTS = [*range(20, 24), *range(4), *range(8, 12), *range(4, 8), 16]


@pytest.mark.parametrize(("rows", "as_floats", "shift"), [(20, False, 0), (14, True, 0), (17, False, 1)])
def test_vllm_gather(backend, rows, as_floats, shift):
    cache, codes, scales = random_cache(6, 4), np.full((rows, 128), 7, np.uint8), np.full((rows, 4), 7, np.uint8)
    packed = [backend.put(array, shift=shift) for array in (codes, scales.view("f4")[:, 0] if as_floats else scales)]
    indices = backend.put(np.int32(TABLE)), backend.put(np.int32(OFFSETS))
    backend.run(vllm.cp_gather_indexer_k_quant_cache, backend.put(cache, gaps=(0, 4, 0)), *packed, *indices)
    for row, slot in enumerate(SLOTS[:rows]):
        codes[row], scales[row] = places(cache, slot)
    assert [backend.get(array).tobytes() for array in packed] == [codes.tobytes(), scales.tobytes()]


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 13, 13, 17], "cu_seq_lens holds 13 at entry 1"),
        ([0, 12, 12, 3], "cu_seq_lens holds 3 at entry 3"),
        ([0, 12, 13, 17], "block_table holds -1 at element 3"),
    ],
)
def test_vllm_gather_reports_bad_indices(backend, offsets, message):
    arrays = random_cache(6, 4), np.zeros((20, 128), FP8), np.zeros((20, 4), FP8), np.int32(TABLE), np.int32(offsets)
    with pytest.raises(IndexError, match=message):
        backend.run(vllm.cp_gather_indexer_k_quant_cache, *map(backend.put, arrays))
