"""The shapes of TopK: float32 scores of DeepSeek's indexer, in decodes and at the end of causal prefills."""

import functools

import torch
from cases import Case, ints, peer, randn

import cuops

SPREADS = {
    "random": lambda scores: scores,
    "equal": torch.zeros_like,
    "sorted": lambda scores: scores.sort().values,
    "narrow": lambda scores: 1 + 1e-4 * scores,
    "evenly rising": lambda scores: torch.arange(scores.shape[1], device="cuda") + 0 * scores,
    "a tie among other": lambda scores: torch.where(torch.rand_like(scores) < 0.4, 2, scores),
    "mostly -inf": lambda scores: scores.index_fill(1, torch.arange(4000, scores.shape[1], device="cuda"), -torch.inf),
}


@functools.cache
def _vllm():
    if not hasattr(torch.ops._C, "persistent_topk"):
        peer("vllm._C_stable_libtorch")
    return torch.ops._C, torch.zeros(2**20, dtype=torch.uint8, device="cuda"), ints([0] * 2**16)


def vllm_top_ks(rows, k):
    """By name, each of vLLM's kernels that takes so many rows, as a function of scores, lengths and out."""

    def persistent(scores, lengths, out):
        ops, workspace, _ = _vllm()
        ops.persistent_topk(scores, lengths, out, workspace, k, scores.shape[1])

    def cooperative(scores, lengths, out):
        ops, workspace, _ = _vllm()
        ops.cooperative_topk(scores, lengths, out, workspace, k, scores.shape[1])

    def per_row(scores, lengths, out):
        ops, _, zeros = _vllm()
        ops.top_k_per_row_prefill(scores, zeros, lengths, out, rows, *scores.stride(), k)

    return {"vLLM, persistent": persistent, "vLLM, per row": per_row} | (
        {"vLLM, cooperative": cooperative} if rows <= 64 else {}
    )


def top_k(shape, lengths, k, spread="random"):
    rows, columns, op = len(lengths), max(lengths), cuops.TopK(k)

    def make():
        scores = SPREADS[spread](randn(rows, columns, dtype=torch.float32))
        return scores, ints(lengths), torch.empty(rows, k, dtype=torch.int32, device="cuda")

    def run(scores, lengths, out):
        return op(scores, lengths, out=out)

    traffic = 4 * (sum(lengths) + rows * k)
    if spread == "random":
        return Case("TopK", f"{shape}, k = {k}", traffic, make, run, vllm_top_ks(rows, k))
    return Case("TopK", f"{shape}, k = {k}, {spread} scores", traffic, make, run)


def decode(rows, keys, k, spread="random"):
    return top_k(f"decode {rows} x {keys}", [keys] * rows, k, spread)


def prefill(rows, keys, k, spread="random"):
    return top_k(f"prefill {rows} over {keys}", list(range(keys - rows + 1, keys + 1)), k, spread)


def ragged(rows, keys, k):
    """Lengths that fall evenly, on a logarithmic scale, to 1/64 of the first."""
    return top_k(f"ragged {rows} up to {keys}", [round(keys / 64 ** (row / rows)) for row in range(rows)], k)


CASES = [
    *(decode(rows, keys, 2048) for rows, keys in [(1, 8192), (1, 131072), (16, 32768), (64, 32768)]),
    *(decode(rows, keys, 512) for rows, keys in [(64, 8192), (256, 4096)]),
    *(prefill(*shape) for shape in [(128, 65536, 2048), (2048, 32768, 2048), (8192, 8192, 512)]),
    *(ragged(*shape) for shape in [(32, 131072, 2048), (128, 32768, 512)]),
    *(
        kind(rows, keys, 2048, spread)
        for kind, rows, keys in [(decode, 1, 131072), (decode, 64, 32768), (prefill, 2048, 32768)]
        for spread in ("equal", "sorted", "narrow")
    ),
    *(decode(16, 163840, 2048, spread) for spread in ("random", "evenly rising", "a tie among other", "mostly -inf")),
]
