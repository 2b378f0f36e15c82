"""A patched model trains in cuops, and gets the gradients of the unpatched one."""

import contextlib
import functools

import pytest
from small_models import LAYERS, SOME_FAMILIES, assert_close, batch, build, patched, torch, transformers, with_variants

import cuops

pytest.importorskip("cuops.transformers")
from torch.utils.checkpoint import create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

llama = transformers.models.llama.modeling_llama
NONE = {"attention": 0, "rotary": 0, "norm": 0, "activation": 0, "generate": 0}


def arguments(layout, device="cpu", length=9):
    tokens, kept = batch(None if layout == "packed" else layout, length, device)
    if layout == "packed":
        positions = (torch.arange(length, device=device) % (length // 2 + 1)).expand(3, length)
        return {"input_ids": tokens, "position_ids": positions, "labels": tokens, "use_cache": False}
    return {"input_ids": tokens, "attention_mask": kept, "labels": tokens.where(kept.bool(), -100)}


def gradients(model, layout=None, length=9):
    torch.manual_seed(0)
    model.train()(**arguments(layout, model.device, length)).loss.backward()
    return {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}


def assert_same_gradients(actual, expected, tolerance=2e-4):
    assert actual.keys() == expected.keys()
    floor = 1e-3 * max(each.abs().max() for each in expected.values())  # a key's bias, for one, has none
    for name, each in expected.items():
        assert (actual[name] - each).abs().max() <= tolerance * (each.abs().max() + floor), name


def assert_ran_in_cuops(model, passes=1):
    report = cuops.report(model)
    assert (report.fell_back, report.ran["attention"]) == (NONE, passes * LAYERS), report


@pytest.mark.parametrize("family", SOME_FAMILIES)
@pytest.mark.parametrize("layout", ["right", "packed"])
def test_families(family, layout):
    attention = "eager" if family in ("gemma2", "gpt_oss") else "sdpa"  # which have a softcap, and sinks
    layout = None if (family, layout) == ("gemma2", "right") else layout  # its short window would leave queries blind
    model = patched(family, attention)
    assert_same_gradients(gradients(model, layout), gradients(build(family, attention), layout))
    assert_ran_in_cuops(model)


@pytest.mark.parametrize(
    ("attention", "layout", "fallbacks"),
    [("sdpa", None, 0), ("sdpa", "left", 0), ("sdpa", "holes", 0), ("eager", "right", 0), ("eager", "left", LAYERS)],
)
def test_padding(attention, layout, fallbacks):
    """On the left, the last padding token predicts a token that counts, and sees no key."""
    model = patched("llama", attention)
    assert_same_gradients(gradients(model, layout), gradients(build("llama", attention), layout))
    assert cuops.report(model).fell_back == {**NONE, "attention": fallbacks}


@pytest.mark.parametrize("family", ["llama", "gpt2"])  # the second hands its mask to the checkpoint as an argument
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant, model_device):
    dtype, tolerance = (torch.float32, 2e-4) if model_device == "cpu" else (torch.float16, 3e-2)
    changes = {"attn_pdrop": 0.0} if family == "gpt2" else {}
    stock, model = (make(family, "sdpa", **changes).to(model_device, dtype) for make in (build, patched))
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_gradients(gradients(model, "right"), gradients(stock, "right"), tolerance)
    assert cuops.report(model).fell_back == NONE


@pytest.mark.parametrize("case", ["mode in forward", "mode in backward", "selective", "weights"])
def test_layer_is_recomputed_the_way_that_it_ran(case):
    """Although the state of the thread, which decided that way, has changed. Another pass lies in between."""

    def run(model):
        policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
        options = {"context_fn": policy} if case == "selective" else {}
        model.train().gradient_checkpointing_enable({"use_reentrant": False, **options})
        with FlopCounterMode(display=False) if case == "mode in forward" else contextlib.nullcontext():
            loss = model(**arguments(None), output_attentions=case == "weights").loss
        loss = loss + model(**arguments("right")).loss
        with FlopCounterMode(display=False) if case == "mode in backward" else contextlib.nullcontext():
            loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    family = "stablelm" if case == "weights" else "llama"  # which does not hand the option to its layers
    assert_same_gradients(run(patched(family)), run(build(family)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_global_hook_runs_in_a_recomputed_layer(reentrant):
    stock, model = build("llama", "sdpa"), patched("llama", "sdpa")
    for each in (stock, model):
        each.gradient_checkpointing_enable({"use_reentrant": reentrant})
    kind = type(stock.model.layers[0].mlp.act_fn)
    with torch.nn.modules.module.register_module_forward_hook(lambda m, _, out: -out if type(m) is kind else None):
        assert_same_gradients(gradients(model), gradients(stock))


@pytest.mark.parametrize("layout", ["left", "right", "packed"])
@pytest.mark.parametrize("family", with_variants(["qwen3"], "llama"))
def test_16_bits_are_as_close_to_float32_as_stock(family, layout, model_device):
    """Under autocast, the weights, the norms' inputs and the angles stay in float32."""
    exact = gradients(build(family, "sdpa").to(model_device), layout, 70)

    def error(model, dtype):
        with torch.autocast(model_device, torch.bfloat16, enabled=dtype == torch.float32):
            found = gradients(model.to(model_device, dtype), layout, 70)
        return sum((found[name] - each).norm() / each.norm() for name, each in exact.items())

    for dtype in (torch.float32, torch.bfloat16):
        model = patched(family, "sdpa")
        assert error(model, dtype) < 1.5 * error(build(family, "sdpa"), dtype)
        assert_ran_in_cuops(model)


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_attention_by_its_name(layout, monkeypatch):
    expected = gradients(build("mistral", "sdpa"), layout)
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    assert_same_gradients(gradients(build("mistral", "cuops"), layout), expected)


@pytest.mark.parametrize("lora", with_variants([True], False))
def test_trainer(lora, tmp_path):
    pytest.importorskip("accelerate")
    texts = [{"input_ids": row[: 5 + 2 * i].tolist()} for i, row in enumerate(batch()[0])]

    def train(make):
        model = make("llama", "sdpa")
        if lora:
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
        options = {"max_steps": 3, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.1, "save_strategy": "no"}
        settings = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=3, gradient_checkpointing=True, use_cpu=True, report_to=[], **options
        )
        packing = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
        trainer = transformers.Trainer(model, settings, packing, texts)
        trainer.train()
        return model, torch.tensor([entry["loss"] for entry in trainer.state.log_history[:3]])

    (model, losses), (_, expected) = train(patched), train(build)
    assert expected[2] < expected[0] - 0.01
    assert_close(losses, expected, 1e-5)
    report = cuops.report(model)
    assert report.fell_back == NONE and min(report.ran["attention"], report.ran["activation"]) >= 3 * LAYERS


@pytest.mark.parametrize(("attention", "layout"), [("sdpa", "left"), ("eager", "packed"), ("cuops", None)])
def test_dropout_has_the_mean_and_the_spread_of_the_models_own(attention, layout, model_device):
    """Each of the batch's copies of a text gets its own mask."""

    def samples(model):
        model.to(model_device, torch.float32 if model_device == "cpu" else torch.float16).train()
        given = {
            name: each[1:2].expand(300, -1)
            for name, each in arguments(layout, model_device).items()
            if name != "use_cache"
        }
        found = []
        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, inputs: found.append(inputs[0]))
        torch.manual_seed(0)
        model(**given, use_cache=False)
        return found[0][:, 3:].detach().float()

    changes = {"attention_dropout": 0.3, "num_hidden_layers": 1}
    model = patched("llama", attention, **changes)
    ours, own = samples(model), samples(build("llama", "sdpa", **changes))
    assert (cuops.report(model).fell_back, cuops.report(model).ran["attention"]) == (NONE, 1)
    assert (ours.mean(0) - own.mean(0)).norm() < 2.5 * own.std(0).norm() / 300**0.5
    assert ours.std(0).norm().item() == pytest.approx(own.std(0).norm().item(), rel=0.03)


@pytest.mark.parametrize("layout", ["left", "packed"])
def test_dropout_keeps_its_mask_under_a_checkpoint_and_for_a_second_derivative(layout, model_device):
    dtype, tolerance = (torch.float32, 2e-4) if model_device == "cpu" else (torch.float16, 3e-2)
    model = patched("llama", "sdpa", attention_dropout=0.3).to(model_device, dtype).train()

    def run(seed=0, create_graph=False):
        torch.manual_seed(seed)
        loss = model(**arguments(layout, model_device, 70)).loss
        return dict(enumerate(torch.autograd.grad(loss, list(model.parameters()), create_graph=create_graph)))

    expected = run()
    assert not torch.equal(run(seed=1)[0], expected[0])
    assert_same_gradients(run(create_graph=True), expected, tolerance)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_gradients(run(), expected, tolerance)
    assert cuops.report(model).fell_back == NONE


@pytest.mark.parametrize(("family", "layout"), [("gemma2", "packed"), ("gpt_oss", "left"), ("phi3", "right")])
def test_second_derivative(family, layout):
    def of_a_gradient_penalty(model):
        first = torch.autograd.grad(model(**arguments(layout)).loss, list(model.parameters()), create_graph=True)
        sum(each.square().sum() for each in first).backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    model = patched(family)
    assert_same_gradients(of_a_gradient_penalty(model), of_a_gradient_penalty(build(family)), 1e-3)
    assert_ran_in_cuops(model)


class Halved(torch.autograd.Function):
    """Changes only the gradient."""

    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def norm_with_a_constant_scale(self, x):
    return self.weight * (x * torch.rsqrt(x.detach().pow(2).mean(-1, keepdim=True) + self.variance_epsilon))


def mlp_with_a_halved_gradient(self, x):
    return self.down_proj(Halved.apply(self.act_fn(self.gate_proj(x)) * self.up_proj(x)))


def rotate_a_constant_half(x):
    return torch.cat([-x[..., x.shape[-1] // 2 :], x.data[..., : x.shape[-1] // 2]], -1)


@pytest.mark.parametrize(
    ("kind", "owner", "name", "code"),
    [
        ("norm", llama.LlamaRMSNorm, "forward", norm_with_a_constant_scale),
        ("activation", llama.LlamaMLP, "forward", mlp_with_a_halved_gradient),
        ("rotary", llama, "rotate_half", rotate_a_constant_half),
    ],
    ids=["norm", "activation", "rotary"],
)
def test_code_with_the_same_values_and_another_gradient(kind, owner, name, code, monkeypatch):
    monkeypatch.setattr(owner, name, code)
    model = patched("llama", "sdpa")
    assert_same_gradients(gradients(model), gradients(build("llama", "sdpa")))
    assert [each for each, count in cuops.report(model).fell_back.items() if count] == [kind]
    with torch.no_grad():
        model(batch()[0])
    assert cuops.report(model).ran[kind]


def test_backward_hook_on_an_activation():
    stock, model = build("llama", "sdpa"), patched("llama", "sdpa")
    for each in (stock, model):
        each.model.layers[0].mlp.act_fn.register_full_backward_hook(lambda module, inputs, outputs: (-inputs[0],))
    assert_same_gradients(gradients(model), gradients(stock))


def test_learned_angles():
    stock, model = build("llama", "sdpa"), patched("llama", "sdpa")
    for each in (stock, model):
        each.model.gain = torch.nn.Parameter(torch.ones(()))
        each.model.rotary_emb.register_forward_hook(lambda _, inputs, out, m=each.model: (out[0] * m.gain, out[1]))
    assert_same_gradients(gradients(model), gradients(stock))
    assert cuops.report(model).fell_back == {**NONE, "rotary": LAYERS}


def test_model_that_was_patched_in_inference_mode():
    model = build("llama", "sdpa")
    with torch.inference_mode(), torch.device("meta"):
        cuops.patch(model)
    gradients(model)
    assert_ran_in_cuops(model)


BACKWARD_OPERATOR = "cuops::HeadMajorAttentionBackward"


@pytest.mark.parametrize("checkpointed", [False, pytest.param(True, marks=pytest.mark.variant)])
def test_compiled(checkpointed):
    torch.compiler.reset()
    stock, model = (make("llama", "sdpa", num_hidden_layers=1, use_cache=False) for make in (build, patched))
    if checkpointed:
        model.gradient_checkpointing_enable()
    model.compile(fullgraph=True, backend="aot_eager")
    # The package `kernels`, if it is installed, sets a variable in each layer.
    side_effects = torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)
    with side_effects, torch.profiler.profile() as profile:
        assert_same_gradients(gradients(model, "right"), gradients(stock, "right"))
    assert BACKWARD_OPERATOR in {event.name for event in profile.events()}


@pytest.mark.variant
@pytest.mark.parametrize("attention", ["sdpa", "eager", "cuops"])
def test_compiled_without_an_attention_mask(attention, model_device):
    """A graph cannot look at the position ids, so transformers takes every such batch for a packed one."""

    def gradient(model, length, text_length):
        tokens = batch(length=length, device=model_device)[0]
        positions = (torch.arange(length, device=model_device) % text_length).expand(3, length)
        logits = model(tokens, position_ids=positions, use_cache=False).logits
        return torch.autograd.grad(logits.float().square().mean(), model.model.embed_tokens.weight)[0]

    torch.compiler.reset()
    on_gpu, make = model_device == "cuda", build if attention == "cuops" else patched
    stock, model = build("mistral", num_hidden_layers=1), make("mistral", attention, num_hidden_layers=1)
    stock, model = (each.to(model_device, torch.float16 if on_gpu else torch.float32) for each in (stock, model))
    model.compile(fullgraph=True, backend="inductor" if on_gpu else "aot_eager")
    for lengths in ((9, 9), (9, 5), (14, 6)):  # one text, two, and three of any length
        assert_close(gradient(model, *lengths), gradient(stock, *lengths), 2e-2 if on_gpu else 1e-4)
    with torch.profiler.profile() as profile:
        gradient(model, 14, 6)
    assert BACKWARD_OPERATOR in {event.name for event in profile.events()}


@pytest.mark.variant
def test_compiled_with_dropout():
    torch.compiler.reset()
    eager, model = (patched("llama", "sdpa", num_hidden_layers=1, use_cache=False, attention_dropout=0.3) for _ in "12")
    model.compile(fullgraph=True, backend="aot_eager")
    assert_same_gradients(gradients(model, "right"), gradients(eager, "right"))


@pytest.mark.variant
def test_strictly_exported_program_can_be_trained():
    model = patched("llama", "sdpa", num_hidden_layers=1)
    program = torch.export.export(model, (batch()[0],), {"use_cache": False}, strict=True).module()
    assert program(batch()[0], use_cache=False).logits.requires_grad


@pytest.mark.parametrize("family", ["llama", "phi3", "deepseek_v3"])
def test_batches_of_gradients(family):
    def run(model):
        x = torch.randn(1, 5, 64, generator=torch.Generator().manual_seed(0), requires_grad=True)
        out = model(inputs_embeds=x).logits[0, -1, :3]
        by_vmap = torch.vmap(lambda row: torch.autograd.grad(out, x, row, retain_graph=True)[0])(torch.eye(3))
        return torch.cat([by_vmap, *torch.autograd.grad(out, x, torch.eye(3), is_grads_batched=True)])

    changes = {"first_k_dense_replace": LAYERS}
    assert_close(run(patched(family, **changes)), run(build(family, **changes)))


def test_gradients_that_are_not_ordinary_tensors():
    def run(model, loss):
        loss(model.model(batch()[0]).last_hidden_state).backward()
        return model.model.norm.weight.grad

    assert not run(patched("llama"), lambda hidden: hidden.sgn().sum()).any()
    sparse = lambda hidden: hidden.gather(2, torch.ones(3, 9, 1).long(), sparse_grad=True).sum()  # noqa: E731
    assert_close(run(patched("llama"), sparse), run(build("llama"), lambda hidden: hidden[..., 1].sum()))


def test_hooks_that_edit_in_place_or_end_before_the_backward_pass():
    def ablate(module, given):
        given[0][..., :16] = 0

    def run(model):
        layer = model.model.layers[0]
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        layer.self_attn.o_proj.register_forward_pre_hook(ablate)
        with (
            layer.mlp.act_fn.register_forward_hook(lambda *given: None),
            model.model.layers[1].self_attn.register_forward_hook(lambda *given: None),
        ):
            loss = model.train()(**arguments(None)).loss
        loss.backward()
        return {name: weight.grad for name, weight in model.named_parameters()}

    assert_same_gradients(run(patched("llama")), run(build("llama")))


def layer_in_place(self, x, attention_mask, position_embeddings, **options):
    x = x.clone()
    x += self.self_attn(self.input_layernorm(x), position_embeddings, attention_mask)[0]
    x += self.mlp(self.post_attention_layernorm(x))
    return x


def in_16_bits(make, device, checkpoint=None, forward=None):
    """The checkpoint is None, or whether it is reentrant."""
    model = make("llama", "sdpa", use_cache=False).to(device, torch.float16)
    for layer in model.model.layers if forward else ():
        layer.forward = functools.partial(forward, layer)
    for layer in model.model.layers if checkpoint is not None else ():
        layer.forward = functools.partial(checkpointed, layer.forward, checkpoint)
    return model


def checkpointed(function, reentrant, x, **options):
    return torch.utils.checkpoint.checkpoint(functools.partial(function, **options), x, use_reentrant=reentrant)


@pytest.mark.parametrize("checkpoint", [None, False, True])
def test_layer_that_adds_in_place(checkpoint, model_device):
    stock, model = (in_16_bits(make, model_device, checkpoint, layer_in_place) for make in (build, patched))
    for _ in range(3):
        assert_same_gradients(gradients(model), gradients(stock), 3e-2)
    assert cuops.report(model).fell_back == NONE


@pytest.mark.variant
def test_layer_that_adds_in_place_compiled():
    torch.compiler.reset()
    stock, model = (in_16_bits(make, "cpu", None, layer_in_place) for make in (build, patched))
    model.model.layers[0].compile(fullgraph=True, backend="aot_eager")
    assert_same_gradients(gradients(model), gradients(stock), 3e-2)


@pytest.mark.parametrize("checkpoint", [None, False])
def test_layer_that_starts_to_add_in_place_in_a_later_step(checkpoint):
    def forward(layer, x, **options):
        x = x.clone()
        change = layer.mlp(layer.input_layernorm(x))
        return layer.post_attention_layernorm(x.add_(change) if in_place else x + change)

    stock, model = (in_16_bits(make, "cpu", checkpoint, forward) for make in (build, patched))
    in_place = False
    gradients(model)
    in_place = True
    model.zero_grad()
    assert_same_gradients(gradients(model), gradients(stock), 3e-2)


def test_norm_of_a_tensor_from_inference_mode():
    with torch.inference_mode():
        x = torch.randn(3, 64).half()
    stock, norm = (in_16_bits(make, "cpu").model.norm for make in (build, patched))
    for each in (stock, norm, stock, norm):
        each(x).sum().backward()
    assert_close(norm.weight.grad, stock.weight.grad, 1e-2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("calls", with_variants(["unpatch", "patch unpatch patch"], "patch", "patch patch"))
def test_patch_and_unpatch_before_a_checkpointed_backward_pass(calls, reentrant):
    """A forward pass comes before each call, and one backward pass takes them all."""

    def run(model, change):
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        loss = 0
        for name in calls.split():
            loss = loss + model(**arguments("right")).loss
            change(name, model)
        kinds = [(type(module), set(vars(module))) for module in model.modules()]
        loss.backward()
        assert [(type(module), set(vars(module))) for module in model.modules()] == kinds
        return {name: weight.grad for name, weight in model.named_parameters()}

    model = (patched if calls == "unpatch" else build)("llama", "sdpa")
    found = run(model, lambda name, model: getattr(cuops, name)(model))
    assert_same_gradients(found, run(build("llama", "sdpa"), lambda name, model: None))
