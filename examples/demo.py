"""One serving step that mixes prefill, decode and speculative decoding, checked against plain attention.

    python examples/demo.py

It runs on the GPU if there is one, and in NumPy otherwise. Attention itself is not part of cuops, so a few lines of
array code stand in for a server's prefill and decode kernels.
"""

import sys
import time

import numpy as np

import cuops

HEADS, HEAD_SIZE, THETA = 8, 64, 10_000
# Each sequence's tokens in the cache and in this step: a prefill, a decode, a prefill and a speculative step.
CACHED = np.array([0, 200, 0, 120])
NEW = np.array([96, 1, 37, 4])


def array_library():
    """CuPy or NumPy, and a description."""
    try:
        import cupy

        return cupy, cupy.cuda.runtime.getDeviceProperties(0)["name"].decode()
    except (ImportError, OSError, RuntimeError):
        return np, "the CPU, in NumPy (no usable GPU: `python -m cuops info` says why)"


def attend(xp, query, key, value, mask):
    """Attention over a packed batch. It multiplies and sums by broadcasting, since cuBLAS may not be installed."""
    visible = cuops.mask_to_dense(mask, len(query))
    result = xp.empty(query.shape, query.dtype)
    for head in range(HEADS):
        scores = (query[:, None, head] * key[None, :, head]).sum(axis=2) / HEAD_SIZE**0.5
        scores = xp.where(visible, scores, -1e30)
        weights = xp.exp(scores - scores.max(axis=1, keepdims=True))
        result[:, head] = (weights[:, :, None] * value[:, head]).sum(axis=1) / weights.sum(axis=1, keepdims=True)
    return result


def serving_step(xp, qkv, caches):
    """The attention output of the whole batch, and the calls to cuops that it took."""
    spec = cuops.RopeSpec.from_config({"model_type": "llama", "head_dim": HEAD_SIZE, "rope_theta": THETA})
    rotary, make_mask, merge = spec.op(), cuops.AttnMaskQ(), cuops.MergePrefillDecode(HEADS, HEAD_SIZE)
    decoding = CACHED > 0
    starts = np.cumsum([0, *NEW])

    # 1. Rotate the queries and keys where they lie, inside the packed QKV buffer.
    query, key, value = qkv[:, 0], qkv[:, 1], qkv[:, 2]
    positions = xp.asarray(np.concatenate([cached + np.arange(new) for cached, new in zip(CACHED, NEW, strict=True)]))
    rotary_arguments = (query, key, positions, xp.asarray(spec.table(256)))
    rotary(*rotary_arguments)

    # 2. Prefill attention sees only this step's keys, so its rows for decoding sequences are wrong.
    cu_seqlens_q = xp.asarray(starts)
    result = attend(xp, query, key, value, make_mask(cu_seqlens_q, cu_seqlens_q, kv_token_num=len(key)))

    # 3. Decode attention sees cached and new keys, but none of a prefilling sequence.
    parts = [part for b in np.flatnonzero(decoding) for part in (caches[b], qkv[starts[b] : starts[b + 1], 1:])]
    history = xp.concatenate(parts)
    mask_arguments = (cu_seqlens_q, xp.asarray(np.cumsum([0, *(CACHED + NEW) * decoding])), None, len(history))
    decoded = attend(xp, query, history[:, 0], history[:, 1], make_mask(*mask_arguments))

    # 4. Take each row from the side that is right about it.
    merge_arguments = (result, decoded, xp.asarray(NEW * ~decoding), xp.asarray(CACHED), xp.asarray(NEW), cu_seqlens_q)
    merge(*merge_arguments)
    return result, [(rotary, rotary_arguments), (make_mask, mask_arguments), (merge, merge_arguments)]


def plain_attention(qkv, cache):
    """One sequence in float64, without cuops."""
    positions = len(cache) + np.arange(len(qkv))
    turns = np.exp(1j * positions[:, None, None] * THETA ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False))

    def rotate(x):
        pairs = (x[..., : HEAD_SIZE // 2] + 1j * x[..., HEAD_SIZE // 2 :]) * turns
        return np.concatenate([pairs.real, pairs.imag], axis=-1)

    keys, values = np.concatenate([cache[:, 0], rotate(qkv[:, 1])]), np.concatenate([cache[:, 1], qkv[:, 2]])
    weights = np.exp(np.einsum("qhd,khd->hqk", rotate(qkv[:, 0]), keys) / HEAD_SIZE**0.5)
    weights *= np.arange(len(keys)) <= positions[:, None]
    return np.einsum("hqk,khd->qhd", weights / weights.sum(axis=2, keepdims=True), values)


def microseconds(op, arguments, repeats=200):
    cuops.synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        op(*arguments)
    cuops.synchronize()
    return (time.perf_counter() - start) / repeats * 1e6


def main():
    xp, where = array_library()
    print(f"Running on {where}.\n")
    rng = np.random.default_rng(0)
    inputs = [rng.standard_normal((new, 3, HEADS, HEAD_SIZE), np.float32) for new in NEW]
    caches = [rng.standard_normal((cached, 2, HEADS, HEAD_SIZE), np.float32) for cached in CACHED]

    result, calls = serving_step(xp, xp.asarray(np.concatenate(inputs)), [xp.asarray(cache) for cache in caches])
    results = np.split(result if xp is np else result.get(), np.cumsum(NEW)[:-1])

    print(f"{'sequence':<20}{'cached':>8}{'new':>6}{'largest error':>16}")
    errors = []
    for qkv, cache, rows in zip(inputs, caches, results, strict=True):
        errors.append(abs(rows - plain_attention(qkv, cache)).max())
        kind = "prefill" if len(cache) == 0 else "decode" if len(qkv) == 1 else "speculative"
        print(f"{kind:<20}{len(cache):>8}{len(qkv):>6}{errors[-1]:>16.1e}")

    print(f"\n{'op':<20}{'time per call, Python included':>30}")
    for op, arguments in calls:
        print(f"{type(op).__name__:<20}{microseconds(op, arguments):>27.1f} us")

    if not all(error < 1e-4 for error in errors):
        sys.exit("The step differs from plain per-sequence attention.")
    print("\nThe step matches plain per-sequence attention.")


if __name__ == "__main__":
    main()
