"""CacheAppend, bit for bit against a loop."""

import fp8_oracle as fp8
import numpy as np
import pytest
from backends import BFLOAT16, FP8, assert_same_bits
from hypothesis import given, seed
from hypothesis import strategies as st

from cuops import CacheAppend
from cuops.compat import vllm


def random(shape, dtype=BFLOAT16, stream=0):
    return np.random.default_rng([stream, *shape]).normal(size=shape).astype(np.float32).astype(dtype)


def arrays(tokens=3, dtype=BFLOAT16, cache_dtype=None, heads=2, sizes=(16, 16), pages=(3, 4)):
    """Key, value and their caches."""
    rows = [random((tokens, heads, size), dtype, i) for i, size in enumerate(sizes)]
    return rows + [random((*pages, heads, size), cache_dtype or dtype, i) for i, size in enumerate(sizes)]


def scalar(backend, number):
    """A float32 array with no axes."""
    return backend.put(np.float32([number]))[0, ...]


def assert_appended(backend, caches, before, slots, scales=(1.0, 1.0), skip_slot=None):
    """`before` is what `arrays` returned."""
    for cache, rows, old, scale in zip(caches, before[:2], before[2:], scales, strict=True):
        assert_same_bits(backend.get(cache), fp8.appended(old, rows, slots, scale, skip_slot))


def append_numbers(backend, values, slots, cache_dtype=np.float32, **options):
    """What a cache of four slots, with one element each, holds afterwards."""
    rows = np.float32(values).reshape(-1, 1, 1)
    caches = [backend.put(np.zeros((2, 2, 1, 1), cache_dtype)) for _ in range(2)]
    assert backend.run(CacheAppend(**options), backend.put(rows), backend.put(rows), *caches, slots) is None
    keys, values = (backend.get(cache).view(cache_dtype).astype(float).ravel().tolist() for cache in caches)
    assert keys == values
    return keys


def test_a_negative_slot_is_padding(backend):
    assert append_numbers(backend, [7, 9], [3, -1]) == [0, 0, 0, 7]
    assert append_numbers(backend, [7, 9, 9], [3, -(2**32), -(2**63)]) == [0, 0, 0, 7]


def test_the_skip_slot_is_padding(backend):
    assert append_numbers(backend, [7, np.nan], [2, 0], skip_slot=0) == [0, 0, 7, 0]
    assert append_numbers(backend, [7, 9], [0, 100], skip_slot=100) == [7, 0, 0, 0]


def test_an_fp8_cache_saturates(backend):
    assert append_numbers(backend, [448, 464, 465, 1000], range(4), FP8) == [448] * 4
    assert append_numbers(backend, [np.inf, -np.inf, -465, 3e38], range(4), FP8) == [448, -448, -448, 448]


def test_a_scale_for_each_head(backend):
    before, scales = arrays(cache_dtype=FP8, heads=3, sizes=(16, 32)), np.float32([[0.01, 3], [0.3, 0.002], [2, 0.7]])
    placed, columns = [backend.put(array) for array in before], backend.put(scales)
    backend.run(CacheAppend(), *placed, [9, -1, 2], k_scale=columns[:, 0], v_scale=columns[:, 1])
    assert_appended(backend, placed[2:], before, [9, -1, 2], (scales[:, :1], scales[:, 1:]))


@pytest.mark.parametrize("slot", [9, -1])
def test_a_head_with_a_bad_scale_is_reported_and_left(backend, slot):
    before = arrays(cache_dtype=FP8, heads=3, sizes=(16, 32))
    placed, good, bad = [backend.put(array) for array in before], np.float32([1, 1, 1]), np.float32([1, 0, 1])
    with pytest.raises(IndexError, match=r"v_scale holds 0\.0 at entry 1"):
        backend.run(CacheAppend(), *placed, [slot], k_scale=backend.put(good), v_scale=backend.put(bad))
    assert_same_bits(backend.get(placed[3])[:, :, 1], before[3][:, :, 1])


def test_rows_past_the_slots_are_ignored(backend):
    assert append_numbers(backend, [7, 8, 9], [1]) == [0, 7, 0, 0]
    assert append_numbers(backend, [7, 8, 9], []) == [0, 0, 0, 0]


def test_a_repeated_slot_holds_one_of_its_tokens(backend):
    before = arrays()
    placed = [backend.put(array) for array in before]
    backend.run(CacheAppend(), *placed, [5, 0, 5])
    for cache, rows, old in zip(placed[2:], before[:2], before[2:], strict=True):
        first, last = (fp8.appended(old, rows, slots) for slots in ([5, 0, -1], [-1, 0, 5]))
        assert ((backend.get(cache) == first) | (backend.get(cache) == last)).all()


@pytest.mark.parametrize("dtype", [np.dtype(np.float16), BFLOAT16], ids=str)
def test_every_16_bit_input(backend, dtype):
    rows = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(64, 8, 128)
    for cache_dtype, scales in [(dtype, {}), (FP8, {"k_scale": 1.0, "v_scale": 0.3})]:
        before = [rows, rows, *[np.zeros((4, 16, 8, 128), cache_dtype)] * 2]
        placed = [backend.put(array) for array in before]
        backend.run(CacheAppend(), *placed, range(64), **scales)
        assert_appended(backend, placed[2:], before, range(64), (1.0, scales.get("v_scale", 1.0)))
        if not scales:  # a copy keeps even the payload of a NaN
            assert backend.get(placed[2]).tobytes() == rows.tobytes()


def test_fp8_input_is_copied(backend):
    codes = np.arange(256, dtype=np.uint8).reshape(4, 4, 16)
    placed = [backend.put(array.view(FP8)) for array in (codes, codes, *np.zeros((2, 2, 2, 4, 16), np.uint8))]
    backend.run(CacheAppend(), *placed, [3, 2, 1, 0])
    for cache in placed[2:]:
        assert backend.get(cache).tobytes() == codes[::-1].tobytes()


@pytest.mark.parametrize("as_array", [False, True])
def test_a_scale_divides(backend, as_array):
    scales = (0.3, 1.7)
    near_ties = [np.resize(fp8.TIES * np.float32(scale), (4, 2, 16)).astype(np.float32) for scale in scales]
    before = [*near_ties, *arrays(cache_dtype=FP8)[2:]]
    placed = [backend.put(array) for array in before]
    k_scale, v_scale = (scalar(backend, scales[0]), backend.put(np.float32(scales[1:]))) if as_array else scales
    backend.run(CacheAppend(), *placed, [4, 11, 0, 7], k_scale=k_scale, v_scale=v_scale)
    assert_appended(backend, placed[2:], before, [4, 11, 0, 7], scales)


def test_one_op_takes_changing_scales(backend):
    op, before = CacheAppend(), arrays(cache_dtype=FP8)
    for scale in (0.5, 0.25, 3):
        placed = [backend.put(array) for array in before]
        backend.run(op, *placed, [1, 2, 3], k_scale=scale, v_scale=backend.put(np.float32([2 * scale])))
        assert_appended(backend, placed[2:], before, [1, 2, 3], (scale, 2 * scale))


@seed(1)
@given(
    tokens=st.integers(1, 12),
    heads=st.sampled_from([2, 1, 5]),
    sizes=st.sampled_from([(64, 64), (192, 128), (8, 24), (3, 5), (6, 80)]),
    pages=st.sampled_from([(4, 4), (5, 3), (13, 1), (1, 16)]),
    dtype=st.sampled_from(fp8.FLOATS),
    cache_dtype=st.sampled_from([None, FP8, np.uint8]),
    index_dtype=st.sampled_from([np.int32, np.int64]),
    skip_slot=st.sampled_from([None, 0, 5]),
    odd_one=st.integers(0, 3),
    gaps=st.sampled_from([0, 1, 2, 16]),
    shift=st.sampled_from([0, 1, 4]),
    head_major=st.booleans(),
)
def test_any_shape_and_layout(
    backend, tokens, heads, sizes, pages, dtype, cache_dtype, index_dtype, skip_slot, odd_one, gaps, shift, head_major
):
    before = arrays(tokens + 1, dtype, cache_dtype and FP8, heads, sizes, pages)
    before[2:] = [cache.view(cache_dtype or dtype) for cache in before[2:]]
    placements = [{}, {}, *({"order": (0, 2, 1, 3) if head_major else None} for _ in range(2))]
    placements[odd_one] |= {"gaps": gaps, "shift": shift}
    placed = [backend.put(array, **placement) for array, placement in zip(before, placements, strict=True)]
    slots = np.random.default_rng(tokens).permutation(np.arange(-3, np.prod(pages), dtype=index_dtype))[:tokens]
    scales = {"k_scale": 0.01, "v_scale": 0.7} if cache_dtype else {}
    backend.run(CacheAppend(skip_slot=skip_slot), *placed, backend.put(slots[:, None], gaps=2)[:, 0], **scales)
    assert_appended(backend, placed[2:], before, slots, scales.values() or (1, 1), skip_slot)
    for rows, old in zip(placed[:2], before[:2], strict=True):
        assert_same_bits(backend.get(rows), old)
    backend.check_guards()


@pytest.mark.parametrize("cache_dtype", [BFLOAT16, FP8], ids=str)
def test_the_latent_attention_cache(backend, cache_dtype):
    latent, rotary, old = random((3, 1, 512)), random((3, 1, 64)), random((2, 4, 1, 576), cache_dtype)
    cache = backend.put(old)
    backend.run(CacheAppend(), backend.put(latent), backend.put(rotary), cache[..., :512], cache[..., 512:], [6, -1, 0])
    assert_same_bits(backend.get(cache), fp8.appended(old, np.concatenate([latent, rotary], axis=2), [6, -1, 0]))


def test_packed_inputs_and_caches(backend):
    qkv, old = random((3, 8, 16)), random((3, 2, 4, 2, 16))
    source, cache = backend.put(qkv), backend.put(old)
    backend.run(CacheAppend(), source[:, 4:6], source[:, 6:], cache[:, 0], cache[:, 1], [11, 4, 2])
    before = [qkv[:, 4:6], qkv[:, 6:], old[:, 0], old[:, 1]]
    assert_appended(backend, (cache[:, 0], cache[:, 1]), before, [11, 4, 2])


def test_a_page_past_2_to_the_31_elements(backend):
    key, value, *_ = arrays(1)
    buffer = backend.buffer(2**31 + 64)
    caches = [backend.view(buffer, FP8, (3, 1, 2, 16), (2**30, 32, 16, 1), offset) for offset in (0, 32)]
    backend.run(CacheAppend(), backend.put(key), backend.put(value), *caches, backend.put(np.int32([2])))
    for cache, rows in zip(caches, (key, value), strict=True):
        assert_same_bits(backend.get(cache[2]), fp8.encode(rows))


@pytest.mark.parametrize("cache_dtype", [BFLOAT16, FP8], ids=str)
def test_many_tokens(gpu_backend, cache_dtype):
    before = arrays(4099, BFLOAT16, cache_dtype, 8, (128, 128), (300, 16))
    placed, slots = (
        [gpu_backend.put(array) for array in before],
        np.random.default_rng(0).permutation(4900)[:4099] - 100,
    )
    gpu_backend.run(CacheAppend(), *placed, gpu_backend.put(slots))
    assert_appended(gpu_backend, placed[2:], before, slots)


@seed(1)
@given(st.sampled_from([12, 13, 2**31 - 1, 2**31, 2**32, 2**32 + 1, 2**63 - 1]), st.integers(0, 2))
def test_a_slot_past_the_cache(backend, slot, token):
    before, slots = arrays(), np.array([11, 2, 5])
    placed = [backend.put(array) for array in before]
    slots[token] = slot
    with pytest.raises(IndexError, match=f"slot_mapping holds {slot} at token {token}"):
        backend.run(CacheAppend(), *placed, backend.put(slots))
    slots[token] = -1
    assert_appended(backend, placed[2:], before, slots if backend.on_device else [])
    backend.check_guards()


def test_a_cache_without_pages(backend):
    placed = [backend.put(array) for array in arrays(pages=(0, 4))]
    backend.run(CacheAppend(), *placed, [-1, -1])
    with pytest.raises(IndexError, match="slot_mapping"):
        backend.run(CacheAppend(), *placed, [-1, 0])


@pytest.mark.parametrize("cache_dtype", [BFLOAT16, FP8], ids=str)
def test_no_token_count_or_cache_size_changes_the_module(cache_dtype):
    op, rows, slots = CacheAppend(), np.empty((2, 20000, 8, 128), BFLOAT16), np.zeros(20000, np.int64)
    caches = np.empty((2, 2000, 16, 8, 128), cache_dtype)
    plans = [
        op.plan(*rows[:, :tokens], *caches[:, :pages], slots[:tokens])
        for tokens in (1, 2, 3, 7, 64, 129, 1000, 20000)
        for pages in (1, 2000)
    ]
    assert len({plan._module for plan in plans}) == 1


@pytest.mark.parametrize(("kv_cache_dtype", "cache_dtype"), [("auto", BFLOAT16), ("fp8", np.uint8), ("fp8_e4m3", FP8)])
def test_vllm_s_reshape_and_cache_flash(backend, kv_cache_dtype, cache_dtype):
    before = arrays(cache_dtype=BFLOAT16 if kv_cache_dtype == "auto" else FP8)
    before[2:] = [cache.view(cache_dtype) for cache in before[2:]]
    # vLLM passes scales whatever the cache's dtype is.
    placed = [backend.put(array) for array in (*before, np.array([9, -1]))]
    scales = scalar(backend, 0.5), scalar(backend, 3)
    assert backend.run(vllm.reshape_and_cache_flash, *placed, kv_cache_dtype, *scales) is None
    assert_appended(backend, placed[2:4], before, [9, -1], (0.5, 3))


@pytest.mark.parametrize("kv_cache_dtype", ["fp8_e5m2", "nvfp4"])
def test_vllm_cache_dtypes_that_cuops_lacks(kv_cache_dtype):
    with pytest.raises(NotImplementedError, match="kv_cache_dtype"):
        vllm.reshape_and_cache_flash(*arrays(cache_dtype=FP8), [0], kv_cache_dtype, 1.0, 1.0)


def test_a_bad_skip_slot():
    with pytest.raises(TypeError, match=r"skip_slot is 0\.5"):
        CacheAppend(skip_slot=0.5)


FP8_CACHES = dict(zip(("key_cache", "value_cache"), arrays(cache_dtype=FP8)[2:], strict=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"value": random((3, 2, 16), np.float16)}, TypeError, "^value has dtype float16"),
        ({"key_cache": random((3, 4, 2, 16), np.float16)}, TypeError, "^key_cache has dtype float16"),
        ({"value_cache": random((3, 4, 2, 16), np.float32)}, TypeError, "^value_cache has dtype float32"),
        ({"key": random((3, 2, 8))}, ValueError, r"^key(_cache)? has shape"),
        ({"value": random((3, 1, 16))}, ValueError, r"^value(_cache)? has shape"),
        ({"key": random((2, 2, 16))}, ValueError, "^(key|slot_mapping) has"),
        ({"value": random((2, 2, 16))}, ValueError, "^(value|slot_mapping) has"),
        ({"key_cache": random((12, 2, 16))}, ValueError, r"^key_cache has shape \[12, 2, 16\]"),
        (
            {"key_cache": random((3, 0, 2, 16)), "value_cache": random((3, 0, 2, 16))},
            ValueError,
            r"^key_cache has shape \[3, 0, 2, 16\]",
        ),
        ({"value_cache": random((4, 3, 2, 16))}, ValueError, r"^value_cache has shape \[4, 3, 2, 16\]"),
        ({"key_cache": random((3, 4, 2, 32))[..., ::2]}, ValueError, "^key_cache has a stride of 2"),
        ({"slot_mapping": np.zeros(3, np.float32)}, TypeError, "^slot_mapping has dtype float32"),
        ({"slot_mapping": [[0, 1, 2]]}, ValueError, r"^slot_mapping has shape \[1, 3\]"),
        ({"k_scale": 2.0}, ValueError, "^k_scale"),
        ({"v_scale": np.ones(1, np.float32)}, ValueError, "^v_scale"),
        ({**FP8_CACHES, "k_scale": np.ones(3, np.float32)}, ValueError, r"^k_scale has shape \[3\].*\[2\]"),
        ({**FP8_CACHES, "v_scale": np.ones((1, 2), np.float32)}, ValueError, r"^v_scale has shape \[1, 2\]"),
        ({**FP8_CACHES, "v_scale": np.ones(1, np.float64)}, TypeError, "^v_scale has dtype float64"),
        ({**FP8_CACHES, "k_scale": "1"}, TypeError, "^k_scale"),
        ({**FP8_CACHES, "k_scale": 0.0}, ValueError, "^k_scale"),
        ({**FP8_CACHES, "v_scale": np.nan}, ValueError, "^v_scale"),
    ],
)
def test_bad_input(change, error, message):
    arguments = dict(zip(("key", "value", "key_cache", "value_cache"), arrays(), strict=True))
    arguments |= {"slot_mapping": [0, 1, 2], **change}
    before = arguments["key_cache"].copy()
    with pytest.raises(error, match=message):
        CacheAppend()(**arguments)
    assert_same_bits(arguments["key_cache"], before)


def test_compat_does_not_quantise_unasked():
    heads, plain, fp8 = np.ones((1, 2, 4), "f4"), np.zeros((1, 1, 2, 4), "f4"), np.zeros((2, 1, 1, 2, 4), "u1")
    with pytest.raises(TypeError, match="value_cache has dtype uint8"):
        vllm.reshape_and_cache_flash(heads, heads, plain, fp8[1], [0], "auto", 1.0, 1.0)
    assert not plain.any() and not fp8.any()
