"""A whole transformers model as it comes, compiled, patched by cuops and patched by Liger. Times are by the wall clock.

The models have random weights in bfloat16, and transformers' default attention.
"""

import contextlib
import functools
import sys
import time
from unittest import mock

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from cases import peer  # noqa: E402
from timing import CLOCK, REST  # noqa: E402

import cuops  # noqa: E402

pytestmark = pytest.mark.gpu
PROMPT, TIMED_TOKENS = 1024, (8, 72)
EIGHT_LAYERS_OF_8B = {"intermediate_size": 14336, "num_hidden_layers": 8}
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True}


def llama(sizes):
    config = transformers.LlamaConfig(vocab_size=128256, num_key_value_heads=8, pad_token_id=0, **sizes)
    torch.manual_seed(0)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts(count):
    tokens = torch.randint(1, 1000, (count, PROMPT), generator=torch.Generator().manual_seed(0))
    kept = torch.arange(PROMPT) >= 100 * torch.arange(count)[:, None]
    return tokens.cuda(), kept.long().cuda()


@contextlib.contextmanager
def contender(name, sizes):
    model = llama(sizes)
    # Liger changes transformers' own module, which this puts back.
    with mock.patch.dict(vars(sys.modules[type(model).__module__])), torch.no_grad():
        if name == "cuops":
            cuops.patch(model)
        elif name == "Liger":
            peer("liger_kernel.transformers").apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False)
        yield model
        if name == "cuops":
            assert not any(cuops.report(model).fell_back.values()), cuops.report(model)


def prefill(model):
    model(prompts(8)[0], logits_to_keep=1)
    torch.cuda.synchronize()


class Stopwatch(transformers.StoppingCriteria):
    """Notes the time of each new token. `generate` waits for each anyway."""

    def __init__(self):
        self.times = []

    def __call__(self, tokens, scores):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return False


def generate(model, count, **options):
    """Moves the clock on by the time of one token."""
    (tokens, kept), (first, last), watch = prompts(count), TIMED_TOKENS, Stopwatch()
    lengths = {"min_new_tokens": last, "max_new_tokens": last}
    model.generate(tokens, attention_mask=kept, do_sample=False, stopping_criteria=[watch], **lengths, **options)
    CLOCK.now += (watch.times[last - 1] - watch.times[first - 1]) / (last - first)


@pytest.mark.parametrize("name", ["cuops", "transformers", "Liger"])
def test_prefill(record, name):
    with contender(name, EIGHT_LAYERS_OF_8B) as model:
        benchmark = record("A patched model, prefill", f"8 x {PROMPT}", name)
        benchmark.pedantic(lambda: prefill(model), setup=functools.partial(time.sleep, REST), rounds=5, warmup_rounds=1)


@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("name", ["cuops", "transformers", "transformers, compiled", "Liger"])
@pytest.mark.parametrize("count", [1, 8])
def test_generate(record, count, name):
    options = {"cache_implementation": "static"} if "compiled" in name else {}
    torch.compiler.reset()
    with contender(name, LLAMA_1B) as model:
        benchmark = record("A patched model, generate", f"a token for {count} x {PROMPT}", name)
        benchmark.pedantic(lambda: generate(model, count, **options), rounds=3, warmup_rounds=1)


@pytest.mark.parametrize("job", [prefill, functools.partial(generate, count=8)], ids=["prefill", "generate"])
def test_peak_memory_is_at_most_stock(job):
    @torch.no_grad()
    def peak():
        job(model)
        torch.cuda.reset_peak_memory_stats()
        job(model)
        return torch.cuda.max_memory_allocated()

    model = llama(EIGHT_LAYERS_OF_8B)
    stock = peak()
    cuops.patch(model)
    assert peak() <= stock
