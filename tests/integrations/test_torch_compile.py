"""Every op inside torch.compile. The oracle is the eager call, which the other tests check."""

from types import SimpleNamespace

import numpy as np
import pytest
import samples
from backends import Torch, TorchCpu

import cuops
from cuops._core import OPS, Op
from cuops.compat import deep_gemm, fastdeploy, flashinfer, vllm

torch = pytest.importorskip("torch")
from torch._dynamo.utils import counters  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@pytest.fixture
def one_graph():
    """Makes it an error to compile a function a second time."""
    with torch._dynamo.config.patch(error_on_recompile=True):
        yield


def tensors_of(sample, device="cpu"):
    """The sample on contiguous tensors that are no views, and the function that reads one back."""
    backend = TorchCpu() if device == "cpu" else Torch()
    return sample.map(lambda array: backend.put(array).clone()), backend.get


def as_function(sample, *, construct=False):
    """The sample's call as a function of its `attributes`."""
    op, example, names = sample.op, sample.example, tuple(sample.arguments)

    def named(arguments):  # PyTorch 2.11 cannot trace vars()
        return {name: getattr(arguments, name) for name in names}

    if construct and isinstance(op, Op):
        return eval(f"lambda arguments: run({op!r}, named(arguments))", {**OPS, "run": example.run, "named": named})
    return lambda arguments: example.run(example.build(named(arguments)) if construct else op, named(arguments))


def attributes(sample):
    return SimpleNamespace(**sample.arguments)


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", samples.one_for_each_op())
def test_one_graph_serves_every_token_count(one_graph, name, device):
    first, _ = tensors_of(samples.make(name, 150), device)
    compiled = torch.compile(as_function(first), fullgraph=True, dynamic=True)
    # No count equals another size in the first call, since PyTorch would take the two to be always equal.
    for tokens in (150, 203, 300):
        sample = samples.make(name, tokens)
        sample = sample.replace(**{held: first.origin.arrays[held] for held in sample.held})
        placed, get = tensors_of(sample, device)
        placed.check(compiled(attributes(placed)), get)


@pytest.mark.parametrize("name", samples.one_for_each_op())
def test_op_is_constructed_inside_the_graph(name):
    placed, get = tensors_of(samples.make(name))
    compiled = torch.compile(as_function(placed, construct=True), fullgraph=True, backend="aot_eager")
    placed.check(compiled(attributes(placed)), get)


@pytest.mark.parametrize("name", samples.one_for_each_op())
def test_zero_tokens(name):
    placed, get = tensors_of(samples.make(name, 0))
    compiled = torch.compile(as_function(placed), fullgraph=True, backend="aot_eager")
    placed.check(compiled(attributes(placed)), get)


class OperatorCalls(TorchDispatchMode):
    """Collects the calls of cuops operators, with copies of their arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        if operator.namespace == "cuops":
            self.calls.append((operator, [a.clone() if torch.is_tensor(a) else a for a in arguments]))
        return operator(*arguments, **(options or {}))


OPCHECKED = ("attention", "rotary", "paged_mixed_fp8", "inverse_rope_quant")
"""One of each kind of operator: it returns, writes, does both, or returns padded strides."""


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.variant] * (name not in OPCHECKED)) for name in samples.NAMES]
)
def test_opcheck(name):
    placed, _ = tensors_of(samples.make(name))
    seen = OperatorCalls()

    def watching(graph, example_inputs):
        def run(*inputs):
            with seen:
                return graph(*inputs)

        return run

    torch.compile(as_function(placed), fullgraph=True, backend=watching)(attributes(placed))
    assert seen.calls
    for operator, arguments in seen.calls:
        # opcheck does arithmetic on its tensors, which FP8 lacks. The ops take the same bytes as uint8.
        as_bytes = [a.view(torch.uint8) if getattr(a, "dtype", None) == torch.float8_e4m3fn else a for a in arguments]
        torch.library.opcheck(operator, tuple(as_bytes), rtol=0, atol=0)


def rotary_inputs(tokens, device="cpu"):
    """A packed QKV buffer of 4 + 2 + 2 heads of 16, positions and a table."""
    qkv = torch.randn(tokens, 8 * 16, generator=torch.Generator().manual_seed(tokens))
    table = torch.from_numpy(samples.rope_table(64, 16))
    return qkv.to(device), torch.arange(tokens, device=device) * 5 % 64, table.to(device)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("buffer", ["argument", "intermediate"])
def test_views_of_a_packed_buffer_are_written_in_place(one_graph, device, buffer):
    rotary = cuops.FusedRotary(16)

    def layer(qkv, positions, table):
        qkv = qkv if buffer == "argument" else qkv * 2
        before = qkv.neg()
        query, key, value = qkv.split([64, 32, 32], -1)
        rotary(query, key.unflatten(-1, (2, 16)), positions, table)
        return before, qkv + 1, key + value

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (5, 11):
        actual, expected = rotary_inputs(tokens, device), rotary_inputs(tokens, device)
        assert_equal(compiled(*actual), layer(*expected))
        assert_equal(actual, expected)


# Of a [3, T, 128] buffer: what the compiled function is given, and the query and key that it makes of that.
VIEWS = {
    "two views as arguments": (lambda b: (b[0, :, :64], b[0, :, 64:96]), lambda q, k: (q, k)),
    "views of two views": (lambda b: (b[0, :, :64], b[0, :, 64:96]), lambda q, k: (q, k.unflatten(-1, (2, 16)))),
    "slices of a view": (lambda b: (b[1],), lambda qkv: (qkv[:, :64], qkv[:, 64:96])),
    "offset follows the token count": (lambda b: (b,), lambda b: (b[0], b[1])),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("outside", "inside"), VIEWS.values(), ids=VIEWS)
def test_views_that_start_inside_a_buffer(one_graph, device, outside, inside):
    """PyTorch alone would write to the wrong elements in each of these."""
    rotary = cuops.FusedRotary(16)

    def layer(arguments, positions, table):
        rotary(*inside(*arguments), positions, table)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    for tokens in (5, 11):
        qkv, *angles = rotary_inputs(tokens, device)
        actual, expected = (torch.stack([qkv, -qkv, 2 * qkv]) for _ in range(2))
        compiled(outside(actual), *angles)
        layer(outside(expected), *angles)
        assert_equal(actual, expected)


@pytest.mark.parametrize("device", DEVICES)
def test_halves_of_one_cache_as_arguments(device):
    """Large, so that a read past the second half would leave mapped memory."""
    op = cuops.CacheAppend()
    key, slots = rotary_inputs(3, device)[0].unflatten(-1, (2, 64)), torch.tensor([5, 1, 65535], device=device)
    actual, expected = (torch.ones(2, 4096, 16, 2, 64, device=device) for _ in range(2))
    torch.compile(lambda *caches: op(key, -key, *caches, slots), fullgraph=True)(*actual)
    op(key, -key, *expected, slots)
    assert actual.equal(expected)


def test_scales_keep_their_strides_for_the_next_kernel():
    placed, _ = tensors_of(samples.make("inverse_rope_quant"))
    op = placed.op

    def quantise(*arguments):
        values, scales = op(*arguments)
        return scales, values.float().unflatten(-1, (-1, 128)) * scales[..., None]

    actual, expected = (f(*placed.arrays.values()) for f in (torch.compile(quantise, fullgraph=True), quantise))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=True)


def test_ue8m0_scales_with_out():
    placed, get = tensors_of(samples.make("fp8_einsum_portable_out"))
    arrays = {name: a.to(torch.float8_e8m0fnu) if "scales" in name else a for name, a in placed.arrays.items()}
    placed.check(torch.compile(as_function(placed), fullgraph=True)(SimpleNamespace(**arrays)), get)


def test_changed_settings_compile_a_new_graph():
    compiled = torch.compile(lambda op, *a: op(*a, inplace=False), fullgraph=True, dynamic=True, backend="aot_eager")
    qkv, positions, table = rotary_inputs(5)
    for op in (cuops.FusedRotary(16), cuops.FusedRotary(32), cuops.FusedRotary(32, inverse=True)):
        assert_equal(compiled(op, qkv, None, positions, table), op(qkv, None, positions, table, inplace=False))


def test_changed_float_option_compiles_a_new_graph():
    op = cuops.CacheAppend()

    def append(key, key_cache, value_cache, scale):
        op(key, key, key_cache, value_cache, [1], k_scale=scale, v_scale=1 / scale)
        return key_cache.float()[0, 1, 0, 0], value_cache.float()[0, 1, 0, 0]

    compiled = torch.compile(append, fullgraph=True, dynamic=True, backend="aot_eager")
    for scale in (0.5, 4.0):
        caches = [torch.zeros(1, 2, 1, 16).to(torch.float8_e4m3fn) for _ in range(2)]
        assert compiled(torch.ones(1, 1, 16), *caches, scale) == (1 / scale, scale)


@pytest.mark.parametrize("device", DEVICES)
def test_lists_as_indices(device):
    rotary, mask = cuops.FusedRotary(16), cuops.AttnMaskQ()

    def layer(qkv, table, cu_seqlens_q, positions):
        rotated, _ = rotary(qkv, None, positions, table, inplace=False)
        return rotary(rotated, None, range(3), table)[0], mask(cu_seqlens_q, [0, 4, 9])

    qkv, _, table = rotary_inputs(3, device)
    cu_seqlens_q = torch.tensor([0, 1, 3], device=device)
    compiled = torch.compile(layer, fullgraph=True)
    for positions in ([7, 0, 3], [1, 2, 60]):
        assert_equal(compiled(qkv, table, cu_seqlens_q, positions), layer(qkv, table, cu_seqlens_q, positions))


@pytest.mark.parametrize("device", DEVICES)
def test_mask_sized_by_the_last_offset(one_graph, device):
    op = cuops.AttnMaskQ()
    compiled = torch.compile(lambda cu_q, cu_k: op(cu_q, cu_k) + 1, fullgraph=True)
    for keys in (9, 30, 4):
        cu_q, cu_k = torch.tensor([0, 1, 3], device=device), torch.tensor([0, 4, keys], device=device)
        assert_equal(compiled(cu_q, cu_k), op(cu_q, cu_k) + 1)


def _merge_attn_states(a):
    out, lse = torch.empty_like(a.value_a), torch.empty_like(a.lse_a)
    vllm.merge_attn_states(out, a.value_a, a.lse_a, a.value_b, a.lse_b, lse)
    return out, lse


def _merge_attn_states_without_lse(a):
    vllm.merge_attn_states(a.value_a, a.value_a, a.lse_a, a.value_b, a.lse_b)


COMPAT_CALLS = {
    "get_attn_mask_q": ("mask", lambda a: fastdeploy.get_attn_mask_q(a.cu_seqlens_q, a.cu_seqlens_k, None, 5)),
    "fused_rotary_position_encoding": (
        "rotary",
        lambda a: fastdeploy.fused_rotary_position_encoding(
            a.query, a.key, a.position_ids, a.cos_sin_cache, 128, False
        ),
    ),
    "merge_prefill_decode_output": (
        "merge",
        lambda a: fastdeploy.merge_prefill_decode_output(
            *(a.encoder_res, a.decoder_res, a.seq_lens_encoder, a.seq_lens_decoder, a.seq_lens_this_time, a.cu_seq_q),
            *(4, 128, 1),
        ),
    ),
    "rotary_embedding": (
        "rotary",
        lambda a: vllm.rotary_embedding(a.position_ids, a.query, None, a.query.shape[2], a.cos_sin_cache, True),
    ),
    "merge_attn_states": ("merge_states_inplace", _merge_attn_states),
    "merge_attn_states without output_lse": ("merge_states_inplace", _merge_attn_states_without_lse),
    "reshape_and_cache_flash": (
        "cache_append_fp8",
        lambda a: vllm.reshape_and_cache_flash(
            a.key, a.value, a.key_cache, a.value_cache, a.slot_mapping, "fp8", a.k_scale, a.k_scale
        ),
    ),
    "apply_rope_with_cos_sin_cache_inplace": (
        "rotary",
        lambda a: flashinfer.apply_rope_with_cos_sin_cache_inplace(
            a.position_ids, a.query, a.key, 128, a.cos_sin_cache
        ),
    ),
    "merge_state": ("merge_states", lambda a: flashinfer.merge_state(a.value_a, a.lse_a, a.value_b, a.lse_b)),
    "fp8_einsum": (
        "fp8_einsum_portable_out",
        lambda a: deep_gemm.fp8_einsum("bhr,hdr->bhd", (a.a, a.a_scales), (a.w, a.w_scales), a.out),
    ),
}


@pytest.mark.parametrize(("name", "call"), COMPAT_CALLS.values(), ids=COMPAT_CALLS)
def test_compat_function(one_graph, name, call):
    compiled = torch.compile(call, fullgraph=True, dynamic=True, backend="aot_eager")
    for _ in range(2):  # the eager call fills compat's cache of ops, which must not invalidate the graph
        actual, expected = (tensors_of(samples.make(name))[0].arrays for _ in range(2))
        assert_equal(compiled(SimpleNamespace(**actual)), call(SimpleNamespace(**expected)))
        assert_equal(actual, expected)


@pytest.mark.parametrize(
    "name",
    [
        "rotary",
        "mask",
        *[pytest.param(name, marks=pytest.mark.variant) for name in ("rotary_new", "rotary_mrope", "merge")],
    ],
)
def test_other_arrays_run_outside_the_graph(backend, name):
    placed = samples.make(name).on(backend)
    function = as_function(placed)

    def layer(x, arguments):
        x = x + 1
        return x * 2, function(arguments)

    x, result = torch.compile(layer, backend="aot_eager")(torch.ones(2), attributes(placed))
    assert x.tolist() == [4, 4]
    placed.check(result, backend.get)


def test_reference_is_not_traced_when_no_frame_above_it_holds_a_tensor():
    jax = pytest.importorskip("jax")
    placed = samples.make("mask").map(lambda array: jax.device_put(array, jax.devices("cpu")[0]))
    graphs = []
    result = torch.compile(as_function(placed), backend=lambda graph, _: graphs.append(graph) or graph)(
        attributes(placed)
    )
    placed.check(result, np.asarray)
    assert not graphs


def test_lists_alone_give_numpy():
    op = cuops.AttnMaskQ(columns=2)
    _, mask = torch.compile(lambda x: (x + 1, op([0, 2], [0, 2])), backend="aot_eager")(torch.ones(1))
    assert isinstance(mask, np.ndarray)
    assert mask.tolist() == [[[[2, 0], [2, 1]]]]


@pytest.mark.parametrize(
    ("positions", "error", "message"),
    [
        ([0, 1], ValueError, r"query has shape \[3, 128\]"),
        ([0.5, 1.0, 2.0], TypeError, "position_ids has dtype float32"),
        ([0, 1, 64], IndexError, "position_ids"),
        (None, TypeError, "position_ids is None"),
    ],
)
def test_errors_are_those_of_an_eager_call(positions, error, message):
    op, (qkv, _, table) = cuops.FusedRotary(16), rotary_inputs(3)
    with pytest.raises(error, match=message):
        torch.compile(lambda qkv: op(qkv, None, positions, table), backend="aot_eager")(qkv)
    assert_equal(qkv, rotary_inputs(3)[0])


def test_call_that_returns_arrays_is_checked_while_tracing():
    op, (qkv, positions, table) = cuops.FusedRotary(16), rotary_inputs(3)
    with pytest.raises(RuntimeError, match=r"query has shape \[3, 128\], but needs"):
        torch.compile(lambda: op(qkv, None, positions[:2], table, inplace=False), fullgraph=True)()


@pytest.mark.parametrize(
    ("name", "device"),
    [("rotary", "cpu"), *[pytest.param(name, "cuda", marks=pytest.mark.gpu) for name in samples.NAMES]],
)
def test_reduce_overhead(name, device):
    """The calls warm up, record a CUDA graph and replay it, each on new values. On the CPU there is no such graph."""
    placed, get = tensors_of(samples.make(name, 22), device)
    for written in placed.written:
        torch._dynamo.mark_static_address(placed.arrays[written])  # or else PyTorch skips the CUDA graph
    compiled = torch.compile(as_function(placed), fullgraph=True, mode="reduce-overhead")
    for seed in range(4):
        fresh, _ = tensors_of(samples.make(name, 22, seed), device)
        for argument, tensor in placed.arrays.items():
            tensor.copy_(fresh.arrays[argument])
        placed.origin = fresh.origin
        torch.compiler.cudagraph_mark_step_begin()
        placed.check(compiled(attributes(placed)), get)
    assert device == "cpu" or not counters["inductor"]["cudagraph_skips"]
