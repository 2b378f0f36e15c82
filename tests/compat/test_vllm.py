"""The calls that vLLM makes of its fused kernels, against float64 and loops."""

import fp8_oracle as fp8
import numpy as np
import pytest
from backends import BFLOAT16, FP8, assert_same_bits
from compat_calls import calls

from cuops.compat import deep_gemm, vllm


def normal(*shape, dtype=BFLOAT16, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32).astype(dtype)


@pytest.mark.parametrize(("is_neox", "rotary_dim", "size"), [(True, 128, 128), (False, 32, 128), (True, 72, 90)])
def test_fused_qk_norm_rope(backend, is_neox, rotary_dim, size):
    before, positions = normal(4, 24, size), np.array([0, 9, 3, 15])
    weights, table = (1 + normal(2, size) / 8).astype(BFLOAT16), fp8.rotary_table(16, rotary_dim, BFLOAT16)
    qkv = backend.put(before.reshape(4, -1))
    arguments = (qkv, 16, 4, 4, size, 0.25, *map(backend.put, (*weights, table)))
    assert backend.run(vllm.fused_qk_norm_rope, *arguments, is_neox, backend.put(positions), 2) is None

    x = before[:, :20].astype(float)
    x *= weights.astype(float).repeat([16, 4], axis=0) / np.sqrt((x**2).mean(-1, keepdims=True) + 0.25)
    real, imaginary = np.split(np.arange(rotary_dim), 2) if is_neox else np.arange(rotary_dim).reshape(-1, 2).T
    cos, sin = np.split(table.astype(float)[positions, None], 2, axis=-1)
    turned = (x[..., real] + 1j * x[..., imaginary]) * (cos + 1j * sin)
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    after = backend.get(qkv).reshape(before.shape)
    np.testing.assert_allclose(after[:, :20].astype(float), x, rtol=2**-8, atol=1e-5)  # one rounding
    assert_same_bits(after[:, 20:], before[:, 20:])


def test_fused_qk_norm_rope_rounds_once_where_terms_cancel(backend):
    """Rounded after the norm as well, the first element would be -0.0820."""
    qkv, weight, table = (backend.put(np.array(x, BFLOAT16)) for x in ([[9, 10] * 3], [1, 1], [[0.75, 0.75]]))
    backend.run(vllm.fused_qk_norm_rope, qkv, 1, 1, 1, 2, 1e-6, weight, weight, table, False, backend.put([0]))
    expected = np.array([9 - 10, 9 + 10]) * 0.75 / np.sqrt(90.5)
    assert_same_bits(backend.get(qkv), np.array([[*expected, *expected, 9, 10]], BFLOAT16))


def test_rms_norm_with_a_weight_for_each_layer(backend):
    x, weights = normal(3, 2, 2, 64), normal(3, 64)
    out = backend.put(np.zeros_like(x))
    backend.run(vllm.rms_norm, out, backend.put(x), backend.put(weights), 0.25)
    x = x.astype(float)
    expected = x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.25) * weights.astype(float)[:, None, None]
    np.testing.assert_allclose(backend.get(out).astype(float), expected, rtol=2**-8)


def test_rms_norm_of_a_transposed_tensor():
    torch = pytest.importorskip("torch")
    x, out = torch.from_numpy(normal(8, 3, dtype="f4")).T, torch.empty(3, 8)
    vllm.rms_norm(out, x, None, 0.25)
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, [8], eps=0.25))


def merged(values, lses):
    masses = np.where(np.isinf(lses), 0, np.exp(lses.astype(float)))
    weighted = masses.transpose(0, 2, 1)[..., None] * values.astype(float)
    return weighted.sum(0) / masses.sum(0).T[..., None], np.log(masses.sum(0))


@pytest.mark.parametrize("with_context", [0, 3, 5])
def test_tokens_without_context_get_the_suffix_as_it_is(backend, with_context):
    values, lses = normal(2, 5, 4, 48), normal(2, 4, 5, dtype=np.float32)
    lses[0, 1, 0] = lses[1, 2, 1] = lses[1, 0, 4] = np.inf
    value, lse = merged(values, lses)
    values[0, with_context:], lses[0, :, with_context:] = np.nan, np.nan
    prefix, suffix = ([backend.put(values[i], gaps=(0, 0, 16)), backend.put(lses[i], order=(1, 0))] for i in (0, 1))
    output_lse = backend.put(np.zeros_like(lses[0]))
    backend.run(vllm.merge_attn_states, prefix[0], *prefix, *suffix, output_lse, with_context)

    actual, actual_lse = backend.get(prefix[0]), backend.get(output_lse)
    np.testing.assert_allclose(actual[:with_context].astype(float), value[:with_context], rtol=2**-8, atol=1e-5)
    np.testing.assert_allclose(actual_lse[:, :with_context], lse[:, :with_context], rtol=1e-6, atol=2e-6)
    assert_same_bits(actual[with_context:], values[1, with_context:])
    assert_same_bits(actual_lse[:, with_context:], lses[1, :, with_context:])


def test_merge_into_fp8(backend):
    values, lses = normal(2, 5, 4, 48), normal(2, 4, 5, dtype=np.float32)
    expected = np.concatenate([merged(values, lses)[0][:3], values[1, 3:].astype(float)]) / np.float32(0.005)
    output, sides = backend.put(np.zeros((5, 4, 48), FP8)), [backend.put(a[i]) for i in (0, 1) for a in (values, lses)]

    with pytest.raises(IndexError, match=r"output_scale holds 0\.0"):
        backend.run(vllm.merge_attn_states, output, *sides, None, 3, backend.put(np.float32([0])))
    assert not fp8.as_codes(backend.get(output)).any()
    backend.run(vllm.merge_attn_states, output, *sides, None, 3, backend.put(np.float32([0.005]))[0, ...])
    actual = fp8.VALUES[fp8.as_codes(backend.get(output))]
    assert (abs(expected) > 448).any()
    np.testing.assert_allclose(actual, expected.clip(-448, 448), rtol=2**-4, atol=2**-10)


def test_cache_with_a_scale_for_each_head():
    """As vLLM's backends pass it: keys and values side by side in head-major pages, from padded inputs."""
    kv_cache, (key, value) = np.zeros((3, 2, 4, 32), np.uint8), normal(2, 4, 2, 16)
    caches, scales = np.split(kv_cache.transpose(0, 2, 1, 3), 2, axis=-1), np.float32([[0.01, 2], [0.5, 0.03]])
    expected = [
        fp8.appended(*side, [9, -1, 2], s[:, None]) for *side, s in zip(caches, (key, value), scales, strict=True)
    ]
    vllm.reshape_and_cache_flash(key, value, *caches, np.array([9, -1, 2]), "fp8", *scales)
    assert_same_bits(np.stack(caches), np.stack(expected))


def strides_of(array):
    if hasattr(array, "stride"):
        return array.stride()
    return tuple(stride // getattr(array, "itemsize", 1) for stride in array.strides)


@pytest.mark.parametrize(("form", "head_size"), [("float32", 512), ("int32", 1024), ("not quantised", 512)])
def test_fused_inv_rope_fp8_quant(backend, form, head_size):
    width, table = 3 * head_size, fp8.rotary_table(16, 64)
    options = {"nope_dim": head_size - 64, "tma_aligned_scales": form == "int32", "quantize": form != "not quantised"}
    for tokens in (7, 1, 0, 4):
        o, positions = normal(tokens, 6, head_size) * BFLOAT16.type(2.0) ** np.arange(6)[:, None], np.arange(tokens) + 5
        o = o.astype(BFLOAT16)
        arguments = [backend.put(array) for array in (o, positions, table)]
        values, scales = backend.run(
            vllm.fused_inv_rope_fp8_quant, *arguments, n_groups=2, heads_per_group=3, **options
        )
        expected = fp8.unrotate(o, positions, table).reshape(tokens, 2, width)
        if form == "not quantised":
            assert_same_bits(backend.get(values), expected.astype(BFLOAT16))
            assert_same_bits(backend.get(scales), np.float32([]))
        else:
            codes, factors = fp8.quantize(expected)
            assert_same_bits(fp8.as_codes(backend.get(values)), codes)
            assert_same_bits(backend.get(scales), fp8.in_format(factors, form))
        if tokens == 7:
            assert strides_of(values) == (width, 7 * width, 1)
            assert form == "not quantised" or strides_of(scales) == (1, 8 * scales.shape[2], 8)


@pytest.mark.parametrize("packed", [False, True])
def test_output_projection_as_vllm_makes_it(packed):
    o, positions, table = normal(5, 4, 512), np.arange(5), fp8.rotary_table(5, 64)
    codes, scales = fp8.quantize(normal(2, 8, 1024), 128)
    a, z = (
        vllm.fused_inv_rope_fp8_quant(o, positions, table, 2, 2, tma_aligned_scales=packed),
        np.empty((5, 2, 8), "f4"),
    )
    deep_gemm.fp8_einsum("bhr,hdr->bhd", a, (codes, scales), z, None, [1, 128, 128], None, use_128x4_sfd_layout=False)
    x = fp8.dequantize(*fp8.quantize(fp8.unrotate(o, positions, table).reshape(5, 2, 1024)))
    np.testing.assert_allclose(z, np.einsum("bhr,hdr->bhd", x, fp8.dequantize(codes, scales, 128)), atol=1e-3)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("vllm.fused_qk_norm_rope", {1: 5}, ValueError, r"^qkv has shape \[5, 1024\].*9\*128"),
        ("vllm.fused_qk_norm_rope", {5: -1.0}, ValueError, "^eps is -1.0"),
        ("vllm.fused_qk_norm_rope", {7: normal(64)}, ValueError, r"^k_weight has shape \[64\]"),
        ("vllm.fused_qk_norm_rope", {10: [0] * 4}, ValueError, r"^position_ids has shape \[4\]"),
        ("vllm.fused_qk_norm_rope", {10: [0, 1, 2, 3, 64]}, IndexError, "^position_ids holds 64"),
        ("vllm.rms_norm", {2: normal(4, 128)}, ValueError, r"^input has shape \[5, 2, 128\], but needs \[4, "),
        ("vllm.rms_norm", {2: normal(5, 64)}, ValueError, r"^weight has shape \[64\]"),
        ("vllm.merge_attn_states", {6: 6}, ValueError, "^prefill_tokens_with_context is 6"),
        ("vllm.merge_attn_states", {7: None}, TypeError, "^out.* has dtype float8_e4m3fn, but needs bfloat16"),
        ("vllm.merge_attn_states", {0: normal(5, 2, 128)}, TypeError, "^output_scale is given, .* but is bfloat16"),
        ("vllm.merge_attn_states", {7: np.ones(2, "f4")}, ValueError, r"^output_scale has shape \[2\]"),
        ("vllm.fused_inv_rope_fp8_quant", {4: 3}, ValueError, r"^o has shape .* needs \[T, 6, 512\]"),
        ("vllm.fused_inv_rope_fp8_quant", {5: 480, 6: 32}, ValueError, r"^cos_sin_cache has shape \[64, 64\]"),
        ("vllm.fused_inv_rope_fp8_quant", {7: 32}, NotImplementedError, "^quant_group_size is 32"),
        ("vllm.fused_inv_rope_fp8_quant packed", {0: normal(5, 4, 256), 5: 192}, ValueError, "^nope_dim .* of 512"),
        ("flashinfer.merge_state_in_place", {4: np.ones(4, bool)}, ValueError, r"^mask has shape \[4\]"),
        ("flashinfer.merge_state_in_place", {4: np.ones(5)}, TypeError, "^mask has dtype float64"),
        ("flashinfer.merge_states", {1: np.ones((3, 5, 2), "f4")}, ValueError, r"^lses has shape \[3, 5, 2\]"),
        ("deep_gemm.fp8_einsum", {3: (normal(5), normal(5))}, NotImplementedError, "^d is a pair"),
        ("deep_gemm.fp8_einsum", {4: None, 5: (1, 128, 128), 6: object()}, NotImplementedError, "^epilogue is given"),
        ("deep_gemm.fp8_einsum", {4: None, 5: (1, 128, 128), 6: None, 7: True}, NotImplementedError, "^use_128x4"),
    ],
)
def test_bad_arguments(name, change, error, message):
    call = calls()[name]
    before = call.map(np.ndarray.tobytes)
    with pytest.raises(error, match=message):
        call.function(*(dict(enumerate(call.arguments)) | change).values())
    assert call.map(np.ndarray.tobytes) == before
