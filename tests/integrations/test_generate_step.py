"""The recorded step of a patched `generate`: its logits and each layer's cache against float32, and what is fused."""

import copy

import pytest
from small_models import CACHE, FAMILIES, LAYERS, assert_close, batch, build, counting_ops, torch, transformers

import cuops
from cuops._integrations.transformers.generation.choice import Choice

FUSED = ("llama", "mistral", "qwen2", "qwen3", "phi3", "olmo2", "gemma2", "gemma3_text")
STEPS = 7


def generate_with_logits(model, tokens, kept, monkeypatch):
    latest, logits, choose = [], [], Choice.choose

    def note(choice, own, lengths):
        latest[:] = [own]  # a replay writes to the same array
        choose(choice, own, lengths)

    def criterion(ids, scores):
        logits.append(latest[0].float().clone())
        return False

    monkeypatch.setattr(Choice, "choose", note)
    options = {"max_new_tokens": STEPS, "stopping_criteria": [criterion], "return_dict_in_generate": True}
    return model.generate(tokens, attention_mask=kept, do_sample=False, **options), torch.stack(logits, 1)


@torch.no_grad()
def own_steps(model, ids, kept):
    """The logits and the cache of the model's own code, which is fed these tokens one by one."""
    cache, logits, start = transformers.DynamicCache(config=model.config), [], 0
    kept = torch.nn.functional.pad(kept, (0, STEPS), value=1)
    positions = (kept.cumsum(1) - 1).clamp(min=0)
    for end in range(ids.shape[1] - STEPS, ids.shape[1]):
        inputs = {"attention_mask": kept[:, :end], "position_ids": positions[:, start:end], CACHE: cache}
        logits.append(model(ids[:, start:end], **inputs).logits[:, -1].float())
        start = end
    return torch.stack(logits, 1), cache


def check_against_float32(model, monkeypatch, copies=1):
    """In 16 bits, the error is at most twice that of the model's own code."""
    tokens, kept = (each.repeat(copies, 1) for each in batch("left", device=model.device))
    stock = copy.deepcopy(model)
    cuops.patch(model)
    result, logits = generate_with_logits(model, tokens, kept, monkeypatch)
    assert cuops.report(model).ran["generate"] == 1, cuops.report(model)
    assert torch.equal(result.sequences[:, -STEPS:], logits.argmax(-1))

    def arrays(logits, cache):
        return [logits, *[array[:, :, 1 - STEPS :] for layer in cache.layers for array in (layer.keys, layer.values)]]

    own = arrays(*own_steps(stock, result.sequences, kept))
    exact = arrays(*own_steps(stock.float(), result.sequences, kept))
    for ours, rounded, right in zip(arrays(logits, result[CACHE]), own, exact, strict=True):
        assert ours.shape == right.shape
        assert (ours - right).norm() <= 2 * (rounded - right).norm() + 2e-5 * right.norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer(family, model_device, monkeypatch):
    # In 16 bits, a router's near tie would hide all else.
    dtype = torch.float16 if model_device == "cuda" and family in FUSED else torch.float32
    check_against_float32(build(family).to(model_device, dtype), monkeypatch)


@pytest.mark.parametrize("copies", [1, 4, 7])
@pytest.mark.parametrize(("family", "attention"), [("qwen2", "sdpa"), ("qwen3", "cuops")])
def test_any_batch_size(family, attention, copies, model_device, monkeypatch):
    """3, 12 and 21 sequences: the linear kernel for 8 tokens, that for 16, and the matrix library."""
    dtype = torch.bfloat16 if model_device == "cuda" else torch.float32
    check_against_float32(build(family, attention).to(model_device, dtype), monkeypatch, copies)


@pytest.mark.parametrize("family", ["granite", "cohere", "gpt2", "gpt_neox", "smollm3", "starcoder2", "glm4"])
def test_layers_of_other_kinds(family, monkeypatch):
    """Multipliers, parallel branches, LayerNorms, learned positions, layers without a rotation, and other pairings."""
    changes = {"granite": {"residual_multiplier": 0.3}, "smollm3": {"no_rope_layer_interval": 2}}.get(family, {})
    check_against_float32(build(family, **changes), monkeypatch)


@pytest.mark.parametrize("family", FUSED)
def test_what_is_fused(family, model_device):
    model = build(family).to(model_device, torch.float16 if model_device == "cuda" else torch.float32)
    cuops.patch(model)
    tokens, _ = batch(device=model_device)
    with counting_ops() as prefill:
        model.generate(tokens, max_new_tokens=1)
    with counting_ops() as counts:
        model.generate(tokens, max_new_tokens=5)
    passes = 1 if model_device == "cuda" else 5  # without a graph, a trial and then every step
    step = {name: count / passes for name, count in (counts - prefill).items() if name != "Sampler"}
    expected = {"DecodeLinear": 4 * LAYERS + 1, "RotaryAppend": LAYERS, "HeadMajorAttention": LAYERS}
    # Those that follow a product. Gemma 2's last norm is on its own too, as its result is still in use at the softcap.
    norms = {"olmo2": 4 * LAYERS, "gemma2": 2 * LAYERS + 1, "gemma3_text": 2 * LAYERS}.get(family)
    assert step == expected | ({"RmsNorm": norms} if norms else {})


@torch.no_grad()
def test_what_is_put_off_sees_its_inputs_as_they_were():
    from cuops._integrations.transformers.generation.fusion import Step

    def compute(x):
        product = linear(x)
        halves = product.view(3, 2, 4).transpose(1, 2)
        total = x + product
        x.mul_(2)
        return torch.cat([total, product, halves.reshape(3, 8), x + linear(x)[:, :1], scripted(linear(x))])

    linear, x = torch.nn.Linear(8, 8), torch.randn(3, 8)
    scripted = torch.jit.CompilationUnit("def negate(x):\n  return -x\n").negate
    assert_close(compute(Step(3, None, None).wrap(x.clone())).value.ready(), compute(x))
