"""The shapes of the norm and the gated activation. 4096 and 7168 are the widths of Llama-3-8B and DeepSeek-V3."""

import functools

from cases import Case, copy_of, randn

import cuops


def rms_norm(tokens, width):
    op, weight, traffic = cuops.RmsNorm(), functools.cache(lambda: 1 + randn(width) / 8), 8 * tokens * width
    return Case(
        "RmsNorm, with residual",
        f"{tokens} x {width}",
        traffic,
        lambda: (randn(tokens, width), randn(tokens, width)),
        lambda x, residual: op(x, weight(), residual=residual),
        {"copy": copy_of(traffic)},
    )


def gated_activation(tokens, width):
    traffic = 6 * tokens * width
    return Case(
        "GatedActivation",
        f"{tokens} x {width}",
        traffic,
        lambda: (randn(tokens, 2 * width),),
        cuops.GatedActivation(),
        {"copy": copy_of(traffic)},
    )


CASES = [
    case(tokens, width) for case in (rms_norm, gated_activation) for width in (4096, 7168) for tokens in (64, 16384)
]
