"""FlashAttention's interface and vLLM's form of it, against float64."""

import numpy as np
import pytest
from attention_oracle import Case, assert_close, attend, slopes_for
from backends import NumPy, assert_same_bits

from cuops.compat import flash_attn as fa
from cuops.compat import vllm

RNG = np.random.default_rng(0)
ANGLES = np.arange(80)[:, None] * RNG.random(8)
COS, SIN = np.cos(ANGLES).astype(np.float32), np.sin(ANGLES).astype(np.float32)
PADDED = "chosen", "padded pages"


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float16)


def rotated(heads, positions, interleaved):
    """`[S, H, D]`, as complex numbers."""
    first, second = (np.s_[..., 0:16:2], np.s_[..., 1:16:2]) if interleaved else (np.s_[..., :8], np.s_[..., 8:16])
    result = heads.astype(np.float64)
    turned = (result[first] + 1j * result[second]) * np.exp(1j * ANGLES[positions, None])
    result[first], result[second] = turned.real, turned.imag
    return result


def check(actual, expected, empty_lse=np.inf):
    """Takes an LSE with heads first."""
    (out, lse), (wanted, wanted_lse) = actual, expected
    assert lse.flags.c_contiguous
    wanted_lse = np.where(wanted_lse == -np.inf, empty_lse, wanted_lse)
    assert_close((out, lse.swapaxes(-1, -2)), (wanted, wanted_lse), out.dtype)


def stacked(results):
    return [np.stack(arrays) for arrays in zip(*results, strict=True)]


def test_batches_in_each_packing():
    qkv, options = normal(2, 9, 3, 2, 32), {"softmax_scale": 0.3, "window_size": [3, 1], "softcap": 4.0}
    q, k, v = qkv.transpose(2, 0, 1, 3, 4)
    rules = {"causal": False, "scale": 0.3, "window": (3, 1), "softcap": 4.0}
    expected = stacked(attend(*each, **rules) for each in zip(q, k, v, strict=True))
    for function, arrays in (
        (fa.flash_attn_func, (q, k, v)),
        (fa.flash_attn_kvpacked_func, (q, qkv[:, :, 1:])),
        (fa.flash_attn_qkvpacked_func, (qkv,)),
    ):
        *results, probabilities = function(*arrays, **options, return_attn_probs=True)
        check(results, expected)
        assert probabilities.shape == (0,)
        assert_same_bits(function(*arrays, **options), results[0])


def test_negative_limits_are_none_and_causal_may_be_a_number():
    q, k, v = normal(3, 1, 9, 2, 32)
    results = fa.flash_attn_func(q, k, v, causal=1, window_size=(-2, 5), softcap=-1.0, return_attn_probs=True)
    check(results[:2], stacked([attend(q[0], k[0], v[0], causal=True)]))


def test_packed_sequences_in_each_packing():
    qkv, offsets = normal(9, 3, 2, 32), np.int32([0, 4, 9])
    q, k, v = qkv.swapaxes(0, 1)
    parts = [attend(q[rows], k[rows], v[rows]) for rows in (np.s_[:4], np.s_[4:])]
    expected = [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]
    for function, arguments in (
        (fa.flash_attn_varlen_func, (q, k, v, offsets, offsets, 5, 5)),
        (fa.flash_attn_varlen_kvpacked_func, (q, qkv[:, 1:], offsets, offsets, 5, 5)),
        (fa.flash_attn_varlen_qkvpacked_func, (qkv, offsets, 5)),
    ):
        check(function(*arguments, causal=True, return_attn_probs=True)[:2], expected)


def test_varlen_with_pages_and_rows_without_keys():
    case = Case([(3, 1), (1, 40)], page_size=16)
    arrays = [case.arrays[name] for name in ("query", "key_cache", "value_cache", "cu_seqlens_q")]
    options = {"causal": True, "return_attn_probs": True, "block_table": case.arrays["block_table"]}
    check(fa.flash_attn_varlen_func(*arrays, np.int32([0, 1, 41]), 3, 40, **options)[:2], case.expected)


@pytest.mark.parametrize(
    ("layout", "lengths", "queries", "added", "options"),
    [
        ("rows", [5, 0, 37], 1, 1, {"rotary_interleaved": False}),
        ("rows", 7, 3, 3, {"causal": True}),
        ("rows", [5, 0, 40], 2, 0, {}),
        pytest.param("rows", None, 2, 0, {"causal": True}, marks=pytest.mark.variant),
        ("chosen", [5, 2, 37], 2, 3, {}),
        ("pages", [15, 0, 33], 3, 2, {"window_size": (9, 0)}),
        ("pages", 15, 1, 2, {"plain": True}),
        ("padded pages", [15, 2, 37], 2, 3, {"causal": True, "alibi": True}),
    ],
    ids=str,
)
def test_kvcache(backend, layout, lengths, queries, added, options):
    options = dict(options)
    rotates = added and not options.pop("plain", False)
    slopes = slopes_for(3, 2) if options.pop("alibi", False) else [None] * 3
    q, k, v = normal(3, queries, 2, 32), normal(3, added, 1, 32), normal(3, added, 1, 32)[..., ::-1].copy()
    rows, ends = normal(2, 5, 40, 1, 32), np.broadcast_to(40 if lengths is None else lengths, 3)
    entries, pads = [4, 0, 2] if layout == "chosen" else [0, 1, 2], [1, 2, 20] if layout in PADDED else [0, 0, 0]
    for entry, pad, end in zip(entries, pads, ends, strict=True):
        rows[:, entry, :pad] = rows[:, entry, end:] = np.nan
    order = np.random.default_rng(1).permutation(25)

    def stored(cache):
        return cache.reshape(25, 8, 1, 32)[order] if "pages" in layout else cache

    arrays = {"k": k, "v": v} if added else {}
    arrays |= {"rotary_cos": COS, "rotary_sin": SIN} if rotates else {}
    arrays |= {"cache_seqlens": np.int32(lengths)} if isinstance(lengths, list) else {}
    arrays |= {"cache_batch_idx": np.int32(entries)} if layout == "chosen" else {}
    arrays |= {"cache_leftpad": np.int32(pads)} if layout in PADDED else {}
    arrays |= {"block_table": np.int32(np.argsort(order).reshape(5, 5)[:3])} if "pages" in layout else {}
    arrays |= {} if slopes[0] is None else {"alibi_slopes": slopes}
    given = {"cache_seqlens": lengths, **options, **{name: backend.put(array) for name, array in arrays.items()}}
    query, caches = backend.put(q), [backend.put(stored(cache)) for cache in rows]
    results = backend.run(fa.flash_attn_with_kvcache, query, *caches, **given, return_softmax_lse=True)

    expected, rules = [], {"causal": options.get("causal", False), "window": options.get("window_size")}
    for b, (entry, pad, end) in enumerate(zip(entries, pads, ends, strict=True)):
        own, key = q[b], k[b]
        if rotates:
            interleaved = options.get("rotary_interleaved", True)
            own = rotated(own, end + np.arange(queries) * any(rules.values()), interleaved).astype(np.float16)
            key = rotated(key, end + np.arange(added), interleaved)
        rows[:, entry, end : end + added] = key, v[b]
        expected.append(attend(own, *rows[:, entry, pad : end + added], slopes=slopes[b], **rules))
    check([backend.get(array) for array in results], stacked(expected))
    for cache, wanted in zip(caches, rows, strict=True):
        np.testing.assert_allclose(backend.get(cache), stored(wanted), rtol=1e-3)
    assert_same_bits(backend.get(query), q)


def test_kvcache_with_chosen_rows_of_a_table():
    (q, k), caches, table = normal(2, 2, 1, 1, 32), normal(2, 6, 4, 1, 32), np.int32([[0, 1], [2, 3], [4, 5]])
    chosen, plain = caches.copy(), caches.copy()
    out = fa.flash_attn_with_kvcache(q, *chosen, k, k, None, None, 5, np.int32([2, 0]), block_table=table)
    assert_same_bits(out, fa.flash_attn_with_kvcache(q, *plain, k, k, None, None, 5, block_table=table[[2, 0]]))
    assert_same_bits(chosen, plain)


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("cache_seqlens", [3, 8], "cache_seqlens holds 8 at sequence 1, but a length"),
        ("cache_seqlens", [3, -1], "cache_seqlens holds -1 at sequence 1"),
        ("cache_seqlens", [3, 7], "cache_seqlens holds 7 at sequence 1, but each new position"),
        ("cache_batch_idx", [0, 2], "cache_batch_idx holds 2 at sequence 1"),
        ("cache_leftpad", [0, 4], "cache_leftpad holds 4 at sequence 1"),
    ],
)
@pytest.mark.filterwarnings("ignore:an earlier cuops call")  # the attention may notice the append's fault
def test_kvcache_reports_a_bad_index_and_leaves_that_sequence_alone(backend, name, values, message):
    indices = {"cache_seqlens": [3, 3], "cache_batch_idx": [0, 1], "cache_leftpad": [0, 0], name: values}
    caches = [backend.put(np.zeros((2, 8, 1, 32), np.float16)) for _ in "kv"]
    q, k, cos, sin = map(backend.put, (normal(2, 1, 2, 32), normal(2, 1, 1, 32), COS[:7], SIN[:7]))
    indices = {name: backend.put(np.int32(values)) for name, values in indices.items()}
    with pytest.raises(IndexError, match=message):
        backend.run(fa.flash_attn_with_kvcache, q, *caches, k, k, cos, sin, **indices)
    assert not backend.get(caches[0])[1].any()


Q, CACHE = normal(1, 1, 2, 32), np.zeros((1, 8, 1, 32), np.float16)
K = Q[:, :, :1]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": K, "cache_seqlens": 1}, ValueError, "needs v"),
        ({"k": K, "v": K}, ValueError, "needs cache_seqlens"),
        ({"rotary_cos": COS, "rotary_sin": SIN}, ValueError, "needs k"),
        ({"k": K, "v": K, "cache_seqlens": 8}, ValueError, "cache_seqlens is 8"),
        ({"k": Q, "v": Q, "cache_seqlens": 1}, ValueError, "k has shape"),
        ({"cache_seqlens": [1, 1]}, ValueError, "cache_seqlens has shape"),
        ({"k": K, "v": K, "cache_seqlens": 1, "alibi_slopes": np.ones(2)}, TypeError, "alibi_slopes"),
        ({"window_size": 4}, TypeError, "window_size"),
    ],
)
def test_kvcache_refusals_write_nothing(options, error, message):
    caches = CACHE.copy(), CACHE.copy()
    with pytest.raises(error, match=message):
        fa.flash_attn_with_kvcache(Q, *caches, **options)
    assert not np.any(caches)


def test_packing_of_another_form():
    with pytest.raises(ValueError, match=r"qkv has shape .* \[B, S, 3, H, D\]"):
        fa.flash_attn_qkvpacked_func(normal(1, 2, 4, 2, 32))


def vllm_call(case, backend, **options):
    arrays = case.put(backend)
    if case.page_size:
        keys = arrays["key_cache"], arrays["value_cache"]
        options |= {"block_table": arrays["block_table"], "seqused_k": arrays["seq_lens"]}
    else:
        keys, options = (arrays["key"], arrays["value"]), {**options, "cu_seqlens_k": arrays["cu_seqlens_k"]}
    options = {"causal": True, "return_softmax_lse": True, "s_aux": arrays.get("sinks"), **options}
    return backend.run(vllm.flash_attn_varlen_func, arrays["query"], *keys, 3, arrays["cu_seqlens_q"], 40, **options)


@pytest.mark.parametrize(
    ("version", "empty_lse", "page_size"),
    [(2, np.inf, 16), pytest.param(3, -np.inf, 16, marks=pytest.mark.variant), (3, -np.inf, 0)],
)
def test_vllm_passes_descales_with_every_cache(backend, version, empty_lse, page_size):
    case = Case([(3, 1), (1, 40)], page_size=page_size, padding=2)
    out, scale = backend.put(np.ones((6, 2, 32), np.float16)), backend.put(np.full((2, 1), 7, np.float32))
    options = {"q_descale": scale, "k_descale": scale, "v_descale": scale, "window_size": [-1, -1], "softcap": 0}
    results = vllm_call(case, backend, out=out, fa_version=version, **options)
    assert results[0] is out
    check([backend.get(array) for array in results], case.expected, empty_lse)


def test_vllm_with_an_fp8_cache_sinks_and_a_window():
    case = Case([(3, 9), (1, 40)], (4, 2), page_size=16, fp8=(True, True), sinks=True, settings={"window": 8})
    k_descale, v_descale = (np.broadcast_to(scale, (2, 2)) for scale in case.scales)
    options = {"fa_version": 3, "window_size": [7, 0], "num_splits": 1, "v_descale": v_descale}
    check(vllm_call(case, NumPy(), k_descale=k_descale, **options), case.expected)
    with pytest.raises(NotImplementedError, match="k_descale has a row for each sequence"):
        vllm_call(case, NumPy(), k_descale=k_descale.copy(), **options)
