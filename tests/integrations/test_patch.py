"""`cuops.patch`: which modules it takes, and that the model then computes what it did. The oracle is the model."""

import copy
import types

import pytest
from small_models import (
    FAMILIES,
    LAYERS,
    OTHER_FAMILIES,
    SOME_FAMILIES,
    STEPS,
    assert_close,
    batch,
    build,
    counting_ops,
    patched,
    prefill_and_decode,
    torch,
    transformers,
)

import cuops

NORMS_OF_A_LAYER = {"qwen3": 4, "qwen3_moe": 4, "gemma2": 4, "gemma3_text": 6, "olmo2": 4, "deepseek_v3": 4}
ACTIVATIONS = {"gpt_oss": 0, "deepseek_v3": 3}
OPS = {"attention": "HeadMajorAttention", "rotary": "RotaryByToken", "norm": "RmsNorm", "activation": "GatedActivation"}


def assert_runs_what_it_reports(counts, report, steps=1):
    counts["GatedActivation"] += counts["DecodeLinear"] // 2
    assert {kind: counts[op] / steps for kind, op in OPS.items()} == report.replaced


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family):
    stock, model = build(family), build(family)
    report = cuops.patch(model)
    norms, activations = NORMS_OF_A_LAYER.get(family, 2) * LAYERS + 1, ACTIVATIONS.get(family, LAYERS)
    assert report.replaced == {"attention": LAYERS, "rotary": LAYERS, "norm": norms, "activation": activations}
    assert ("Left" in str(report)) == (family == "gpt_oss")
    for padding, cache in (("left", "dynamic"), ("right", "static")):
        with counting_ops() as counts:
            assert_close(prefill_and_decode(model, padding, cache), prefill_and_decode(stock, padding, cache))
        assert_runs_what_it_reports(counts, report, STEPS)


@pytest.mark.parametrize("family", SOME_FAMILIES)
def test_family_in_bfloat16_is_as_near_to_float32_as_before(family, model_device):
    # Every expert takes every token, or else a rounding could choose another one.
    options = {"num_experts_per_tok": 4} if family in ("mixtral", "qwen3_moe", "gpt_oss", "deepseek_v3") else {}
    model = build(family, **options).bfloat16()
    exact = prefill_and_decode(copy.deepcopy(model).float(), "left")
    before = prefill_and_decode(model.to(model_device), "left")
    report = cuops.patch(model)
    with counting_ops() as counts:
        after = prefill_and_decode(model, "left")
    assert_runs_what_it_reports(counts, report, STEPS)
    assert after.dtype == before.dtype
    assert (after.cpu() - exact).norm() < 1.3 * (before.cpu() - exact).norm()


@torch.no_grad()
def patch_and_compare(model):
    tokens, kept = batch("left")
    before = model(tokens, attention_mask=kept)[0][kept.bool()]
    report = cuops.patch(model)
    with counting_ops() as counts:
        assert_close(model(tokens, attention_mask=kept)[0][kept.bool()], before)
    assert_runs_what_it_reports(counts, report)
    return report


@pytest.mark.parametrize(
    ("family", "changes", "replaced", "said"),
    [
        ("cohere", {}, (2, 2, 0, 2), "norm of 3 CohereLayerNorm"),  # rotates neighbours
        ("glm4", {}, (2, 2, 9, 2), None),  # rotates neighbours, by the first half of the angles
        ("deepseek_v3", {"rope_interleave": False}, (2, 2, 9, 3), None),
        ("gpt2", {"n_embd": 64, "n_head": 4}, (2, 0, 0, 0), "activation of 2 GPT2MLP"),
        ("bloom", {}, (0, 0, 0, 0), "BloomAttention: it does not go through"),
        ("llama", {"head_dim": 12}, (0, 2, 5, 2), "its heads have 12 elements"),
        ("llama", {"hidden_act": "relu"}, (2, 2, 5, 0), "activation of 2 LlamaMLP: it is not a gated MLP"),
        ("llama", {"hidden_act": "gelu", "mlp_bias": True}, (2, 2, 5, 2), None),
        ("mixtral", {"experts_implementation": "eager"}, (2, 2, 5, 0), "its eager loop"),
    ],
)
def test_other_models(family, changes, replaced, said):
    report = patch_and_compare(build(family, **changes))
    assert tuple(report.replaced.values()) == replaced
    assert said in str(report) if said else "Left" not in str(report)


@pytest.mark.parametrize(
    ("family", "changes", "is_fused"),
    [
        ("gemma2", {}, True),
        ("phi3", {}, True),  # gate and up in one weight
        ("llama", {"mlp_bias": True}, True),
        ("llama", {"intermediate_size": 84}, False),
    ],
)
@torch.no_grad()
def test_mlp_of_a_decode_step_is_two_calls(family, changes, is_fused, model_device, monkeypatch):
    if model_device == "cpu":
        monkeypatch.setattr("cuops._integrations.transformers.mlps._is_decode", lambda x: True)
    model = build(family, **changes).to(model_device, torch.float16)
    mlp, x = model.model.layers[0].mlp, torch.randn(3, 1, 64).to(model_device, torch.float16)
    expected = mlp(x)
    cuops.patch(model)
    with counting_ops() as counts:
        for _ in range(2):
            assert_close(mlp(x), expected, 3e-3)
        assert counts == ({"DecodeLinear": 4} if is_fused else {"GatedActivation": 2})
        with torch.enable_grad():
            assert mlp(x).requires_grad
        mlp.down_proj.register_forward_hook(lambda module, inputs, output: -output)
        assert_close(mlp(x), -expected, 3e-3)


def test_encoder():
    assert patch_and_compare(build("bert", "sdpa", auto=transformers.AutoModel)).replaced["attention"] == LAYERS


def test_attention_with_a_bias_is_left():
    model = build("t5", auto=transformers.AutoModelForTextEncoding, d_kv=16, d_ff=32)
    assert "2 T5Attention: it has the option position_bias" in str(patch_and_compare(model))


@pytest.mark.parametrize("family", OTHER_FAMILIES)
@torch.no_grad()
def test_other_rotations_and_masks(family, model_device):
    """ModernBERT passes `unsqueeze_dim`, Llama 4 has chunks and complex angles, and Gemma 4 rotates one array."""

    def outputs():
        if family != "modernbert":
            return prefill_and_decode(model, "left").float().cpu()
        tokens, kept = batch("right", device=model.device)
        return model(tokens, attention_mask=kept).logits[kept.bool()].float().cpu()

    auto = transformers.AutoModelForMaskedLM if family == "modernbert" else transformers.AutoModelForCausalLM
    # Llama 4 weighs its experts by a sigmoid. If each takes every token, no rounding can choose another one.
    model = build(family, "sdpa", auto=auto, **{"num_experts_per_tok": 2} if family == "llama4_text" else {})
    exact = outputs()
    if model_device == "cuda":
        model.to(model_device).half()
    before = outputs()
    cuops.patch(model)
    assert (outputs() - exact).norm() < 2 * (before - exact).norm() + 1e-4 * exact.norm()
    report, steps = cuops.report(model), 1 if family == "modernbert" else STEPS
    assert report.ran["attention"] == steps * LAYERS
    assert report.ran["rotary"] == steps * LAYERS * (2 if family == "gemma4_text" else 1)
    assert not any(report.fell_back.values())


def test_other_attention_implementations_are_left():
    model = build("llama", "flex_attention")
    assert "it runs flex_attention" in str(cuops.patch(model))
    assert model.config._attn_implementation == "flex_attention"


# A module counts for what it computes, whatever its name.


def normed(x, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt()


@pytest.mark.parametrize(
    ("forward", "is_taken"),
    [
        (lambda self, x: normed(x, self.small) * (1 + self.gain), True),
        (lambda self, x: normed(x - x.mean(-1, keepdim=True), self.small) * self.gain, False),
        (lambda self, x: normed(x, 2 * self.small) * self.gain, False),
        (lambda self, x: x / (x.square().mean(-1, keepdim=True).sqrt() + self.small) * self.gain, False),
        (lambda self, x: normed(x.clamp(-5e4, 5e4), self.small) * self.gain, False),
        (lambda self, x: normed(x.unflatten(-1, (2, -1)), self.small).flatten(-2) * self.gain, False),
        (lambda self, x: normed(x, self.small) * self.gain.abs(), False),
        (lambda self, x: normed(x, self.small) * self.gain * (2 if self.training else 1), False),
        (lambda self, x, gate=1: normed(x * gate, self.small) * self.gain, False),
    ],
)
def test_norms(forward, is_taken):
    model = build("llama")
    name = "Scaler" if is_taken else "LlamaRMSNorm"
    norm = model.model.norm = type(name, (torch.nn.Module,), {"forward": forward})().eval()
    norm.gain, norm.decoy, norm.small = torch.nn.Parameter(torch.rand(64)), 1e-5, 1e-6
    report = patch_and_compare(model)
    assert report.replaced["norm"] == 2 * LAYERS + is_taken
    assert ("norm of 1 LlamaRMSNorm" in str(report)) != is_taken


silu = torch.nn.functional.silu


@pytest.mark.parametrize(
    ("hidden", "is_taken"),
    [
        (lambda self, gate, up: gate * silu(up), True),
        (lambda self, gate, up: silu(gate.clamp(max=self.limit)) * up.clamp(-self.limit, self.limit), True),
        (lambda self, gate, up: silu(gate.clamp(max=self.limit)) * up, False),
        (lambda self, gate, up: silu(gate.clamp(max=1e4)) * up, False),
        (lambda self, gate, up: silu(gate) * up * 1.001, False),
        (lambda self, gate, up: gate * torch.sigmoid(1.702 * gate) * up, False),
        (lambda self, gate, up: torch.dropout(silu(gate) * up, 0.1, self.training), False),
        (lambda self, gate, up: (silu(gate) * up).to(self.down_proj.weight.dtype), False),
        (lambda self, gate, up: silu(gate.float()) * up, False),  # for a down_proj that stays in float32
    ],
)
def test_mlps(hidden, is_taken):
    def forward(self, x):
        return self.down_proj(hidden(self, self.gate_proj(x), self.up_proj(x)))

    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.__class__, mlp.limit = type("LlamaMLP", (type(mlp),), {"forward": forward}), 1.5
    assert patch_and_compare(model).replaced["activation"] == 1 + is_taken


def test_mlp_with_a_step_in_a_container():
    def forward(self, x):
        return self.down_proj(self.after(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))

    model = build("llama")
    mlp = model.model.layers[0].mlp
    mlp.__class__, mlp.after = type("MLP", (type(mlp),), {"forward": forward}), torch.nn.Sequential(torch.nn.Tanh())
    assert patch_and_compare(model).replaced["activation"] == 1


def test_experts_with_an_optional_weight():
    def apply_gate(self, gate_up):
        return base._apply_gate(self, gate_up) * getattr(self, "gain", 1)

    model = build("mixtral")
    experts = model.model.layers[0].mlp.experts
    base, experts.gain = type(experts), torch.nn.Parameter(torch.rand(96))
    experts.__class__ = type("Experts", (base,), {"_apply_gate": apply_gate})
    assert patch_and_compare(model).replaced["activation"] == 1


def test_rotation_that_cuops_lacks(monkeypatch):
    llama = transformers.models.llama.modeling_llama
    own, earlier = llama.apply_rotary_pos_emb, build("llama")
    cuops.patch(earlier)
    monkeypatch.setattr(llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: own(q, k, cos, -sin))
    assert "Left the rotary of 2 LlamaAttention" in str(patch_and_compare(build("llama")))
    with torch.no_grad():
        assert_close(earlier(batch()[0]).logits, build("llama")(batch()[0]).logits)


@pytest.mark.parametrize(("name", "value"), [("scaling", 2.0), ("softcap", None)])
@torch.no_grad()
def test_eager_attention_that_computes_something_else(name, value, monkeypatch):
    def eager_attention(*arrays, **options):
        return own(*arrays, **options | {name: value})

    gemma = transformers.models.gemma2.modeling_gemma2
    own = gemma.eager_attention_forward
    monkeypatch.setattr(gemma, "eager_attention_forward", eager_attention)
    model = patched("gemma2")
    assert_close(model(batch()[0]).logits, build("gemma2")(batch()[0]).logits)
    assert "eager_attention, which is not transformers' own" in str(cuops.report(model))


def test_attention_of_another_model(monkeypatch):
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "eager", sdpa_attention_forward)
    assert "computes something else" in str(patch_and_compare(build("llama")))


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_function_that_is_registered_under_a_stock_name(name, monkeypatch):
    def values_alone(module, query, key, value, *arguments, **options):
        return value.repeat_interleave(2, 1).transpose(1, 2), None

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, name, values_alone)
    assert "not transformers' own" in str(patch_and_compare(build("llama", name)))


def test_forward_of_an_instance():
    model = build("llama")
    first, second = (layer.input_layernorm for layer in model.model.layers)
    first.forward = types.MethodType(lambda self, x: x, first)
    # As accelerate's hooks do, which spread a model over devices.
    second._old_forward, second.forward = second.forward, lambda x: second._old_forward(x)
    report = patch_and_compare(model)
    assert report.replaced["norm"] == 2 * LAYERS
    assert "replaced on the instance" in str(report)
    cuops.unpatch(model)
    with torch.no_grad(), counting_ops() as counts:
        model(batch()[0])
    assert not counts
