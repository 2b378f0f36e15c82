"""Calls of `flash_attn`'s own functions. FlashAttention-2 is PyTorch's build of it, which leaves ALiBi out."""

import functools

import torch
from backward_cases import SHAPES, Passes
from batches import Batch
from cases import Case, randn, table
from engine import Calls

import cuops
from cuops.compat import flash_attn

SMALL = {"8 x 128": [128] * 8, "1 x 512": [512], "100 texts of 20 to 119 tokens": list(range(20, 120))}
WITH_OPTIONS = [shape for shape in SHAPES if shape.startswith(("64 x", "4 x 4096", "7 doc", "32 x"))]


def training(op, shape, batch, dropout=0.0, alibi=False):
    """The forward and the backward pass, as autograd runs them."""
    passes, heads = Passes(batch), batch.heads[0]
    slopes = functools.cache(lambda: 2 ** -torch.linspace(8 / heads, 8, heads, device="cuda") if alibi else None)

    def lengths():
        return passes.offsets, passes.offsets, passes.longest, passes.longest

    def ours(*inputs):
        options = {"dropout_p": dropout, "causal": batch.causal, "window_size": passes.sides, "alibi_slopes": slopes()}
        if passes.is_even:
            return flash_attn.flash_attn_func(*inputs, **options)
        return flash_attn.flash_attn_varlen_func(*inputs, *lengths(), **options)

    def theirs(*inputs):
        window = {"window_size_left": passes.sides[0], "window_size_right": passes.sides[1]}
        return torch.ops.aten._flash_attention_forward(*inputs, *lengths(), dropout, batch.causal, False, **window)[0]

    def both_passes(forward, d_out, *inputs):
        leaves = [array.detach().requires_grad_() for array in inputs]
        return torch.autograd.grad(forward(*leaves), leaves, d_out)

    run, run_fa2 = (functools.partial(both_passes, forward) for forward in (ours, theirs))
    peers = {"FA2, without ALiBi" if alibi else "FA2": run_fa2}
    return Case(op, shape, 12 * passes.elements, passes.arrays, run, peers, 14 * passes.products)


def kvcache(batch, keys):
    """A decode step with rotary and append. The ops are given positions and slots, whose making is not timed."""
    paged, fused = Calls(Batch([keys] * batch, [1] * batch)), cuops.RotaryAppend(cuops.FusedRotary(128))

    @functools.cache
    def given():
        at, halves = paged.at, [half.bfloat16() for half in table(128).chunk(2, 1)]
        return *cuops.paged_slots(at.table, at.lengths, page_size=16), halves, at.lengths - 1

    def make():
        return *paged.make(), randn(batch, 8, 128), randn(batch, 8, 128)

    def run(query, key_cache, value_cache, key, value):
        *_, halves, lengths = given()
        arrays = query[:, None], key_cache, value_cache, key[:, None], value[:, None], *halves, lengths
        return flash_attn.flash_attn_with_kvcache(*arrays, block_table=paged.at.table, rotary_interleaved=False)

    def run_ops(query, key_cache, value_cache, key, value):
        positions, slots, *_ = given()
        fused(query, key, value, positions, table(128), key_cache, value_cache, slots)
        return paged.ours(query, key_cache, value_cache)

    peers = {"RotaryAppend and PagedAttention": run_ops}
    return Case("flash_attn_with_kvcache", f"{batch} x {keys}", paged.traffic, make, run, peers)


BATCHES = SHAPES | {shape: Batch(lengths, lengths, page_size=0) for shape, lengths in SMALL.items()}
CASES = [
    *(training("flash_attn, forward and backward", *each) for each in BATCHES.items()),
    *(training("flash_attn, with dropout", shape, SHAPES[shape], dropout=0.1) for shape in WITH_OPTIONS),
    *(training("flash_attn, with ALiBi", shape, SHAPES[shape], alibi=True) for shape in WITH_OPTIONS),
    *(kvcache(*sizes) for sizes in [(1, 1024), (8, 4096), (64, 1024), (256, 512)]),
]
