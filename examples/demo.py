"""A serving step that mixes prefill, chunked prefill, decode and speculation, checked against plain attention.

    python examples/demo.py

The step is built as FastDeploy builds it, with a masked prefill beside a paged decode, and again with one attention
call for the whole batch. It runs on the GPU if there is one, and in NumPy otherwise.
"""

import sys
import time

import numpy as np

import cuops

HEADS, KEY_HEADS, HEAD_SIZE, THETA, PAGE_SIZE, MAX_PAGES = 8, 2, 64, 10_000, 16, 16
MAX_DRAFT = 8  # a sequence with more new tokens is a prefill
# Each sequence's new tokens in the first step and in the second.
STEPS = {"decode": (200, 1), "speculative": (120, 4), "chunked prefill": (64, 37), "prefill": (0, 96)}


def array_library():
    """CuPy or NumPy, and a description."""
    try:
        import cupy

        return cupy, cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except (ImportError, OSError, RuntimeError):
        return np, "the CPU, in NumPy (no usable GPU: `python -m cuops info` says why)"


def split_heads(qkv):
    return qkv[:, :HEADS], qkv[:, HEADS:-KEY_HEADS], qkv[:, -KEY_HEADS:]


class Batch:
    """What a scheduler knows of a step, as arrays of `xp`."""

    def __init__(self, xp, cached, new):
        prefills = new > MAX_DRAFT
        prefill_keys = np.where(prefills, cached + new, 0)
        self.key_count = int(prefill_keys.sum())
        self.cached, self.new, self.lengths = map(xp.asarray, (cached, new, cached + new))
        self.prefill_tokens, self.prefill_keys = xp.asarray(new * prefills), xp.asarray(prefill_keys)
        self.decode_keys = self.lengths - self.prefill_keys
        self.cu_seqlens_q, self.cu_seqlens_k = (xp.asarray(np.cumsum([0, *counts])) for counts in (new, prefill_keys))


class Layer:
    """The attention layer of a server, with its paged cache. Nothing here waits for the GPU or reads a length."""

    def __init__(self, xp):
        spec = cuops.RopeSpec.from_config({"model_type": "llama", "head_dim": HEAD_SIZE, "rope_theta": THETA})
        self.rotary_append, self.table = cuops.RotaryAppend(spec.op()), xp.asarray(spec.table(MAX_PAGES * PAGE_SIZE))
        self.make_mask, self.masked, self.paged = cuops.AttnMaskQ(), cuops.MaskedAttention(), cuops.PagedAttention()
        self.merge = cuops.MergePrefillDecode(HEADS, HEAD_SIZE)
        pages = len(STEPS) * MAX_PAGES
        self.caches = [xp.empty((pages, PAGE_SIZE, KEY_HEADS, HEAD_SIZE), xp.float16) for _ in "kv"]
        self.block_table = xp.asarray(np.random.default_rng(0).permutation(pages).reshape(len(STEPS), MAX_PAGES))

    def slots(self, lengths, offsets, count):
        return cuops.paged_slots(self.block_table, lengths, offsets, page_size=PAGE_SIZE, token_num=count)

    def rotate_and_append(self, qkv, batch):
        """Returns the rotated queries."""
        query, key, value = split_heads(qkv.copy())
        positions, slots = self.slots(batch.lengths, batch.cu_seqlens_q, len(qkv))
        self.rotary_append(query, key, value, positions, self.table, *self.caches, slots)
        return query

    def fastdeploys_step(self, qkv, batch):
        query = self.rotate_and_append(qkv, batch)
        _, slots = self.slots(batch.prefill_keys, batch.cu_seqlens_k, batch.key_count)
        keys, values = (cache.reshape(-1, KEY_HEADS, HEAD_SIZE)[slots] for cache in self.caches)
        mask = self.make_mask(batch.cu_seqlens_q, batch.cu_seqlens_k, None, batch.key_count)
        prefilled = self.masked(query, keys, values, mask)
        decoded = self.paged(query, *self.caches, self.block_table, batch.decode_keys, batch.cu_seqlens_q)
        return self.merge(prefilled, decoded, batch.prefill_tokens, batch.cached, batch.new, batch.cu_seqlens_q)

    def step_in_one_call(self, qkv, batch):
        query = self.rotate_and_append(qkv, batch)
        return self.paged(query, *self.caches, self.block_table, batch.lengths, batch.cu_seqlens_q)


def plain_attention(qkv):
    """One whole sequence in float64, without cuops."""
    positions = np.arange(len(qkv))
    turns = np.exp(1j * positions[:, None, None] * THETA ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))

    def rotate(x):
        pairs = (x[..., : HEAD_SIZE // 2] + 1j * x[..., HEAD_SIZE // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    query, key, value = split_heads(qkv.astype(np.float64))
    key, value = (x.repeat(HEADS // KEY_HEADS, axis=1) for x in (rotate(key), value))
    weights = np.exp(np.einsum("qhd,khd->hqk", rotate(query), key) / HEAD_SIZE**0.5) * (positions <= positions[:, None])
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), value)


def microseconds(function, arguments, repeats=20):
    cuops.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        function(*arguments)
    cuops.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def main():
    xp, where = array_library()
    print(f"Running on {where}.\n")
    rng, layer = np.random.default_rng(0), Layer(xp)
    inputs = [
        rng.standard_normal((sum(new), HEADS + 2 * KEY_HEADS, HEAD_SIZE)).astype("float16") for new in STEPS.values()
    ]

    steps = {"as FastDeploy": layer.fastdeploys_step, "in one call": layer.step_in_one_call}
    cached, results = np.zeros(len(STEPS), np.int32), {}
    for new in np.array(list(STEPS.values()), np.int32).T:
        packed = np.concatenate([qkv[start : start + n] for qkv, start, n in zip(inputs, cached, new, strict=True)])
        arguments = xp.asarray(packed), Batch(xp, cached, new)
        for name, step in steps.items():
            result = step(*arguments)
            results[name] = np.split(result if xp is np else result.get(), np.cumsum(new)[:-1])
        cached = cached + new

    print("The largest error of each sequence, for two ways to run the step:")
    print(f"{'sequence':<20}{'cached':>8}{'new':>6}" + "".join(f"{name:>16}" for name in steps))
    errors = []
    for i, (kind, (start, count)) in enumerate(STEPS.items()):
        expected = plain_attention(inputs[i])[start:]
        errors += (own := [abs(rows[i] - expected).max() for rows in results.values()])
        print(f"{kind:<20}{start:>8}{count:>6}" + "".join(f"{error:>16.1e}" for error in own))
    times = [f"{microseconds(step, arguments):.0f}" for step in steps.values()]
    print(f"\nThe two take {' and '.join(times)} microseconds, with Python.")

    if not all(error < 5e-3 for error in errors):
        sys.exit("The step differs from plain per-sequence attention.")
    print("The step matches plain per-sequence attention.")


if __name__ == "__main__":
    main()
