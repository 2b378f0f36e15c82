"""A patched model's loss is transformers' own, without float32 copies of the logits."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
from small_models import VOCABULARY, assert_close, batch, build, counting_ops, patched, torch, transformers

import cuops

pytest.importorskip("cuops.transformers")
from transformers.loss import loss_utils

STOCK = loss_utils.ForCausalLMLoss


@pytest.fixture(scope="module")
def model():
    return patched("llama", num_hidden_layers=1)


def logits_and_labels(device="cpu", dtype=torch.float32):
    tokens, kept = batch("right", device=device)
    logits = 4 * torch.randn(*tokens.shape, VOCABULARY, generator=torch.Generator().manual_seed(0))
    return logits.to(device, dtype).requires_grad_(), tokens.where(kept.bool(), -100)


def loss_and_gradient(function, logits, *arguments, **options):
    loss = function(logits, *arguments, **options)
    return loss, torch.autograd.grad(3 * loss.sum(), logits)[0]


CALLS = {
    "plain": lambda labels: {"labels": labels, "use_cache": False},
    "a count": lambda labels: {"labels": labels, "num_items_in_batch": 7},
    "a count on the host": lambda labels: {"labels": labels, "num_items_in_batch": torch.tensor([7])},
    "shifted": lambda labels: {"labels": None, "shift_labels": labels.flatten().cpu()},
    "ignore_index": lambda labels: {"labels": labels.clamp(min=5), "ignore_index": 5},
    "all ignored": lambda labels: {"labels": torch.full_like(labels, -100)},
    "all ignored, with a count": lambda labels: {"labels": torch.full_like(labels, -100), "num_items_in_batch": 7},
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_loss_and_gradient(model, model_device, call, dtype):
    logits, labels = logits_and_labels(model_device, dtype)
    logits.data[..., 0] = -torch.inf
    options = {"vocab_size": VOCABULARY, **CALLS[call](labels)}
    with counting_ops() as counts, torch.autocast(model_device, enabled=dtype == torch.bfloat16):
        found = loss_and_gradient(model.loss_function, logits, **options)
    assert counts == {"CrossEntropy": 1, "CrossEntropyBackward": 1}
    torch.testing.assert_close(found, loss_and_gradient(STOCK, logits, **options), equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logits_stay_and_may_be_overwritten_before_the_backward_pass(model_device, dtype):
    def run(make):
        model, tokens = make("llama", num_hidden_layers=0).to(model_device, dtype), batch(device=model_device)[0]
        out = model(tokens, labels=tokens)
        before = out.logits.clone()
        out.loss.backward(retain_graph=True)
        assert torch.equal(out.logits, before)
        out.logits.div_(2)
        (out.loss + out.logits.float().square().mean()).backward()
        return model.lm_head.weight.grad

    assert_close(run(patched), run(build), 1e-5 if dtype == torch.float32 else 2e-2)


def test_no_logits_are_saved_in_float32(model):
    saved, (logits, labels) = [], logits_and_labels(dtype=torch.float16)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        model.loss_function(logits, labels, VOCABULARY)
    assert [each.dtype for each in saved if each.numel() >= logits.numel()] == [torch.float16]


def test_third_derivative_of_a_whole_model():
    """The second and the third reach the logits and a norm's input through their copies."""

    def run(model):
        value = model(batch()[0], labels=batch()[0]).loss
        for _ in range(3):
            (gradient,) = torch.autograd.grad(value, model.model.embed_tokens.weight, create_graph=True)
            value = gradient.square().sum()
        return gradient

    assert_close(*[run(make("llama", num_hidden_layers=0)) for make in (patched, build)], 1e-3)


def test_label_out_of_range(model, model_device):
    logits, labels = logits_and_labels(model_device)
    labels[0, 2] = VOCABULARY
    with pytest.raises(IndexError, match=f"labels holds {VOCABULARY} at token 1"):
        loss, gradient = loss_and_gradient(model.loss_function, logits, labels, VOCABULARY)
        assert loss.isnan() and gradient[0, 1].isnan().all()
        cuops.synchronize()


@pytest.mark.parametrize(
    "change",
    [
        lambda logits, labels: (logits.double(), labels, VOCABULARY),
        lambda logits, labels: (logits, labels.int(), VOCABULARY),
        lambda logits, labels: (logits, labels[:, 1:], VOCABULARY),
        lambda logits, labels: (logits.flatten(1), labels, VOCABULARY),
        lambda logits, labels: (logits, labels, VOCABULARY // 2),
        lambda logits, labels: (logits, labels),
        lambda logits, labels: (logits[:0], labels[:0], VOCABULARY),
        lambda logits, labels: (logits, labels, VOCABULARY, None, 2**70),
    ],
)
def test_other_calls_end_as_they_do_in_transformers(model, change):
    def outcome(function):
        try:
            return repr(function(*change(*logits_and_labels())).item())
        except (RuntimeError, TypeError, ValueError) as error:
            return repr(error)

    assert outcome(model.loss_function) == outcome(STOCK)


def halved(*arguments, **options):
    return STOCK(*arguments, **options) / 2


def smoothed(*arguments, own=torch.nn.functional.cross_entropy, **options):
    return own(*arguments, **options, label_smoothing=0.5)


REPLACEMENTS = {
    "on the model": lambda model, patcher: setattr(model, "loss_function", halved),
    "on the class": lambda model, patcher: patcher.setattr(
        transformers.LlamaForCausalLM, "loss_function", staticmethod(halved)
    ),
    "in the table": lambda model, patcher: patcher.setitem(loss_utils.LOSS_MAPPING, "ForCausalLM", halved),
    "by its type": lambda model, patcher: setattr(model, "loss_type", "ForMaskedLM"),
    "its helper": lambda model, patcher: patcher.setattr(loss_utils, "fixed_cross_entropy", lambda x, *_: x.mean()),
    "in PyTorch": lambda model, patcher: patcher.setattr(torch.nn.functional, "cross_entropy", smoothed),
}


@pytest.mark.parametrize("where", REPLACEMENTS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_replaced_loss_runs(where, when, monkeypatch):
    stock, model = build("llama", num_hidden_layers=0), build("llama", num_hidden_layers=0)
    if when == "after":
        assert str(cuops.patch(model)).startswith("cuops replaced 0 attention, 0 rotary, 1 norm, 0 activation, 1 loss.")
    for each in (stock, model):
        REPLACEMENTS[where](each, monkeypatch)
    if when == "before":
        cuops.patch(model)
    with counting_ops() as counts:
        assert_close(*[each(batch()[0], labels=batch()[0]).loss for each in (model, stock)])
    assert "CrossEntropy" not in counts
    assert "1 loss" not in str(cuops.report(model)) and "Left the loss of 1 Llama" in str(cuops.report(model))


def test_loss_function_may_be_kept_wrapped_and_put_back():
    model, tokens = patched("llama", num_hidden_layers=0), batch()[0]
    kept = model.loss_function
    assert inspect.signature(kept) == inspect.signature(STOCK)
    model.loss_function = kept
    assert "1 loss" in str(cuops.report(model))
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin(tokens, labels=tokens).loss, build("llama", num_hidden_layers=0)(tokens, labels=tokens).loss)
    cuops.unpatch(model)
    with counting_ops() as counts:
        model(tokens, labels=tokens)
    assert not counts
    gc.disable()
    try:
        reference, model = weakref.ref(model), None
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copy_has_the_loss_until_it_is_unpatched(duplicate):
    twin = duplicate(patched("gpt2", n_embd=64, n_head=4, num_hidden_layers=0))  # whose name gives it no loss_type
    twin(batch()[0], labels=batch()[0])
    assert "0 generate, 1 loss." in str(cuops.report(twin))
    cuops.unpatch(twin)
    assert twin.loss_function is STOCK
