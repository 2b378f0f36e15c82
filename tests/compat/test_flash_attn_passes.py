"""Dropout and ALiBi through FlashAttention's functions, and the passes that ring attention calls, against PyTorch."""

import numpy as np
import pytest
from attention_oracle import attend
from test_flash_attn import check, normal

from cuops.compat import flash_attn as fa
from cuops.compat.flash_attn import flash_attn_interface as interface

torch = pytest.importorskip("torch")

from torch.utils.checkpoint import checkpoint  # noqa: E402


@pytest.fixture
def heads(torch_device):
    """q, k and v, `[2, 70, 2, 32]`."""
    torch.manual_seed(0)
    return [torch.randn(2, 70, 2, 32, dtype=torch.float16, device=torch_device, requires_grad=True) for _ in "qkv"]


def probabilities(q, k, slopes=None):
    """Causal, in float64: `[B, H, S, S]`."""
    position = torch.arange(q.shape[1], device=q.device)
    distance = position[:, None] - position
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) * q.shape[-1] ** -0.5
    scores = scores if slopes is None else scores - slopes[..., None, None] * distance
    return scores.masked_fill(distance < 0, -torch.inf).softmax(-1)


def with_gradients(out, heads):
    return [out.double(), *[each.double() for each in torch.autograd.grad(out.double().sin().sum(), heads)]]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=3e-3)


@pytest.mark.parametrize("packed", [False, True])
def test_probabilities_show_the_mask_that_both_passes_use(heads, packed):
    q, k, v = heads
    slopes = torch.tensor([[0.05, 0.01], [0.02, 0.03]], device=q.device)
    options = {"dropout_p": 0.3, "causal": True, "alibi_slopes": slopes, "return_attn_probs": True}
    if packed:
        offsets = torch.tensor([0, 70, 140], dtype=torch.int32, device=q.device)
        rows = [array.flatten(0, 1) for array in heads]
        out, _, matrix = fa.flash_attn_varlen_func(*rows, offsets, offsets, offsets[1], 70, **options)
    else:
        out, _, matrix = fa.flash_attn_func(*heads, **options)
    exact, own = probabilities(q, k, slopes), matrix[..., :70, :70]
    assert matrix.shape == (2, 2, 128, 128) and matrix.count_nonzero() == own.count_nonzero()
    torch.testing.assert_close(own.abs().double(), exact, atol=1e-6, rtol=2e-3)
    assert 0.28 < (own < 0).sum() / (exact > 0).sum() < 0.32
    wanted = torch.einsum("bhqk,bkhd->bqhd", exact * (own >= 0) / 0.7, v.double())
    assert_close(with_gradients(out.view(q.shape), heads), with_gradients(wanted, heads))


def test_dropout_follows_manual_seed_and_repeats_under_checkpointing(heads):
    def attend(*heads):
        return fa.flash_attn_func(*heads, 0.3, deterministic=True)

    def from_seed(function):
        torch.manual_seed(1)
        return with_gradients(function(*heads), heads)

    first, following = from_seed(attend), attend(*heads)
    assert (following != first[0]).any(dim=-1).all()
    for reentrant in (False, True):
        torch.manual_seed(1)
        checkpoint(attend, *heads, use_reentrant=reentrant).double().sin().sum().backward()
        torch.testing.assert_close([each.grad.double() for each in heads], first[1:], atol=0, rtol=0)
        for each in heads:
            each.grad = None
    compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(from_seed(compiled), first, atol=0, rtol=0)


@pytest.mark.gpu
def test_each_replay_of_a_graph_has_another_mask():
    heads, graph = torch.randn(3, 1, 70, 2, 32, dtype=torch.float16, device="cuda"), torch.cuda.CUDAGraph()
    fa.flash_attn_func(*heads, 0.3)
    with torch.cuda.graph(graph):
        out = fa.flash_attn_func(*heads, 0.3)
    first, second = (graph.replay() or out.clone() for _ in range(2))
    assert (first != second).any(dim=-1).all()


def test_backward_pass_for_each_half_of_the_keys(heads):
    """As on a ring of two, for the later queries: merged results, and gradients written into slices."""
    wanted = with_gradients(
        torch.einsum("bhqk,bkhd->bqhd", probabilities(*heads[:2]), heads[2].double())[:, 35:], heads
    )
    q, k, v = heads[0][:, 35:], *heads[1:]
    blocks = [
        (slice(0, 35), (0.0, 32**-0.5, False, -1, -1, 0.0, None)),
        (slice(35, 70), (0.0, 32**-0.5, True, -1, -1, 0.0, None)),
    ]
    outs, lses, _, _ = zip(
        *[interface._flash_attn_forward(q, k[:, own], v[:, own], *rules, False) for own, rules in blocks], strict=True
    )
    lse = torch.logaddexp(*lses)
    out = sum(each * (own - lse).exp().mT[..., None] for each, own in zip(outs, lses, strict=True)).half()
    d_out, (dq, dk, dv) = out.cos(), torch.zeros(3, 2, 70, 2, 32, dtype=out.dtype, device=out.device)
    for own, rules in blocks:
        part = torch.empty_like(q)
        delta = interface._flash_attn_backward(
            d_out, q, k[:, own], v[:, own], out, lse, part, dk[:, own], dv[:, own], *rules, True
        )
        dq[:, 35:] += part
    assert_close([each.double() for each in (out, dq, dk, dv)], wanted)
    assert_close(delta, (d_out.float() * out).sum(-1).mT)


def test_backward_pass_needs_the_random_state(heads):
    rules = 0.3, 32**-0.5, True, -1, -1, 0.0, None
    out, lse, _, rng_state = interface._wrapped_flash_attn_forward(*heads, *rules, False)
    d_out, dv = out.detach().cos(), torch.empty_like(out)
    arguments = d_out, *heads, out, lse, None, None, dv, *rules, False
    interface._wrapped_flash_attn_backward(*arguments, rng_state)
    assert_close(dv, torch.autograd.grad(out, heads[2], d_out)[0])
    with pytest.raises(ValueError, match="rng_state"):
        interface._wrapped_flash_attn_backward(*arguments)


def test_vanishing_dropout_is_none(heads):
    """diffusers asks for the LSE like this."""
    state = torch.get_rng_state()
    out, _, matrix, rng_state = interface._flash_attn_forward(*heads, 1e-30, None, False, -1, -1, 0.0, None, True)
    assert torch.equal(out, fa.flash_attn_func(*heads)) and torch.equal(torch.get_rng_state(), state)
    assert (matrix.shape, rng_state.shape, rng_state.dtype) == ((0,), (2,), torch.int64)


def test_sequences_that_use_a_part_of_their_keys():
    (q, k, v), offsets, slopes = normal(3, 12, 2, 32), np.int32([0, 5, 12]), np.float32([[0.5, 0.1], [0.2, 0.3]])
    options = {"seqused_k": np.int32([4, 7]), "leftpad_k": np.int32([0, 2]), "alibi_slopes": slopes}
    results = interface._flash_attn_varlen_forward(q, k, v, offsets, offsets, 7, 7, 0.0, None, True, **options)
    parts = attend(q[:5], k[:4], v[:4], slopes=slopes[0]), attend(q[5:], k[7:], v[7:], slopes=slopes[1])
    check(results[:2], [np.concatenate(arrays) for arrays in zip(*parts, strict=True)])


@pytest.mark.filterwarnings("ignore:an earlier cuops call")  # the attention may notice the fault
def test_left_padding_has_to_lie_within_the_used_keys(backend):
    (q, k, v), offsets = normal(3, 12, 2, 32), np.int32([0, 5, 12])

    def run(pads):
        arguments = *map(backend.put, (q, k, v, offsets, offsets)), 7, 7, 0.0, None, True
        options = {"seqused_k": backend.put(np.int32([4, 7])), "leftpad_k": backend.put(np.int64(pads))}
        return backend.run(interface._flash_attn_varlen_forward, *arguments, **options)[:2]

    parts = attend(q[:5], k[:0], v[:0]), attend(q[5:], k[7:], v[7:])
    check([backend.get(each) for each in run([4, 2])], [np.concatenate(each) for each in zip(*parts, strict=True)])
    with pytest.raises(IndexError, match=r"^leftpad_k holds 5 at sequence 0,"):
        run([5, 2])
