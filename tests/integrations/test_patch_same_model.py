"""A patched model does what the unpatched one does, whatever is done to either. The oracle is an unpatched twin."""

import functools
import types

import pytest
from small_models import LAYERS, assert_close, batch, build, counting_ops, patched, torch, transformers

import cuops

llama = pytest.importorskip("transformers.models.llama.modeling_llama")
F = torch.nn.functional


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def assert_same(model, stock, padding=None, **options):
    """At every position, those of padding too."""
    tokens, kept = batch(padding)
    assert_close(*[each(tokens, **{"attention_mask": kept, **options}).logits for each in (model, stock)])


def assert_attention_ran(model):
    report = cuops.report(model)
    assert report.ran["attention"] and not report.fell_back["attention"]


# What attention sees


@pytest.mark.parametrize("padding", [None, "right"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("is_set_first", [True, False])
def test_layers_that_are_not_causal(is_set_first, attention, padding):
    stock, model = build("llama", attention), (build if is_set_first else patched)("llama", attention)
    for layer in (*stock.model.layers, *model.model.layers):
        layer.self_attn.is_causal = False
    if is_set_first:
        cuops.patch(model)
    assert_same(model, stock, padding)
    assert_attention_ran(model)


@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("gemma", {"use_bidirectional_attention": True}, {}),
        ("stablelm", {}, {"is_causal": False}),  # which does not pass the option on
        ("llama", {}, {"is_causal": False}),
        ("llama", {}, {"attention_mask": torch.cat([batch("left")[1], batch("right")[1]])}),  # more rows than tokens
        ("llama", {}, dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor([0, 4, 9, 18, 27]))),  # ignored
    ],
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_options_of_a_config_or_a_call(attention, family, changes, options):
    model = patched(family, attention, **changes)
    assert_same(model, build(family, attention, **changes), **options)
    assert_attention_ran(model)


@pytest.mark.parametrize("family", ["mistral", "gpt_oss"])  # the second has sinks
@pytest.mark.parametrize("padding", ["left", "right"])  # on the right, the window leaves a token alone
def test_query_that_sees_no_key_under_eager_attention(family, padding):
    model = patched(family)
    assert_same(model, build(family), padding)
    assert_attention_ran(model)


def test_prefill_of_a_static_cache_without_a_mask():
    model, options = patched("llama", "sdpa"), {"max_new_tokens": 3, "cache_implementation": "static"}
    assert torch.equal(*[each.generate(batch()[0], **options) for each in (model, build("llama", "sdpa"))])
    assert_attention_ran(model)


def test_softcap_under_sdpa():
    """Some releases of transformers leave it out, and others refuse it."""
    stock, model = build("gemma2"), patched("gemma2")
    stock.config._attn_implementation = model.config._attn_implementation = "sdpa"
    try:
        stock(batch()[0])
    except ValueError:
        with pytest.raises(ValueError, match="softcap"):
            model(batch()[0])
    else:
        assert_same(model, stock)


# Code that goes by the name of the attention


def test_implementation_that_is_set_after_the_patch():
    model = patched("llama", "sdpa")
    assert model.config._attn_implementation == "sdpa"
    model.set_attn_implementation("eager")
    assert_same(model, build("llama"), "left")
    assert_attention_ran(model)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_generate_batch(attention):
    def generated(model):
        settings = transformers.GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1, pad_token_id=0)
        sizes = transformers.ContinuousBatchingConfig(num_blocks=8, max_batch_tokens=32)
        results = model.generate_batch([[5, 9, 7], [11, 3, 8, 20, 6]], settings, sizes, warmup=False)
        return sorted(result.generated_tokens for result in results.values())

    pytest.importorskip("psutil")
    model, expected = patched("llama", attention), generated(build("llama", attention))
    assert [len(tokens) for tokens in expected] == [4, 4]
    assert generated(model) == expected
    assert cuops.report(model).ran["norm"]


# Attention weights


@pytest.mark.parametrize("family", ["llama", "stablelm", "falcon"])  # each passes the option in another way
@pytest.mark.parametrize("is_in_config", [False, True])
def test_attention_weights(family, is_in_config):
    def weights(model):
        model.config.output_attentions = is_in_config
        return torch.stack(model(batch()[0], **{} if is_in_config else {"output_attentions": True}).attentions)

    config = transformers.FalconConfig(vocab_size=64, hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
    options = {"config": config} if family == "falcon" else {}
    assert_close(weights(patched(family, **options)), weights(build(family, **options)))


def test_hook_that_reads_attention_weights():
    def seen(model):
        kept = []
        model(batch()[0], output_hidden_states=True)  # which leaves transformers' own hooks on every layer
        model.model.layers[0].self_attn.register_forward_hook(lambda module, inputs, output: kept.append(output[1]))
        model(batch()[0])
        return kept[0]

    model = patched("llama")
    assert_close(seen(model), seen(build("llama")))
    assert cuops.report(model).fell_back["attention"] == 1


@pytest.mark.parametrize("way", ["instance", "layer", "class", "direct"])
def test_other_code_that_reads_attention_weights(way, monkeypatch):
    def noting(forward):
        return lambda *arguments, **options: kept.append(result := forward(*arguments, **options)) or result

    def seen(model):
        layer, x = model.model.layers[0], torch.ones(1, 5, 64).cumsum(1)
        if way == "direct":
            return layer.self_attn(x, position_embeddings=model.model.rotary_emb(x, torch.arange(5)[None]))[1]
        if way == "instance":
            layer.self_attn.forward = noting(layer.self_attn.forward)
        if way == "layer":
            layer.forward = lambda x, **options: noting(layer.self_attn)(x, **options)[0]
        model(batch()[0])
        return kept.pop()[1]

    kept = []
    if way == "class":
        monkeypatch.setattr(llama.LlamaAttention, "forward", attention_that_keeps_its_weights)
        monkeypatch.setattr(llama.LlamaAttention, "kept", kept, raising=False)
    assert_close(seen(patched("llama")), seen(build("llama")))


INTERFACE, eager_attention_forward = llama.ALL_ATTENTION_FUNCTIONS, llama.eager_attention_forward


def attention_that_keeps_its_weights(self, hidden_states, attention_mask=None, **options):
    heads = hidden_states.unflatten(-1, (4, 16)).transpose(1, 2)
    attend = INTERFACE.get_interface("eager", eager_attention_forward)
    self.kept.append(attend(self, heads, heads[:, :2], heads[:, :2], attention_mask, scaling=0.25))
    return hidden_states, None


# Code that reads the mask


@pytest.mark.parametrize(
    "read",
    [
        torch.tensor,
        torch.zeros(1).new_tensor,
        lambda mask: torch.as_tensor(mask, dtype=torch.float64),
        lambda mask: torch.asarray(mask, copy=True),
        lambda mask: mask.as_subclass(torch.Tensor),
        lambda mask: torch.Tensor.as_subclass(mask, torch.Tensor),
    ],
)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.filterwarnings("ignore:To copy construct")
def test_mask_that_is_converted(attention, read):
    def hook(module, arguments, options):
        masks.append(read(options["attention_mask"]))

    masks, (tokens, kept) = [], batch("left")
    for model in (patched("llama", attention), build("llama", attention)):
        model.model.layers[0].register_forward_pre_hook(hook, with_kwargs=True)
        model(tokens, attention_mask=kept)
    assert type(masks[0]) is torch.Tensor and torch.equal(*masks)


# Code that is replaced


def flipped(x):
    return x.flip(-1)


def tiled(heads, repeats):
    return heads.repeat(1, repeats, 1, 1)


def values_alone(query, key, value, *arguments, **options):
    return value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def windowed(**arguments):
    rule = transformers.masking_utils.sliding_window_causal_mask_function(2)
    return transformers.masking_utils.sdpa_mask(**arguments | {"mask_function": rule, "allow_is_causal_skip": False})


REPLACEMENTS = {
    "rotate_half": ("eager", "transformers.models.llama.modeling_llama.rotate_half", flipped),
    "its code": ("eager", "transformers.models.llama.modeling_llama.rotate_half.__code__", flipped.__code__),
    "repeat_kv": ("eager", "transformers.models.llama.modeling_llama.repeat_kv", tiled),
    "activation": ("eager", "transformers.activations.SiLUActivation.forward", lambda self, x: x.tanh()),
    "its call": ("eager", "transformers.activations.SiLUActivation.__call__", lambda self, x: x.tanh()),
    "silu": ("eager", "torch.nn.functional.silu", torch.tanh),
    "rsqrt": ("eager", "torch.rsqrt", torch.sqrt),
    "SDPA": ("sdpa", "torch.nn.functional.scaled_dot_product_attention", values_alone),
    "mask helper": ("eager", "transformers.models.llama.modeling_llama.create_causal_mask", lambda **options: None),
    "mask rule": ("sdpa", "transformers.masking_utils.causal_mask_function", lambda row, head, query, key: query >= 0),
}


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_helper_that_is_replaced(name, monkeypatch):
    attention, target, replacement = REPLACEMENTS[name]
    stock, earlier = build("llama", attention), patched("llama", attention)
    original = stock(batch()[0], attention_mask=batch("left")[1]).logits
    with monkeypatch.context() as changes:
        changes.setattr(target, replacement)
        later = patched("llama", attention)
        assert not torch.allclose(stock(batch()[0], attention_mask=batch("left")[1]).logits, original, atol=0.01)
        for model in (earlier, later):
            assert_same(model, stock, "left")
    for model in (earlier, later):
        assert_same(model, stock, "left")


def test_mask_function_that_is_registered_under_a_stock_name(monkeypatch):
    earlier = patched("llama", "sdpa")
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", windowed)
    for model in (earlier, patched("llama", "sdpa")):
        assert_same(model, build("llama", "sdpa"))


@pytest.mark.parametrize("is_in_a_dict", [False, True])
def test_helper_with_a_switch(is_in_a_dict, monkeypatch):
    own, switches, is_on = llama.rotate_half, {"on": False}, False
    helper = (lambda x: x if switches["on"] else own(x)) if is_in_a_dict else (lambda x: x if is_on else own(x))
    monkeypatch.setattr(llama, "rotate_half", helper)
    model = build("llama")
    assert cuops.patch(model).replaced["rotary"] == (0 if is_in_a_dict else LAYERS)
    switches["on"] = is_on = True
    assert_same(model, build("llama"))


def test_attention_that_differs_only_on_long_sequences(monkeypatch):
    @functools.wraps(own := llama.eager_attention_forward)
    def last_keys(module, query, key, value, mask, **options):
        return own(module, query, key[:, :, -8:], value[:, :, -8:], mask[..., -8:], **options)

    monkeypatch.setattr(llama, "eager_attention_forward", last_keys)
    assert_same(patched("llama"), build("llama"))


def test_mask_that_differs_only_on_long_sequences(monkeypatch):
    def at_most_8(mask_function, **arguments):
        rule = masking.and_masks(mask_function, masking.sliding_window_overlay(8))
        return masking.sdpa_mask(**arguments | {"mask_function": rule, "allow_is_causal_skip": False})

    masking = transformers.masking_utils
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "sdpa", at_most_8)
    assert_same(patched("llama", "sdpa"), build("llama", "sdpa"))


def stored(self, hidden):
    self.neurons = hidden
    return hidden


def stored_in_a_global(self, hidden):
    global NEURONS
    NEURONS = hidden
    return hidden


@pytest.mark.parametrize(
    ("step", "said"),
    [
        (stored, "stores a value"),
        (stored_in_a_global, "stores a value"),
        (lambda self, hidden: (self.register_buffer("neurons", hidden), hidden)[1], "stores a value"),
        (lambda self, hidden: (setattr(self, "neurons", hidden), hidden)[1], "uses setattr"),
        (lambda self, hidden: -hidden if hidden.shape[1] > 8 else hidden, "branches"),
        (lambda self, hidden: -hidden if hidden.is_cuda else hidden, "branches"),
        (lambda self, hidden: torch.cat([each for each in hidden.split(8, 1)[:1]], 1), "loops"),
        (lambda self, hidden: hidden / max(1, hidden.shape[1] // 8), "uses max"),
    ],
)
def test_mlp_that_does_more_than_a_probe_shows(step, said, monkeypatch):
    def forward(self, x):
        return self.down_proj(step(self, self.act_fn(self.gate_proj(x)) * self.up_proj(x)))

    monkeypatch.setattr(llama.LlamaMLP, "forward", forward)
    report = cuops.patch(build("llama"))
    assert report.replaced["activation"] == 0 and said in str(report)


def test_wrapper_that_is_an_object(monkeypatch):
    class Wrapper:
        __wrapped__ = staticmethod(llama.rotate_half)

        def __call__(self, x):
            return x if x.shape[2] > 8 else self.__wrapped__(x)

    monkeypatch.setattr(llama, "rotate_half", Wrapper())
    assert_same(patched("llama"), build("llama"))


def test_method_that_is_replaced_on_an_instance():
    stock, model = build("gemma"), patched("gemma")
    for each in (stock, model):
        each.model.norm._norm = types.MethodType(lambda self, x: x, each.model.norm)
    assert_same(model, stock)


@pytest.mark.parametrize(
    "change", [lambda mlp: setattr(mlp.config, "gain", 2.0), lambda mlp: setattr(mlp, "shift", 1.0)]
)
def test_value_in_a_config_and_attribute_that_was_absent(change):
    class Mlp(llama.LlamaMLP):
        def forward(self, x):
            return super().forward(x) * self.config.gain + getattr(self, "shift", 0)

    model, x = build("llama", gain=1.0), torch.randn(3, 64)
    mlp = model.model.layers[0].mlp
    mlp.__class__ = Mlp
    assert cuops.patch(model).replaced["activation"] == LAYERS
    change(mlp)
    assert torch.equal(mlp(x), Mlp.forward(mlp, x))


@pytest.fixture
def decoding_mlp(model_device, monkeypatch):
    """A model and 8 tokens, for which its MLP would run as two calls."""
    if model_device == "cpu":
        monkeypatch.setattr("cuops._integrations.transformers.mlps._is_decode", lambda x: True)
    model = build("llama").to(model_device, torch.float16)
    return model, torch.randn(1, 8, 64).to(model_device, torch.float16)


@pytest.mark.parametrize("target", ["torch.nn.Linear.forward", "torch.nn.functional.linear"])
@pytest.mark.parametrize("is_replaced_first", [True, False])
def test_linear_that_is_replaced(decoding_mlp, target, is_replaced_first, monkeypatch):
    (model, x), own = decoding_mlp, F.linear
    negated = {
        "torch.nn.Linear.forward": lambda self, x: -own(x, self.weight),
        "torch.nn.functional.linear": lambda *arrays: -own(*arrays),
    }
    mlp = model.model.layers[0].mlp
    if not is_replaced_first:
        cuops.patch(model)
        mlp(x)
    monkeypatch.setattr(target, negated[target])
    if is_replaced_first:
        cuops.patch(model)
    assert_close(mlp(x), llama.LlamaMLP.forward(mlp, x), 5e-3)


def test_modes_see_every_operation(decoding_mlp):
    class Negating(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            result = function(*arguments, **options or {})
            return -result if function in (F.linear, torch.rsqrt) else result

    def run():
        counter = pytest.importorskip("torch.utils.flop_counter").FlopCounterMode(display=False)
        with counter:
            model(inputs_embeds=x)
        with Negating():
            return model(inputs_embeds=x).logits, counter.get_total_flops()

    model, x = decoding_mlp
    logits, flops = run()
    with Negating():
        cuops.patch(model)
    with counting_ops() as counts, torch.device(x.device):  # a default device is a mode too, and changes no result
        model(inputs_embeds=x)
    assert counts["DecodeLinear"] == 2 * LAYERS
    with counting_ops() as counts:
        patched_logits, patched_flops = run()
    assert torch.equal(patched_logits, logits) and patched_flops == flops and not counts


def test_projection_whose_result_the_op_cannot_take_runs_once():
    def run(model):
        mlp = model.model.layers[0].mlp
        mlp.up_proj.register_forward_hook(lambda module, inputs, output: calls.append(1) or output[..., :1])
        return mlp(x)

    calls, x = [], torch.randn(3, 64)
    assert_close(run(patched("llama")), run(build("llama")))
    assert len(calls) == 2


def test_autocast_gives_attention_its_dtype():
    def seen(model):
        kept = []
        model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda module, inputs: kept.append(inputs[0]))
        with torch.autocast("cpu", torch.bfloat16):
            model.half()(batch()[0])
        return kept[0].dtype

    assert seen(patched("llama", "sdpa")) == seen(build("llama", "sdpa"))
