"""What FlashAttention takes and the ops do not: odd heads, any strides, arrays for numbers, any first offset."""

import numpy as np
import pytest
from attention_oracle import attend
from backends import assert_same_bits
from test_flash_attn import COS, SIN, check, normal, stacked

from cuops.compat import flash_attn as fa
from cuops.compat.flash_attn import _leniency
from cuops.compat.flash_attn.flash_attn_interface import _flash_attn_varlen_backward, _flash_attn_varlen_forward

FORMS = {
    "heads of 36": lambda qkv: qkv[..., :36],
    "heads of 1": lambda qkv: qkv[..., :1],
    "a stride on the last axis": lambda qkv: qkv[..., ::2],
    "unaligned": lambda qkv: qkv[..., 1:33],
}


@pytest.fixture(params=["numpy", "torch"])
def place(request):
    return np.array if request.param == "numpy" else pytest.importorskip("torch").tensor


@pytest.mark.parametrize("form", FORMS)
def test_odd_rows(place, form):
    qkv = normal(3, 1, 9, 2, 64)
    out, lse, _ = fa.flash_attn_func(*FORMS[form](place(qkv)), causal=True, return_attn_probs=True)
    wanted = stacked([attend(*FORMS[form](qkv)[:, 0])])
    np.testing.assert_allclose(out, wanted[0], atol=2e-3)
    np.testing.assert_allclose(lse.swapaxes(1, 2), wanted[1], atol=2e-4)


@pytest.mark.parametrize("form", FORMS)
def test_gradients_through_odd_rows(form):
    torch = pytest.importorskip("torch")
    qkv = torch.tensor(normal(3, 1, 9, 2, 64), dtype=torch.float64, requires_grad=True)
    heads = FORMS[form](qkv)
    wanted = torch.nn.functional.scaled_dot_product_attention(*heads.transpose(2, 3)).transpose(1, 2)
    gradients = [torch.autograd.grad(out.square().sum(), qkv) for out in (fa.flash_attn_func(*heads), wanted)]
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_odd_rows_in_graphs(form):
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Module):
        def forward(self, qkv):
            return fa.flash_attn_func(*FORMS[form](qkv))

    qkv = torch.tensor(normal(3, 1, 9, 2, 64))
    exported, compiled = (
        torch.export.export(Layer(), (qkv,)),
        torch.compile(Layer(), fullgraph=True, backend="aot_eager"),
    )
    assert torch.equal(exported.module()(qkv), Layer()(qkv))
    assert torch.equal(compiled(qkv), Layer()(qkv))


def test_compiled_calls_train_on_unaligned_views_and_append_to_them(torch_device):
    torch = pytest.importorskip("torch")

    def train(qkv):
        return fa.flash_attn_func(*FORMS["unaligned"](qkv))

    def decode(qkv, caches):
        q, k, v = FORMS["unaligned"](qkv)
        return fa.flash_attn_with_kvcache(q, *FORMS["unaligned"](caches), k, v, cache_seqlens=3)

    results = []
    for is_eager in (False, True):
        options = {"fullgraph": True, "backend": "aot_eager", "disable": is_eager}
        qkv, caches = (torch.tensor(normal(count, 1, 4 * count, 2, 64), device=torch_device) for count in (3, 2))
        decoded = torch.compile(decode, **options)(qkv[:, :, :2], caches)
        out = torch.compile(train, **options)(qkv.requires_grad_())
        results.append((decoded, caches, out, torch.autograd.grad(out.sum(), qkv)))
    torch.testing.assert_close(*results)


def test_padding_hides_no_wrong_head_size():
    q, caches = normal(1, 1, 1, 36), np.zeros((2, 1, 4, 1, 36), np.float16)
    with pytest.raises(ValueError, match=r"^k and q differ"):
        fa.flash_attn_func(q, normal(1, 1, 1, 40), q)
    with pytest.raises(ValueError, match=r"^v and v_cache differ"):
        fa.flash_attn_with_kvcache(q, *caches, q, q[..., :33], cache_seqlens=1)
    with pytest.raises(ValueError, match=r"^rotary_cos has shape"):
        fa.flash_attn_with_kvcache(q, *caches, q, q, *np.ones((2, 4, 20), np.float32), 1)
    assert not caches.any()


def test_slopes_count_as_constants():
    torch = pytest.importorskip("torch")
    qkv, slopes = torch.tensor(normal(3, 1, 9, 2, 32), requires_grad=True), torch.nn.Parameter(torch.ones(2))
    fa.flash_attn_func(*qkv, alibi_slopes=slopes).sum().backward()
    assert qkv.grad.any() and slopes.grad is None


def test_only_odd_arrays_are_copied(monkeypatch):
    copied, padded = [], _leniency._padded
    monkeypatch.setattr(_leniency, "_padded", lambda array: copied.append(array) or padded(array))
    q, k, v = normal(3, 2, 1, 9, 32).transpose(0, 2, 3, 1, 4)
    fa.flash_attn_func(q, k, v)
    fa.flash_attn_func(q, k, odd := v[..., ::-1])
    assert len(copied) == 1 and copied[0] is odd
    fa.flash_attn_with_kvcache(q[:, :1], k.copy(), odd, k[:, :1], v[:, :1], cache_seqlens=2)
    assert len(copied) == 2 and copied[1] is odd


@pytest.mark.parametrize("form", ["heads of 36", "a stride on the last axis"])
def test_append_reaches_a_cache_with_odd_rows(place, form):
    new, caches = normal(3, 1, 2, 1, 64), normal(2, 1, 8, 1, 64)
    tables, plain = (COS[:, :8], SIN[:, :8]), np.pad(FORMS[form](caches), [(0, 0)] * 4 + [(0, 4 * (form[0] == "h"))])
    size, placed = FORMS[form](new).shape[-1], place(caches)
    q, k, v = FORMS[form](place(new))
    out = fa.flash_attn_with_kvcache(q, *FORMS[form](placed), k, v, *map(place, tables), 3, causal=True)

    q, k, v = np.pad(FORMS[form](new), [(0, 0)] * 4 + [(0, plain.shape[-1] - size)])
    wanted = fa.flash_attn_with_kvcache(q, *plain, k, v, *tables, 3, causal=True, softmax_scale=size**-0.5)
    assert_same_bits(np.asarray(out), wanted[..., :size])
    FORMS[form](caches)[...] = plain[..., :size]
    assert_same_bits(np.asarray(placed), caches)


def test_arrays_for_numbers(place):
    heads = place(normal(3, 1, 9, 2, 32))
    plain = {"dropout_p": 0.0, "softmax_scale": 0.25, "causal": True, "softcap": 2.0, "deterministic": True}
    wanted = np.asarray(fa.flash_attn_func(*heads, window_size=(2, 0), **plain))
    for window in (place([2, 0]), (place(2), place(0))):
        given = {name: place(value) for name, value in plain.items()}
        assert_same_bits(np.asarray(fa.flash_attn_func(*heads, window_size=window, **given)), wanted)


def test_number_in_an_array_is_read_in_each_call(place):
    heads, scale = place(normal(3, 1, 9, 2, 32)), place([0.25])
    fa.flash_attn_func(*heads, softmax_scale=scale)
    scale *= 2
    np.testing.assert_array_equal(*[fa.flash_attn_func(*heads, softmax_scale=each) for each in (scale, 0.5)])


@pytest.mark.parametrize("arch", [80, pytest.param(90, marks=pytest.mark.variant)])
@pytest.mark.parametrize("start", [3, 131])
def test_offsets_that_start_above_0(backend, pretend, arch, start):
    """The rows before are padding, and have no effect on the others."""
    pretend(backend, arch)
    arrays, offsets = normal(4, start + 72, 2, 32), np.int32([0, 5, 70])

    def both_passes(arrays, offsets):
        d_out, *heads, offsets = map(backend.put, (*arrays, offsets))
        batch, rules = (offsets, offsets, 65, 65), (0.0, 0.2, True, -1, -1, 0.0, None, False)
        out, lse, *_ = backend.run(_flash_attn_varlen_forward, *heads, *batch, *rules)
        gradients = [backend.put(np.full_like(arrays[0], np.nan)) for _ in heads]
        delta = backend.run(_flash_attn_varlen_backward, d_out, *heads, out, lse, *gradients, *batch, *rules)
        return [*map(backend.get, (out, *gradients)), backend.get(delta).T], backend.get(lse)

    arrays[:, :start] = np.nan
    (results, lse), (wanted, wanted_lse) = both_passes(arrays, offsets + start), both_passes(arrays[:, start:], offsets)
    check((results[0][start:][:5], lse[:, start:][:, :5].copy()), attend(*arrays[1:, start:][:, :5], scale=0.2))
    np.testing.assert_allclose(lse, np.pad(wanted_lse, [(0, 0), (start, 0)], constant_values=np.inf), rtol=1e-6)
    for result, own in zip(results, wanted, strict=True):
        assert not result[:start].any()
        np.testing.assert_allclose(result[start:], own, atol=2e-3, equal_nan=False)


@pytest.mark.parametrize("first", [-1, 10])
def test_first_offset_outside_the_rows(backend, first):
    *heads, offsets = map(backend.put, (*normal(3, 9, 2, 32), np.int32([first, 9])))
    with pytest.raises(IndexError, match=r"cu_seqlens_. holds"):
        backend.run(fa.flash_attn_varlen_func, *heads, offsets, offsets, 9, 9)
