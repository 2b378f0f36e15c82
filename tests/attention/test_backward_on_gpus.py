"""What only a real GPU shows of attention's backward pass: real sizes, blocks that race, and compute-sanitizer."""

import numpy as np
import pytest
import samples
from backends import CuPy
from sanitizer import VERDICTS, assert_is_clean, needs_sanitizer, tight_backend
from test_backward import ALL, VARIANTS

import cuops
from cuops._runtime.device import get_device

pytestmark = pytest.mark.gpu
each_kernel = pytest.mark.parametrize("portable", [False, True])


def arrays_of(op, tokens, heads, size, *indices):
    """The arguments of `backward`."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    d_out, *inputs = (torch.randn(tokens, count, size, device="cuda").half() for count in (heads[0], *heads, heads[1]))
    return d_out, *inputs, *op(*inputs, *indices, return_lse=True), *indices


@each_kernel
@pytest.mark.parametrize("deterministic", [True, False])
@pytest.mark.parametrize(("size", "window"), [(64, None), (128, None), (256, None), (128, 300)])
def test_long_sequence_against_pytorch(portable, deterministic, size, window):
    torch = pytest.importorskip("torch")
    op = cuops.Attention(causal=True, window=window, portable=portable, deterministic=deterministic)
    seen = torch.ones(3001, 3001, dtype=torch.bool, device="cuda").tril().triu(1 - (window or 3001))
    d_out, *inputs = (arrays := arrays_of(op, 3001, (8, 2), size))[:4]

    def by_autograd(dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        views = [leaf.transpose(0, 1)[None] for leaf in leaves]
        out = torch.nn.functional.scaled_dot_product_attention(
            *views, **{"attn_mask": seen} if window else {"is_causal": True}, enable_gqa=True
        )
        return torch.autograd.grad(out[0].transpose(0, 1), leaves, d_out.to(dtype))

    for ours, pytorchs, exact in zip(
        op.backward(*arrays), *map(by_autograd, (torch.float16, torch.float64)), strict=True
    ):
        norm = exact.norm(dim=-1)
        errors = [((each - exact).norm(dim=-1) / (norm + norm.mean())).max() for each in (ours, pytorchs)]
        assert errors[0] <= 2 * errors[1]


@each_kernel
@pytest.mark.parametrize("multiprocessors", [8, 1000], ids=["few blocks", "more blocks than are resident"])
def test_same_bits_beside_a_busy_stream(portable, multiprocessors, pretend):
    torch = pytest.importorskip("torch")
    op = cuops.Attention(causal=True, window=700, portable=portable)
    arrays = arrays_of(op, 5000, (4, 1), 128, torch.tensor([0, 1777, 5000], device="cuda"))
    expected, matrix, other = op.backward(*arrays), torch.randn(2048, 2048, device="cuda"), torch.cuda.Stream()
    pretend(CuPy(), min(get_device(0).gpu.arch, 90), multiprocessors)
    for _ in range(100):
        with torch.cuda.stream(other):
            matrix @ matrix
        assert all(map(torch.equal, op.backward(*arrays), expected))


@each_kernel
def test_d_out_from_the_kernel_just_before(portable):
    torch = pytest.importorskip("torch")
    op = cuops.Attention(causal=True, portable=portable)
    d_out, *arrays = arrays_of(op, 4096, (8, 2), 64)
    expected, late = op.backward(d_out, *arrays), torch.empty_like(d_out)
    torch.cuda._sleep(10**7)  # so that the calls queue up
    results = [op.backward(late.fill_(torch.nan).copy_(d_out), *arrays) for _ in range(20)]
    assert all(all(map(torch.equal, result, expected)) for result in results)


def exercise():
    """Each kind of shape of both kernels, on arrays of their exact sizes."""
    backend = tight_backend(np.ascontiguousarray)
    own = get_device(0).gpu
    for name in (*VARIANTS, "Hopper, sliding", "Hopper, heads of 192"):
        arch, case = ALL[name]
        get_device(0).gpu = samples.gpu(arch, 4) if arch <= own.arch == 90 else own
        case.check(backend)
    print("all ran")


@needs_sanitizer
@pytest.mark.parametrize("tool", VERDICTS)
def test_sanitizer_is_clean(tool):
    assert_is_clean(tool, "test_backward_on_gpus", "exercise()")
