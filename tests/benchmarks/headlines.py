"""The figures of the README and the notebook, each for the place between `<!-- its name -->` and `<!-- end -->`."""

import re
import statistics

from results import NEW, best_peer, limit, speeds

ROWS = {
    "A patched model's `generate`, against the compiled loop": ("generate, a token", best_peer),
    "Paged decode": ("PagedAttention, decode", best_peer),
    "Prefill": ("Attention, prefill", best_peer),
    "Attention on random batches": ("Attention, random batches", best_peer),
    "Backward pass, deterministic on both sides": ("Attention.backward", best_peer),
    "Backward pass, in any order": ("Attention.backward, in any order", best_peer),
    "`flash_attn`'s functions, forward and backward": ("flash_attn, forward and backward", best_peer),
    "Latent and sparse attention": ("DeepSeek attention", best_peer),
    "`Indexer`": ("Indexer", best_peer),
    "`MaskedAttention`": ("MaskedAttention", lambda times: "FlexAttention" if "FlexAttention" in times else None),
    "A patched Llama's prefill": ("A patched model, prefill", best_peer),
    "Its LoRA step, against Liger with its fused loss": ("A patched model, LoRA step", best_peer),
    "`Sampler`": ("Sampler", best_peer),
    "`FusedRotary`": ("FusedRotary", best_peer),
    "`MergePrefillDecode`": ("MergePrefillDecode", limit),
    "`RmsNorm` with a residual": ("RmsNorm, with residual", limit),
    "`Fp8Einsum`": ("Fp8Einsum", best_peer),
    "`OutputProjection`": ("OutputProjection", best_peer),
}
"""Each row's op, and what picks the contender that it is compared with."""


def speed_table(results):
    lines = ["| | Against the best of | Shapes | Mean | Range |", "|---|---|--:|--:|--:|"]
    for label, (op, choose) in ROWS.items():
        names, ratios = speeds(results, op, choose)
        if ratios:
            mean, span = statistics.geometric_mean(ratios), f"{min(ratios):.2f}x to {max(ratios):.2f}x"
            lines.append(f"| {label} | {', '.join(names)} | {len(ratios)} | {mean:.2f}x | {span} |")
    return "\n".join(["", *lines, ""])


def model_sentence(results):
    times = dict(results.times.get("generate, a token", {}))["Llama-3.2-1B, 1 x 1024"]
    ours, compiled, stock = times["cuops"], times["transformers, compiled"], times["transformers"]
    return (
        f"{1e6 / ours:.0f} tokens per second: {compiled / ours:.1f}x transformers' compiled loop, and "
        f"{stock / ours:.0f}x its default one"
    )


def training_sentence(results):
    ratios = [times["FA2"] / times["cuops"] for times in results.times.get("A patched model, LoRA step", {}).values()]
    return f"{min(ratios):.2f}x to {max(ratios):.2f}x as fast as with FlashAttention-2"


def host_sentence(results):
    shapes = dict(results.times.get("Host time, beside a peer", {}))
    rotary, decode = shapes["rotary call"], shapes["paged attention, decode"]
    return (
        f"{rotary['cuops']:.0f} µs for a repeated token count and {rotary[NEW]:.0f} for a new one (FlashInfer: "
        f"{rotary['FlashInfer']:.0f}), and a decode call {decode['cuops']:.0f} µs (FA3: {decode['FA3']:.0f})"
    )


FIGURES = {"speeds": speed_table, "model": model_sentence, "training": training_sentence, "host": host_sentence}


def filled_in(text, results):
    """A figure whose benchmarks have not run says so, and keeps no older number."""

    def fill(match):
        try:
            figure = FIGURES[match[1]](results)
        except (KeyError, ValueError):
            figure = "(not measured)"
        return f"<!-- {match[1]} -->{figure}<!-- end -->"

    return re.sub(rf"<!-- ({'|'.join(FIGURES)}) -->.*?<!-- end -->", fill, text, flags=re.DOTALL)
