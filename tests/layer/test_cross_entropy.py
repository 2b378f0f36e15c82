"""The cross entropy and its backward op, against PyTorch in float64."""

import ml_dtypes
import numpy as np
import pytest
from backends import BFLOAT16, assert_same_bits

import cuops
from cuops._ops.layer.cross_entropy import CrossEntropy, CrossEntropyBackward

torch = pytest.importorskip("torch")


def check(backend, logits, labels, *, placement=(), extras=False, in_place=False, **settings):
    d_losses, d_lse, d_sum = np.random.default_rng(1).standard_normal((3, len(labels)), np.float32)
    exact = torch.tensor(logits.astype(float), requires_grad=True)
    scaled, ignored = exact * settings.get("scale", 1), settings.get("ignore_index", -100)
    expected = torch.nn.functional.cross_entropy(
        scaled, torch.tensor(labels).long(), ignore_index=ignored, reduction="none"
    )
    outputs = [expected, scaled.logsumexp(1), scaled.sum(1)][: 3 if extras else 1]
    torch.autograd.backward(outputs, [torch.tensor(each).double() for each in (d_losses, d_lse, d_sum)[: len(outputs)]])

    given, labels = backend.put(logits, **dict(placement)), backend.put(labels)
    losses, statistics, copy = backend.run(CrossEntropy(**settings), given, labels, True)
    assert_same_bits(backend.get(copy), logits)
    if in_place:  # as for flash_attn, which takes no copy
        losses, statistics = backend.run(CrossEntropy(**settings), given, labels)
    np.testing.assert_allclose(backend.get(losses), expected.detach(), rtol=2e-6, atol=1e-6)

    further = [backend.put(each) if extras else None for each in (d_lse, d_sum)]
    arguments = backend.put(d_losses), given, labels, statistics, *further, given if in_place else None
    d_logits = backend.get(backend.run(CrossEntropyBackward(**settings), *arguments))
    assert d_logits.dtype == logits.dtype
    half_ulp = float(ml_dtypes.finfo(logits.dtype).eps) / 2
    tiny = 1e-6 if extras else 1e-7 if logits.dtype == np.float16 else 1e-30
    allowed = (half_ulp + 1e-5) * abs(exact.grad.numpy()) + tiny
    allowed += 1e-6 * (np.arange(logits.shape[1]) == backend.get(labels)[:, None])  # softmax - 1 cancels
    np.testing.assert_array_equal(np.isnan(d_logits.astype(float)), exact.grad.isnan())
    assert not (abs(d_logits.astype(float) - exact.grad.numpy()) > allowed).any()


def random_rows(rows, width, dtype, label_dtype=np.int64):
    rng = np.random.default_rng(width)
    labels = rng.integers(0, width, rows).astype(label_dtype)
    labels[:3] = [width - 1, -100, 0][:rows]
    return (4 * rng.standard_normal((rows, width), np.float32)).astype(dtype), labels


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "options"),
    [
        pytest.param(3, 1, np.float32, {}, marks=pytest.mark.variant),
        (4, 40000, BFLOAT16, {}),  # several rounds, of which the last is not full
        (3, 9001, np.float16, {"in_place": True}),  # single elements
        (5, 2056, BFLOAT16, {"placement": {"gaps": 1, "shift": 2}, "extras": True, "scale": 0.3}),
    ],
)
def test_loss_and_gradient(backend, rows, width, dtype, options):
    check(backend, *random_rows(rows, width, dtype), **options)


def test_ignored_label_may_be_a_class(backend):
    logits, _ = random_rows(4, 40, np.float32)
    check(backend, logits, np.int32([7, 0, 7, 39]), ignore_index=7)


def test_logits_that_are_large_or_not_finite(backend):
    logits, labels = random_rows(8, 9001, np.float32)
    logits[0, :-2] = -np.inf  # most threads see nothing else
    logits[2, 0] = -np.inf  # the label's own, so the loss is infinite
    logits[3] += 1e5
    logits[4] = np.finfo(np.float32).min
    logits[5], logits[6, 8500], logits[7, 8500] = -np.inf, np.inf, np.nan
    check(backend, logits, labels)


@pytest.mark.parametrize("label", [-1, 40, 2**32])
def test_label_out_of_range_gives_nan_on_a_gpu(emulator_backend, label):
    logits, labels = map(emulator_backend.put, (np.zeros((2, 40), np.float32), np.array([3, label])))
    results = CrossEntropy()(logits, labels)
    with pytest.raises(IndexError, match=f"labels holds {label} at token 1"):
        cuops.synchronize()
    losses, statistics = map(emulator_backend.get, results)
    assert np.isnan(losses).tolist() == np.isnan(statistics[:, 1]).tolist() == [False, True]


@pytest.mark.parametrize("width", [128256, 50257])
def test_real_vocabularies(gpu_backend, width):
    check(gpu_backend, *random_rows(200, width, BFLOAT16))
