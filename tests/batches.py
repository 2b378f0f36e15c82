"""Seeded batches such as engines send, as sizes alone. The benchmarks time them, and a test checks their plans."""

from typing import NamedTuple

import numpy as np
import samples

import cuops
from cuops._core.plannable import _checked

DECODERS = {
    "Llama-3-8B": (32, 8, 128),
    "Llama-3-70B": (64, 8, 128),
    "Llama-3-70B on 8 GPUs": (8, 1, 128),
    "Llama-3.2-1B": (32, 8, 64),
    "Qwen2.5-7B": (28, 4, 128),
    "Qwen3-30B-A3B": (32, 4, 128),
    "OLMo-2-1B": (16, 16, 128),
    "Phi-3-mini": (32, 32, 96),
    "Gemma-2-9B": (16, 8, 256),
    "gpt-oss": (64, 8, 64),
}
"""Query heads, key heads and the head size."""
ENCODERS = {"BERT": (12, 12, 64), "BERT-large": (16, 16, 64), "SigLIP": (16, 16, 72), "Qwen2-VL's": (16, 16, 80)}
KINDS = ("decode", "drafts", "mixed", "prefill", "packed", "encoder")
MOST_KEY_BYTES, MOST_TOKENS = 2**30, 2**15


class Batch(NamedTuple):
    keys: list
    queries: list
    heads: tuple = (32, 8)
    size: int = 128
    page_size: int = 16
    """0 for packed keys."""
    causal: bool = True
    window: int | None = None
    fp8: bool = False
    table_keys: int = 0
    """What a row of the block table holds, if that is more than the longest sequence needs."""

    def __str__(self):
        parts = [f"{len(self.keys)} sequences, {sum(self.queries)} queries, {sum(self.keys)} keys"]
        parts += ["{}/{} heads of {}".format(*self.heads, self.size)]
        parts += [f"pages of {self.page_size}" if self.page_size else "packed" if self.causal else "encoder"]
        return ", ".join(parts + [f"window {self.window}"] * bool(self.window) + ["FP8"] * self.fp8)

    def plans(self, arch=90):
        """Its launches on a GPU with 132 multiprocessors. The arrays are never touched, and so take no memory."""
        (heads, key_heads), count, most = self.heads, len(self.keys), max(self.queries)
        query, offsets = np.empty((sum(self.queries), heads, self.size), "float16"), np.empty(count + 1, np.int32)
        if self.page_size:
            cache = np.empty((9, self.page_size, key_heads, self.size), "float8_e4m3fn" if self.fp8 else "float16")
            table = np.empty((count, -(-max(*self.keys, self.table_keys) // self.page_size)), np.int32)
            arguments = query, cache, cache, table, offsets[1:], offsets if most > 1 else None
            call = _checked(cuops.PagedAttention(window=self.window), arguments, {"max_query_len": most})
        else:
            op, key = cuops.Attention(causal=self.causal, window=self.window), query[:, :key_heads]
            call = _checked(op, (query, key, key, offsets), {})
        return call.job.plans(samples.gpu(arch, 132))


def _log_uniform(rng, low, high):
    return int(np.exp(rng.uniform(np.log(low), np.log(max(high, low) + 1))))


def _ragged(rng, count, least_mean, most_mean):
    spread = rng.choice([0.3, 0.7, 1.2])
    lengths = rng.lognormal(-(spread**2) / 2, spread, count) * _log_uniform(rng, least_mean, most_mean)
    return np.clip(lengths.astype(int), 1, 2**17)


def random_batch(kind, rng):
    models = ENCODERS if kind == "encoder" else DECODERS
    *heads, size = models[rng.choice(list(models))]
    window = int(rng.choice([128, 1024, 4096])) if kind != "encoder" and rng.random() < 0.2 else None
    most_keys = MOST_KEY_BYTES // (4 * heads[1] * size)

    if kind in ("decode", "drafts", "mixed"):
        count = _log_uniform(rng, 1, min(10_000, most_keys // 32) if kind == "decode" else 1000)
        queries = np.full(count, rng.integers(2, 9) if kind == "drafts" else 1)
        if kind == "mixed":
            queries[rng.random(count) < rng.choice([0, 0.5])] = rng.integers(2, 6)
            chunks = [_log_uniform(rng, 16, 2048) for _ in range(rng.integers(1, 4))]
            queries = np.append(queries, chunks)
        keys = queries + _ragged(rng, len(queries), 32, min(32_768, most_keys // len(queries)))
    else:
        count = _log_uniform(rng, 1, 2000)
        keys = queries = _ragged(rng, count, max(16, 512 // count), min(8192, MOST_TOKENS // count))
        if kind == "prefill" and rng.random() < 0.5:  # after cached prefixes
            keys = queries + _ragged(rng, count, 16, min(8192, most_keys // count))

    batch = Batch(keys.tolist(), queries.tolist(), tuple(heads), size, 0, kind != "encoder", window)
    if kind in ("packed", "encoder"):
        return batch
    page_size, fp8 = int(rng.choice([1, 4, 16, 16, 16, 32, 64, 256])), bool(rng.random() < 0.2)
    return batch._replace(page_size=page_size, fp8=fp8, table_keys=int(rng.choice([0, 32_768])))


def sweep(seed, count):
    """So many batches, which go through the kinds in turn."""
    rng = np.random.default_rng(seed)
    return [random_batch(KINDS[i % len(KINDS)], rng) for i in range(count)]


def _alike(count, keys, queries=None, **options):
    return Batch([keys] * count, [queries or keys] * count, **options)


_TINY = np.random.default_rng(0).integers(8, 41, 1024).tolist()
AWKWARD = {
    "Paged prefill, 2048 x 16": _alike(2048, 16),
    "Paged prefill, 512 x 64": _alike(512, 64),
    "Paged prefill, 128 x 256": _alike(128, 256),
    "Pages of 1, prefill of 4 x 4096": _alike(4, 4096, page_size=1),
    "Pages of 1, 32 x 4096, 5 queries each": _alike(32, 4096, 5, page_size=1),
    "Pages of 4, 2048 queries over 8192 keys": _alike(1, 8192, 2048, page_size=4),
    "FP8, 32 x 4096, 5 queries each": _alike(32, 4096, 5, fp8=True),
    "FP8, 2048 queries over 8192 keys": _alike(1, 8192, 2048, fp8=True),
    "Decode of 9000 x 32 and 1 x 65536": Batch([32] * 9000 + [65536], [1] * 9001),
    "Encoder, 1024 sequences of 8 to 40, 12 heads of 64": Batch(_TINY, _TINY, (12, 12), 64, 0, causal=False),
    "Encoder, 8 x 1025, 16 heads of 88": _alike(8, 1025, heads=(16, 16), size=88, page_size=0, causal=False),
}
"""Ordinary batches that fit tiles, pages or a GPU badly."""
