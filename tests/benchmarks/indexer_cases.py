"""The shapes of IndexScores and Indexer, on shuffled pages of 64. Nobody fills in the keys that a query does not see.

DeepGEMM reads pages for up to two queries of a sequence, after a plan that is not timed. For more, vLLM's kernel
first gathers the keys, which is timed.
"""

import functools
import itertools

import torch
from cases import Case, ints, peer, randn
from top_k_cases import vllm_top_ks

import cuops

PAGE_SIZE = 64


def fp8(*shape):
    return randn(*shape).to(torch.float8_e4m3fn)


class Batch:
    """Sequences as pairs (queries, keys). Those with at most two queries come first, and have equally many."""

    def __init__(self, name, sequences, k, heads=64):
        self.name, self.sequences, self.k, self.heads = name, sequences, k, heads
        self.seen = [keys - queries + i + 1 for queries, keys in sequences for i in range(queries)]
        self.pages = [-(-keys // PAGE_SIZE) for _, keys in sequences]
        self.columns = max(self.pages) * PAGE_SIZE
        self.decodes = sum(queries <= 2 for queries, _ in sequences)
        self.decode_rows = sum(queries for queries, _ in sequences[: self.decodes])
        self.traffic = 132 * (sum(keys for _, keys in sequences) + heads * len(self.seen)) + 4 * sum(self.seen)
        self.flops = 256 * heads * sum(self.seen) if self.decodes < len(sequences) else None

    def make(self):
        count, rows = sum(self.pages), len(self.seen)
        parts = fp8(count, PAGE_SIZE * 128), 0.5 + torch.rand(count, PAGE_SIZE, device="cuda")
        cache = torch.cat([part.view(torch.uint8) for part in parts], 1).view(count, PAGE_SIZE, 132)
        table = torch.zeros(len(self.pages), max(self.pages), dtype=torch.int32, device="cuda")
        used = torch.arange(max(self.pages), device="cuda") < ints(self.pages)[:, None]
        table[used] = torch.randperm(count, dtype=torch.int32, device="cuda")
        return fp8(rows, self.heads, 128), randn(rows, self.heads, dtype=torch.float32), cache, table

    @functools.cached_property
    def lengths(self):
        """seq_lens, and unless all sequences decode, cu_seqlens_q."""
        queries, keys = zip(*self.sequences, strict=True)
        return [ints(keys)] + [ints([0, *itertools.accumulate(queries)])] * (max(queries) > 1)

    @functools.cached_property
    def ends(self):
        return ints(self.seen)

    @functools.cached_property
    def decode_plan(self):
        lengths = self.ends[: self.decode_rows].view(self.decodes, -1)
        multiprocessors = torch.cuda.get_device_properties(0).multi_processor_count
        return lengths, peer("deep_gemm").get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, multiprocessors)

    @functools.cached_property
    def prefill_plans(self):
        """For each sequence: its number, its rows, its keys, their offsets, and each row's first key."""
        peer("vllm._C_stable_libtorch")
        stops = itertools.accumulate(queries for queries, _ in self.sequences)
        return [
            (i, slice(stop - queries, stop), keys, ints([0, keys]), ints([0] * queries))
            for i, ((queries, keys), stop) in enumerate(zip(self.sequences, stops, strict=True))
        ][self.decodes :]

    def deep_gemm(self, query, weights, cache, table):
        """Yields slices of the rows, and their scores."""
        if self.decodes:
            (lengths, plan), rows = self.decode_plan, slice(self.decode_rows)
            arguments = query[rows].unflatten(0, lengths.shape), cache[:, :, None], weights[rows], lengths
            yield rows, peer("deep_gemm").fp8_paged_mqa_logits(*arguments, table[: self.decodes], plan, self.columns)
        for i, rows, keys, offsets, starts in self.prefill_plans:
            codes, scales = query.new_empty(keys, 128), weights.new_empty(keys)
            packed = codes, scales.view(torch.uint8).view(keys, 4)
            torch.ops._C_cache_ops.cp_gather_indexer_k_quant_cache(cache, *packed, table[i : i + 1], offsets)
            arguments = query[rows], (codes, scales), weights[rows], starts, self.ends[rows]
            yield rows, peer("deep_gemm").fp8_mqa_logits(*arguments, False)

    def deep_gemm_and(self, top_k, *arguments):
        out = self.ends.new_empty(len(self.seen), self.k)
        for rows, scores in self.deep_gemm(*arguments):
            vllm_top_ks(len(scores), self.k)[top_k](scores, self.ends[rows], out[rows])
        return out


def in_pytorch(query, weights, cache, table):
    """For sequences of equal sizes, with bfloat16 products and no mask."""
    pages = cache.flatten(1)[table]
    keys = pages[..., : PAGE_SIZE * 128].view(torch.float8_e4m3fn).bfloat16().reshape(len(table), -1, 128)
    scales = pages[..., PAGE_SIZE * 128 :].view(torch.float32).reshape(len(table), 1, -1)
    products = query.bfloat16().view(len(table), -1, 128) @ keys.mT
    terms = products.view(*query.shape[:2], -1).relu() * weights[..., None]
    return terms.sum(1).view(len(table), -1, keys.shape[1]) * scales


def scores(batch):
    op = cuops.IndexScores(fill=False)
    peers = {"DeepGEMM": lambda *arguments: list(batch.deep_gemm(*arguments))}
    return Case("IndexScores", batch.name, batch.traffic, batch.make, _run(op, batch), peers, batch.flops)


def portable_scores(batch):
    op, compiled = cuops.IndexScores(fill=False, portable=True), functools.cache(torch.compile)
    peers = {"compiled PyTorch": lambda *arguments: compiled(in_pytorch, dynamic=False)(*arguments)}
    return Case("IndexScores, portable", batch.name, batch.traffic, batch.make, _run(op, batch), peers, batch.flops)


def indexer(batch):
    names = vllm_top_ks(len(batch.seen), batch.k)
    peers = {f"DeepGEMM and {name}": functools.partial(batch.deep_gemm_and, name) for name in names}
    shape, run = f"{batch.name}, k = {batch.k}", _run(cuops.Indexer(batch.k), batch)
    return Case("Indexer", shape, batch.traffic, batch.make, run, peers, batch.flops)


def _run(op, batch):
    return lambda *arguments: op(*arguments, *batch.lengths)


def decode(sequences, keys, k):
    return Batch(f"decode {sequences} x {keys}", [(1, keys)] * sequences, k)


def prefill(queries, keys, k):
    return Batch(f"prefill {queries} over {keys}", [(queries, keys)], k)


def ragged(sequences, keys):
    """Lengths that fall evenly, on a logarithmic scale, to 1/64 of the first."""
    return [(1, round(keys / 64 ** (i / sequences))) for i in range(sequences)]


BATCHES = [
    *(decode(*shape, 2048) for shape in [(1, 8192), (1, 131072), (16, 32768), (64, 32768)]),
    *(decode(*shape, 512) for shape in [(64, 8192), (256, 4096)]),
    *(prefill(*shape) for shape in [(128, 65536, 2048), (2048, 32768, 2048), (8192, 8192, 512)]),
    Batch("ragged decode 32 up to 131072", ragged(32, 131072), 2048),
    Batch("2 queries each, 32 x 16384", [(2, 16384)] * 32, 2048),
    Batch("ragged decode 48 up to 32768, and 512 over 16384", [*ragged(48, 32768), (512, 16384)], 2048),
]
CASES = [
    *map(scores, BATCHES),
    *(portable_scores(BATCHES[i]) for i in (0, 2, 5, 6)),
    *map(indexer, BATCHES),
]
