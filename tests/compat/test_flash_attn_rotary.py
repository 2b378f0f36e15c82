"""FlashAttention's rotary functions and module, against products of complex numbers."""

import pickle

import numpy as np
import pytest
from paddle_arrays import from_paddle, to_paddle

from cuops.compat.flash_attn.layers import rotary
from cuops.compat.flash_attn.ops.triton.rotary import apply_rotary

RNG = np.random.default_rng(0)
# Not of length 1, so that an inverse cannot pass for the transpose.
TABLE, KEY_TABLE = (RNG.standard_normal((2, 20, 6, 2)) @ [1, 1j]).astype(np.complex64)
each_pairing = pytest.mark.parametrize("interleaved", [False, True])


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def halves(table, place=np.asarray):
    return place(table.real.copy()), place(table.imag.copy())


def turned(x, factors, interleaved=False):
    """`[..., H, D]` by `[..., 6]`."""
    first, second = (np.s_[..., 0:12:2], np.s_[..., 1:12:2]) if interleaved else (np.s_[..., :6], np.s_[..., 6:12])
    result = x.astype(np.float64)
    product = (result[first] + 1j * result[second]) * factors[..., None, :]
    result[first], result[second] = product.real, product.imag
    return result


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.detach().cpu() if hasattr(actual, "detach") else actual, expected, atol=1e-5)


@pytest.fixture
def torch(torch_device):
    return pytest.importorskip("torch")


@pytest.fixture
def tensor(torch, torch_device):
    return lambda values, **options: torch.tensor(values, device=torch_device, **options)


@pytest.fixture(
    params=["numpy", "torch_cpu", *[pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch")]]
)
def library(request):
    """The backends whose arrays have arithmetic, as functions to and from them."""
    if request.param == "numpy":
        return np.array, np.asarray
    if request.param == "cupy":
        import cupy

        return cupy.array, cupy.asnumpy
    torch, device = pytest.importorskip("torch"), "cpu" if request.param == "torch_cpu" else "cuda"
    return lambda values: torch.tensor(values, device=device), lambda array: array.cpu().numpy()


@each_pairing
@pytest.mark.parametrize("offsets", [0, 5, np.int64(5), [7, 0]])
def test_batches_and_packed_sequences(library, interleaved, offsets):
    (put, get), x = library, normal(2, 4, 3, 15)
    table, positions = halves(TABLE, put), np.broadcast_to(offsets, 2)[:, None] + np.arange(4)
    offsets = put(offsets) if isinstance(offsets, list) else offsets
    batch, expected = put(x), turned(x, TABLE[positions], interleaved)
    assert_close(get(rotary.apply_rotary_emb(batch, *table, interleaved, False, offsets)), expected)
    assert_close(get(rotary.apply_rotary_emb_torch(batch, *halves(TABLE[positions], put), interleaved)), expected)
    backwards = apply_rotary(batch, *table, offsets, interleaved=interleaved, conjugate=True)
    assert_close(get(backwards), turned(x, TABLE[positions].conj(), interleaved))
    assert (get(batch) == x).all()

    for start in (0, 1):
        packed = put(x.reshape(8, 3, 15)[1 - start :])
        bounds = put(np.int32([0, 3, 7]) + start)
        assert rotary.apply_rotary_emb(packed, *table, interleaved, True, offsets, bounds, 4) is packed
        first = turned(x[0, 1:], TABLE[positions[0, :3]], interleaved)
        assert_close(get(packed)[start:], np.concatenate([first, expected[1]]))


def test_last_axes_with_strides(library):
    put, get = library
    wide, table = normal(2, 4, 3, 32), [put(np.repeat(half, 2, 1))[:, ::2] for half in halves(TABLE)]
    x, expected = put(wide), wide.astype(np.float64)
    expected[..., ::2] = turned(wide[..., ::2], TABLE[:4])
    assert_close(get(apply_rotary(x[..., ::2], *table)), expected[..., ::2])
    apply_rotary(x[..., ::2], *table, inplace=True)
    assert_close(get(x), expected)


def test_paddle():
    paddle, x = pytest.importorskip("paddle"), normal(2, 4, 3, 16)
    table = halves(TABLE, lambda array: to_paddle(paddle, array))
    assert_close(from_paddle(apply_rotary(to_paddle(paddle, x), *table, 2)), turned(x, TABLE[2:6]))
    packed = apply_rotary(to_paddle(paddle, x[0]), *table, 2, to_paddle(paddle, np.int32([0, 4])))
    assert_close(from_paddle(packed), turned(x[0], TABLE[2:6]))


CALLS = {
    "x": ((2, 4, 3, 16), lambda x, t, k, **o: rotary.ApplyRotaryEmb.apply(x, *t, inplace=True, **o), np.s_[:], None),
    "qkv": ((2, 4, 3, 2, 16), lambda x, t, k, **o: rotary.apply_rotary_emb_qkv_(x, *t, **o), 0, 1),
    "qkv xpos": ((2, 4, 3, 2, 16), lambda x, t, k, **o: rotary.ApplyRotaryEmbQKV_.apply(x, *t, *k, **o), 0, 1),
    "gqa": (
        (2, 4, 8, 16),
        lambda x, t, k, **o: rotary.apply_rotary_emb_qkv_(x, *t, num_heads_q=4, **o),
        np.s_[:4],
        np.s_[4:6],
    ),
    "gqa xpos": (
        (2, 4, 8, 16),
        lambda x, t, k, **o: rotary.apply_rotary_emb_qkv_(x, *t, *k, num_heads_q=4, **o),
        np.s_[:4],
        np.s_[4:6],
    ),
    "kv": ((2, 4, 2, 2, 16), lambda x, t, k, **o: rotary.ApplyRotaryEmbKV_.apply(x, *t, **o), 0, None),
}


def expected_of(name, x, interleaved, transposed=False):
    """With the offsets 3 and 0."""
    result, positions = x.astype(np.float64), np.array([[3], [0]]) + np.arange(4)
    for part, table in zip(CALLS[name][2:], (TABLE, KEY_TABLE if "xpos" in name else TABLE), strict=True):
        if part is not None:
            result[:, :, part] = turned(x[:, :, part], (table.conj() if transposed else table)[positions], interleaved)
    return result


@each_pairing
@pytest.mark.parametrize("name", CALLS)
def test_in_place(library, name, interleaved):
    (put, get), (shape, call, *_) = library, CALLS[name]
    x = put(normal(*shape))
    assert call(x, halves(TABLE, put), halves(KEY_TABLE, put), interleaved=interleaved, seqlen_offsets=put([3, 0])) is x
    assert_close(get(x), expected_of(name, normal(*shape), interleaved))


COMPILED = [
    pytest.param(name, True, marks=[pytest.mark.variant] * (name != "qkv")) for name in ("x", "qkv", "gqa xpos")
]


@pytest.mark.parametrize(("name", "compiled"), [(name, False) for name in CALLS] + COMPILED)
def test_in_place_on_a_leaf_has_a_gradient(torch, tensor, name, compiled):
    shape, call, *_ = CALLS[name]
    if compiled:
        torch.compiler.reset()
        call = torch.compile(call, fullgraph=True, backend="aot_eager")
    x, d_out = tensor(normal(*shape), requires_grad=True), normal(2, *shape)[0]
    out = call(x, halves(TABLE, tensor), halves(KEY_TABLE, tensor), interleaved=True, seqlen_offsets=tensor([3, 0]))
    out.backward(given := tensor(d_out))
    for array in (out, x):
        assert_close(array, expected_of(name, normal(*shape), True))
    assert_close(x.grad, expected_of(name, d_out, True, transposed=True))
    assert_close(given, d_out)


@pytest.mark.parametrize(("inplace", "compiled"), [(False, False), (True, False), (True, True)])
def test_views_of_one_projection_with_tables_that_ask_for_a_gradient(torch, tensor, inplace, compiled):
    """Autograd refuses writes to what `unbind` gives. FlashAttention does them, and takes its tables as constants."""
    leaf = tensor(normal(2, 4, 2, 3, 16), requires_grad=True)
    table = [half.requires_grad_() for half in halves(TABLE, tensor)]

    def layer(x):
        return [rotary.apply_rotary_emb(each, *table, inplace=inplace) for each in (x * 1).unbind(2)]

    q, k = torch.compile(layer, fullgraph=True, backend="aot_eager", disable=not compiled)(leaf)
    (q.sum() + 2 * k.sum()).backward()
    assert_close(k, turned(normal(2, 4, 2, 3, 16)[:, :, 1], TABLE[:4]))
    for part in (0, 1):
        assert_close(leaf.grad[:, :, part], turned(np.full((2, 4, 3, 16), part + 1), TABLE[:4].conj()))
    assert table[0].grad is None


SPLITS = {
    "tensors of their own": lambda qkv: [each.clone() for each in qkv.unbind(2)],
    "slices": lambda qkv: [qkv[:, :, i] for i in range(3)],
    "unbind": lambda qkv: qkv.unbind(2),
}


def loss_of(x, table, split, *, inplace=True, uses_results=True, saved=None):
    """`saved` is the tensor whose old values an earlier step keeps for its gradient."""
    q, k, v = SPLITS[split](x.exp() if saved == "projection" else x * 2)
    earlier = (q * q).sum() if saved == "query" else 0
    results = [rotary.apply_rotary_emb(each, *table, inplace=inplace) for each in (q, k)]
    q, k = results if uses_results else (q, k)
    return earlier + (q * k.sin() * v).sum()


@pytest.fixture(params=["eager", pytest.param("compiled", marks=pytest.mark.variant)])
def gradient(request, torch, tensor):
    def of(split, **options):
        torch.compiler.reset()
        x, is_eager = tensor(normal(2, 4, 3, 2, 16), requires_grad=True), request.param == "eager"
        function = torch.compile(loss_of, fullgraph=True, backend="aot_eager", disable=is_eager)
        loss = function(x, halves(TABLE, tensor), split, **options)
        if is_eager:  # a backward pass must leave the graph fit for another
            torch.autograd.grad(loss, x, retain_graph=True)
        return torch.autograd.grad(loss, x)[0]

    return of


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("split", SPLITS)
def test_the_gradient_is_right_or_refused_if_the_result_is_ignored(torch, gradient, split):
    expected = gradient(split, inplace=False)
    torch.testing.assert_close(gradient(split), expected)
    if split == "unbind":
        with pytest.raises(RuntimeError, match="only the tensor that the rotation returned"):
            gradient(split, uses_results=False)
    else:
        torch.testing.assert_close(gradient(split, uses_results=False), expected)


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize(
    ("split", "saved"), [*((split, "query") for split in SPLITS), ("slices", "projection"), ("unbind", "projection")]
)
def test_a_step_that_saved_the_old_values_raises(gradient, split, saved):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(split, saved=saved)


@pytest.mark.parametrize("records", [False, True])
def test_a_step_that_saved_a_leaf_raises(torch, tensor, records):
    x = tensor(normal(2, 4, 2, 16), requires_grad=True)
    loss = (x * x).sum()
    with torch.set_grad_enabled(records):
        rotary.apply_rotary_emb(x, *halves(TABLE, tensor), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def factors(length, scale_base=None, sign=1):
    """Of RotaryEmbedding(12, base=100), with xPos' gain for the queries or its inverse for the keys."""
    positions, pairs = np.arange(length)[:, None], np.arange(6) / 6
    gain = ((pairs + 0.4) / 1.4) ** (sign * (positions - length // 2) / scale_base) if scale_base else 1
    return gain * np.exp(1j * positions * 100.0**-pairs)


@pytest.mark.parametrize("scale_base", [None, 8])
def test_the_module(tensor, torch_device, scale_base):
    module = pickle.loads(pickle.dumps(rotary.RotaryEmbedding(12, 100, True, scale_base, torch_device)))
    assert not module.state_dict()
    x = normal(2, 4, 3, 2, 16)
    for length, options in (
        (4, {}),
        (9, {"seqlen_offset": 5}),
        (14, {"seqlen_offset": tensor([5, 5]), "max_seqlen": 14}),
    ):
        rows = slice(5, 9) if options else slice(4)
        expected = x.astype(np.float64)
        for part, sign in ((0, 1), (1, -1)):
            expected[:, :, part] = turned(x[:, :, part], factors(length, scale_base, sign)[rows], True)
        assert_close(module(tensor(x), **options), expected)
        assert_close(module(tensor(x).flatten(2, 3), num_heads_q=2, **options), expected.reshape(2, 4, 6, 16))
        q, kv = module(tensor(x[:, :, 0]), tensor(x[:, :, 1:]), **options)
        assert_close(q, expected[:, :, 0])
        assert_close(kv, expected[:, :, 1:])


def test_the_module_keeps_its_angles_in_16_bits_and_trains_after_inference(torch, torch_device):
    module = rotary.RotaryEmbedding(12, 100).to(torch_device, torch.bfloat16)
    x = torch.ones(1, 2, 3, 1, 16, dtype=torch.bfloat16, device=torch_device)
    with torch.inference_mode():
        module(x.clone(), max_seqlen=3000)
    module(x.requires_grad_(), max_seqlen=3000).sum().backward()
    assert not module._cos_cached.is_inference()
    np.testing.assert_allclose(module._cos_cached.float().cpu(), factors(3000).real, atol=4e-3)
    with pytest.raises(ValueError, match="max_seqlen"):
        rotary.RotaryEmbedding(12)(x, seqlen_offset=torch.tensor([0]))


@pytest.mark.parametrize(
    ("function", "shape", "options", "error", "message"),
    [
        (apply_rotary, (4, 1, 16), {}, ValueError, "^x has shape"),
        (apply_rotary, (1, 4, 1, 16), {"seqlen_offsets": -1}, IndexError, "holds -1"),
        (apply_rotary, (4, 1, 16), {"seqlen_offsets": -1, "cu_seqlens": np.int32([0, 4])}, IndexError, "holds -1"),
        (apply_rotary, (1, 4, 1, 16), {"seqlen_offsets": 17, "inplace": True}, IndexError, "holds 20"),
        (apply_rotary, (2, 4, 1, 16), {"seqlen_offsets": np.int32([0, 0, 0])}, ValueError, "^seqlen_offsets has"),
        (apply_rotary, (2, 4, 1, 16), {"seqlen_offsets": 1.0}, TypeError, "^seqlen_offsets is"),
        (rotary.apply_rotary_emb_torch, (1, 20, 1, 10), {}, ValueError, "^cos has shape"),
        (rotary.apply_rotary_emb_kv_, (1, 4, 3, 1, 16), {}, ValueError, "^kv has shape"),
        (rotary.apply_rotary_emb_qkv_, (1, 4, 6, 16), {}, ValueError, "^qkv has shape"),
        (rotary.apply_rotary_emb_qkv_, (1, 4, 6, 16), {"num_heads_q": 3}, ValueError, "^num_heads_q is 3"),
        (rotary.apply_rotary_emb_qkv_, (1, 4, 3, 1, 16), {"cos_k": normal(20, 5)}, ValueError, "^cos_k is"),
        (rotary.apply_rotary_emb_qkv_, (1, 4, 3, 1, 16), {"sin_k": np.ones((20, 4))}, ValueError, "^sin_k is"),
    ],
)
def test_a_refused_call_writes_nothing(function, shape, options, error, message):
    x = normal(*shape)
    with pytest.raises(error, match=message):
        function(x, *halves(TABLE), **options)
    assert (x == normal(*shape)).all()
