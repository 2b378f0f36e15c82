"""The loop of a patched `generate` gives the tokens of transformers' own, whatever has happened before."""

import contextlib
import copy
import gc
import pickle
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from small_models import CACHE, VOCABULARY, assert_close, batch, build, torch, transformers, with_variants

import cuops

LOOP = "cuops._integrations.transformers.generation"


class Pair:
    """A model and its patched copy, in float32, where their greedy tokens are equal."""

    def __init__(self, device, family="llama", attention="sdpa", **changes):
        self.device, self.stock = device, build(family, attention, **changes).to(device)
        self.patched = copy.deepcopy(self.stock)
        cuops.patch(self.patched)

    def __iter__(self):
        return iter((self.stock, self.patched))

    def check(self, padding="left", length=9, rows=slice(None), reason=None, **options):
        tokens, kept = (each[rows] for each in batch(padding, length, self.device))
        before, options = cuops.report(self.patched), {"max_new_tokens": 12, "attention_mask": kept, **options}
        expected, actual = (model.generate(input_ids=tokens, **options) for model in self)
        assert torch.equal(actual, expected) and actual.is_contiguous() == expected.is_contiguous()
        after = cuops.report(self.patched)
        counts = [getattr(after, name)["generate"] - getattr(before, name)["generate"] for name in ("ran", "fell_back")]
        assert counts == [reason is None, reason is not None] and (reason or "") in str(after), str(after)
        return actual[:, length:]


@pytest.fixture
def pair(model_device):
    return Pair(model_device)


@pytest.fixture
def short_rounds(monkeypatch):
    for name, value in (("_SPARE_BYTES", 0), ("_FEWEST_STEPS", 4)):
        monkeypatch.setattr(f"{LOOP}.cache.{name}", value)


class Streamer:
    def __init__(self, on_token=None):
        self.got, self.on_token = [], on_token

    def put(self, tokens):
        assert tokens.is_cpu
        self.got.append(tokens.tolist())
        if self.on_token and len(self.got) == 4:
            self.on_token()

    def end(self):
        self.got.append("end")


def test_padding(pair):
    beside_others = pair.check()
    tokens = batch(device=pair.device)[0]
    assert torch.equal(pair.patched.generate(tokens[2:, -2:], max_new_tokens=12)[0, 2:], beside_others[2])
    pair.check(None)
    pair.check("right", reason="its padding is not all on the left")
    pair.check("holes", reason="its padding is not all on the left")


def test_lengths(pair, short_rounds):
    results = [pair.check(max_new_tokens=count) for count in (1, 2, 4, 5, 20, 30, 40)]
    assert all(torch.equal(each, results[-1][:, : each.shape[1]]) for each in results)


@pytest.mark.parametrize("family", ["mistral", "gemma3_text", "llama"])
def test_window_that_fills_up(model_device, family, short_rounds):
    """Llama's cache has the window, and its mask does not."""
    pair = Pair(model_device, family, sliding_window=8)
    pair.check(length=6, max_new_tokens=20)
    pair.check(length=11)


def test_rope_whose_table_changes(model_device):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    pair = Pair(model_device, rope_parameters=rope, max_position_embeddings=18)
    pair.check(max_new_tokens=6)
    pair.check(max_new_tokens=20, reason="change with every token")
    pair.check(max_new_tokens=6)

    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "partial_rotary_factor": 0.5}
    sizes = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
    pair = Pair(model_device, "phi3", "eager", rope_parameters=rope, **sizes)
    for rows, length in ((slice(None), 9), (slice(1, None), 9), (slice(None), 16), (slice(None), 17)):
        pair.check(max_new_tokens=20, rows=rows, length=length)


def test_nothing_is_stale(pair):
    first = pair.check()
    assert not torch.equal(pair.check(length=10), first)
    for model in pair:
        model.model.layers[0].mlp.up_proj.weight.data.neg_()
    changed = pair.check()
    for model in pair:
        layer = model.model.layers[1].self_attn.v_proj
        layer.weight = torch.nn.Parameter(layer.weight.flip(0))
    replaced = pair.check()
    assert not torch.equal(changed, first) and not torch.equal(replaced, changed)
    for model in pair:
        model.model.layers[0].input_layernorm.variance_epsilon = 3.0
        model.model.layers[1].self_attn.scaling = 2.0
    pair.check()
    for model in pair:
        model.double()
    pair.check()


@pytest.mark.parametrize("targets", with_variants([["v_proj", "up_proj"]], ["q_proj", "v_proj"], "all-linear"))
def test_adapters(pair, targets):
    peft = pytest.importorskip("peft")
    plain, wrapped = pair.check(), []
    for model in pair:
        torch.manual_seed(0)
        config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=32, task_type="CAUSAL_LM")
        wrapped.append(peft.get_peft_model(model, config).eval())
    pair.stock, pair.patched = wrapped
    assert not torch.equal(pair.check(), plain)
    with pair.stock.disable_adapter(), pair.patched.disable_adapter():
        assert torch.equal(pair.check(), plain)


def test_settings(pair):
    plain, penalised = pair.check(), pair.check(repetition_penalty=1.7)
    assert not torch.equal(plain, penalised) and torch.equal(pair.check(), plain)
    for model in pair:
        model.generation_config.repetition_penalty = 1.7
    assert torch.equal(pair.check(), penalised)
    pair.check(do_sample=True, top_k=1, temperature=0.3, num_return_sequences=2)


@pytest.mark.parametrize(
    "options", [{"temperature": 0.5}, {"temperature": 2.0, "top_k": 9, "top_p": 0.8, "min_p": 0.3}]
)
def test_sampled_tokens_have_the_distribution_of_the_warpers(pair, options):
    tokens, options = batch(device=pair.device)[0][:1, :2], {"do_sample": True, **options}
    torch.manual_seed(0)
    drawn = pair.patched.generate(tokens.expand(400, -1), max_new_tokens=5, **options)
    for step in (2, 5):  # that of the prefill, and a replayed one
        outputs = {"output_scores": True, "return_dict_in_generate": True, "max_new_tokens": 1}
        chances = pair.stock.generate(drawn[:, :step], **outputs, **options).scores[0].softmax(-1)
        counts = torch.bincount(drawn[:, step], minlength=VOCABULARY)
        assert (chances.gather(1, drawn[:, step, None]) > 0).all()
        assert ((counts - chances.sum(0)).abs() <= 4 * (chances * (1 - chances)).sum(0).sqrt() + 1).all()


def test_random_state(pair):
    def draw():
        return pair.patched.generate(tokens, max_new_tokens=12, do_sample=True, temperature=1e4, top_k=0)[:, 9:]

    tokens = batch(device=pair.device)[0][:1].expand(2, -1)
    torch.manual_seed(1)
    first, second = draw(), draw()
    torch.manual_seed(1)
    assert torch.equal(draw(), first) and not torch.equal(first, second)
    assert not torch.equal(*first) and len(first[0].unique()) > 6


def test_stopping(pair, short_rounds):
    plain = pair.check(max_new_tokens=20)
    ends = [int(plain[0, 2]), int(plain[1, 7]), int(plain[2, 9])]
    stopped = pair.check(max_new_tokens=10**9, eos_token_id=ends, pad_token_id=1)
    assert stopped.shape[1] <= 10 and (stopped[0, 3:] == 1).all()
    assert pair.check(eos_token_id=ends, min_new_tokens=11, max_new_tokens=20).shape[1] > 11
    pair.check(eos_token_id=[ends[0], VOCABULARY + 5], min_length=14, repetition_penalty=1.2)
    assert pair.check(rows=slice(1), eos_token_id=int(plain[0, 0])).shape[1] == 1

    tokens, kept = batch("left", device=pair.device)
    streamers = Streamer(), Streamer()
    for model, streamer in zip(pair, streamers, strict=True):
        model.generate(tokens, attention_mask=kept, max_new_tokens=20, eos_token_id=ends, streamer=streamer)
    assert streamers[0].got == streamers[1].got and streamers[1].got[-1] == "end"


def test_stop_strings_and_other_criteria(pair):
    tokenizers = pytest.importorskip("tokenizers")
    letters = {chr(48 + number): number for number in range(VOCABULARY)}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    inner.decoder = tokenizers.decoders.Fuse()
    tokenizer, plain = transformers.PreTrainedTokenizerFast(tokenizer_object=inner), pair.check()
    stops = [tokenizer.decode(row[place : place + 2]) for row, place in zip(plain, (1, 4, 6), strict=True)]
    assert pair.check(stop_strings=stops, tokenizer=tokenizer).shape[1] <= 8
    assert (pair.check(stop_strings=stops, tokenizer=tokenizer, eos_token_id=VOCABULARY)[0, 3:] == 0).all()

    lengths = []
    pair.check(stopping_criteria=[lambda ids, scores: lengths.append(ids.shape[1]) or ids.shape[1] == 15])
    assert lengths[-6:] == list(range(10, 16)) and max(lengths) == 15
    assert pair.check(stopping_criteria=[lambda ids, scores: (ids[:, -1] * 0 + ids.shape[1] > 14).long()]).shape[1] == 6


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_cache_that_is_returned_and_given_again(model_device, family, short_rounds):
    pair, results = Pair(model_device, family), []
    end = int(pair.check(None)[0, 6])
    for model in pair:
        options = {"max_new_tokens": 10, "return_dict_in_generate": True}
        first = model.generate(batch(device=model_device)[0][:1], eos_token_id=end, **options)
        longer = torch.cat([first.sequences, first.sequences[:, :3]], 1)
        results.append(model.generate(longer, **{CACHE: first[CACHE]}, **options))
    assert type(results[0]) is type(results[1]) and list(results[0]) == list(results[1])
    assert (
        torch.equal(results[0].sequences, results[1].sequences) and not cuops.report(pair.patched).fell_back["generate"]
    )
    for own, ours in zip(*[result[CACHE].layers for result in results], strict=True):
        assert type(own) is type(ours) and own.get_seq_length() == ours.get_seq_length()
        assert ours.keys.is_contiguous() and ours.keys.untyped_storage().nbytes() == ours.keys.nbytes
        assert_close(ours.keys, own.keys)
        assert_close(ours.values, own.values)


def test_embeddings_as_the_prompt_in_inference_mode(pair):
    x = torch.randn(2, 5, 64, device=pair.device)
    with torch.inference_mode():
        assert torch.equal(*[model.generate(inputs_embeds=x, max_new_tokens=8) for model in pair])
    assert cuops.report(pair.patched).ran["generate"] == 1


def test_penalty_that_spares_new_tokens(pair):
    penalty = transformers.RepetitionPenaltyLogitsProcessor(3.0, prompt_ignore_length=16)
    pair.check(logits_processor=[penalty], reason="with settings")


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_logits_that_are_not_finite(pair, value):
    for model in pair:
        model.lm_head.bias = torch.nn.Parameter(torch.zeros(VOCABULARY, device=pair.device))
        model.lm_head.bias.data[7] = value
    assert (pair.check() == 7).all()
    cuops.synchronize()
    with pytest.raises(IndexError, match="logits"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        pair.patched.generate(batch(device=pair.device)[0], max_new_tokens=6, do_sample=True)
    with contextlib.suppress(IndexError):
        cuops.synchronize()


def test_no_two_steps_share_their_random_numbers(short_rounds, monkeypatch):
    from cuops._integrations.transformers.generation import choice

    model, own, positions = Pair("cpu").patched, choice._SAMPLER, []
    monkeypatch.setattr(
        choice, "_SAMPLER", lambda *given, **more: positions.append(int(given[2])) or own(*given, **more)
    )
    model.generate(inputs_embeds=torch.randn(1, 9, 64), max_new_tokens=20, do_sample=True)
    assert positions == list(range(20))


@pytest.mark.parametrize(("family", "changes"), [("opt", {"layerdrop": 1e-9}), ("llama", {"attention_dropout": 1e-9})])
def test_model_that_draws_random_numbers(model_device, family, changes):
    pair = Pair(model_device, family, "eager", **changes, dropout=0.0, ffn_dim=32, word_embed_proj_dim=64)
    for model in pair:
        model.train()
    pair.check(reason="fell back")


def test_threads(pair, short_rounds):
    def generate(model, length):
        return model.generate(batch(length=length, device=pair.device)[0], max_new_tokens=16)

    def in_thread(length):
        barrier.wait()
        torch.rand(1, device=pair.device)
        result = generate(pair.patched, length)
        cuops.synchronize()
        return result

    barrier, lengths = threading.Barrier(2), range(8, 14)
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(in_thread, lengths))
    assert all(torch.equal(result, generate(pair.stock, n)) for result, n in zip(results, lengths, strict=True))
    assert cuops.report(pair.patched).ran["generate"] == len(lengths)


def fail(error):
    raise error


def test_good_call_after_an_interrupt(pair, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        streamer = Streamer(lambda: fail(KeyboardInterrupt))
        pair.patched.generate(batch(device=pair.device)[0], max_new_tokens=12, streamer=streamer)
    pair.check()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # in the middle of a capture
        patch.setattr(f"{LOOP}.fusion.Step.activate", lambda *arguments: fail(KeyboardInterrupt))
        pair.check()
    pair.check()


def test_good_call_after_running_out_of_memory(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(f"{LOOP}.fusion.Step.activate", lambda *arguments: fail(torch.OutOfMemoryError))
        pair.check(reason="there was no memory")
    pair.check()


def test_call_within_a_call(pair):
    def meanwhile():
        torch.cuda.empty_cache()
        pair.check(length=10)

    tokens = batch(device=pair.device)[0]
    actual = pair.patched.generate(tokens, max_new_tokens=12, streamer=Streamer(meanwhile))
    assert torch.equal(actual, pair.stock.generate(tokens, max_new_tokens=12))


def test_other_thread_that_frees_memory_during_a_capture(pair, monkeypatch):
    from cuops._integrations.transformers.generation.fusion import Step

    def activate(*arguments):
        with ThreadPoolExecutor(1) as thread:
            thread.submit(
                lambda: (torch.rand(2**20, device=pair.device).sum().item(), torch.cuda.empty_cache())
            ).result()
        return own(*arguments)

    own = Step.activate
    monkeypatch.setattr(Step, "activate", activate)
    pair.check(max_new_tokens=5)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cuda", "accelerator"])
def test_other_thread_that_synchronizes_during_a_capture(library, monkeypatch):
    from cuops._integrations.transformers.generation.fusion import Step

    def activate(*arguments):
        calls.append(threads.submit(getattr(torch, library).synchronize))
        wait(calls, timeout=0.1)
        return own(*arguments)

    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    own, calls = Step.activate, []
    monkeypatch.setattr(Step, "activate", activate)
    with ThreadPoolExecutor(1) as threads:
        Pair("cuda").check(max_new_tokens=5)
    assert [call.exception() for call in calls] == [None, None]


def test_step_that_waits_for_the_gpu(model_device):
    pair = Pair(model_device, "mixtral")
    for model in pair:
        model.set_experts_implementation("eager")
    pair.check(reason="capturing its step raised" if model_device == "cuda" else None)
    assert torch.rand(3, device=model_device).sum() > 0
    Pair(model_device).check()


def test_code_of_the_users_sees_every_step(pair, monkeypatch):
    calls, layer = [], pair.patched.model.layers[1]
    with layer.register_forward_hook(lambda *arguments: calls.append(1)):
        pair.check(reason="a LlamaDecoderLayer has a hook")
    assert len(calls) == 12
    with monkeypatch.context() as patch:
        patch.setitem(vars(layer), "forward", lambda *a, **k: calls.append(1) or type(layer).forward(layer, *a, **k))
        pair.check(reason="the forward of a LlamaDecoderLayer has been replaced")
    assert len(calls) == 24
    pair.check()
    with monkeypatch.context() as patch:
        own = torch.nn.functional.embedding
        patch.setattr("torch.nn.functional.embedding", lambda *a: calls.append(1) or own(*a))
        pair.check(reason="Embedding has code that may keep state")
    assert len(calls) >= 48


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beams"),
        ({"no_repeat_ngram_size": 2}, "NoRepeatNGramLogitsProcessor"),
        ({"use_cache": False}, "use_cache=False"),
        ({"cache_implementation": "static", "disable_compile": True}, "StaticCache"),
        ({"logits_processor": [transformers.TopKLogitsWarper(1)], "do_sample": True, "temperature": 2.0}, "in a place"),
    ],
)
def test_other_options_run_in_the_loop_of_transformers(pair, options, reason):
    pair.check(reason=reason, **options)


def test_patch_without_the_loop():
    model, tokens = build("llama"), batch()[0]
    cuops.patch(model, generate=False)
    for each in (model, pickle.loads(pickle.dumps(model))):
        each.generate(tokens, max_new_tokens=5)
        assert cuops.report(each).ran["generate"] == cuops.report(each).fell_back["generate"] == 0
    cuops.patch(model)
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        each.generate(tokens, max_new_tokens=5)
        assert cuops.report(each).ran["generate"] == 1
    with pytest.raises(TypeError, match="generate"):
        cuops.patch(model, generate="no")


def test_call_keeps_nothing_alive(model_device):
    model = Pair(model_device).patched
    gc.disable()
    try:
        result = model.generate(batch(device=model_device)[0], max_new_tokens=6, return_dict_in_generate=True)
        held = [weakref.ref(each) for each in (model.lm_head.weight, result[CACHE].layers[0].keys)]
        del model, result
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()
