"""The shapes in which DeepSeek's index keys and compressed keys are made, on shuffled pages of 64."""

import functools

import torch
from cases import POSITIONS, Case, copy_of, ints, peer, randn, table

import cuops

PAGE_SIZE = 64
COMPRESSORS = {"ratio 4": (4, 2, 512), "ratio 4, the indexer's": (4, 2, 128), "ratio 128": (128, 1, 512)}
"""V4's: the ratio, the groups of a window, and D."""


def shuffled_table(sequences, pages):
    return functools.cache(lambda: torch.randperm(pages, dtype=torch.int32, device="cuda").view(sequences, -1))


def index_append(tokens):
    op, pages, traffic = cuops.IndexAppend(), shuffled_table(1, tokens // PAGE_SIZE), tokens * (2 * 128 + 132)
    slots = functools.cache(lambda: (pages().T.long() * PAGE_SIZE + ints(range(PAGE_SIZE))).ravel())

    def make():
        return randn(tokens, 128), torch.empty(tokens // PAGE_SIZE, PAGE_SIZE, 132, dtype=torch.uint8, device="cuda")

    def run_vllm(keys, cache):
        peer("vllm._C_stable_libtorch")
        torch.ops._C_cache_ops.indexer_k_quant_and_cache(keys, cache, slots(), 128, "ue8m0")

    peers = {"vLLM": run_vllm, "copy": copy_of(traffic)}
    return Case("IndexAppend", f"T = {tokens}", traffic, make, lambda *arrays: op(*arrays, slots()), peers)


def compressor_options(name, block_table, length, queries):
    """The arguments besides the caches, for sequences of one length with equally many queries."""
    (ratio, groups, size), sequences = COMPRESSORS[name], len(block_table)
    return {
        "block_table": block_table,
        "seq_lens": ints([length] * sequences),
        "cu_seqlens_q": ints(range(0, sequences * queries + 1, queries)) if queries > 1 else None,
        "bias": randn(ratio, groups * size, dtype=torch.float32),
        "norm_weight": randn(size, dtype=torch.float32),
        "cos_sin_cache": table(64),
        "token_num": sequences * queries,
    }


def compressor(name, dtype, sequences, queries):
    """Each sequence ends with a whole group."""
    (ratio, groups, size), tokens = COMPRESSORS[name], sequences * queries
    op, length = cuops.Compressor(ratio), max(queries, 128)
    pages = shuffled_table(sequences, sequences * length // PAGE_SIZE)
    shared = functools.cache(lambda: compressor_options(name, pages(), length, queries))

    def make():
        return [randn(pages().numel(), PAGE_SIZE, groups * size, dtype=getattr(torch, dtype)) for _ in range(2)]

    traffic = sequences * max(queries, ratio) * 2 * groups * size * getattr(torch, dtype).itemsize + tokens * 2 * size
    shape = f"{name}, {dtype}, " + (f"T = {tokens}" if queries > 1 else f"{sequences} decodes")
    return Case("Compressor", shape, traffic, make, lambda *caches: op(*caches, **shared()), {"copy": copy_of(traffic)})


CASES = [
    *(index_append(tokens) for tokens in (64, 16384)),
    *(compressor(name, dtype, 4, POSITIONS) for name in COMPRESSORS for dtype in ("float32", "bfloat16")),
    *(compressor(name, "float32", 64, 1) for name in COMPRESSORS),
]
