"""The backward kernels of RmsNorm and GatedActivation, against PyTorch's autograd in float64."""

import re

import ml_dtypes
import numpy as np
import pytest
import samples
from backends import BFLOAT16, assert_same_bits

from cuops._core.plannable import _checked
from cuops._ops.layer.gated_activation import GatedActivationBackward
from cuops._ops.layer.rms_norm_backward import RmsNormBackward
from cuops._runtime import compiler, source

torch = pytest.importorskip("torch")
functional = torch.nn.functional

NORM = RmsNormBackward(eps=0.25, weight_offset=1.0)
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def exact_gradients(formula, d_out, *arrays):
    inputs = [torch.tensor(array.astype(float), requires_grad=True) for array in arrays]
    return [each.numpy() for each in torch.autograd.grad(formula(*inputs), inputs, torch.tensor(d_out.astype(float)))]


def assert_rounded(result, expected, like, atol=5e-6):
    """Within one rounding to its dtype, and a few of float32."""
    assert (result.dtype, result.shape) == (like.dtype, like.shape)
    half_ulp = float(ml_dtypes.finfo(like.dtype).eps) / 2
    np.testing.assert_allclose(result.astype(float), expected, rtol=half_ulp + 2e-6, atol=atol)


def check_norm(backend, shape, dtype, weight_dtype, adds, with_d_weight=True):
    d_out, x, d_sum = normal((3, *shape), dtype)
    weight = normal(shape[-1], weight_dtype, 1) if weight_dtype else np.zeros(shape[-1])
    optional = backend.put(weight) if weight_dtype else None, backend.put(d_sum) if adds else None
    results = backend.run(NORM, backend.put(d_out), backend.put(x), *optional, with_d_weight)
    d_x, d_weight = exact_gradients(lambda x, w: functional.rms_norm(x, shape[-1:], 1 + w, 0.25), d_out, x, weight)
    assert len(results) == 1 + bool(with_d_weight and weight_dtype)
    assert_rounded(backend.get(results[0]), d_x + adds * d_sum.astype(float), x)
    for result in results[1:]:
        assert_rounded(backend.get(result), d_weight, weight, 2e-5)


@pytest.mark.parametrize(
    ("shape", "dtype", "weight_dtype", "adds", "with_d_weight"),
    [
        ((1,), np.float32, np.float16, True, True),
        ((2, 75, 4, 24), np.float16, np.float32, False, True),  # many rows to a warp, and a last block that is not full
        ((9, 7168), BFLOAT16, BFLOAT16, True, True),  # a block to a row
        ((3, 2048), BFLOAT16, BFLOAT16, False, False),
        ((5, 2051), np.float32, np.float32, True, True),  # too wide for registers, and of single elements
        ((2, 20000), np.float16, None, False, True),
    ],
)
def test_norm(backend, pretend, shape, dtype, weight_dtype, adds, with_d_weight):
    pretend(backend, multiprocessors=1)  # so that a block has several turns
    check_norm(backend, shape, dtype, weight_dtype, adds, with_d_weight)


def test_weight_of_a_norm_of_no_rows_gets_zeros(backend):
    empty, weight = backend.put(np.zeros((0, 24), np.float16)), backend.put(np.ones(24, np.float32))
    assert backend.get(backend.run(NORM, empty, empty, weight, None, True)[1]).tolist() == [0] * 24


@pytest.mark.parametrize(
    ("barrier", "shape"),
    [
        ("__syncthreads();\n    for (int i", (9, 7168)),
        ("__syncthreads();\n    for (int column", (600, 24)),
        ("__syncthreads();\n  if (group", (9, 7168)),
    ],
    ids=["team", "block", "partials"],
)
def test_missing_barrier_is_noticed(emulator_backend, pretend, plant, barrier, shape):
    pretend(emulator_backend, multiprocessors=1)
    plant(barrier, barrier.partition(";")[2])
    with pytest.raises(AssertionError):
        for emulator_backend.backwards in (False, True):
            check_norm(emulator_backend, shape, BFLOAT16, BFLOAT16, True)


@pytest.mark.parametrize("shape", [(16384, 2048), (4096, 32, 128), (3000, 7168)])
def test_many_rows_give_the_same_bits_on_every_run(gpu_backend, shape):
    d_out, x = normal((2, *shape), np.float16)
    weight = normal(shape[-1], np.float32, 1)
    arrays = [gpu_backend.put(array) for array in (d_out, x, weight)]
    first, *others = (gpu_backend.get(gpu_backend.run(NORM, *arrays, None, True)[1]) for _ in range(10))
    _, expected = exact_gradients(lambda x, w: functional.rms_norm(x, shape[-1:], 1 + w, 0.25), d_out, x, weight)
    assert_rounded(first, expected, weight, 2e-3)
    for other in others:
        assert_same_bits(other, first)


@pytest.mark.parametrize("arch", [90, *(pytest.param(arch, marks=pytest.mark.variant) for arch in (75, 80))])
@pytest.mark.parametrize("width", [128, 4096, 7168, 16384, 50000])
def test_wide_rows_stay_in_registers(width, arch):
    x, weight = np.empty((2, width), BFLOAT16), np.empty(width, np.float32)
    plan = _checked(NORM, (x, x, weight, x, True), {}).job.plans(samples.gpu(arch))[0]
    log = compiler.compile_cubin(source.assemble(plan._module), f"sm_{arch}", "-Xptxas=-v")[1]
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}


@pytest.mark.parametrize(
    ("kind", "limit", "shape", "dtype"),
    [
        ("silu", 2.5, (2, 3, 264), BFLOAT16),  # some values are just at the limit
        ("gelu", None, (301,), np.float32),
        ("gelu_tanh", None, (5, 130), np.float32),
    ],
)
def test_activation_of_two_arrays_and_of_halves(backend, kind, limit, shape, dtype):
    d_out, (gate, up) = normal(shape, dtype, 1), (3 * normal((2, *shape), float)).astype(dtype)
    op, bound = GatedActivationBackward(kind, limit), limit or np.inf
    assert limit is None or ((gate == limit).any() and (abs(up) == limit).any())
    expected = exact_gradients(
        lambda gate, up: ACTIVATIONS[kind](gate.clamp(max=bound)) * up.clamp(-bound, bound), d_out, gate, up
    )
    apart = backend.run(op, *map(backend.put, (d_out, gate, up)))
    (joined,) = backend.run(op, backend.put(d_out), backend.put(np.concatenate([gate, up], -1)))
    for result, exact in zip(
        [*map(backend.get, apart), *np.split(backend.get(joined), 2, -1)], 2 * expected, strict=True
    ):
        assert_rounded(result, exact, gate, 2e-5)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_slope_of_large_gates_saturates(backend, kind):
    gate = np.float32([-3e38, -1e4, -200, 0, 200, 1e4, 3e38])
    ones = backend.put(np.ones_like(gate))
    d_gate, _ = backend.run(GatedActivationBackward(kind), ones, backend.put(gate), ones)
    np.testing.assert_allclose(backend.get(d_gate), [0, 0, 0, 0.5, 1, 1, 1], atol=1e-6)
