"""A patched model in a long life: many calls, many threads, interrupts, and too little memory."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from backends import Torch
from small_models import VOCABULARY, assert_close, patched, torch
from stress import MIB, assert_memory_stays_flat, is_interrupted_at, linux_only, places_in, shortages

import cuops
from cuops._runtime.pdl import PDL

DEVICE = "cuda"
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="this PyTorch has no CUDA")]


def small_llama(**changes):
    return patched("llama", "sdpa", **changes).to(DEVICE, torch.bfloat16)


def random_tokens(rows, length):
    return torch.randint(2, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(length)).to(DEVICE)


def generate(model, rows=2, length=9, new=6, **options):
    """Each prompt has one more token of padding than the one before it."""
    kept = torch.arange(length) >= torch.arange(rows).clamp(max=length - 1)[:, None]
    tokens = random_tokens(rows, length)
    return model.generate(tokens, attention_mask=kept.long().to(DEVICE), max_new_tokens=new, **options)


def loss_of(model, rows=2, length=9):
    tokens = random_tokens(rows, length)
    return model(tokens, labels=tokens, use_cache=False).loss


def gradients(model, loss):
    with torch.autograd.set_multithreading_enabled(False):  # so that an interrupt reaches the backward pass
        return torch.autograd.grad(loss, list(model.parameters()))


def assert_same_gradients(actual, expected):
    """PyTorch adds up the gradient of an embedding in any order."""
    for each, wanted in zip(actual, expected, strict=True):
        assert_close(each.float(), wanted.float(), 2**-7)


def assert_nothing_fell_back(model):
    assert not any(cuops.report(model).fell_back.values()), cuops.report(model)


@linux_only
def test_memory_stays_flat_over_1000_calls_of_generate():
    model, rng = small_llama(), random.Random(0)
    expected = generate(model)

    def generate_at_random(count):
        for _ in range(count):
            generate(model, rng.randint(1, 4), rng.randint(1, 200), rng.randint(1, 24), do_sample=rng.random() < 0.5)

    assert_memory_stays_flat(Torch(), lambda: generate_at_random(300), lambda: generate_at_random(1000))
    assert torch.equal(generate(model), expected)
    assert_nothing_fell_back(model)


@linux_only
def test_memory_stays_flat_over_500_training_steps():
    model, rng = small_llama().train(), random.Random(0)
    model.gradient_checkpointing_enable()
    optimizer, first_loss = torch.optim.AdamW(model.parameters(), 3e-3), loss_of(model).item()

    def train(steps):
        for _ in range(steps):
            loss_of(model, rng.randint(1, 4), rng.randint(2, 200)).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_memory_stays_flat(Torch(), lambda: train(100), lambda: train(500))
    assert loss_of(model).item() < first_loss
    assert_nothing_fell_back(model)


def test_eight_threads_generate_and_train_on_their_own_streams():
    model = small_llama()

    def work(length):
        return generate(model, length=length), gradients(model, loss_of(model, length=length))

    def work_on_a_stream(length):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [work(length) for _ in range(5)]
        stream.synchronize()
        return results

    lengths = range(5, 165, 20)
    expected = list(map(work, lengths))
    cuops.synchronize()
    with ThreadPoolExecutor(8) as threads:
        for results, (tokens, wanted) in zip(threads.map(work_on_a_stream, lengths), expected, strict=True):
            for result in results:
                assert torch.equal(result[0], tokens)
                assert_same_gradients(result[1], wanted)
    assert_nothing_fell_back(model)


def test_good_call_after_an_interrupt_anywhere_in_the_loop_of_generate():
    model, setting = small_llama(num_hidden_layers=1), PDL.setting
    expected = generate(model)
    places = [place for place in places_in(lambda: generate(model)) if is_in_the_loop(Path(place[0]))]
    assert len(places) > 100
    for place in places:
        is_interrupted_at(place, lambda: generate(model))
        torch.cuda.synchronize()  # which fails if a capture is still open
        assert (PDL.setting, torch.cuda.current_stream()) == (setting, torch.cuda.default_stream()), place
        assert torch.equal(generate(model), expected), place
    assert_nothing_fell_back(model)


def is_in_the_loop(file):
    return file.parent.name == "generation" or file.name in ("graphs.py", "context.py", "pdl.py")


@pytest.mark.parametrize("checkpointed", [False, True])
def test_good_step_after_an_interrupt_anywhere_in_a_backward_pass(checkpointed):
    model = small_llama(num_hidden_layers=1).train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    expected, loss = gradients(model, loss_of(model)), loss_of(model)
    places = places_in(lambda: gradients(model, loss))
    assert len(places) > 20
    for place in places:
        loss = loss_of(model)
        is_interrupted_at(place, lambda loss=loss: gradients(model, loss))
        assert_same_gradients(gradients(model, loss_of(model)), expected)
    assert_nothing_fell_back(model)


def test_good_call_after_generate_runs_out_of_memory(monkeypatch):
    """As the limit rises, it fails in the prefill, for the larger cache, and in the capture, which then falls back."""
    monkeypatch.setattr("cuops._integrations.transformers.generation.graph._MOST_KEPT_BYTES", 0)
    model = small_llama(vocab_size=2**16)
    expected, failures = generate(model, 64, 4), 0

    def generate_without_falling_back():
        before = cuops.report(model).fell_back["generate"]
        generate(model, 64, 4)
        if cuops.report(model).fell_back["generate"] > before:
            assert "there was no memory" in str(cuops.report(model))
            raise torch.OutOfMemoryError

    for _ in shortages(generate_without_falling_back, 2 * MIB):
        failures += 1
        assert torch.equal(generate(model, 64, 4), expected)
    assert failures > 3


def test_good_step_after_a_backward_pass_runs_out_of_memory():
    """With checkpoints, the backward pass needs more memory than the forward pass."""
    model, passes = small_llama(head_dim=128, intermediate_size=1024).train(), []
    model.gradient_checkpointing_enable()
    expected = gradients(model, loss_of(model, 16, 1024))

    def step():
        loss = loss_of(model, 16, 1024)
        passes.append("backward")
        gradients(model, loss)

    for _ in shortages(step, 8 * MIB):
        assert_same_gradients(gradients(model, loss_of(model, 16, 1024)), expected)
    assert len(passes) > 3
    assert_nothing_fell_back(model)
