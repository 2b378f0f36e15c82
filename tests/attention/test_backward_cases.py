"""Attention's gradients on inputs that have known answers, odd layouts or bad indices."""

import dataclasses
import re

import numpy as np
import pytest
import samples
from backends import assert_same_bits
from gradient_oracle import Case
from test_backward import ALL, ON_KERNELS, like, without_repair  # noqa: F401 (a fixture)

import cuops
from cuops._core.plannable import _checked
from cuops._ops.attention.packed import AttentionBackward
from cuops._runtime.compiler import compile_cubin
from cuops._runtime.plan import scratch_of

on_each_path = pytest.mark.parametrize("backend", ["numpy", *ON_KERNELS], indirect=True)
on_each_kernel = pytest.mark.parametrize("name", ["packed", "Hopper, packed"])


def heads(*firsts):
    """One head of 8 elements, of which only the first is not 0."""
    return np.pad(np.float16(firsts)[:, None, None], [(0, 0), (0, 0), (0, 7)])


def gradients(backend, d_out, query, key, value, *offsets, sinks=None, **settings):
    """With a scale of 1, and the forward pass on the host."""
    op, options = cuops.Attention(causal=False, scale=1.0, **settings), {} if sinks is None else {"sinks": sinks}
    arrays = d_out, query, key, value, *op(query, key, value, *offsets, **options, return_lse=True)
    options = {name: backend.put(array) for name, array in options.items()}
    return [backend.get(array) for array in backend.run(op.backward, *map(backend.put, arrays), *offsets, **options)]


@on_each_path
def test_one_query_and_one_key(backend):
    d_out, *inputs = np.random.default_rng(0).integers(-20, 20, (4, 1, 1, 8)).astype(np.float16)
    d_query, d_key, d_value = gradients(backend, d_out, *inputs)
    assert not d_query.any() and not d_key.any()
    assert_same_bits(d_value, d_out)


@on_each_path
@pytest.mark.parametrize(("queries", "keys"), [(64, 64), (1, 128), (3, 5)])
def test_equal_keys_with_very_low_scores(backend, queries, keys):
    """A key past the end is read as zeros. Its weight would be exp(120), were it not masked."""
    values = heads(*np.arange(keys) % 2 * 2)
    d_query, d_key, d_value = gradients(
        backend, heads(*[1] * queries), heads(*[-120] * queries), heads(*[1] * keys), values
    )
    np.testing.assert_allclose(d_query, 0, atol=1e-3)
    np.testing.assert_allclose(d_key, -120 * queries / keys * (values - values.mean(axis=0)), rtol=3e-3)
    np.testing.assert_allclose(d_value, heads(*[queries / keys] * keys), rtol=1e-3)


@on_each_path
def test_softcap(backend):
    d_query, d_key, _ = gradients(backend, heads(1), heads(1), heads(0, 2), heads(0, 1), softcap=1.0)
    np.testing.assert_allclose([*d_query[:, 0, 0], *d_key[:, 0, 0]], [0.02824, -0.19986, 0.01412], rtol=3e-3)


@on_each_path
@pytest.mark.parametrize(("sink", "expected"), [(0, -0.25), (-np.inf, 0), (np.inf, 0)])
def test_sink(backend, sink, expected):
    d_sinks = gradients(backend, heads(1), heads(0), heads(0), heads(1), sinks=np.float32([sink]))[3]
    assert d_sinks.dtype == np.float32
    np.testing.assert_allclose(d_sinks, [expected], rtol=1e-5)


@on_each_path
@on_each_kernel
@pytest.mark.parametrize("lengths", [(4, 0), (0, 4)], ids=["no keys", "no queries"])
def test_zeros_if_one_side_is_empty(backend, pretend, name, lengths):
    """The rows of the other side hold NaN, and under the emulator all scratch starts as nonsense."""
    arch, case = like(name, [lengths], padding=0)
    pretend(backend, arch)
    case.check(backend)


@on_each_path
@pytest.mark.parametrize("name", ["Hopper, packed", pytest.param("wide values", marks=pytest.mark.variant)])
@pytest.mark.parametrize("axes", [(0, 0, 0), (0, 1, 1)], ids=["after a sum", "the same for each token"])
def test_broadcast_d_out(backend, pretend, name, axes):
    arch, case = like(name, [(9, 140)], padding=0)
    d_out = case.inputs["d_out"][0]
    part = d_out[tuple(slice(None if kept else 1) for kept in axes)].copy()
    d_out[...] = part
    backend.write(buffer := backend.buffer(part.nbytes), 0, part.ravel().view(np.uint8))
    strides = [kept * stride // 2 for kept, stride in zip(axes, part.strides, strict=True)]
    pretend(backend, arch)
    case.check(backend, d_out=backend.view(buffer, part.dtype, d_out.shape, strides, 0))


@on_each_path
@on_each_kernel
def test_rows_of_d_out_past_two_to_the_31(backend, pretend, name):
    arch, case = like(name, [(3, 9)], padding=0)
    d_out, stride = case.arrays["d_out"], 2**30 + 9728
    buffer = backend.buffer(2 * (2 * stride + d_out[0].size))
    for token, row in enumerate(d_out):
        backend.write(buffer, 2 * token * stride, row.ravel().view(np.uint8))
    pretend(backend, arch)
    case.check(backend, d_out=backend.view(buffer, d_out.dtype, d_out.shape, [stride, d_out.shape[2], 1], 0))


@on_each_path
def test_parts_of_the_keys_add_up_to_the_whole(backend, pretend):
    """As in ring attention, where each part gets the merged result."""
    arch, case = like("Hopper, packed", [(20, 90)], padding=0, settings={"causal": False})
    pretend(backend, arch)
    parts = []
    for own in (slice(0, 33), slice(33, 90)):
        arrays = {name: backend.put(case.arrays[name][own]) for name in ("key", "value")}
        parts.append(case.run(backend, **arrays, cu_seqlens_k=backend.put(np.int64([0, own.stop - own.start]))))
    d_queries, d_keys, d_values = zip(*parts, strict=True)
    case.assert_close([np.add(*d_queries), np.concatenate(d_keys), np.concatenate(d_values)])


@on_each_path
@on_each_kernel
@pytest.mark.parametrize(
    ("argument", "offsets"),
    [
        ("cu_seqlens_q", [0, 140, 3, 143]),
        ("cu_seqlens_q", [5, 70, 140, 2**31 - 1]),
        ("cu_seqlens_k", [0, 140, -7, 143]),
        ("cu_seqlens_k", [0, 70, 140, 2**40]),
    ],
)
def test_bad_offsets_are_reported_and_nothing_hangs(backend, pretend, name, argument, offsets):
    arch, case = like(name, [(70, 70), (70, 70), (3, 3)], padding=0)
    pretend(backend, arch, 2)
    with pytest.raises(IndexError, match=argument):
        case.run(backend, **{argument: backend.put(np.array(offsets, case.arrays[argument].dtype))})


@pytest.mark.parametrize("version", [2, 3])
def test_flash_attentions_lse(version):
    """It has its heads first, and in version 2 is +inf for a query without keys."""
    case = Case([(9, 4), (5, 7)], d_lse=True)
    case.op = cuops.Attention._from_settings({"causal": True, "_flash_version": version})
    lse = np.where(case.arrays["lse"] == -np.inf, case.op._empty_lse, case.arrays["lse"])
    case.assert_close(case.call(case.arrays | {"lse": lse.T, "d_lse": case.arrays["d_lse"].T}))


@pytest.mark.parametrize(
    ("argument", "change", "error"),
    [
        ("d_out", lambda array: array[1:], ValueError),
        ("d_out", lambda array: array.astype(np.float32), TypeError),
        ("out", lambda array: array[..., :8], ValueError),
        ("lse", lambda array: array.T, ValueError),
        ("d_lse", lambda array: array.astype(np.float16), TypeError),
    ],
)
def test_wrong_arguments(argument, change, error):
    case = dataclasses.replace(ALL["packed"][1], lengths=[(5, 5)])
    with pytest.raises(error, match=f"^{argument} has"):
        case.call(case.arrays | {argument: change(case.arrays[argument])})


def test_deterministic_is_a_flag():
    with pytest.raises(TypeError, match="deterministic"):
        cuops.MaskedAttention(deterministic=1)


@pytest.mark.parametrize("arch", [75, 80, 90, 120])
def test_every_head_size_fits_shared_memory_and_scratch_is_linear(arch):
    """The arrays are never touched, and so take no memory."""
    gpu, sizes, tokens = samples.gpu(arch), [8, 32, 64, 72, 96, 128, 136, 192, 256, 264, 512], 2**16
    for head_size in sizes:
        for value_size in sizes:
            shapes = (8, value_size), (8, head_size), (2, head_size), (2, value_size), (8, value_size)
            arrays = [np.empty((tokens, *shape), np.float16) for shape in shapes]
            rest = np.empty((tokens, 8), np.float32), np.empty(tokens // 4, np.int32)
            plans = _checked(AttentionBackward(), (*arrays, *rest), {}).job.plans(gpu)
            assert max(plan._shared_bytes for plan in plans) <= gpu.shared_bytes
            scratch = sum(layout.size * layout.itemsize for layout in scratch_of(plans))
            assert scratch <= 4 * sum(array.size for array in arrays[1:4]) + 2**26


@pytest.mark.parametrize("arch", [90, *[pytest.param(arch, marks=pytest.mark.variant) for arch in (75, 80, 120)]])
@pytest.mark.parametrize("size", [64, 80, 128, 256])
def test_main_kernel_compiles_at_the_sizes_of_models(arch, size):
    """With a few registers more, ptxas would have each wgmma wait for the one before."""
    query, key = (np.empty((1024, heads, size), np.float16) for heads in (32, 8))
    arguments = query, query, key, key, query, np.empty((1024, 32), np.float32), [0, 1024]
    plan = _checked(AttentionBackward(), arguments, {}).job.plans(samples.gpu(arch))[1]
    assert plan.kernel == "differentiate"
    _, log = compile_cubin(plan.source, "sm_90a" if arch == 90 else f"sm_{arch}", "--ptxas-options=-v")
    assert "serialized" not in log and "warning" not in log.lower(), log
    assert max(map(int, re.findall(r"(\d+) bytes spill", log))) <= 128, log
