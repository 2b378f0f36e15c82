"""The shapes on which attention's backward pass is timed. Each contender gets the results of its own forward pass."""

import contextlib
import ctypes
import functools
import importlib.util
from pathlib import Path

import pytest
import torch
from attention_cases import MASKS, SWEEP_BATCHES, SWEEP_SEED, Documents, packed
from batches import Batch, sweep
from cases import Case, ints, randn
from engine import fa4

import cuops

aten = torch.ops.aten


@functools.cache
def fa3():
    """FlashAttention-3 as xformers ships it, since vLLM's build has no backward pass."""
    if not (package := importlib.util.find_spec("xformers")):
        pytest.skip("xformers is not installed")
    folder = Path(package.submodule_search_locations[0])
    with contextlib.suppress(OSError):  # it is built for CUDA 12, whose runtime may lie beside it
        ctypes.CDLL(str(folder.parent / "libcudart.so.12"))
    torch.ops.load_library(folder / "flash_attn_3" / "_C.so")
    return torch.ops.flash_attn_3


class Passes:
    """Each contender is a pair of functions, as `Case.peers` has them. Sequences of one length come as a batch."""

    def __init__(self, batch):
        self.batch, self.longest = batch, max(batch.keys)
        self.is_even = min(batch.keys) == self.longest
        self.sides = (batch.window - 1, 0) if batch.window else (-1, -1)
        pairs = sum(min(i + 1 if batch.causal else n, batch.window or n) for n in batch.keys for i in range(n))
        self.products = pairs * batch.heads[0] * batch.size
        self.elements = sum(batch.keys) * sum(batch.heads) * batch.size

    @functools.cached_property
    def offsets(self):
        return None if self.is_even else ints([0, *self.batch.keys]).cumsum(0, dtype=torch.int32)

    def arrays(self):
        """d_out, query, key and value."""
        (heads, key_heads), lengths = self.batch.heads, self.batch.keys
        tokens = (len(lengths), self.longest) if self.is_even else (sum(lengths),)
        return [randn(*tokens, count, self.batch.size) for count in (heads, heads, key_heads, key_heads)]

    def ours(self, **settings):
        op = cuops.Attention(causal=self.batch.causal, window=self.batch.window, **settings)

        def make():
            d_out, *inputs = self.arrays()
            return d_out, *inputs, *op(*inputs, self.offsets, return_lse=True)

        return make, lambda *arrays: op.backward(*arrays, self.offsets)

    def lengths(self):
        names = "cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"
        return {} if self.is_even else dict(zip(names, [self.offsets] * 2 + [self.longest] * 2, strict=True))

    def fa3(self, deterministic):
        def options():
            mask = {
                "is_causal": self.batch.causal,
                "window_size_left": self.sides[0],
                "window_size_right": self.sides[1],
            }
            return {**self.lengths(), **mask, "softmax_scale": self.batch.size**-0.5}

        def make():
            d_out, *inputs = self.arrays()
            return d_out, *inputs, *fa3().fwd(*inputs, num_splits=1, **options())[:2]

        def run(*arrays):
            gradients = [torch.empty_like(array) for array in arrays[1:4]]
            fa3().bwd(*arrays, *gradients, deterministic=deterministic, **options())
            return gradients

        return make, run

    def fa4(self, deterministic):
        left, right = self.sides if self.batch.window else (None, None)

        def make():
            d_out, *inputs = self.arrays()
            forward = fa4().flash_attn_func if self.is_even else fa4().flash_attn_varlen_func
            options = {"causal": self.batch.causal, "window_size": (left, right), **self.lengths()}
            out, lse = forward(*inputs, return_lse=True, **options)
            return *inputs, out, d_out, lse

        def run(*arrays):  # as its autograd function does
            options = self.batch.size**-0.5, self.batch.causal, 0.0, left, right
            return fa4()._flash_attn_bwd(*arrays, *options, deterministic=deterministic, **self.lengths())

        return make, run

    def fa2(self):
        def options():
            return self.offsets, self.offsets, self.longest, self.longest, 0.0, self.batch.causal

        window = {"window_size_left": self.sides[0], "window_size_right": self.sides[1]}

        def make():
            d_out, *inputs = self.arrays()
            return d_out, *inputs, *aten._flash_attention_forward(*inputs, *options(), False, **window)[:4]

        return make, lambda *arrays: aten._flash_attention_backward(*arrays[:6], *options(), *arrays[6:], **window)

    def cudnn(self):
        def make():
            d_out, *inputs = (array.transpose(1, 2) for array in self.arrays())
            results = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, self.batch.causal)
            return d_out, *inputs, *results[:2], *results[6:8], None, *results[2:6]

        return make, lambda *arrays: aten._scaled_dot_product_cudnn_attention_backward(*arrays, 0.0, self.batch.causal)

    def case(self, op, shape, peers, **settings):
        return Case(op, shape, 8 * self.elements, *self.ours(**settings), peers, 10 * self.products)

    def cases(self, shape, group=""):
        unordered = {"FA3": self.fa3(False)} | (
            {"cuDNN": self.cudnn()} if self.is_even and not self.batch.window else {}
        )
        ordered = {"FA3, deterministic": self.fa3(True)} if self.batch.size < 256 else {}  # which it refuses
        if not group:  # FA4 compiles for each kind of batch, which takes too long for the random ones
            ordered["FA4, deterministic"], unordered["FA4"] = self.fa4(True), self.fa4(False)
        return [
            self.case(f"Attention.backward{group}", shape, ordered),
            self.case(f"Attention.backward{group}, in any order", shape, unordered, deterministic=False),
            self.case(f"Attention.backward{group}, portable", shape, {"FA2": self.fa2()}, portable=True),
        ]


def masked(shape, lengths, window=None):
    """The forward and the backward pass, as autograd runs them."""
    documents, op = Documents(lengths, window), cuops.MaskedAttention()
    make, traffic = packed(documents.tokens)

    def run(d_out, *inputs):
        return op.backward(d_out, *inputs, *op(*inputs, documents.mask, return_lse=True), documents.mask)

    def run_flex(d_out, *inputs):
        leaves = [array.detach().requires_grad_() for array in inputs]
        return torch.autograd.grad(documents.run_flex(*leaves), leaves, d_out.transpose(0, 1)[None])

    def make_all():
        inputs = make()
        return torch.randn_like(inputs[0]), *inputs

    name, flops = "MaskedAttention, forward and backward", 14 * documents.pairs * 32 * 128
    return Case(name, shape, 3 * traffic, make_all, run, {"FlexAttention": run_flex}, flops)


def _batch(lengths, heads=(32, 8), size=128, causal=True):
    return Batch(lengths, lengths, heads, size, 0, causal)


SHAPES = {
    **{f"{b} x {n}": _batch([n] * b) for b, n in [(64, 256), (16, 1024), (4, 4096), (1, 2048), (1, 16384)]},
    "7 documents in 16384 tokens": _batch([300, 5000, 1111, 77, 2900, 4096, 2900]),
    "1 x 16384, window 1024": _batch([16384])._replace(window=1024),
    "4 x 4096, 32/8 heads of 64": _batch([4096] * 4, size=64),
    "4 x 4096, 16/8 heads of 256": _batch([4096] * 4, (16, 8), 256),
    "32 x 512, 16/16 heads of 64, not causal": _batch([512] * 32, (16, 16), 64, False),
    "4 x 4096, 24/24 heads of 128, not causal": _batch([4096] * 4, (24, 24), 128, False),
}
RANDOM = [batch for batch in sweep(SWEEP_SEED, SWEEP_BATCHES) if not batch.page_size]

CASES = [
    *(case for shape, batch in SHAPES.items() for case in Passes(batch).cases(shape)),
    *(case for batch in RANDOM for case in Passes(batch).cases(str(batch), ", random batches")),
    *(masked(*mask) for mask in [*MASKS, ("16 documents of 1024", [1024] * 16)]),
]
