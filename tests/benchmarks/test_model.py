"""A whole transformers model, as it comes, patched by cuops, and patched by Liger. Times are by the wall clock.

It has eight layers of Llama-3-8B, with random weights in bfloat16 and transformers' default attention.
"""

import functools
import sys
import time
from unittest import mock

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from cases import peer  # noqa: E402
from timing import REST  # noqa: E402

import cuops  # noqa: E402

pytestmark = pytest.mark.gpu
PROMPT, NEW_TOKENS = 1024, 24


def llama():
    config = transformers.LlamaConfig(
        vocab_size=128256, intermediate_size=14336, num_hidden_layers=8, num_key_value_heads=8, pad_token_id=0
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts(count):
    tokens = torch.randint(1, 1000, (count, PROMPT), generator=torch.Generator().manual_seed(0))
    kept = torch.arange(PROMPT) >= 100 * torch.arange(count)[:, None]
    return tokens.cuda(), kept.long().cuda()


def prefill(model):
    tokens, _ = prompts(8)
    return lambda: model(tokens, logits_to_keep=1)


def generate(count, model):
    tokens, kept = prompts(count)
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    return lambda: model.generate(tokens, attention_mask=kept, do_sample=False, **lengths)


JOBS = {
    f"Prefill, 8 x {PROMPT}": prefill,
    f"Generate {NEW_TOKENS} tokens after {PROMPT}": functools.partial(generate, 1),
    "The same for 8 left-padded prompts": functools.partial(generate, 8),
}


def waited_for(job):
    @torch.no_grad()
    def run():
        job()
        torch.cuda.synchronize()

    return run


@pytest.fixture
def model(request):
    model = llama()
    # Liger changes transformers' own module, which this puts back.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])):
        if request.param == "cuops":
            assert cuops.patch(model).replaced == {"attention": 8, "rotary": 8, "norm": 17, "activation": 8}
        elif request.param == "Liger":
            peer("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        yield request.param, model


@pytest.mark.parametrize("model", ["cuops", "transformers", "Liger"], indirect=True)
@pytest.mark.parametrize("shape", JOBS)
def test_time(record, shape, model):
    name, model = model
    run, rest = waited_for(JOBS[shape](model)), functools.partial(time.sleep, REST)
    record("A whole model", shape, name).pedantic(run, setup=rest, rounds=5, warmup_rounds=1)


@pytest.mark.parametrize("shape", JOBS)
def test_peak_memory_is_at_most_stock(shape):
    def peak():
        run()
        torch.cuda.reset_peak_memory_stats()
        run()
        return torch.cuda.max_memory_allocated()

    model = llama()
    run = waited_for(JOBS[shape](model))
    stock = peak()
    cuops.patch(model)
    assert peak() <= stock
