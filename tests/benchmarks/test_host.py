"""Wall-clock times: the host's share of a call, the first call, and what is built once per model or batch."""

import gc
import json
import os
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import first_call
import pytest

pytest.importorskip("torch")

import packaged_fa2
import samples
import torch
from backends import Torch
from batches import Batch
from cases import peer, positions, randn, table
from engine import Calls, fa3
from results import NEW
from timing import CLOCK, REPLAYS

import cuops
import cuops.compat.vllm
from cuops._core.specialise import forget_calls

CALLS = 150
"""Of a round: few enough that the launch queue never fills."""
ROUNDS = REPLAYS + 2
"""With the warm-up, and one that pytest-benchmark adds."""


def time_calls(benchmark, calls):
    """Each round starts on an idle GPU, and none of the time goes into making the arguments."""
    rounds = iter([calls[start::ROUNDS] for start in range(ROUNDS)])

    def one_round():
        batch = next(rounds)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in batch:
            call()
        CLOCK.now += (time.perf_counter() - start) / len(batch)

    gc.collect()
    benchmark.pedantic(one_round, rounds=REPLAYS, warmup_rounds=1)


def token_counts(name, total):
    """A repeat has the median of the new counts, which come in no order."""
    return random.Random(0).sample(range(2, total + 2), total) if NEW in name else [total // 2] * total


def bound(sample):
    """The call without the example's own plumbing, unless that is needed to arrange the arguments."""
    passed = {name: value for name, value in sample.arguments.items() if name not in sample.held}
    return partial(sample.call, sample.op, **passed) if sample.call else partial(sample.op, **passed)


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("example", samples.NAMES)
@pytest.mark.parametrize("name", ["cuops", NEW])
def test_host_time_of_every_op(record, example, name):
    whole = samples.make(example, CALLS * ROUNDS + 2).on(Torch())
    forget_calls()
    if whole.has_plan:
        whole(whole.op.warm_up)
    time_calls(record("Host time", example, name), [bound(whole.first(n)) for n in token_counts(name, CALLS * ROUNDS)])


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("name", ["cuops", NEW, "cuops, CuPy", "FlashInfer"])
def test_host_time_beside_a_peer(record, name):
    import cupy

    total, op = CALLS * ROUNDS, cuops.FusedRotary(128)
    whole = randn(total + 2, 4 * 128), randn(total + 2, 128), positions(total + 2), table(128)
    whole = [cupy.from_dlpack(array) for array in whole] if "CuPy" in name else whole
    views = [[array[:count] for array in whole[:3]] for count in token_counts(name, total)]
    forget_calls()
    if name == "FlashInfer":
        rotate = peer("flashinfer").apply_rope_with_cos_sin_cache_inplace
        calls = [partial(rotate, ids, query, key, 128, whole[3]) for query, key, ids in views]
    else:
        calls = [partial(op, *arrays, whole[3]) for arrays in views]
    time_calls(record("Host time, beside a peer", "rotary call", name), calls)


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("queries", [1, 64], ids=["decode", "mixed"])
@pytest.mark.parametrize("name", ["cuops", "cuops, vLLM's function", "FA3"])
def test_host_time_of_attention(record, queries, name):
    """FA3's schedule is made beforehand."""
    batch = Calls(Batch([1200] * 8, [queries] + [1] * 7))
    query, *caches = batch.make()
    options = batch.fa3_options if name != "cuops" else {}
    if name == "cuops":
        at = batch.at
        caches += [at.table, at.lengths, at.offsets]
        function, options = batch.op, {"max_query_len": queries}
    else:
        function = (fa3() if name == "FA3" else cuops.compat.vllm).flash_attn_varlen_func
    calls = [partial(function, query[:], *caches, **options) for _ in range(CALLS * ROUNDS)]
    shape = "paged attention, " + ("decode" if queries == 1 else "a chunk and decodes")
    time_calls(record("Host time, beside a peer", shape, name), calls)


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("passes", ["forward under autograd", "forward and backward"])
@pytest.mark.parametrize("name", ["cuops", "FA2"])
def test_host_time_with_autograd(record, passes, name):
    d_out, *leaves = (randn(1, 128, 8, 64).requires_grad_() for _ in range(4))
    attend = cuops.compat.flash_attn.flash_attn_func if name == "cuops" else packaged_fa2.flash_attn_func()

    def call():
        out = attend(*leaves)
        if "backward" in passes:
            torch.autograd.grad(out, leaves, d_out)

    time_calls(record("Host time, beside a peer", f"flash_attn_func, {passes}", name), [call] * (CALLS * ROUNDS))


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("name", ["cuops", NEW])
def test_host_time_of_a_step(record, name):
    """Each of 32 layers rotates and appends, merges and projects, on views of its own arrays."""
    steps, examples = 2 * ROUNDS, ("rotary_append_norm", "merge_states_inplace", "output_projection")
    layers = [samples.make(example, 8 * steps + 2).on(Torch()) for _ in range(32) for example in examples]
    forget_calls()
    for layer in layers[: len(examples)]:
        layer(layer.op.warm_up)

    def step(calls):
        for call in calls:
            call()

    counts = token_counts(name, 8 * steps)[:steps]
    calls = [partial(step, [bound(layer.first(count)) for layer in layers]) for count in counts]
    time_calls(record("Host time, beside a peer", "step of 32 layers", name), calls)


@pytest.fixture(scope="module")
def first_calls(tmp_path_factory):
    root = Path(__file__).parents[2]
    environment = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "CUDA_CACHE_DISABLE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root), str(root / "tests"), *sys.path])
    script = first_call.__file__
    return json.loads(subprocess.run([sys.executable, script], env=environment, capture_output=True, check=True).stdout)


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize("op", first_call.NAMES)
def test_first_call(record, first_calls, op):
    def replay():
        CLOCK.now += first_calls[op]

    record("First call", op, "cuops").pedantic(replay)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [32768, 131072])
@pytest.mark.parametrize("name", ["cuops", "create_block_mask"])
def test_flex_mask(record, tokens, name):
    from torch.nn.attention.flex_attention import create_block_mask

    offsets = torch.tensor([*range(0, tokens, 2000), tokens], dtype=torch.int32, device="cuda")
    document = torch.arange(tokens, device="cuda") // 2000
    op, compiled = cuops.AttnMaskQ(), torch.compile(create_block_mask, dynamic=False)

    def sees(batch, head, query, key):
        return (document[query] == document[key]) & (query >= key)

    def build():
        if name == "cuops":
            cuops.mask_to_flex(op(offsets, offsets, kv_token_num=tokens), tokens)
        else:
            compiled(sees, None, None, tokens, tokens)
        torch.cuda.synchronize()

    record("mask_to_flex", f"{tokens} tokens", name).pedantic(build, rounds=REPLAYS, warmup_rounds=3)


def test_rope_table(record):
    spec = cuops.RopeSpec.from_config({"model_type": "llama", "head_dim": 128, "rope_theta": 500000})
    record("RopeSpec.table", "131072 positions x 128", "cuops").pedantic(spec.table, (131072,), rounds=3)
