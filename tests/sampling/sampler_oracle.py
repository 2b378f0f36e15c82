"""The sampler's definition in plain Python, a token at a time."""

import collections
import math


def philox(counter):
    """Philox4x32-10, with a key of 0."""
    key = [0, 0]
    for _ in range(10):
        (high_0, low_0), (high_1, low_1) = (
            divmod(counter[0] * 0xD2511F53, 2**32),
            divmod(counter[2] * 0xCD9E8D57, 2**32),
        )
        counter = [high_1 ^ counter[1] ^ key[0], low_1, high_0 ^ counter[3] ^ key[1], low_0]
        key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
    return counter


def probabilities(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """Of the tokens that can be drawn."""
    logits = [float(logit) for logit in logits]
    largest = max(logits)
    if temperature == 0:
        return {logits.index(largest): 1.0}

    # A level is a logit with all the tokens that have it, and so the filters keep or drop ties together.
    counts = collections.Counter(logit for logit in logits if logit > -math.inf)
    weights, tokens = {}, 0
    for level in sorted(counts, reverse=True):
        if not top_k or tokens < top_k:
            weights[level], tokens = math.exp((level - largest) / temperature), tokens + counts[level]
    total, reached, kept = math.fsum(weights[level] * counts[level] for level in weights), 0, {}
    for level, weight in weights.items():
        if weight and weight >= min_p and (not kept or top_p == 1 or reached < top_p * total):
            kept[level], reached = weight, reached + weight * counts[level]
    return {token: kept[logit] / reached for token, logit in enumerate(logits) if logit in kept}


def draw(logits, seed, position, **options):
    """Each token waits an exponential time at the rate of its probability, and the first to arrive is drawn."""
    stream = philox([number >> shift & 2**32 - 1 for number in (seed, position) for shift in (0, 32)])[1:]
    times = {
        token: -math.log1p(-(philox([token // 4, *stream])[token % 4] + 0.5) / 2**32) / probability
        for token, probability in probabilities(logits, **options).items()
    }
    return min(times, key=times.get)
