"""The shapes of the sampler: float32 logits for Llama 3's vocabulary."""

import torch
from cases import Case, peer, randn

import cuops

VOCABULARY = 128256
STATE = {"seed": 1, "offset": 0}
"""Without it, FlashInfer would set the state of PyTorch's generator during the capture."""


def flashinfer():
    return peer("flashinfer").sampling


def top_k_and_top_p(logits, *_):
    return flashinfer().top_k_top_p_sampling_from_logits(logits, 50, 0.9, **STATE)


def top_p(logits, *_):
    return flashinfer().top_p_sampling_from_probs(flashinfer().softmax(logits), 0.9, **STATE)


def min_p(logits, *_):
    return flashinfer().min_p_sampling_from_probs(flashinfer().softmax(logits), 0.05, **STATE)


def unfiltered(logits, *_):
    return flashinfer().sampling_from_logits(logits, **STATE)


def sampler(rows, name, peers, **options):
    def make():
        seeds, positions = torch.randint(2**31, (2, rows), device="cuda")
        return 2 * randn(rows, VOCABULARY, dtype=torch.float32), seeds, positions

    op, traffic = cuops.Sampler(), 4 * rows * VOCABULARY
    return Case("Sampler", f"{rows} x {VOCABULARY}, {name}", traffic, make, lambda *row: op(*row, **options), peers)


CASES = [
    *(
        sampler(rows, "top-k 50, top-p 0.9", {"FlashInfer": top_k_and_top_p}, top_k=50, top_p=0.9)
        for rows in (1, 8, 64, 256)
    ),
    *(sampler(rows, "top-p 0.9", {"FlashInfer": top_p}, top_p=0.9) for rows in (1, 256)),
    *(sampler(rows, "min-p 0.05", {"FlashInfer": min_p}, min_p=0.05) for rows in (1, 256)),
    *(sampler(rows, "no filter", {"FlashInfer": unfiltered}) for rows in (1, 256)),
    *(sampler(rows, "greedy", {"PyTorch": lambda logits, *_: logits.argmax(1)}, temperature=0.0) for rows in (1, 256)),
]
