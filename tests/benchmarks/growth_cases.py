"""Ops at a usual size and at ten times the job, which is ten times the arithmetic on ten times the data."""

import functools

import backward_cases
import compressor_cases
import flash_attn_cases
import indexer_cases
import layer_cases
import sampler_cases
import top_k_cases
import torch
from batches import Batch

GROWTH = 10


def packed(lengths, window=None):
    return Batch(lengths, lengths, page_size=0, window=window)


def attention_backward(batch, **settings):
    return backward_cases.Passes(batch).case("", "", {}, **settings)


def flash_attn(sequences, **options):
    return flash_attn_cases.training("", "", packed([1024] * sequences), **options)


JOBS = {
    "Attention.backward, 4n x 1024": lambda n: attention_backward(packed([1024] * 4 * n)),
    "Attention.backward, 1 x 8192n, window 512": lambda n: attention_backward(packed([8192 * n], 512)),
    "Attention.backward in any order, 4n x 1024": lambda n: attention_backward(
        packed([1024] * 4 * n), deterministic=False
    ),
    "MaskedAttention, both passes, 4n documents of 1024": lambda n: backward_cases.masked("", [1024] * 4 * n),
    "ALiBi, both passes, 4n x 1024": lambda n: flash_attn(4 * n, alibi=True),
    "Dropout, both passes, 4n x 1024": lambda n: flash_attn(4 * n, dropout=0.1),
    "flash_attn_with_kvcache, 8n x 4096": lambda n: flash_attn_cases.kvcache(8 * n, 4096),
    "RmsNorm's backward pass, 4096n x 4096": lambda n: layer_cases.rms_norm_backward(4096 * n, 4096, True),
    "GatedActivation's backward pass, 4096n x 8192": lambda n: layer_cases.gated_activation_backward(4096 * n, 8192),
    "Sampler, 64n rows, top-p 0.9": lambda n: sampler_cases.sampler(64 * n, "", {}, top_p=0.9),
    "IndexScores, decode 16 x 32768n": lambda n: indexer_cases.scores(indexer_cases.decode(16, 32768 * n, 2048)),
    "TopK, decode 16 x 32768n": lambda n: top_k_cases.decode(16, 32768 * n, 2048),
    "TopK, decode 64n x 32768": lambda n: top_k_cases.decode(64 * n, 32768, 2048),
    "Indexer, decode 16 x 32768n": lambda n: indexer_cases.indexer(indexer_cases.decode(16, 32768 * n, 2048)),
    "Indexer, prefill 512 over 32768n": lambda n: indexer_cases.indexer(indexer_cases.prefill(512, 32768 * n, 2048)),
    "IndexAppend, 16384n tokens": lambda n: compressor_cases.index_append(16384 * n),
    "Compressor, ratio 4, 2n x 4096": lambda n: compressor_cases.compressor("ratio 4", "bfloat16", 2 * n, 4096),
}
"""Each makes a `Case` from n, which is 1 or `GROWTH`."""


def peak_bytes(case):
    """The most GPU memory that a call holds besides its arguments: its results and its scratch memory."""
    call = functools.partial(case.run, *case.make())
    call()  # which also makes the indices and tables that all of the case's calls share
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    call()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
