"""Under any PyTorch mode or tracer, an op is right or is refused with a message."""

import dataclasses
import re

import numpy as np
import pytest
import samples
from backends import Torch, TorchCpu, run_python

import cuops

torch = pytest.importorskip("torch")
from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

every_op = pytest.mark.parametrize("name", samples.NAMES)
every_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def tensors_of(name, device="cpu", tokens=5, seed=0):
    backend = TorchCpu() if device == "cpu" else Torch()
    return samples.make(name, tokens, seed).map(lambda array: backend.put(array).clone()), backend.get


class Layer(torch.nn.Module):
    """A sample's call on any tensors. It returns the new ones."""

    def __init__(self, sample):
        super().__init__()
        self.sample = sample

    def forward(self, tensors):
        sample = dataclasses.replace(self.sample, arrays=dict(zip(self.sample.arrays, tensors, strict=True)))
        return tuple(sample.new_arrays(sample()))


def arguments(sample):
    return (list(sample.arrays.values()),)


def assert_unchanged(placed, get):
    for name, tensor in placed.arrays.items():
        assert get(tensor).tobytes() == placed.origin.arrays[name].tobytes()


TRACERS = {
    "make_fx": lambda layer, inputs: make_fx(layer)(*inputs),
    "make_fx, pre-dispatch": lambda layer, inputs: make_fx(layer, pre_dispatch=True)(*inputs),
    "make_fx, fake": lambda layer, inputs: make_fx(layer, tracing_mode="fake")(*inputs),
    "export": lambda layer, inputs: torch.export.export(layer, inputs).module(),
}


@every_op
@every_device
@pytest.mark.parametrize("tracer", TRACERS)
def test_traced_graph_holds_the_op(name, device, tracer):
    (example, _), (placed, get) = tensors_of(name, device), tensors_of(name, device, seed=1)
    example()  # so that the op remembers such a call
    graph = TRACERS[tracer](Layer(example), arguments(example))
    placed.check(graph(*arguments(placed)), get)


@every_op
@every_device
def test_jit_trace_is_refused(name, device):
    placed, get = tensors_of(name, device)
    tensors_of(name, device)[0]()
    with pytest.raises(RuntimeError, match=r"torch\.jit\.trace cannot"):
        torch.jit.trace(Layer(placed), arguments(placed))
    assert_unchanged(placed, get)


@every_op
@pytest.mark.parametrize("transform", ["functionalize", "vmap"])
def test_tensors_of_a_transform_are_refused(name, transform):
    placed, get = tensors_of(name)
    layer = Layer(placed)
    with pytest.raises(ValueError, match=r"transform of torch\.func"):
        if transform == "vmap":
            torch.func.vmap(layer)([tensor[None] for tensor in placed.arrays.values()])
        else:
            torch.func.functionalize(lambda tensors: layer([tensor[None][0] for tensor in tensors]))(*arguments(placed))
    assert_unchanged(placed, get)


@every_op
def test_plain_tensors_inside_a_transform_or_a_mode(name):
    (placed, get), results = tensors_of(name), []
    torch.func.functionalize(lambda: results.append(placed()))()
    placed.check(results[0], get)
    other, _ = tensors_of(name)
    with FlopCounterMode(display=False):
        result = other()
    other.check(result, get)


@every_op
def test_fake_tensors_give_the_shapes_and_real_ones_are_refused(name):
    placed, get = tensors_of(name)
    expected = [
        (tensor.shape, tensor.stride(), tensor.dtype) for tensor in Layer(placed)(*arguments(tensors_of(name)[0]))
    ]
    with FakeTensorMode() as mode:
        new = Layer(placed)([mode.from_tensor(tensor) for tensor in placed.arrays.values()])
        with pytest.raises(TypeError, match="is a real tensor under FakeTensorMode"):
            placed()
    assert [(tensor.shape, tensor.stride(), tensor.dtype) for tensor in new] == expected
    assert_unchanged(placed, get)


def test_arrays_of_two_libraries_run_in_a_mode_but_cannot_be_traced():
    rotary, table = cuops.FusedRotary(2), np.eye(2, dtype=np.float32)
    with FlopCounterMode(display=False):
        assert rotary(torch.tensor([[1.0, 2.0]]), None, [1], table)[0].tolist() == [[-2, 1]]
    with pytest.raises(TypeError, match="needs to be a PyTorch tensor"):
        make_fx(lambda query: rotary(query, None, [1], table))(torch.ones(1, 2))


@pytest.mark.parametrize("inplace", [True, False])
def test_forward_mode_is_refused(inplace):
    with forward_ad.dual_level():
        query = forward_ad.make_dual(torch.ones(1, 2), torch.tensor([[1.0, 2.0]]))
        with pytest.raises(ValueError, match="query has a tangent"):
            cuops.FusedRotary(2)(query, None, [1], torch.eye(2), inplace=inplace)
        assert cuops.FusedRotary(2)(torch.ones(1, 2), None, [1], torch.eye(2))[0].tolist() == [[-1, 1]]


@every_op
@every_device
@pytest.mark.parametrize("keep", [0, 0.99])
def test_view_of_a_storage_that_was_resized(name, device, keep):
    placed, _ = tensors_of(name, device)
    placed()
    for argument, tensor in placed.arrays.items():
        view = torch.empty((2, *tensor.shape), dtype=tensor.dtype, device=device)[1]
        view.untyped_storage().resize_(int(2 * view.nbytes * keep))
        with pytest.raises(ValueError, match=f"({re.escape(argument)}|out.*) has had its storage freed or shrunk"):
            placed.replace(**{argument: view})()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_conjugated_and_quantised_tensors_are_refused():
    merge, target = cuops.MergePrefillDecode(1, 1), torch.zeros(1, 1, dtype=torch.complex64)
    with pytest.raises(ValueError, match="decoder_res is a conjugated view"):
        merge(target, torch.tensor([[1j]]).conj(), [0], [1], [1], [0])
    quantised = [torch.quantize_per_tensor(torch.ones(1, 1), scale, 0, torch.qint8) for scale in (0.5, 0.25)]
    with pytest.raises(ValueError, match="encoder_res is a quantised tensor"):
        merge(*quantised, [0], [1], [1], [0])


@every_device
@pytest.mark.parametrize(
    ("part", "cached"), [(slice(2, None), [1, 2]), (slice(None), [0, 0, 1, 2])], ids=["slice", "whole"]
)
def test_clone_that_inductor_removes(device, part, cached):
    op = cuops.RotaryAppend(cuops.FusedRotary(4, rotary_offset=2))

    def layer(x, table, key_cache, value_cache):
        query, key = x + 1, x * 1.0
        op(query, key, key[..., part].clone(), [1], table, key_cache, value_cache, [0])
        return key

    caches = torch.zeros(1, 1, 1, 4, device=device), torch.zeros(1, 1, 1, len(cached), device=device)
    x = torch.tensor([[[0.0, 0, 1, 2]]], device=device)
    for function in (layer, lambda key, *rest: op(key + 1, key, key[..., part].clone(), [1], *rest, [0])[1]):
        assert torch.compile(function, fullgraph=True)(x.clone(), torch.eye(2, device=device), *caches).tolist() == [
            [[0, 0, -2, 1]]
        ]
        assert [cache.flatten().tolist() for cache in caches] == [[0, 0, -2, 1], cached]


def test_written_clone_of_another_written_tensor():
    def layer(query):
        return cuops.FusedRotary(2)(query, query.clone(), [1], torch.eye(2))

    assert [each.tolist() for each in torch.compile(layer, fullgraph=True)(torch.tensor([[1.0, 2]]))] == [[[-2, 1]]] * 2


@every_device
def test_written_clone_of_a_slice_of_an_input(device):
    def layer(x, table):
        query, key = x[:, :1].clone(), x[:, 1:2].clone()
        return cuops.FusedRotary(2)(query, key, [1], table)

    x = torch.tensor([[[1.0, 2], [3, 4]]], device=device)
    results = torch.compile(layer, fullgraph=True)(x, torch.eye(2, device=device))
    assert [each.tolist() for each in (*results, x)] == [[[[-2, 1]]], [[[-4, 3]]], [[[1, 2], [3, 4]]]]


def test_upload_that_a_graph_would_miss_is_refused():
    spec, x = cuops.RopeSpec.from_config({"model_type": "llama", "head_dim": 2}), torch.ones(1, 2)
    for trace in (lambda function: make_fx(function)(x), lambda function: torch.jit.trace(function, x)):
        with pytest.raises(TypeError, match=r"like .* cannot trace"):
            trace(lambda x: spec.table(4, like=x))
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(TypeError, match="position_ids is a list"):
        spec.op().plan(x, None, [0], x)


class Step(torch.nn.Module):
    def forward(self, query, key, positions, table, cache, offsets):
        cuops.RotaryAppend(cuops.FusedRotary(4, is_neox=False), norm_eps=0.5)(
            query, key, -key, positions, table, cache[0], cache[1], positions, k_scale=0.5, v_scale=2
        )
        mask = cuops.AttnMaskQ(window=3)(offsets, offsets, kv_token_num=query.shape[0])
        return *cuops.BlockQuant(scales="exact")(query), mask, cuops.AttnMaskQ()(offsets, offsets)


def step_inputs(tokens, device):
    torch.manual_seed(tokens)
    tensors = torch.randn(tokens, 2, 4), torch.randn(tokens, 1, 4), torch.arange(tokens), torch.randn(64, 4)
    tensors += torch.zeros(2, 8, 8, 1, 4, dtype=torch.uint8), torch.tensor([0, 2, tokens])
    return tuple(tensor.to(device) for tensor in tensors)


@every_device
@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_saved_program_runs_in_a_new_process_at_another_token_count(tmp_path, device, strict):
    tokens = {0: torch.export.Dim("tokens", max=64)}
    shapes = (tokens, tokens, tokens, None, None, None)
    program = torch.export.export(Step(), step_inputs(5, device), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, tmp_path / "step.pt2")
    inputs = step_inputs(11, device)
    torch.save((step_inputs(11, device), Step()(*inputs), inputs), tmp_path / "tensors.pt")
    run_python(
        f"""
import torch, cuops.torch
inputs, results, written = torch.load({str(tmp_path / "tensors.pt")!r})
new = torch.export.load({str(tmp_path / "step.pt2")!r}).module()(*inputs)
torch.testing.assert_close((new, inputs), (results, written), rtol=0, atol=0)
"""
    )


def test_exported_program_refuses_a_gradient():
    placed, _ = tensors_of("merge_states")
    program = torch.export.export(Layer(placed), arguments(placed)).module()
    placed.arrays["value_a"].requires_grad_()
    with pytest.raises(ValueError, match="value_a requires a gradient"):
        program(*arguments(placed))


def test_older_pytorch_is_named(monkeypatch):
    from cuops._integrations.torch import operators

    monkeypatch.setattr(operators, "SUPPORTED", False)
    torch.compiler.reset()
    for name in ("rotary", "mask"):
        placed, get = tensors_of(name)
        with pytest.raises(Exception, match=r"needs PyTorch 2\.11 or later"):
            torch.compile(placed.op, fullgraph=True, backend="eager")(*placed.arrays.values())
        placed.check(placed(), get)
