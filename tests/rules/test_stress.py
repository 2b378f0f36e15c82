"""What a server meets in a long life: many calls, and many threads."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import compat_calls
import pytest
import samples
from backends import Torch
from stress import assert_memory_stays_flat, linux_only

import cuops
from cuops.compat import flash_attn

pytestmark = pytest.mark.gpu
MOST_TOKENS = 160


def every_size(backend):
    """For each op, a call with each token count, on views of one set of arrays."""
    batches = [samples.make(name, MOST_TOKENS).on(backend) for name in samples.NAMES]
    return [[batch.first(count) for count in range(MOST_TOKENS + 1)] for batch in batches]


def every_compat_function(backend):
    by_size = [compat_calls.calls(tokens) for tokens in (5, 21, 24, 60)]
    return [[calls[name].map(backend.put) for calls in by_size] for name in compat_calls.NAMES]


def every_gradient(backend):
    """For each op with a gradient, its forward and backward pass under autograd, with each token count."""
    import torch

    whole = torch.randn(3, MOST_TOKENS, 4, 128, dtype=torch.bfloat16, device=backend.device)
    positions = torch.arange(MOST_TOKENS, device=backend.device)
    table = backend.put(samples.rope_table(MOST_TOKENS, 128))
    attend, masked = cuops.Attention(causal=True), cuops.MaskedAttention(causal=True)
    rotary, merge = cuops.FusedRotary(128), cuops.MergeStates(lse_layout="TH", lse_base="e")
    forward_passes = [
        lambda q, k, v: merge(*attend(q, k, v, return_lse=True), *attend(q, v, k, return_lse=True))[0],
        lambda q, k, v: masked(q, k, v, torch.full_like(positions[: len(q)], len(q)).view(1, 1, -1, 1)),
        lambda q, k, v: flash_attn.flash_attn_func(q[None], k[None], v[None], 0.1, causal=True),
        lambda q, k, v: sum(rotary(q, k, positions[: len(q)], table, inplace=False)),
        lambda q, k, v: cuops.GatedActivation()(cuops.RmsNorm()(q, k[0, 0]), v),
    ]

    def both_passes(forward, tokens):
        leaf = whole[:, :tokens].detach().requires_grad_()
        forward(*leaf).sum().backward()

    counts = range(1, MOST_TOKENS + 1, 7)
    return [[functools.partial(both_passes, forward, tokens) for tokens in counts] for forward in forward_passes]


def call_each(calls):
    for call in calls:
        call()


@linux_only
def test_memory_stays_flat_over_100_000_calls(gpu_backend):
    ops, rng = every_size(gpu_backend), random.Random(0)
    kinds = list(ops)
    if isinstance(gpu_backend, Torch):
        kinds += every_compat_function(gpu_backend) + every_gradient(gpu_backend)
    shuffled = [rng.choice(calls) for calls in rng.choices(kinds, k=110_000)]

    def warm_up():
        with ThreadPoolExecutor() as threads:  # which compile side by side
            list(threads.map(call_each, kinds))
        call_each([call for calls in 2 * kinds for call in calls] + shuffled[:10_000])

    assert_memory_stays_flat(gpu_backend, warm_up, lambda: call_each(shuffled[10_000:]))
    for name, calls in zip(samples.NAMES, ops, strict=True):
        placed = samples.make(name, 33).on(gpu_backend)
        placed.check(gpu_backend.run(placed, calls[0].op), gpu_backend.get)


def test_eight_threads_mix_ops_on_their_own_streams(gpu_backend):
    ops = {name: samples.make(name).on(gpu_backend).op for name in samples.NAMES}
    gpu_backend.synchronize()

    def work(seed):
        rng = random.Random(seed)
        with gpu_backend.side_stream():
            names = rng.sample(samples.NAMES, len(samples.NAMES))
            batches = [(ops[name], samples.make(name, rng.randint(1, 140)).on(gpu_backend)) for name in names]
            for _ in range(3):
                results = [placed(op) for op, placed in batches]
            for (_, placed), result in zip(batches, results, strict=True):
                placed.check(result, gpu_backend.get, calls=3)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
