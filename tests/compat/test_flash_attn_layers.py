"""FlashAttention's norms, SwiGLU and cross-entropy, with their gradients, against their formulas in float64."""

import pytest

torch = pytest.importorskip("torch")

from cuops.compat.flash_attn.losses.cross_entropy import CrossEntropyLoss  # noqa: E402
from cuops.compat.flash_attn.ops.activations import SwiGLUFunction  # noqa: E402
from cuops.compat.flash_attn.ops.triton import cross_entropy, layer_norm  # noqa: E402
from cuops.compat.flash_attn.utils.distributed import get_dim_for_local_rank  # noqa: E402

HALF, SINGLE = torch.float16, torch.float32


@pytest.fixture
def leaf(torch_device):
    torch.manual_seed(0)

    def leaf(*shape, dtype=HALF, step=1):
        return torch.randn(*shape[:-1], shape[-1] * step).to(torch_device, dtype)[..., ::step].requires_grad_()

    return leaf


def assert_agree(actual, expected, inputs):
    """The results, and the gradients of the inputs."""
    weights = [torch.randn_like(each) for each in actual]
    gradients = torch.autograd.grad(actual, inputs, weights)
    wanted = torch.autograd.grad(expected, inputs, [each.double() for each in weights])
    for one, other in zip((*actual, *gradients), (*expected, *wanted), strict=True):
        assert one.shape == other.shape and (one - other).norm() <= 2e-3 * other.norm()


def norm_formula(given, masks):
    """The norms and the sum."""
    wide = {name: value.double() for name, value in given.items() if torch.is_tensor(value)}
    terms = [wide["x"] * wide["rowscale"][..., None] if "rowscale" in wide else wide["x"], wide.get("x1", 0)]
    terms = [
        term if mask is None else term * mask / (1 - given["dropout_p"])
        for term, mask in zip(terms, masks, strict=True)
    ]
    total = sum(terms) + wide.get("residual", 0)
    centred = total if given["is_rms_norm"] else total - total.mean(-1, keepdim=True)
    unit = centred / (centred.square().mean(-1, keepdim=True) + given["eps"]).sqrt()
    offset = given.get("zero_centered_weight", False)
    return *[
        unit * (wide[f"weight{n}"] + offset) + wide.get(f"bias{n}", 0) for n in ("", "1") if f"weight{n}" in wide
    ], total


@pytest.mark.parametrize("is_rms_norm", [True, False])
@pytest.mark.parametrize(
    ("arrays", "options", "dtypes"),
    [
        ({}, {}, (HALF, HALF)),
        ({"residual": HALF}, {"zero_centered_weight": True}, (HALF, HALF)),
        ({"residual": HALF}, {"residual_in_fp32": True}, (HALF, HALF)),
        ({"residual": SINGLE}, {}, (HALF, SINGLE)),
        ({}, {"residual_in_fp32": True}, (HALF, SINGLE)),
        ({}, {"out_dtype": SINGLE}, (SINGLE, HALF)),
        ({"bias": HALF, "residual": SINGLE, "rowscale": HALF}, {"dropout_p": 0.25}, (HALF, SINGLE)),
        (
            {"x1": HALF, "weight1": SINGLE, "bias1": SINGLE},
            {"dropout_p": 0.25, "zero_centered_weight": True},
            (HALF, HALF, HALF),
        ),
    ],
)
def test_norms(leaf, is_rms_norm, arrays, options, dtypes):
    shapes = dict.fromkeys(("x", "x1", "residual"), (2, 5, 37)) | {"rowscale": (2, 5)}
    arrays = {"x": HALF, "weight": SINGLE, **arrays}
    arrays = {name: leaf(*shapes.get(name, [37]), dtype=dtype, step=2) for name, dtype in arrays.items()}
    given, before = {"bias": None, "eps": 0.1, **arrays, **options}, [each.clone() for each in arrays.values()]
    function = layer_norm.rms_norm_fn if is_rms_norm else layer_norm.layer_norm_fn
    *results, mask, mask1 = function(**given, prenorm=True, return_dropout_mask=True)
    assert tuple(each.dtype for each in results) == dtypes
    assert all(map(torch.equal, before, arrays.values()))
    assert (mask is not None, mask1 is not None) == ("dropout_p" in options, "x1" in arrays)
    assert all(0.65 < each.float().mean() < 0.85 for each in (mask, mask1) if each is not None)
    assert_agree(results, norm_formula({**given, "is_rms_norm": is_rms_norm}, (mask, mask1)), list(arrays.values()))


def test_a_plain_rms_norm_is_one_call_of_the_op_without_copies(leaf):
    x, weight, residual = leaf(3, 64), leaf(64), leaf(3, 64)
    normed, total = layer_norm.rms_norm_fn(x, weight, None, residual, eps=torch.tensor(1e-5), prenorm=True)
    assert normed.grad_fn is total.grad_fn
    assert {id(node.variable) for node, _ in normed.grad_fn.next_functions if node} == set(
        map(id, (x, weight, residual))
    )


def test_norm_into_given_arrays(leaf):
    given = {"x": leaf(3, 64), "weight": leaf(64), "bias": None, "residual": leaf(3, 64), "eps": 0.1}
    out, total = torch.zeros_like(given["x"], dtype=SINGLE), torch.zeros_like(given["x"])
    normed = layer_norm.rms_norm_fn(**given, out=out, residual_out=total)
    expected = norm_formula({**given, "is_rms_norm": True}, (None, None))
    assert torch.equal(out, normed) and (total - expected[1]).abs().max() < 4e-3
    assert_agree([normed], expected[:1], [given["x"]])


@pytest.mark.parametrize("name", ["residual", "x1", "weight", "bias"])
def test_a_norm_does_not_broadcast(name):
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        layer_norm.layer_norm_fn(**{"x": torch.ones(2, 8), "weight": torch.ones(8), "bias": None, name: torch.ones(1)})


@pytest.mark.parametrize("zero_centered", [False, True])
def test_the_norm_module(leaf, torch_device, zero_centered):
    module, x = layer_norm.RMSNorm(64, 0.1, 0.5, zero_centered, torch_device, HALF), leaf(8, 64)
    assert list(module.state_dict()) == ["weight"] and (module.weight == 1 - zero_centered).all()
    assert 0.4 < (module(x) == 0).float().mean() < 0.6
    given = {"x": x, "weight": module.weight, "eps": 0.1, "zero_centered_weight": zero_centered, "is_rms_norm": True}
    call = torch.compile(module.eval(), fullgraph=True, backend="aot_eager", disable=zero_centered)
    results = call(x, prenorm=True, residual_in_fp32=True)
    assert results[1].dtype == SINGLE
    assert_agree(results, norm_formula(given, (None, None)), [x, module.weight])


@pytest.mark.parametrize(("shape", "dtype"), [((3, 37), HALF), ((3, 1), SINGLE), ((37,), torch.float64)])
def test_swiglu(leaf, shape, dtype):
    x, y = leaf(3, 37, step=2), leaf(*shape, dtype=dtype)
    result, wide = SwiGLUFunction.apply(x, y), x.double()
    assert result.dtype == dtype
    assert_agree([result], [wide / (1 + (-wide).exp()) * y], [x, y])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize(("smoothing", "scale", "z_scale", "inplace"), [(0, 1, 0, False), (0.2, 0.7, 0.01, True)])
def test_cross_entropy(leaf, torch_device, reduction, smoothing, scale, z_scale, inplace):
    logits, labels = leaf(5, 37, step=1 if inplace else 2), torch.tensor([0, 36, 7, 3, 3], device=torch_device)
    wide = logits.double() * scale
    z_losses = z_scale * wide.logsumexp(1).square() * (labels != 7)
    z_loss = {"none": z_losses, "sum": z_losses.sum(), "mean": z_losses.sum() / 4}[reduction]
    options = {"ignore_index": 7, "reduction": reduction, "label_smoothing": smoothing}
    expected = torch.nn.functional.cross_entropy(wide, labels, **options) + z_loss
    module = CrossEntropyLoss(
        **options, logit_scale=scale, lse_square_scale=z_scale, inplace_backward=inplace, return_z_loss=True
    )
    loss, actual_z_loss = module(logits, labels)
    torch.testing.assert_close(actual_z_loss, z_loss.float())
    before = logits.clone()
    assert_agree([loss], [expected], [logits])
    assert torch.equal(logits, before) != inplace


def test_cross_entropy_with_a_given_lse_and_a_label_that_is_no_class():
    logits = torch.tensor([[1.0, 2.0], [3.0, 4.0]], requires_grad=True)
    losses, _ = cross_entropy.cross_entropy_loss(logits, torch.tensor([1, -1]), torch.tensor([5.0, 5.0]))
    assert losses.tolist() == [3, 0]
    assert not torch.autograd.grad(losses.sum(), logits)[0][1].any()


def test_shares_of_a_dimension():
    assert [get_dim_for_local_rank(90, 3, rank, multiple_of=8) for rank in range(3)] == [32, 32, 24]
