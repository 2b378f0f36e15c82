"""Real JAX arrays and Paddle tensors through DLPack, and transformers' own rotary code."""

import time

import numpy as np
import pytest
import samples
from backends import CuPy, NumPy, assert_same_bits
from compat_calls import calls
from paddle_arrays import from_paddle, to_paddle

import cuops

GPU = pytest.mark.gpu


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=GPU)])
def jax_on(request):
    """The function that makes a JAX array on a device, and the backend that results come in there."""
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(request.param)[0]
    except RuntimeError:
        pytest.skip("this JAX has no CUDA")
    return (lambda array: jax.device_put(array, device)), NumPy() if request.param == "cpu" else CuPy()


@pytest.mark.parametrize("name", samples.NAMES)
def test_jax_arrays_are_read(jax_on, name):
    put, backend = jax_on
    sample = samples.make(name)
    placed = sample.on(backend)
    placed.arrays.update({key: put(array) for key, array in sample.arrays.items() if key not in sample.written})
    placed.check(backend.run(placed), backend.get)


@pytest.mark.parametrize("name", [name for name in samples.names_with("written") if name != "sampler_by_row"])
def test_jax_arrays_are_not_written(jax_on, name):
    """The sampler's `out` is left out, since JAX narrows int64."""
    sample = samples.make(name)
    placed = sample.map(jax_on[0])
    with pytest.raises(ValueError, match="is read-only or immutable"):
        placed()
    for written in sample.written:
        assert_same_bits(np.asarray(placed.arrays[written]), samples.make(name).arrays[written])


def test_jax_array_that_is_still_being_computed_and_then_dropped(jax_on):
    jax = pytest.importorskip("jax")
    put, backend = jax_on
    count_up = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, x: x + 1, x))
    quarter_turn, zeros = put(np.float32([[0, 1]])), put(np.zeros((4096, 2), np.float32))
    op = cuops.FusedRotary(2)
    results = [op(count_up(zeros + n), None, [0] * 4096, quarter_turn, inplace=False)[0] for n in range(4)]
    for n, result in enumerate(results):
        assert (backend.get(result) == [-200 - n, 200 + n]).all()


def test_jax_tracer_is_refused():
    jax = pytest.importorskip("jax")
    with pytest.raises(TypeError, match=r"^cu_seqlens_q is a \w+Tracer"):
        jax.jit(lambda offsets: cuops.AttnMaskQ()(offsets, offsets, None, 2))(np.int32([0, 2]))


@pytest.fixture
def paddle():
    return pytest.importorskip("paddle")


@pytest.mark.parametrize("name", samples.NAMES)
def test_paddle_tensors_are_read_and_written(paddle, name):
    placed = samples.make(name).map(lambda array: to_paddle(paddle, array))
    result = placed()
    assert all(isinstance(array, np.ndarray) for array in placed.new_arrays(result))
    placed.check(result, from_paddle)


def test_paddle_views_of_a_packed_buffer_are_written_in_place(paddle):
    qkv = np.random.default_rng(0).standard_normal((5, 8, 16), np.float32)
    positions, table = np.arange(5), samples.rope_table(5, 16)
    tensor = to_paddle(paddle, qkv)
    angles = [to_paddle(paddle, array) for array in (positions, table)]
    cuops.compat.fastdeploy.fused_rotary_position_encoding(tensor[:, :4], tensor[:, 4:6], *angles, 16, True)
    cuops.compat.fastdeploy.fused_rotary_position_encoding(qkv[:, :4], qkv[:, 4:6], positions, table, 16, True)
    assert_same_bits(tensor.numpy(), qkv)


def test_paddle_tensor_with_a_gradient_is_refused(paddle):
    query = paddle.to_tensor(np.ones((1, 2), np.float32), place=paddle.CPUPlace(), stop_gradient=False)
    with pytest.raises(ValueError, match="query cannot be shared through DLPack"):
        cuops.FusedRotary(2)(query, None, [0], np.float32([[0, 1]]))
    assert query.numpy().tolist() == [[1, 1]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=GPU)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_eager_rounding_equals_llama_bit_for_bit(device, dtype):
    torch = pytest.importorskip("torch")
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    generator = torch.Generator().manual_seed(0)
    query, key = (torch.randn(2, h, 50, 64, generator=generator).to(device, getattr(torch, dtype)) for h in (4, 2))
    positions = torch.randint(2048, (2, 50), generator=generator).to(device)
    angles = llama.LlamaRotaryEmbedding(llama.LlamaConfig(hidden_size=256, num_attention_heads=4)).to(device)
    cos, sin = (half[0] for half in angles(query, torch.arange(2048, device=device)[None]))
    expected = llama.apply_rotary_pos_emb(query, key, cos[positions], sin[positions])

    op = cuops.FusedRotary(64, rounding="eager")
    op(query.transpose(1, 2), key.transpose(1, 2), positions, (cos[:, :32], sin[:, :32]))
    for actual, wanted in zip((query, key), expected, strict=True):
        assert actual.view(torch.int16).equal(wanted.view(torch.int16))


def test_paddle_notices_a_write_to_a_tensor_that_it_has_saved(paddle):
    weight = paddle.to_tensor(np.ones((1, 2), np.float32), place=paddle.CPUPlace(), stop_gradient=False)
    query = to_paddle(paddle, np.float32([[1, 2]]))
    loss = (weight * query).sum()
    cuops.FusedRotary(2)(query, None, [1], np.eye(2))
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@GPU
def test_jax_array_can_be_donated_once_the_kernel_has_run():
    jax = pytest.importorskip("jax")
    query, table = jax.numpy.ones((4, 2)), jax.numpy.eye(2)
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    step(query + 1)
    cuops.FusedRotary(2)(query, None, [1] * 4, table, inplace=False)
    time.sleep(0.2)
    assert step(query).tolist() == [[2, 2]] * 4
    assert query.is_deleted()


@GPU
@pytest.mark.parametrize("name", ["flashinfer.apply_rope_with_cos_sin_cache", "vllm.fused_inv_rope_fp8_quant"])
def test_compat_gives_jax_arrays_on_a_gpu(name):
    jax, call = pytest.importorskip("jax"), calls()[name].map(lambda a: a.astype("i4") if a.dtype == "i8" else a)
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no CUDA")
    placed = call.map(jax.numpy.asarray)
    new = placed()
    assert all(isinstance(array, jax.Array) for array in new)
    call.check(placed, new, np.asarray)


LLAMA = cuops.RopeSpec.from_config({"model_type": "llama", "head_dim": 8})


def test_table_like_an_array(backend):
    like = backend.put(np.int32([1]))
    table = LLAMA.table(5, like=like)
    assert type(table) is type(like)
    np.testing.assert_allclose(backend.get(table), samples.rope_table(5, 8), atol=1e-7, strict=True)


def test_table_like_a_jax_array(jax_on):
    like = jax_on[0](np.int32([1]))
    table = LLAMA.table(5, like=like)
    assert (type(table), table.device) == (type(like), like.device)
    assert_same_bits(np.asarray(table), LLAMA.table(5))


def test_table_like_a_paddle_parameter(paddle):
    table = LLAMA.table(5, like=paddle.to_tensor([1.0], place=paddle.CPUPlace(), stop_gradient=False))
    assert type(table) is paddle.Tensor
    assert_same_bits(table.numpy(), LLAMA.table(5))


def test_table_like_what_is_no_array():
    with pytest.raises(TypeError, match=r"^like is a str"):
        LLAMA.table(5, like="cuda")
