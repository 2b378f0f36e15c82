"""Wall-clock times: the host's share of a call, the first call, and what is built once per model or batch."""

import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")

import torch
from cases import peer, positions, randn, table
from timing import CLOCK, REPLAYS

import cuops

CALLS = 300
"""Few enough that the launch queue never fills."""


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuops", "cuops, CuPy", "cuops, new token count", "FlashInfer"])
def test_host_time_of_a_call(record, name):
    import cupy

    arrays = randn(8, 32 * 128), randn(8, 8 * 128), positions(8), table(128)
    calls, run = itertools.repeat(arrays), cuops.FusedRotary(128)
    if name == "cuops, CuPy":
        calls = itertools.repeat([cupy.from_dlpack(array) for array in arrays])
    elif name == "cuops, new token count":
        most = CALLS * (REPLAYS + 2)
        query, key, ids = randn(most, 32 * 128), randn(most, 8 * 128), positions(most)
        calls = iter([(query[:count], key[:count], ids[:count], table(128)) for count in range(1, most + 1)])
    elif name == "FlashInfer":
        run = peer("flashinfer").apply_rope_with_cos_sin_cache_inplace
        calls = itertools.repeat((arrays[2], *arrays[:2], 128, arrays[3]))
    record("Host time", "rotary call", name).pedantic(
        lambda: run(*next(calls)), rounds=REPLAYS, iterations=CALLS, warmup_rounds=1
    )


@pytest.fixture(scope="module")
def first_calls(tmp_path_factory):
    root = Path(__file__).parents[2]
    environment = {**os.environ, "CUPY_CACHE_DIR": str(tmp_path_factory.mktemp("cache")), "CUDA_CACHE_DISABLE": "1"}
    environment["PYTHONPATH"] = os.pathsep.join([str(root), *sys.path])
    script = Path(__file__).with_name("first_call.py")
    return json.loads(subprocess.run([sys.executable, script], env=environment, capture_output=True, check=True).stdout)


@pytest.mark.gpu
@pytest.mark.benchmark(timer=CLOCK)
@pytest.mark.parametrize(
    "op",
    [
        *("FusedRotary", "AttnMaskQ", "MergePrefillDecode", "BlockQuant", "InverseRopeQuant", "Fp8Einsum, decode"),
        *("Fp8Einsum, prefill", "Fp8Einsum, portable", "CacheAppend", "RotaryAppend", "MergeStates"),
    ],
)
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
