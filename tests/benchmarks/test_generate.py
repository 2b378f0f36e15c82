"""`generate` of whole models with random weights, patched and as they come. Times are by the wall clock."""

import itertools
import os
import subprocess
import sys
import time

import pytest

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from attention_cases import read_of  # noqa: E402
from models import build, prompts  # noqa: E402
from timing import CLOCK, capture  # noqa: E402

import cuops  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK)]
SMALL, COMPILED = "Llama-3.2-1B", "transformers, compiled"
FIRST, LAST = 8, 72
"""The new tokens between which a token is timed."""
BATCHES = {1: 1024, 8: 1024, 64: 256}
"""With the length of their prompts."""
OPTIONS = {
    COMPILED: {"cache_implementation": "static"},
    "cuops, sampling": {"do_sample": True, "top_k": 50, "top_p": 0.9},
}


def contender(model_name, name):
    model = build(model_name)
    if name.startswith("cuops"):
        cuops.patch(model)
    return model


class Stopwatch:
    """A streamer that notes when each token arrives."""

    def __init__(self):
        self.times = []

    def put(self, tokens):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def generate(model, count, length, new_tokens, **options):
    """Returns its seconds. The models have no EOS token."""
    tokens, kept = prompts(count, length)
    torch.cuda.synchronize()
    start = time.perf_counter()
    model.generate(tokens, attention_mask=kept, max_new_tokens=new_tokens, **options).cpu()
    return time.perf_counter() - start


def bytes_of_a_step(model, count):
    """The weights but for the embedding, and the keys and values that are no padding."""
    config = model.config
    weights = sum(each.nbytes for each in [*model.model.layers.parameters(), model.lm_head.weight])
    keys = int(prompts(count, BATCHES[count])[1].sum()) + count * (FIRST + LAST) // 2
    return weights + keys * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 4


@pytest.mark.parametrize(
    ("model_name", "count", "name"),
    [
        *itertools.product((SMALL, "Qwen3-0.6B", "Llama-3-8B"), BATCHES, ("cuops", COMPILED, "read")),
        *itertools.product([SMALL], (1, 8), ("cuops, sampling", "transformers")),
    ],
)
def test_token(record, model_name, count, name):
    def one_token():
        generate(model, count, BATCHES[count], LAST, streamer=(watch := Stopwatch()), **OPTIONS.get(name, {}))
        CLOCK.now += (watch.times[LAST] - watch.times[FIRST]) / (LAST - FIRST)

    torch.compiler.reset()
    model = contender(model_name, name)
    traffic = bytes_of_a_step(model, count)
    if name == "read":
        make, read = read_of(traffic)
        one_token = capture(read, [make()])
    benchmark = record("generate, a token", f"{model_name}, {count} x {BATCHES[count]}", name, traffic)
    benchmark.pedantic(one_token, rounds=3, warmup_rounds=1)
    assert not name.startswith("cuops") or not any(cuops.report(model).fell_back.values()), cuops.report(model)


@pytest.mark.parametrize("name", ["cuops", "transformers"])
@pytest.mark.parametrize(
    ("count", "length", "new_tokens"), [*[(1, 1000, n) for n in (1, 8, 256)], (1, 20, 5), (64, 20, 64)]
)
def test_whole_call(record, count, length, new_tokens, name):
    """Each call has a new prompt length, and a capture of its own."""

    def call():
        CLOCK.now += generate(model, count, next(lengths), new_tokens)

    model, lengths = contender(SMALL, name), itertools.count(length)
    for _ in range(2):
        generate(model, count, next(lengths), min(new_tokens, 8))
    benchmark = record("generate, a whole call", f"{new_tokens} new for {count} x about {length}", name)
    benchmark.pedantic(call, rounds=5 if new_tokens < 64 else 1)


FIRST_CALL = f"""
from test_generate import *
model = build({SMALL!r})
start = time.perf_counter()
cuops.patch(model)
generate(model, 1, 1024, 8)
print(time.perf_counter() - start)
"""


def test_first_call(record, tmp_path):
    """With the patch itself, in a new process with an empty kernel cache."""

    def call():
        variables = {
            "CUPY_CACHE_DIR": str(tmp_path),
            "CUDA_CACHE_DISABLE": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, "-c", FIRST_CALL]
        CLOCK.now += float(
            subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, check=True).stdout
        )

    record("First call", "patch and generate", "cuops").pedantic(call)


@pytest.mark.parametrize(("count", "length", "new_tokens"), [(1, 20, 8), (8, 1024, 8), (64, 20, 100)])
def test_peak_memory_is_at_most_stock_with_half_its_cache_and_64_mib(count, length, new_tokens):
    def peak():
        torch.cuda.reset_peak_memory_stats()
        generate(model, count, length, new_tokens)
        return torch.cuda.max_memory_allocated()

    model, token_bytes = build(SMALL), 16 * 8 * 64 * 4
    stock = peak()
    cuops.patch(model)
    assert peak() <= stock + count * (length + new_tokens) * token_bytes / 2 + 64 * 2**20
    limit = torch.cuda.memory_allocated() + 2**30  # however many tokens it may make
    torch.cuda.reset_peak_memory_stats()
    generate(model, 1, 20, 10**8, stopping_criteria=[lambda ids, scores: ids.shape[1] > 30])
    assert torch.cuda.max_memory_allocated() < limit
