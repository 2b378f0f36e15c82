"""Each op that declares a gradient, under autograd. The oracle is its formula in PyTorch, in float64."""

import gc
import math
import weakref

import pytest

import cuops
from cuops.compat import flash_attn, flashinfer, paddle

torch = pytest.importorskip("torch")
from torch.nn import functional  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

T = 21
NORM, GELU = cuops.RmsNorm(eps=0.25, weight_offset=1), cuops.GatedActivation("gelu_tanh", limit=1.5)
MERGE, CAUSAL = cuops.MergeStates(lse_layout="HT", lse_base="e"), cuops.Attention(causal=True)


def norm(x, weight):
    return functional.rms_norm(x, x.shape[-1:], None if weight is None else 1 + weight, 0.25)


def gelu(gate, up):
    return functional.gelu(gate.clamp(max=1.5), approximate="tanh") * up.clamp(-1.5, 1.5)


def merge(values, lses):
    return (lses.softmax(0).mT[..., None] * values).sum(0), lses.logsumexp(0)


def attention(query, key, value, sinks=None, first=0):
    """Causal, of `[T, H, D]`, in two texts of which the first has so many tokens."""
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    place = torch.arange(len(query), device=query.device)
    seen = (place[:, None] >= place) & ((place[:, None] < first) | (place >= first))
    scores = (torch.einsum("qhd,khd->qhk", query, key) / math.sqrt(query.shape[2])).where(seen[:, None], -math.inf)
    lse = scores.logsumexp(-1) if sinks is None else scores.logsumexp(-1).logaddexp(sinks)
    return torch.einsum("qhk,khd->qhd", (scores - lse[..., None]).exp(), value), lse


def offsets(like):
    return torch.tensor([0, 8, T], dtype=torch.int32, device=like.device)


def two_texts(like):
    return torch.where(torch.arange(T, device=like.device) < 8, 8, T).view(1, 1, T, 1)


def flash_packed(qkv):
    out, lse, _ = flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets(qkv), T, causal=True, return_attn_probs=True)
    return out, lse.T


def flash_of_pairs(query, pairs):
    return flash_attn.flash_attn_kvpacked_func(query[None], pairs[None], causal=True, deterministic=True)[0]


def flashinfer_merge(values, lses):
    value, lse = flashinfer.merge_states(values.transpose(0, 1), lses.permute(2, 0, 1) / math.log(2))
    return value, lse.T * math.log(2)


def in_two_parts(query, key, value):
    """The first queries see none of the later keys, so that side is empty for them."""
    early = cuops.Attention(causal=False, window=(-1, T - 8))(query, key[:8], value[:8], return_lse=True)
    late = CAUSAL(query, key[8:], value[8:], return_lse=True)
    return cuops.MergeStates(lse_layout="TH", lse_base="e")(*early, *late)


ROWS, HEADS, KEYS, STACK = (2, T, 64), (T, 4, 64), (T, 2, 64), [(3, T, 4, 64), [3, 4, T]]
# The call, its formula, and the shapes of the inputs. That of an LSE, which stays in float32, is a list.
CASES = {
    "norm": (NORM, norm, [ROWS, (64,)]),
    "norm without weight": (lambda x: NORM(x, None), lambda x: norm(x, None), [ROWS]),
    "norm with residual": (
        lambda x, weight, residual: NORM(x, weight, residual=residual, inplace=False),
        lambda x, weight, residual: (norm(x + residual, weight), x + residual),
        [ROWS, (64,), ROWS],
    ),
    "activation": (GELU, gelu, [ROWS, ROWS]),
    "activation of halves": (GELU, lambda both: gelu(*both.chunk(2, -1)), [ROWS]),
    "activation of one tensor twice": (lambda x: GELU(x, x), lambda x: gelu(x, x), [ROWS]),
    "merge": (
        MERGE,
        lambda *sides: merge(torch.stack(sides[::2]), torch.stack(sides[1::2])),
        2 * [HEADS, [4, T]],
    ),
    "merge of a stack": (MERGE.many, merge, STACK),
    "flashinfer's merge": (flashinfer_merge, merge, STACK),
    "attention": (CAUSAL, lambda *heads: attention(*heads)[0], [HEADS, KEYS, KEYS]),
    "attention with sinks": (
        lambda q, k, v, sinks: CAUSAL(q, k, v, [0, 8, T], sinks=sinks, return_lse=True),
        lambda *arrays: attention(*arrays, first=8),
        [HEADS, KEYS, KEYS, (4,)],
    ),
    "attention in two parts": (in_two_parts, attention, [HEADS, KEYS, KEYS]),
    "masked attention": (
        lambda q, k, v, s: cuops.MaskedAttention(causal=True)(q, k, v, two_texts(q), sinks=s, return_lse=True),
        lambda *arrays: attention(*arrays, first=8),
        [HEADS, KEYS, KEYS, (4,)],
    ),
    "flash_attn, packed": (flash_packed, lambda qkv: attention(*qkv.unbind(1), first=8), [(T, 3, 2, 64)]),
    "flash_attn, batched": (flash_of_pairs, lambda q, kv: attention(q, *kv.unbind(1))[0], [HEADS, (T, 2, 2, 64)]),
    "flashmask_attention": (
        lambda *heads: paddle.flashmask_attention(*[each[None] for each in heads], two_texts(heads[0]), causal=True)[0],
        lambda *heads: attention(*heads, first=8)[0],
        [HEADS, KEYS, KEYS],
    ),
}
MAIN = ["norm with residual", "activation", "merge", "attention with sinks"]
every_case = pytest.mark.parametrize("name", CASES)
main_cases = pytest.mark.parametrize("name", MAIN)


def inputs_of(name, device="cpu"):
    generator, dtype = torch.Generator().manual_seed(0), torch.float32 if device == "cpu" else torch.float16
    return [
        torch.randn(shape, generator=generator).to(device, dtype if type(shape) is tuple else None).requires_grad_()
        for shape in CASES[name][2]
    ]


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)


def of_all(results):
    """Each element counts with a weight of its own."""
    weights = [torch.arange(each.numel(), device=each.device).view(each.shape).cos() for each in results]
    return sum((each * weight).sum() for each, weight in zip(results, weights, strict=True))


def assert_gradients(name, call, inputs, loss=of_all):
    exact = [each.detach().double().requires_grad_(each.requires_grad) for each in inputs]
    loss(as_tuple(call(*inputs))).backward()
    loss(as_tuple(CASES[name][1](*exact))).backward()
    tolerance = 1e-5 if inputs[0].is_cpu else 3e-3
    for actual, expected in zip(inputs, exact, strict=True):
        assert (actual.grad is not None) == actual.requires_grad
        if actual.requires_grad:
            wanted = torch.zeros_like(expected) if expected.grad is None else expected.grad
            assert (actual.grad - wanted).norm() <= tolerance * (wanted.norm() + 0.1)


@every_case
def test_eager(name, model_device):
    for _ in range(2):  # the second call is of a known kind
        assert_gradients(name, CASES[name][0], inputs_of(name, model_device))


@main_cases
@pytest.mark.parametrize(
    "loss",
    [
        lambda results: results[0].sum(),
        lambda results: results[-1].sum(0).square().sum(),
        lambda results: of_all([torch.cat([results[0].new_zeros(1), results[0].flatten()])]),
    ],
    ids=["one element", "last result alone", "misaligned"],
)
def test_incoming_gradients(name, loss, model_device):
    assert_gradients(name, CASES[name][0], inputs_of(name, model_device), loss)


@main_cases
def test_each_input_alone(name, model_device):
    for place in range(len(CASES[name][2])):
        inputs = [each.requires_grad_(i == place) for i, each in enumerate(inputs_of(name, model_device))]
        assert_gradients(name, CASES[name][0], inputs)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.variant] * (n not in MAIN)) for n in CASES])
@pytest.mark.parametrize("backend_name", ["aot_eager", pytest.param("inductor", marks=pytest.mark.variant)])
def test_compiled(name, backend_name, model_device):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs: CASES[name][0](*inputs), fullgraph=True, dynamic=True, backend=backend_name
    )
    assert_gradients(name, compiled, inputs_of(name, model_device))


@main_cases
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_under_autocast(name, reentrant, model_device):
    def call(*inputs):
        with torch.autocast(model_device, torch.bfloat16):
            results = as_tuple(checkpoint(CASES[name][0], *inputs, use_reentrant=reentrant))
        assert results[0].dtype == inputs[0].dtype
        return results

    assert_gradients(name, call, inputs_of(name, model_device))


@main_cases
def test_second_derivative_is_refused(name):
    """Although the incoming gradient is a constant, and so hides that the result depends on the inputs."""
    inputs = inputs_of(name)
    first = torch.autograd.grad(as_tuple(CASES[name][0](*inputs))[0].sum(), inputs, create_graph=True)
    plain = torch.autograd.grad(as_tuple(CASES[name][0](*inputs))[0].sum(), inputs)
    torch.testing.assert_close(first, plain, rtol=0, atol=0)
    with pytest.raises(NotImplementedError, match="a second derivative is asked of"):
        (first[0] * inputs[0]).sum().backward()


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("norm with residual", lambda x, w, r: NORM(x, w, residual=r), "^x .* writes to residual .*inplace=False"),
        ("norm", lambda x, w: NORM(x.detach(), w, out=x.detach()), "^weight .* writes to out"),
        ("activation", lambda gate, up: GELU(gate, up, out=gate), "^gate .* writes to out"),
        ("merge", lambda *sides: MERGE(*sides, out=sides[:2]), "^value_a .* writes to out"),
        ("attention", lambda q, k, v: CAUSAL(q, k, v, out=torch.empty_like(q)), "^query .* writes to out"),
    ],
)
def test_call_that_writes_is_refused(name, call, message):
    inputs = inputs_of(name)
    with pytest.raises(ValueError, match=message):
        call(*inputs)
    torch.testing.assert_close(inputs, inputs_of(name), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "saved"),
    [("norm", [0, 1]), ("norm with residual", [1, 4]), ("activation", [0, 1]), ("merge", [0, 1, 2, 3])],
)
def test_no_more_is_saved_than_the_backward_pass_reads(name, saved):
    """`saved` counts through the inputs and then the results."""
    inputs, packed = inputs_of(name), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: packed.append(tensor.data_ptr()), lambda _: None):
        arrays = [*inputs, *as_tuple(CASES[name][0](*inputs))]
    assert packed == [arrays[place].data_ptr() for place in saved]


def test_result_is_freed_without_the_garbage_collector():
    gc.disable()
    try:
        result = weakref.ref(CAUSAL(*inputs_of("attention")))
        assert result() is None
    finally:
        gc.enable()
