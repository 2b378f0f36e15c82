"""The same work through each interface that users call, by the wall clock, on sizes that nothing was tuned on.

Calls follow each other without a wait. So a small input shows the host's time, and a large one the GPU's.
"""

import functools
import importlib
import itertools
import sys
import time
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import indexer_cases  # noqa: E402
from batches import Batch  # noqa: E402
from cases import ints, randn  # noqa: E402
from compressor_cases import compressor_options  # noqa: E402
from engine import Calls  # noqa: E402
from timing import CLOCK  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention  # noqa: E402

import cuops  # noqa: E402
import cuops.compat.flash_attn  # noqa: E402
from cuops.compat import deep_gemm, vllm  # noqa: E402

pytestmark = [pytest.mark.gpu, pytest.mark.benchmark(timer=CLOCK)]
INTERFACES = ["class", "compat", "stand-in", "class, compiled", "compat, compiled"]
PREFILLS = {"3 x 77, 12/4 heads of 64": (3, 77, 12, 4, 64), "3 x 3000, 24/8 heads of 128": (3, 3000, 24, 8, 128)}
DECODES = {"3 x 700, 12/4 heads of 64": (3, 700, 12, 4, 64), "40 x 5000, 24/8 heads of 128": (40, 5000, 24, 8, 128)}


@pytest.fixture
def library(interface, monkeypatch):
    """The module with flash-attn's functions, or None for the classes."""
    torch.compiler.reset()
    if interface != "stand-in":
        yield cuops.compat.flash_attn if "compat" in interface else None
        return
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "standin")
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    installed = sys.modules.pop("flash_attn", None)
    yield importlib.import_module("flash_attn")
    del sys.modules["flash_attn"]  # or later benchmarks would take cuops for their peer
    if installed:
        sys.modules["flash_attn"] = installed


def as_called(interface, function):
    return torch.compile(function, fullgraph=True) if "compiled" in interface else function


def time_calls(benchmark, call, count=20):
    def one_round():
        start = time.perf_counter()
        for _ in range(count):
            call()
        torch.cuda.synchronize()
        CLOCK.now += (time.perf_counter() - start) / count

    call()
    benchmark.pedantic(one_round, setup=functools.partial(time.sleep, 0.02), rounds=5, warmup_rounds=1)


@pytest.mark.parametrize("interface", [*INTERFACES, "SDPA", "SDPA, compiled"])
@pytest.mark.parametrize("passes", ["forward", "forward and backward"])
@pytest.mark.parametrize("shape", PREFILLS)
def test_attention(record, library, interface, passes, shape):
    (*tokens, heads, key_heads, size), is_training = PREFILLS[shape], "backward" in passes
    d_out, *inputs = (randn(*tokens, count, size) for count in (heads, heads, key_heads, key_heads))
    inputs, op = (
        [each.requires_grad_(is_training) for each in inputs],
        cuops.Attention(causal=True, deterministic=False),
    )

    def attend(query, key, value):
        if "SDPA" in interface:  # which shows what torch.compile itself costs
            heads_first = [each.transpose(1, 2) for each in (query, key, value)]
            return scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2)
        return library.flash_attn_func(query, key, value, causal=True) if library else op(query, key, value)

    forward = as_called(interface, attend)

    def call():
        out = forward(*inputs)
        if is_training:
            torch.autograd.grad(out, inputs, d_out)

    name = interface if "SDPA" in interface else f"cuops, {interface}"
    time_calls(record("Interfaces", f"{passes}, {shape}", name), call)


@pytest.mark.parametrize("interface", INTERFACES)
@pytest.mark.parametrize("shape", DECODES)
def test_decode(record, library, interface, shape):
    sequences, keys, *heads, size = DECODES[shape]
    batch = Calls(Batch([keys] * sequences, [1] * sequences, heads, size))
    (query, *caches), op = batch.make(), batch.op

    def attend(query, key_cache, value_cache, pages, lengths):
        if library:
            return library.flash_attn_with_kvcache(
                query, key_cache, value_cache, cache_seqlens=lengths, block_table=pages, causal=True
            )
        return op(query, key_cache, value_cache, pages, lengths)

    arguments = query[:, None] if library else query, *caches, batch.at.table, batch.at.lengths
    call = functools.partial(as_called(interface, attend), *arguments)
    time_calls(record("Interfaces", f"decode, {shape}", f"cuops, {interface}"), call)


def index_scores(is_compat, sequences, keys):
    batch = indexer_cases.decode(sequences, keys, k=512)
    (query, weights, cache, pages), (lengths,) = batch.make(), batch.lengths
    if is_compat:
        arguments = query[:, None], cache[:, :, None], weights, lengths, pages, None, batch.columns
        return deep_gemm.fp8_paged_mqa_logits, arguments
    return cuops.IndexScores(fill=False), (query, weights, cache, pages, lengths)


def top_k(is_compat, rows, keys):
    scores, lengths = randn(rows, keys, dtype=torch.float32), ints([keys] * rows)
    if is_compat:
        return vllm.persistent_topk, (scores, lengths, lengths.new_empty(rows, 512), None, 512, keys)
    return cuops.TopK(512), (scores, lengths)


def compressor(_, sequences, queries):
    pages = ints(range(sequences * -(-queries // 64))).view(sequences, -1)
    caches = [randn(pages.numel(), 64, 1024) for _ in range(2)]
    options = compressor_options("ratio 4", pages, length=queries, queries=queries)
    return functools.partial(cuops.Compressor(4), **options), caches


def sampler(_, rows, vocabulary):
    arguments = randn(rows, vocabulary, dtype=torch.float32), *torch.randint(2**31, (2, rows), device="cuda")
    return functools.partial(cuops.Sampler(), top_k=40, top_p=0.95), arguments


OTHER_OPS = {
    "IndexScores": (index_scores, ["class", "compat"], [(3, 700), (70, 50000)]),
    "TopK": (top_k, ["class", "compat"], [(3, 700), (700, 50000)]),
    "Compressor": (compressor, ["class"], [(3, 76), (30, 3000)]),
    "Sampler": (sampler, ["class"], [(3, 32000), (700, 151936)]),
}
"""For each op: what makes its call and its arguments, the interfaces that it has, and two sizes."""


@pytest.mark.parametrize(
    ("name", "size", "interface"),
    [
        pytest.param(name, size, interface + suffix, id=f"{name}-{size}-{interface}{suffix}")
        for name, (_, interfaces, sizes) in OTHER_OPS.items()
        for size, suffix, interface in itertools.product(sizes, ("", ", compiled"), interfaces)
    ],
)
def test_other_op(record, name, size, interface):
    torch.compiler.reset()
    function, arguments = OTHER_OPS[name][0]("compat" in interface, *size)
    call = functools.partial(as_called(interface, lambda *given: function(*given)), *arguments)
    time_calls(record("Interfaces", "{}, {} x {}".format(name, *size), f"cuops, {interface}"), call)


@pytest.mark.parametrize("interface", ["eager", "compiled"])
@pytest.mark.parametrize("name", ["cuops", "transformers"])
@pytest.mark.parametrize("tokens", [(1, 77), (3, 3000)], ids=str)
def test_training_step(record, tokens, name, interface):
    """Both passes of two layers of Qwen3-0.6B, without the loss."""
    pytest.importorskip("transformers")
    from models import build

    torch.compiler.reset()
    model, ids = build("Qwen3-0.6B", num_hidden_layers=2, vocab_size=1000).model.train(), torch.randint(1000, tokens)
    if name == "cuops":
        cuops.patch(model)
    forward, ids = as_called(interface, model), ids.to(model.device)

    def step():
        forward(ids, use_cache=False).last_hidden_state.sum().backward()
        model.zero_grad()

    shape = "2 layers of Qwen3-0.6B, {} x {}, ".format(*tokens) + interface
    time_calls(record("Interfaces, a training step", shape, name), step, count=4)
