"""FlashMLA's functions and vLLM's for a latent cache, against float64, and where it is installed against FlashMLA."""

import numpy as np
import pytest
from attention_oracle import assert_close
from backends import BFLOAT16, FP8, NumPy, assert_same_bits
from fp8_oracle import encode
from latent_oracle import Cache, Dense, Sparse

import cuops
from cuops.compat import flash_mla, vllm

on_backends = pytest.mark.parametrize(
    "backend", ["numpy", "emulator", pytest.param("torch", marks=pytest.mark.gpu)], indirect=True
)
SCHEDULE = flash_mla.get_mla_metadata(None, 16, 1)[0]


def check(case, out, lse):
    """`lse` is `[T, H]`. It leaves the sinks out, and is +inf for a row without keys."""
    expected, wanted_lse = case.expected
    if isinstance(case, Sparse):
        rows = [case.attend(case.query[t : t + 1], case.rows_of(t), causal=False)[1] for t in range(case.tokens)]
        wanted_lse = np.concatenate(rows)
    wanted_lse = np.where(wanted_lse == -np.inf, np.inf, wanted_lse)
    assert_close((out.reshape(expected.shape), lse), (expected, wanted_lse), case.dtype)


@pytest.mark.parametrize("causal", [False, True])
@on_backends
def test_dense_decode(backend, emulate_hopper, causal):
    case = Dense([(2, 150), (2, 0), (2, 1)], settings={"causal": causal})
    arrays = case.query.reshape(3, 2, 3, 96), case.cache.array[:, :, None], case.table, np.int32([150, 0, 1])
    out, lse = backend.run(flash_mla.flash_mla_with_kvcache, *map(backend.put, arrays), 64, SCHEDULE, causal=causal)
    assert (out.shape, lse.shape) == ((3, 2, 3, 64), (3, 3, 2))
    check(case, backend.get(out), backend.get(lse).swapaxes(1, 2).reshape(6, 3))


@pytest.mark.parametrize("heads", [pytest.param(3, marks=pytest.mark.variant), 17])
@on_backends
def test_sparse_decode_leaves_the_sink_out_of_the_lse(backend, emulate_hopper, heads):
    case = Sparse(4, (9, 140), kind="v4", heads=heads, sizes=(512, 128), sinks=True)
    case.sink_values[0] = 40  # an LSE with it would not tell the keys' share
    (cache, slots, _), (extra, extra_slots, _) = case.lists
    slots[2:, 5:] = 2**30
    options = {
        "indices": slots.reshape(2, 2, 9),
        "topk_length": np.int32([9, 5]),
        "extra_indices_in_kvcache": extra_slots.reshape(2, 2, 140),
        "attn_sink": case.sink_values,
        "out": np.ones((2, 2, heads, 128), BFLOAT16),
    }
    options = {name: backend.put(array) for name, array in options.items()}
    options["extra_k_cache"] = backend.put(extra.array[:, :, None], gaps=(0, 1, 0, 0))
    arrays = map(backend.put, (case.query.reshape(2, 2, heads, 512), cache.array[:, :, None]))
    function = flash_mla.flash_mla_with_kvcache
    out, lse = backend.run(function, *arrays, None, None, 128, SCHEDULE, is_fp8_kvcache=True, **options)
    assert out is options["out"]
    check(case, backend.get(out), backend.get(lse).swapaxes(1, 2).reshape(4, heads))


@pytest.mark.parametrize("heads", [pytest.param(3, marks=pytest.mark.variant), 17])
@on_backends
def test_sparse_prefill(backend, emulate_hopper, heads):
    case = Sparse(3, (200,), heads=heads, sizes=(128, 128), sinks=True)
    ((cache, slots, _),) = case.lists
    slots[1, ::3] = 2**30  # past the end, which here is no key
    arrays = map(backend.put, (case.query, cache.array.reshape(-1, 1, 128), slots[:, None]))
    results = backend.run(flash_mla.flash_mla_sparse_fwd, *arrays, case.op.scale, 128, backend.put(case.sink_values))
    out, largest, lse = map(backend.get, results)
    check(case, out, lse)
    scores = [case.op.scale * case.query[t].astype(np.float64) @ case.rows_of(t).T for t in range(3)]
    np.testing.assert_allclose(largest, [each.max(1, initial=-np.inf) for each in scores], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("heads", [pytest.param(3, marks=pytest.mark.variant), 17])
@on_backends
def test_q_v(backend, emulate_hopper, heads):
    case = Dense([(1, 150), (3, 2)], heads=heads, sizes=(160, 128))
    (q_v, q), (v, k) = (map(backend.put, np.split(a, [128], -1)) for a in (case.query, case.cache.array[:, :, None]))
    arrays = case.put(backend)
    options = {"seqused_k": arrays["seq_lens"], "block_table": arrays["block_table"], "causal": True, "fa_version": 3}
    call = (vllm.flash_attn_varlen_func, q, k, v, 3, arrays["cu_seqlens_q"], 150)
    out, lse = backend.run(*call, q_v=q_v, softmax_scale=case.op.scale, return_softmax_lse=True, **options)
    assert_close((backend.get(out), backend.get(lse).T), case.expected, "float16")
    _, by_token = backend.run(
        *call, q_v=q_v, softmax_scale=case.op.scale, return_softmax_lse=True, **options | {"fa_version": 4}
    )
    assert_same_bits(backend.get(by_token), backend.get(lse).T)
    default, of_q_alone = (backend.run(*call, q_v=q_v, softmax_scale=scale, **options) for scale in (None, 32**-0.5))
    assert_same_bits(backend.get(default), backend.get(of_q_alone))
    for name, value in {"softcap": 30.0, "window_size": [8, 0], "s_aux": q}.items():
        with pytest.raises(NotImplementedError, match=name):
            backend.run(*call, q_v=q_v, **options, **{name: value})


@pytest.mark.parametrize("name", ["indices", "topk_length", "extra_indices_in_kvcache", "extra_topk_length"])
def test_a_bad_index_has_the_caller_s_name(name):
    query, cache = np.zeros((1, 1, 2, 64), np.float32), np.zeros((2, 4, 1, 64), np.float32)
    lists = {"indices": [[[0]]], "topk_length": [1], "extra_indices_in_kvcache": [[[0]]], "extra_topk_length": [1]}
    lists[name] = np.full_like(lists[name], 8)
    with pytest.raises(IndexError, match=f"^{name} holds 8"):
        flash_mla.flash_mla_with_kvcache(query, cache, None, None, 64, SCHEDULE, extra_k_cache=cache, **lists)


@pytest.mark.parametrize("options", [{}, {"indices": [[[0]]]}])
def test_plain_fp8_is_refused_since_its_scale_is_unknown(options):
    query, cache = np.zeros((1, 1, 2, 64), np.float16), np.zeros((2, 4, 1, 64), FP8)
    with pytest.raises(NotImplementedError, match=r"^k_cache has plain FP8 rows.*k_scale"):
        flash_mla.flash_mla_with_kvcache(query, cache, [[0]], [1], 64, SCHEDULE, is_fp8_kvcache=True, **options)


@pytest.mark.parametrize(("name", "kind"), [("auto", "plain"), ("fp8", "fp8"), ("fp8_ds_mla", "v32")])
@on_backends
def test_concat_and_cache_mla(backend, emulate_hopper, name, kind):
    rows = np.random.default_rng(0).standard_normal((3, 576)).astype(BFLOAT16)
    expected = Cache(kind, 2, 4, 576, BFLOAT16, 0.5 if kind == "fp8" else 1.0)
    cache, scale = expected.put(backend), backend.put(np.float32(0.5))
    arguments = *map(backend.put, np.split(rows, [512], 1)), cache, backend.put(np.int64([-1, 6]))
    backend.run(vllm.concat_and_cache_mla, *arguments, kv_cache_dtype=name, scale=scale, skip_scale=False)
    expected.write(6, rows[1])
    assert_same_bits(backend.get(cache), expected.array)
    with pytest.raises(ValueError, match=r"kv_cache_dtype is .*, but kv_cache has"):
        vllm.concat_and_cache_mla(*arguments, "auto" if name == "fp8" else "fp8", scale)
    with pytest.raises(NotImplementedError, match="kv_cache_dtype"):
        vllm.concat_and_cache_mla(*arguments, "nvfp4_ds_mla", scale)


def test_skip_scale_stores_fp8_unscaled(backend):
    rows, expected = np.random.default_rng(0).standard_normal((1, 64)).astype(np.float16), Cache("fp8", 1, 2, 64, "f2")
    cache, arrays = expected.put(backend), map(backend.put, (rows, rows[:, :0]))
    backend.run(
        vllm.concat_and_cache_mla, *arrays, cache, backend.put([1]), "fp8", backend.put(np.float32([0.5])), True
    )
    expected.write(1, rows[0])
    assert_same_bits(backend.get(cache).view(np.uint8), expected.array.view(np.uint8))


@pytest.mark.parametrize(("rotary", "row_bytes"), [(64, 656), (0, 656), (0, 528)])
def test_fp8_ds_mla_has_vllm_s_bytes(backend, emulate_hopper, rotary, row_bytes):
    """Its scales are at least 1e-4 before they are rounded up, and a missing rotary part is zeros."""
    rng, slots = np.random.default_rng(0), [5, -1, 2]
    kv_c = (rng.standard_normal((3, 512)) * np.repeat([100, 0.03, 1e-3, 0], 128)).astype(BFLOAT16)
    k_pe, expected = rng.standard_normal((3, rotary)).astype(BFLOAT16), np.full((2, 4, row_bytes), 0xFF, np.uint8)
    cache = backend.put(expected)
    arrays = backend.put(kv_c), backend.put(k_pe), cache, backend.put(slots)
    backend.run(vllm.concat_and_cache_mla, *arrays, "fp8_ds_mla", backend.put(np.float32([1])), skip_scale=False)
    for token in (0, 2):
        blocks = kv_c[token].astype(np.float64).reshape(4, 128)
        scales = 2 ** np.ceil(np.log2(np.maximum(abs(blocks).max(1) / 448, 1e-4)))
        parts = encode(blocks / scales[:, None]), scales.astype("<f4"), k_pe[token]
        expected[divmod(slots[token], 4)] = list(b"".join(part.tobytes() for part in parts).ljust(row_bytes, b"\0"))
    assert_same_bits(backend.get(cache), expected)


def test_refusals():
    backend = NumPy()
    q, cache = backend.put(np.zeros((1, 1, 2, 64), BFLOAT16)), backend.put(np.zeros((1, 4, 1, 64), BFLOAT16))
    indices, pages = backend.put(np.zeros((1, 1, 1), np.int32)), ([[0]], [1])
    for arguments, options, error, message in [
        ((q, cache, None, None), {"indices": indices, "causal": True}, ValueError, "causal"),
        ((q, cache, None, None), {"indices": indices, "extra_k_cache": cache}, ValueError, "extra_indices_in_kvcache"),
        ((q, cache, *pages), {"topk_length": [1]}, ValueError, "need indices"),
        ((q, cache, None, None), {}, TypeError, "block_table"),
        ((q, cache[0], *pages), {}, ValueError, "k_cache has shape"),
        ((np.zeros(q.shape, FP8), cache, *pages), {}, NotImplementedError, "q is float8"),
    ]:
        with pytest.raises(error, match=message):
            flash_mla.flash_mla_with_kvcache(*arguments, 64, SCHEDULE, **options)


@pytest.mark.parametrize("row", ["dense", "prefill", 656, 584])
@pytest.mark.gpu
def test_flash_mla_reads_our_caches_and_gives_our_results(row):
    torch = pytest.importorskip("torch")
    theirs = pytest.importorskip("vllm.third_party.flashmla.flash_mla_interface")
    size, on, ints = 576 if row in ("dense", 656) else 512, {"device": "cuda"}, {"device": "cuda", "dtype": torch.int32}
    q, rows = (torch.randn(*shape, size, **on).bfloat16() for shape in ((3, 2, 64), (512,)))
    cache = rows.new_empty(8, 64, 1, size) if isinstance(row, str) else rows.new_empty(8, 64, 1, row, dtype=torch.uint8)
    cuops.LatentAppend()(rows, cache[:, :, 0], torch.arange(512, **on))
    indices, sinks = torch.randint(-1, 512, (3, 2, 128), **ints), torch.randn(64, **on)
    indices[1] = -1

    def run(module):
        if row == "prefill":
            return module.flash_mla_sparse_fwd(q.flatten(0, 1), rows[:, None], indices.view(6, 1, -1), 0.05, 512, sinks)
        options = {"is_fp8_kvcache": True, "indices": indices, "attn_sink": sinks}
        if row == 584:
            options |= {"extra_k_cache": cache, "extra_indices_in_kvcache": indices.flip(2)}
            options |= {"topk_length": torch.tensor([128, 9, 70], **ints)}
        pages = torch.randperm(8, generator=torch.Generator().manual_seed(0)).to(**ints).repeat(3, 1)
        arguments = q, cache, pages, torch.tensor([500, 2, 65], **ints), 512, module.get_mla_metadata()[0]
        return module.flash_mla_with_kvcache(*arguments, **({"causal": True} if row == "dense" else options))

    for ours, expected in zip(run(flash_mla), run(theirs), strict=True):
        torch.testing.assert_close(ours, expected, rtol=2e-2, atol=1e-2)
