"""`cuops.report`: what has run in cuops, what has not, and why."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from small_models import LAYERS, batch, build, counting_ops, patched, torch, transformers

import cuops

A_PASS = {"attention": LAYERS, "rotary": LAYERS, "norm": 2 * LAYERS + 1, "activation": LAYERS}


def passes(count):
    return {kind: count * calls for kind, calls in A_PASS.items()} | {"generate": 0}


@torch.no_grad()
def run(model, **options):
    model(batch()[0], **options)


def test_counts_since_the_patch():
    model = build("llama", "sdpa")
    first = cuops.patch(model)
    with counting_ops() as counts:
        run(model)
        model(batch()[0])  # with gradients
    with torch.overrides.BaseTorchFunctionMode():
        run(model)
    report = cuops.report(model)
    assert (report.replaced, report.ran, report.fell_back) == (A_PASS, passes(2), passes(1))
    assert counts.total() == sum(report.ran.values())
    assert "The norm of LlamaRMSNorm fell back in 5 calls: a mode of PyTorch's is on" in str(report)
    assert first.ran == first.fell_back == cuops.patch(model).ran == passes(0)


def test_each_reason_has_a_line(monkeypatch):
    model = patched("llama")
    run(model, attention_mask=torch.zeros(3, 1, 9, 9))
    run(model, output_attentions=True)
    model.model.norm.variance_epsilon = 1.0
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.neg)
    run(model)
    report = cuops.report(model)
    assert report.fell_back == {"attention": 2 * LAYERS, "rotary": LAYERS, "norm": 1, "activation": 0, "generate": 0}
    assert report.replaced == A_PASS | {"rotary": 0, "norm": 2 * LAYERS}
    for reason in (
        "2 calls: its mask is the caller's own",
        "2 calls: its weights are asked for",
        "2 calls: rotate_half has been replaced since the patch",
        "1 call: variance_epsilon has changed since the patch",
    ):
        assert reason in str(report)


def test_modules_that_never_run():
    model = patched("llama")
    model.config.num_hidden_layers = 1
    run(model)
    report = cuops.report(model)
    assert report.ran == {"attention": 1, "rotary": 1, "norm": 3, "activation": 1, "generate": 0}
    assert "No eager call has reached the norm of 2 LlamaRMSNorm." in str(report)


def test_forward_that_is_assigned_to_an_instance():
    model = patched("llama")
    model.model.norm.forward = torch.neg
    assert cuops.report(model).replaced == A_PASS | {"norm": 2 * LAYERS}
    assert "norm of 1 LlamaRMSNorm: its forward has been replaced on the instance" in str(cuops.report(model))


def test_experts_whose_implementation_changes():
    model = build("mixtral")
    model.set_experts_implementation("eager")
    cuops.patch(model)
    for name, count in (("eager", 0), ("batched_mm", LAYERS), ("eager", 0)):
        model.set_experts_implementation(name)
        before = cuops.report(model)
        run(model)
        assert (
            before.replaced["activation"] == cuops.report(model).ran["activation"] - before.ran["activation"] == count
        )


def test_model_that_is_loaded_with_cuops():
    pytest.importorskip("cuops.transformers")
    model = patched("llama", "cuops")
    run(model)
    assert (cuops.report(model).replaced, cuops.report(model).ran) == (A_PASS, passes(1))


def test_model_that_is_not_patched():
    model = patched("bloom")
    assert cuops.report(model).replaced == dict.fromkeys(A_PASS, 0)
    cuops.unpatch(model)
    with pytest.raises(ValueError, match="model is not patched"):
        cuops.report(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_counts_for_itself(duplicate):
    model = patched("llama")
    run(model)
    twin = duplicate(model)
    run(twin)
    assert (cuops.report(model).ran, cuops.report(twin).ran) == (passes(1), passes(2))


def test_threads():
    models = patched("llama"), patched("llama")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [models[0], models[1], models[0]] * 8))
    assert [cuops.report(model).ran for model in models] == [passes(16), passes(8)]
