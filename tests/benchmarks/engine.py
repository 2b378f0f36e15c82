"""A batch of `batches.py` on the GPU, and the call of each contender on it.

A peer's planning is not timed, and nor is the cast of its query for an FP8 cache.
"""

import functools
from types import SimpleNamespace

import numpy as np
import torch
from cases import Case, ints, peer, randn

import cuops
from cuops.compat import flash_attn, vllm

FP8 = torch.float8_e4m3fn


def fa3():
    return peer("vllm.vllm_flash_attn.flash_attn_interface")


def fa4():
    return peer("flash_attn.cute.interface")


class Calls:
    """Pages are shuffled."""

    def __init__(self, batch, sinks=False):
        self.batch, self.has_sinks = batch, sinks
        self.op = (cuops.PagedAttention if batch.page_size else cuops.Attention)(
            causal=batch.causal, window=batch.window
        )
        self.most_queries, self.most_keys = max(batch.queries), max(batch.keys)
        self.sides = (batch.window - 1, 0) if batch.window else (-1, -1)

        keys, queries, reach = np.array(batch.keys), np.array(batch.queries), batch.window or self.most_keys
        self.traffic = (
            int(np.minimum(keys, reach + queries - 1).sum()) * batch.heads[1] * batch.size * (4 - 2 * batch.fp8)
        )
        """Of the keys and values alone."""
        ends = np.concatenate([np.arange(k - q, k) + 1 for q, k in zip(queries, keys, strict=True)])
        pairs = np.minimum(ends, reach).sum() if batch.causal else queries @ keys
        self.flops = 4 * int(pairs) * batch.heads[0] * batch.size

    @functools.cached_property
    def at(self):
        batch, table, counts = self.batch, None, self.batch.keys
        if batch.page_size:
            counts = -(-ints(batch.keys) // batch.page_size)
            width = -(-max(self.most_keys, batch.table_keys) // batch.page_size)
            table, used = ints([0]).repeat(len(counts), width), torch.arange(width, device="cuda") < counts[:, None]
            table[used] = torch.randperm(int(counts.sum()), dtype=torch.int32, device="cuda")
        return SimpleNamespace(
            table=table,
            lengths=ints(batch.keys),
            offsets=ints([0, *batch.queries]).cumsum(0, dtype=torch.int32),
            key_offsets=ints([0, *batch.keys]).cumsum(0, dtype=torch.int32),
            sinks=randn(batch.heads[0]) if self.has_sinks else None,
            rows=(int(counts.sum()), batch.page_size) if batch.page_size else (sum(counts),),
        )

    def make(self):
        batch = self.batch
        caches = [
            randn(*self.at.rows, batch.heads[1], batch.size).to(FP8 if batch.fp8 else torch.bfloat16) for _ in "kv"
        ]
        return randn(sum(batch.queries), batch.heads[0], batch.size), *caches

    def ours(self, *arrays):
        at, most = self.at, self.most_queries
        if not self.batch.page_size:
            return self.op(*arrays, at.offsets)
        offsets = at.offsets if most > 1 else None
        return self.op(*arrays, at.table, at.lengths, offsets, sinks=at.sinks, max_query_len=most)

    @functools.cached_property
    def vllm_options(self):
        at, batch = self.at, self.batch
        keys = {"seqused_k": at.lengths, "block_table": at.table} if batch.page_size else {"cu_seqlens_k": at.offsets}
        scale = torch.ones(1, device="cuda").expand(len(batch.keys), batch.heads[1]) if batch.fp8 else None
        return {
            **{"causal": batch.causal, "window_size": self.sides, "s_aux": at.sinks, "fa_version": 3},
            **{"cu_seqlens_q": at.offsets, "max_seqlen_q": self.most_queries, "max_seqlen_k": self.most_keys, **keys},
            **dict.fromkeys(("q_descale", "k_descale", "v_descale"), scale),
        }

    @functools.cached_property
    def fa3_options(self):
        batch, at, schedule = self.batch, self.at, None
        if batch.page_size:  # as in vLLM, whose encoders pass none
            sizes = len(batch.keys), self.most_queries, self.most_keys, *batch.heads, batch.size
            mask = {"causal": batch.causal, "window_size": self.sides, "cu_seqlens_q": at.offsets}
            dtype = FP8 if batch.fp8 else torch.bfloat16
            schedule = fa3().get_scheduler_metadata(*sizes, at.lengths, dtype, page_size=batch.page_size, **mask)
        return {**self.vllm_options, "scheduler_metadata": schedule}

    def make_for_fa3(self):
        query, keys, values = self.make()
        return query.to(keys.dtype), keys, values

    def run_fa3(self, *arrays):
        return fa3().flash_attn_varlen_func(*arrays, **self.fa3_options)

    def run_compat_vllm(self, *arrays):
        return vllm.flash_attn_varlen_func(*arrays, **self.vllm_options)

    def run_compat_flash_attn(self, *arrays):
        at, lengths = self.at, (self.most_queries, self.most_keys)
        options = {"causal": self.batch.causal, "window_size": self.sides, "block_table": at.table}
        return flash_attn.flash_attn_varlen_func(*arrays, at.offsets, at.key_offsets, *lengths, **options)

    @functools.cached_property
    def xqa_options(self):
        at, batch = self.at, self.batch
        return {
            "workspace_buffer": torch.zeros(2**28, dtype=torch.uint8, device="cuda"),
            **{"block_tables": at.table, "seq_lens": at.lengths, "max_seq_len": self.most_keys},
            **{"bmm1_scale": batch.size**-0.5, "window_left": (batch.window or 0) - 1},
            "sinks": None if at.sinks is None else at.sinks.float(),
        }

    def run_xqa(self, query, *caches):
        return peer("flashinfer.decode").xqa_batch_decode_with_kv_cache(query, caches, **self.xqa_options)

    def case(self, op, shape, peers=None, *, flops=True):
        """Beside FA3 and these `peers`. Traffic counts the queries and results too, unless `flops` is False."""
        batch, peers = self.batch, {"FA3": (self.make_for_fa3, self.run_fa3), **(peers or {})}
        traffic = self.traffic + flops * 4 * sum(batch.queries) * batch.heads[0] * batch.size
        return Case(op, shape, traffic, self.make, self.ours, peers, self.flops if flops else None)
