"""A patched model's LoRA layers give what PEFT's own code gives, without its float32 copies of the activations."""

import copy
import pickle

import pytest
from small_models import assert_close, batch, build, torch

import cuops

peft = pytest.importorskip("peft")
pytest.importorskip("cuops.transformers")


@pytest.fixture(autouse=True)
def every_call_is_large(monkeypatch):
    monkeypatch.setattr("cuops._integrations.transformers.adapters._LEAST_ELEMENTS", 0)


def pair(device="cpu", targets=("q_proj",), **options):
    """A model in bfloat16 with adapters in float32, and its patched copy."""
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, **{"lora_alpha": 20, **options})
    stock = peft.get_peft_model(
        build("llama", "sdpa", num_hidden_layers=1, attention_bias=True).to(device, torch.bfloat16), config
    ).train()
    cuops.patch(model := copy.deepcopy(stock))
    return stock, model


def layer_of(model):
    return model.base_model.model.model.layers[0].self_attn.q_proj


def normal(seed, device="cpu"):
    return torch.randn(3, 50, 64, generator=torch.Generator().manual_seed(seed)).to(device, torch.bfloat16)


def results(model, device="cpu", dtype=torch.bfloat16, **options):
    """The layer's result, and the gradients of its input and its trained weights."""
    layer, x = layer_of(model), normal(0, device).to(dtype).requires_grad_()
    torch.manual_seed(0)
    out, trained = layer(x, **options), [each for each in layer.parameters() if each.requires_grad]
    return out, *torch.autograd.grad(out, [x, *trained], normal(1, device).to(out.dtype), materialize_grads=True)


def calls_in_cuops(model):
    return cuops.report(model)._also_ran["adapter"]


@pytest.mark.parametrize("autocast", [False, True])
def test_adapter_keeps_the_precision_of_float32(autocast, model_device):
    stock, model = pair(model_device)
    with torch.autocast(model_device, torch.bfloat16, enabled=autocast):
        ours, own = results(model, model_device), results(stock, model_device)
    exact = results(stock.double(), model_device, torch.float64)
    assert calls_in_cuops(model) == 1 and [each.dtype for each in ours] == [each.dtype for each in own]
    for found, rounded, right in zip(ours[:2], own, exact, strict=False):
        assert (found - right).norm() < 1.1 * (rounded - right).norm()
    for found, right in zip(ours[2:], exact[2:], strict=True):
        assert (found - right).norm() < 2e-5 * right.norm()


def test_dropout():
    """On the CPU, the mask does not depend on the dtype."""
    stock, model = pair(lora_dropout=0.3)
    for ours, own in zip(results(model), results(stock), strict=True):
        assert_close(ours, own, 1e-2)
    assert calls_in_cuops(model) == 1


def test_input_and_result_may_be_overwritten_and_nothing_large_is_saved_in_float32():
    def run(model):
        x = normal(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
            layer_of(model)(x)
        x += layer_of(model)(x).mul_(2)
        x.backward(normal(1))
        return layer_of(model).lora_A["default"].weight.grad

    saved, (stock, model) = [], pair()
    ours = run(model)
    assert [each.dtype for each in saved if each.numel() >= normal(0).numel()] == [torch.bfloat16]
    assert_close(ours, run(stock), 1e-4)


def test_second_derivative_and_a_batch_of_gradients(model_device):
    def run(model):
        layer, x = layer_of(model), normal(0, model_device).requires_grad_()
        inputs, out = [x, layer.lora_A["default"].weight, layer.lora_B["default"].weight], layer(x)
        rows = torch.stack([normal(seed, model_device) for seed in (1, 2)])
        batched = torch.autograd.grad(out, inputs, rows, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(out.float().square().sum(), inputs, create_graph=True)
        return *batched, *torch.autograd.grad(sum(each.float().square().sum() for each in first), inputs)

    for ours, own in zip(*map(run, pair(model_device)[::-1]), strict=True):
        assert_close(ours, own, 2e-2)


def test_whole_model_under_a_checkpoint(model_device):
    def gradients(model):
        model.gradient_checkpointing_enable({"use_reentrant": False})
        tokens = batch(length=40, device=model_device)[0]
        model(input_ids=tokens, labels=tokens).loss.backward()
        return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])

    stock, model = pair(model_device, "all-linear")
    exact = gradients(copy.deepcopy(stock).float())
    assert (gradients(model) - exact).norm() < 1.5 * (gradients(stock) - exact).norm()
    assert calls_in_cuops(model) == 2 * 7 and "fell back" not in str(cuops.report(model))


def add_and_switch(model):
    torch.manual_seed(0)
    model.add_adapter("other", peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model.set_adapter("other")


CHANGES = {
    "disabled": lambda model: model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "scaled": lambda model: layer_of(model).scale_layer(3),
    "another adapter": add_and_switch,
    "hook": lambda model: layer_of(model).lora_B["default"].register_forward_hook(lambda _, given, out: -out),
    "trained bias": lambda model: layer_of(model).base_layer.bias.requires_grad_(),
    "adapter in bfloat16": lambda model: model.bfloat16(),
}


def assert_runs_pefts_code(stock, model, **options):
    assert all(map(torch.equal, results(model, **options), results(stock, **options)))
    assert not calls_in_cuops(model)


@pytest.mark.parametrize("change", CHANGES)
def test_change_after_the_patch(change):
    stock, model = pair()
    for each in (stock, model):
        CHANGES[change](each)
    assert_runs_pefts_code(stock, model)
    assert "The adapter of Linear fell back in 1 call" in str(cuops.report(model))


def test_scaling_that_becomes_a_tensor_of_the_same_value():
    """PEFT's hot swapping makes it a tensor, and a user may train it."""

    def run(model):
        scaling = layer_of(model).scaling
        scaling["default"] = torch.tensor(scaling["default"], requires_grad=True)
        return torch.autograd.grad(layer_of(model)(normal(0)), scaling["default"], normal(1))[0]

    stock, model = pair()
    assert torch.equal(run(model), run(stock))
    assert "its scaling is a tensor" in str(cuops.report(model))


@pytest.mark.parametrize("options", [{"use_dora": True}, {"r": 4}])
def test_other_adapters_are_left(options):
    stock, model = pair(**options)
    assert_runs_pefts_code(stock, model)
    assert "Left the adapter of 1 Linear" in str(cuops.report(model))


def test_other_calls_run_pefts_code(monkeypatch):
    stock, model = pair()
    assert_runs_pefts_code(stock, model, adapter_names=["default", "__base__", "default"])
    for context in (torch.autocast("cpu", torch.float16), torch.overrides.BaseTorchFunctionMode()):
        with context:
            assert_runs_pefts_code(stock, model)
    with monkeypatch.context() as patch:
        patch.setattr(peft.tuners.lora.layer.Linear, "_cast_input_dtype", lambda _, x, dtype: 2 * x.to(dtype))
        assert_runs_pefts_code(stock, model)
    monkeypatch.undo()
    assert_runs_pefts_code(stock, model)  # the call is small


def test_compiled_layer_runs_pefts_code():
    stock, model = pair()
    layer_of(model).compile(fullgraph=True, backend="eager")
    assert_runs_pefts_code(stock, model)


def test_pickle_save_and_merge(tmp_path):
    stock, model = pair()
    results(twin := pickle.loads(pickle.dumps(model)))
    assert calls_in_cuops(twin) == 1
    for name, each in (("stock", stock), ("patched", model)):
        each.save_pretrained(tmp_path / name)
    assert len({(tmp_path / name / "adapter_model.safetensors").read_bytes() for name in ("stock", "patched")}) == 1
    merged = [each.merge_and_unload().model.layers[0].self_attn.q_proj.weight for each in (stock, model)]
    assert torch.equal(*merged)
