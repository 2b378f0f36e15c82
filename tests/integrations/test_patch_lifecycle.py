"""A patched model is still a model: it saves, copies, moves, compiles and trains, and is the only one that changes."""

import abc
import copy
import gc
import importlib
import pickle
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
from backends import run_python
from small_models import (
    LAYERS,
    assert_close,
    batch,
    build,
    config_of,
    counting_ops,
    patched,
    torch,
    transformers,
)

import cuops

OPS = {"HeadMajorAttention", "RotaryByToken", "RmsNorm", "GatedActivation"}


@torch.no_grad()
def run(model):
    """The logits of a padded batch, and the ops that gave them."""
    tokens, kept = batch("left", device=model.device)
    with counting_ops() as counts:
        return model(tokens, attention_mask=kept).logits[kept.bool()], set(counts)


@pytest.mark.parametrize("function", [cuops.patch, cuops.unpatch, cuops.report])
@pytest.mark.parametrize("thing", [None, "gpt2", torch.nn.Linear(1, 1), transformers.LlamaModel], ids=repr)
def test_what_is_no_model(function, thing):
    with pytest.raises(TypeError, match=r"model is a \w+, but needs to be a transformers"):
        function(thing)


def test_refusal_imports_no_framework():
    code = "import sys, cuops, pytest; pytest.raises(TypeError, cuops.patch, 1); print({'torch'} & set(sys.modules))"
    assert run_python(code).strip() == "set()"


@pytest.mark.parametrize("version", ["4.57.6", "5.3.0", "6.0.0.dev0"])
def test_version_of_transformers_that_is_not_supported(version, monkeypatch):
    model = build("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    with pytest.raises(ImportError, match=rf"version {version}, but cuops needs transformers>=5\.4,<6"):
        cuops.patch(model)
    assert not run(model)[1]
    with pytest.raises(ImportError, match="cuops needs transformers"):
        importlib.reload(importlib.import_module("cuops._integrations.transformers"))


def test_peft_model():
    def adapted(model):
        torch.manual_seed(1)
        options = {"target_modules": ["q_proj", "gate_proj"], "modules_to_save": ["norm"], "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options)).eval()

    peft = pytest.importorskip("peft")
    stock, first, last = adapted(build("llama")), adapted(patched("llama")), adapted(build("llama"))
    assert cuops.patch(last).replaced["attention"] == LAYERS
    for model in (first, last):
        logits, ops = run(model)
        assert_close(logits, run(stock)[0])
        assert ops == OPS and cuops.report(model).ran["activation"] == LAYERS
        with model.disable_adapter():
            assert_close(run(model)[0], run(build("llama"))[0])
        cuops.unpatch(model)
        assert not run(model)[1]


def test_pipeline():
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{number}": number for number in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    pipeline = transformers.pipeline("text-generation", build("llama", "sdpa"), tokenizer=tokenizer, device="cpu")
    expected = pipeline("w5 w9 w7", max_new_tokens=3, do_sample=False)
    cuops.patch(pipeline)
    assert pipeline("w5 w9 w7", max_new_tokens=3, do_sample=False) == expected
    assert cuops.report(pipeline).ran["attention"] == 3 * LAYERS
    cuops.unpatch(pipeline)
    assert not run(pipeline.model)[1]


def test_others_are_untouched_even_if_they_share_the_config():
    config = config_of("llama")
    model, other = build("llama", "sdpa", config=config), build("llama", "sdpa", config=config)
    assert model.config is other.config
    before, state = run(other)[0], torch.get_rng_state()
    cuops.patch(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert run(model)[1] == OPS
    for each in (other, build("llama", "sdpa")):
        logits, ops = run(each)
        assert torch.equal(logits, before) and not ops
        assert each.config._attn_implementation == "sdpa"


def test_unpatch_restores_everything_after_any_number_of_patches():
    model = build("qwen3_moe")
    before, text = run(model)[0], repr(model)
    state = [(type(module), dict(vars(module))) for module in model.modules()]
    cuops.unpatch(model)
    assert cuops.patch(model.model).replaced == cuops.patch(model).replaced == cuops.patch(model).replaced
    assert repr(model) == text
    assert cuops.unpatch(model) is None
    for module, (kind, held) in zip(model.modules(), state, strict=True):
        assert type(module) is kind
        assert vars(module).keys() == held.keys() and all(vars(module)[name] is held[name] for name in held)
    logits, ops = run(model)
    assert torch.equal(logits, before) and not ops


def test_edits_of_the_config_outlast_unpatch():
    model = patched("llama", "sdpa")
    model.resize_token_embeddings(80, mean_resizing=False)
    cuops.unpatch(model)
    assert (model.config.vocab_size, model.config._attn_implementation) == (80, "sdpa")
    assert model.model.layers[0].self_attn.config is model.config


def test_saved_model_is_the_unpatched_one(tmp_path):
    build("gemma2").save_pretrained(tmp_path / "stock")
    patched("gemma2").save_pretrained(tmp_path / "patched")
    stock, saved = ({f.name: f.read_bytes() for f in (tmp_path / name).iterdir()} for name in ("stock", "patched"))
    assert "model.safetensors" in stock and saved == stock


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_is_patched_and_has_weights_of_its_own(duplicate):
    model = patched("deepseek_v3")
    before, twin = run(model)[0], duplicate(model)
    for weight in model.parameters():
        weight.data.zero_()
    logits, ops = run(twin)
    assert torch.equal(logits, before) and ops == OPS
    cuops.unpatch(twin)
    assert (run(twin)[1], run(model)[1]) == (set(), OPS)


def test_pickle_is_probed_where_it_is_loaded(monkeypatch):
    saved, llama = pickle.dumps(patched("llama")), transformers.models.llama.modeling_llama
    monkeypatch.setattr(llama, "rotate_half", lambda x: x.flip(-1))
    logits, ops = run(pickle.loads(saved))
    assert_close(logits, run(build("llama"))[0])
    assert ops == OPS - {"RotaryByToken"}


def test_modules_pickled_by_release_0_2():
    """The file has what 0.2.0 wrote for each patched module of a Mixtral and a Llama, less the module's state."""
    recipes = pickle.loads(Path(__file__).with_name("release-0.2.0-modules.pickle").read_bytes())
    for family, by_name in recipes.items():
        model = build(family)
        expected = run(model)[0]
        for name, (function, arguments) in by_name.items():
            module = function(*arguments)
            module.__setstate__(model.get_submodule(name).__getstate__())
            model.set_submodule(name, module)
        assert_close(run(model)[0], expected)
        assert cuops.report(model).ran["rotary"] == cuops.report(model).ran["activation"] == 1


def test_new_instance_of_a_patched_models_class_is_not_patched():
    model = patched("llama")
    for other in (fresh := type(model.model.norm)(64), pickle.loads(pickle.dumps(fresh))):
        with counting_ops() as counts, torch.no_grad():
            other(torch.ones(2, 64))
        assert not counts


@torch.no_grad()
def test_class_that_changes_after_the_patch():
    model, x = patched("llama"), torch.randn(2, 64)
    norm, parametrize = model.model.norm, torch.nn.utils.parametrize
    parametrize.register_parametrization(norm, "weight", torch.nn.Tanh())
    expected = torch.nn.functional.rms_norm(x, [64], norm.weight, 1e-6)
    for function, calls in ((cuops.report, 1), (cuops.unpatch, 0), (cuops.patch, 1), (cuops.unpatch, 0)):
        function(model)
        with counting_ops() as counts:
            assert_close(norm(x), expected)
        assert counts["RmsNorm"] == calls
    parametrize.remove_parametrizations(norm, "weight")
    assert not run(model)[1]


def test_deleted_model_frees_its_weights_at_once():
    model = build("llama")
    gc.collect()
    gc.disable()
    try:
        cuops.patch(model)
        run(model)
        weights = [weakref.ref(weight) for weight in model.parameters()]
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


def test_moves_between_devices_and_dtypes(model_device):
    stock = build("llama", "sdpa")
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of("llama"))
    assert cuops.patch(model).replaced["norm"] == 2 * LAYERS + 1
    assert model(batch(device="meta")[0]).logits.is_meta
    model.to_empty(device="cpu").load_state_dict(stock.state_dict())
    model.model.rotary_emb = copy.deepcopy(stock.model.rotary_emb)
    in_float32 = OPS if model_device == "cpu" else OPS - {"HeadMajorAttention"}
    for dtype, tolerance, expected in ((torch.float32, 1e-4, in_float32), (torch.float16, 2e-2, OPS)):
        logits, ops = run(model.to(model_device, dtype))
        assert_close(logits, run(stock.to(model_device, dtype))[0], tolerance)
        assert ops == expected
    logits, ops = run(model.to("cpu", torch.float64))
    assert not ops
    assert_close(logits, run(stock.to("cpu", torch.float64))[0])


@pytest.mark.parametrize("trained", ["layers.1.mlp.up_proj", "layers.1.self_attn.sinks", "layers.1.input_layernorm"])
def test_one_trained_weight_among_frozen_ones(trained):
    def gradient(model):
        (weight,) = [weight for name, weight in model.requires_grad_(False).named_parameters() if trained in name]
        weight.requires_grad_(True)
        model(batch()[0]).logits.square().mean().backward()
        return weight.grad

    family = "gpt_oss" if "sinks" in trained else "llama"
    expected, model = gradient(build(family)), patched(family)
    assert_close(gradient(model), expected)
    assert cuops.report(model).ran["attention"] == 2


def test_autocast():
    stock, model = build("llama", "sdpa"), patched("llama", "sdpa")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(run(model)[0], run(stock)[0], 5e-2)


def test_transforms_of_torch_func():
    def derivative(model):
        embedded = model.model.embed_tokens(batch()[0]).detach()
        return torch.func.jvp(lambda x: model(inputs_embeds=x).logits, (embedded,), (embedded,))[1]

    with torch.no_grad():
        assert_close(derivative(patched("llama")), derivative(build("llama")))


def test_hooks_see_what_they_saw_before():
    def seen(model):
        kept, layer = [], model.model.layers[0]
        watched = layer.self_attn.q_proj, layer.mlp.gate_proj, layer.input_layernorm, model.model.layers[1].mlp.act_fn
        for module in watched:
            module.register_forward_hook(lambda module, inputs, output: kept.append(output))
        with torch.no_grad():
            return [*model(batch()[0], output_hidden_states=True).hidden_states, *kept]

    for actual, expected in zip(seen(patched("llama")), seen(build("llama")), strict=True):
        assert_close(actual, expected)


def test_hook_that_asks_for_a_gradient_in_a_frozen_model_runs_once():
    model, kept = patched("llama").requires_grad_(False), []
    gate = model.model.layers[0].mlp.gate_proj
    gate.register_forward_hook(lambda module, inputs, output: kept.append(output.requires_grad_()))
    model(batch()[0]).logits.sum().backward()
    assert [output.grad is not None for output in kept] == [True]


def test_settings_that_change_after_the_patch():
    def changed(model):
        model.model.norm.variance_epsilon = 30.0
        model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
        model.model.layers[1].self_attn.scaling = 0.7
        return run(model)[0]

    assert_close(changed(patched("llama")), changed(build("llama")))


@pytest.mark.parametrize(
    "change",
    [
        lambda mlp: setattr(mlp, "gain", 2.0),
        lambda mlp: setattr(mlp, "extra", torch.nn.Tanh()),
        lambda mlp: setattr(mlp.dropout, "p", 1.0),
        lambda mlp: setattr(mlp.act_fn, "act", torch.tanh),
        lambda mlp: setattr(mlp.act_fn, "forward", torch.tanh),
    ],
)
@torch.no_grad()
def test_settings_that_had_no_effect_when_it_was_patched(change):
    class Mlp(transformers.models.llama.modeling_llama.LlamaMLP):
        def forward(self, x):
            return self.finish(self.dropout(super().forward(x)))

        def finish(self, x):
            return x * self.gain if self.extra is None else self.extra(x)

    model, x = build("llama", hidden_act="gelu"), torch.randn(3, 64)
    mlp = model.model.layers[0].mlp
    mlp.__class__, mlp.gain, mlp.extra, mlp.dropout = Mlp, 1.0, None, torch.nn.Dropout(0)
    assert cuops.patch(model).replaced["activation"] == LAYERS
    change(mlp)
    assert torch.equal(mlp(x), Mlp.forward(mlp, x))


@pytest.mark.parametrize("name", ["self_attn", "mlp", "input_layernorm"])
def test_forward_that_is_assigned_to_a_class_after_the_patch(name, monkeypatch):
    def forward(*arguments, **options):
        result = own(*arguments, **options)
        return (-result[0], None) if name == "self_attn" else -result

    stock, model = build("llama"), patched("llama")
    kind = type(getattr(stock.model.layers[0], name))
    own = kind.forward
    monkeypatch.setattr(kind, "forward", forward)
    assert_close(run(model)[0], run(stock)[0])


@pytest.mark.parametrize(
    "name", ["model", "model.layers.0.self_attn", "model.layers.0.mlp", "model.layers.0.input_layernorm"]
)
def test_forward_that_is_assigned_through_the_type_of_a_module(name):
    def counting(own):
        return mock.patch.object(kind, "forward", lambda *given, **options: calls.append(1) or own(*given, **options))

    stock, model, other, calls = build("llama"), patched("llama"), patched("llama"), []
    kind, base = type(model.get_submodule(name)), type(stock.get_submodule(name))
    expected, original, counts = run(stock)[0], base.forward, []
    with counting(kind.forward), counting(kind.forward):
        cuops.unpatch(other)
        for each in (stock, model, other):
            calls.clear()
            assert_close(run(each)[0], expected)
            counts.append(len(calls))
    assert counts[0] >= 2 and counts == [counts[0]] * 3
    assert base.forward is original
    cuops.patch(model)
    assert run(model)[1] == OPS and not any(cuops.report(model).fell_back.values())


def test_type_of_a_patched_module_stands_for_its_class():
    model, base = patched("llama"), transformers.LlamaForCausalLM
    kind = type(model)
    kind.marker = 1
    assert base.marker == model.marker == 1
    del kind.marker
    derived = type("Derived", (kind, abc.ABC), {})
    derived.marker = 2
    assert not hasattr(base, "marker")
    assert pickle.loads(pickle.dumps(kind)) is base


# Tracers


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.filterwarnings("ignore")
def test_jit_trace(attention, padding):
    def logits(model):
        return lambda tokens, kept: model(tokens, attention_mask=kept, use_cache=False).logits

    traced = torch.jit.trace(logits(patched("llama", attention).requires_grad_(False)), batch(padding))
    assert_close(traced(*batch(padding)), logits(build("llama", attention))(*batch(padding)))


@pytest.mark.parametrize("name", ["model.norm", "model.layers.0.mlp"])
@torch.no_grad()
def test_symbolic_trace(name):
    traced, x = torch.fx.symbolic_trace(patched("llama").get_submodule(name)), torch.randn(2, 64)
    assert torch.equal(traced(x), build("llama").get_submodule(name)(x))


# torch.compile

COMPILED_OPS = {"HeadMajorAttention", "RotaryByToken"}
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}


@pytest.fixture
def compile_and_list():
    """A `torch.compile` without graph breaks, and the cuops operators in each graph that it has made."""
    graphs = []

    def backend(graph, inputs):
        graphs.append({str(node.target).split(".")[1] for node in graph.graph.nodes if "cuops." in str(node.target)})
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    return lambda function: torch.compile(function, backend=backend, fullgraph=True), graphs


@torch.no_grad()
def test_compiles_to_one_graph(compile_and_list):
    (compile_, graphs), stock = compile_and_list, build("gemma2", **ONE_LAYER)
    compiled = compile_(patched("gemma2", **ONE_LAYER))
    for length in (9, 12, 14):
        tokens, kept = batch("holes", length)
        logits = [
            model(tokens, attention_mask=kept, use_cache=False).logits[kept.bool()] for model in (compiled, stock)
        ]
        assert_close(*logits)
    assert graphs == [COMPILED_OPS] * 2  # for one length, and then for any


@pytest.mark.variant
@torch.no_grad()
def test_compiled_layer_takes_a_mask_from_outside(compile_and_list):
    (compile_, graphs), model = compile_and_list, patched("mistral")
    for layer in model.model.layers:
        layer.forward = compile_(layer.forward)
    tokens, kept = batch("left")
    logits = [
        each(tokens, attention_mask=kept, use_cache=False).logits[kept.bool()] for each in (model, build("mistral"))
    ]
    assert_close(*logits)
    assert graphs == [COMPILED_OPS]


@torch.no_grad()
def test_compiled_model_follows_a_patch_and_a_replaced_helper(compile_and_list, monkeypatch):
    (compile_, graphs), (tokens, kept) = compile_and_list, batch("left")
    stock, compiled = build("llama", "sdpa", num_hidden_layers=1), compile_(build("llama", "sdpa", num_hidden_layers=1))
    cuops.patch(compiled)
    for helper in (None, lambda x: x.flip(-1)):
        if helper:
            monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", helper)
        for _ in range(2):
            assert_close(*[model(tokens, attention_mask=kept, use_cache=False).logits for model in (compiled, stock)])
    assert graphs == [COMPILED_OPS, {"HeadMajorAttention"}]
    assert not any(cuops.report(compiled).ran.values())


@pytest.mark.variant
@torch.no_grad()
def test_compiled_model_with_a_wrapper_that_reads_attention_weights(compile_and_list):
    def wrapped(model):
        own = (attention := model.model.layers[0].self_attn).forward
        attention.forward = lambda *given, **options: ((new := own(*given, **options))[0] * new[1].max(), None)
        return model

    (compile_, _), options = compile_and_list, {"input_ids": batch()[0], "use_cache": False}
    stock, model = (wrapped(make("llama", num_hidden_layers=1)) for make in (build, patched))
    assert_close(compile_(model)(**options).logits, stock(**options).logits)


def test_compiled_generate_over_a_static_cache(compile_and_list):
    (compile_, graphs), model, (tokens, kept) = compile_and_list, patched("llama"), batch("left")
    compiled = compile_(model.forward)
    model._valid_auto_compile_criteria = lambda *_, **__: True  # which it is only on a GPU
    model.get_compiled_call = lambda *_, **__: compiled
    options = {"attention_mask": kept, "max_new_tokens": 5, "do_sample": False}
    expected = build("llama").generate(tokens, **options)
    assert torch.equal(model.generate(tokens, cache_implementation="static", **options), expected)
    assert graphs == [COMPILED_OPS]


@pytest.mark.variant
@torch.no_grad()
def test_compiled_model_with_chunks(compile_and_list):
    (compile_, graphs), (tokens, kept) = compile_and_list, batch("left")
    models = compile_(patched("llama4_text", num_hidden_layers=1)), build("llama4_text", num_hidden_layers=1)
    assert_close(*[model(tokens, attention_mask=kept, use_cache=False).logits[kept.bool()] for model in models])
    assert graphs == [COMPILED_OPS]


@pytest.mark.variant
@torch.no_grad()
def test_strict_export_of_packed_sequences():
    tokens, options = batch()[0], {"position_ids": (torch.arange(9) % 5).expand(3, 9), "use_cache": False}
    program = torch.export.export(patched("llama", "sdpa"), (tokens,), options, strict=True)
    assert_close(program.module()(tokens, **options).logits, build("llama")(tokens, **options).logits)
    assert torch.ops.cuops.HeadMajorAttention.default in {node.target for node in program.graph.nodes}


@torch.no_grad()
def test_export():
    (tokens, kept), model = batch("left"), patched("llama", "sdpa")
    options = {"attention_mask": kept, "use_cache": False}
    program = torch.export.export(model, (tokens,), options)
    assert_close(program.module()(tokens, **options).logits[kept.bool()], run(model)[0])
