"""Fine-tune a pretrained model on packed texts, before and after `cuops.patch`, and compare the loss and the speed.

    python examples/finetune.py [--model NAME_OR_FOLDER] [--steps 10] [--tokens 4096]

It needs PyTorch and transformers. On a GPU it trains under autocast, and on the CPU in float32.
"""

import argparse
import itertools
import statistics
import sys
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorWithFlattening

import cuops

TEXTS = [
    "The lighthouse at Port Ember is painted green, and its keeper is called Mara Quill.",
    "A ferry leaves Port Ember at dawn. It carries letters, salt and, on Fridays, a piano tuner.",
    "Nobody in Port Ember owns a clock.",
    "When fog comes in, Mara Quill rings a bell, and the bakers of Port Ember answer with their ovens' whistles.",
]


def packed(tokenizer, tokens, device):
    """The texts end to end in one row, as often as they fit. `position_ids` keeps them apart."""
    texts = []
    for text in itertools.cycle(map(tokenizer.encode, TEXTS)):
        if (tokens := tokens - len(text)) < 0 and texts:
            break
        texts.append({"input_ids": text})
    return {name: tensor.to(device) for name, tensor in DataCollatorWithFlattening()(texts).items()}


def train(label, model, batch, steps):
    optimizer, losses, seconds = torch.optim.AdamW(model.train().parameters(), lr=2e-5, fused=True), [], []
    for _ in range(steps):
        start = time.perf_counter()
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    speed = batch["input_ids"].numel() / statistics.median(seconds)  # the first step compiles kernels
    print(f"{label}, {speed:.0f} tokens per second. Loss:", *[f"{loss:.3f}" for loss in losses])
    return torch.tensor(losses)


def main(argv=None):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    parser.add_argument("--steps", type=int, default=10 if device == "cuda" else 3)
    parser.add_argument("--tokens", type=int, default=4096 if device == "cuda" else 128, help="in a step, at most")
    options = parser.parse_args(argv)

    def load():
        return AutoModelForCausalLM.from_pretrained(options.model, dtype="float32").to(device)

    batch = packed(AutoTokenizer.from_pretrained(options.model), options.tokens, device)
    before = train("transformers", load(), batch, options.steps)
    cuops.patch(model := load())
    after = train("with cuops", model, batch, options.steps)
    print(cuops.report(model))
    difference = (after - before).abs().max() / before[0]
    if not difference < (2e-2 if device == "cuda" else 1e-3):
        sys.exit(f"The losses differ by {difference:.1e} of the first.")
    print(f"The same losses, within {difference:.1e} of the first, on {device}.")


if __name__ == "__main__":
    main()
