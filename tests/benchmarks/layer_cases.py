"""The shapes of the norm and the gated activation. 4096 and 7168 are the widths of Llama-3-8B and DeepSeek-V3."""

import functools

from cases import Case, copy_of, peer, randn

import cuops
from cuops._ops.layer.gated_activation import GatedActivationBackward
from cuops._ops.layer.rms_norm_backward import RmsNormBackward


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


def rms_norm_backward(rows, width, with_d_weight):
    op, weight, traffic = RmsNormBackward(), functools.cache(lambda: 1 + randn(width) / 8), 6 * rows * width

    def for_liger():
        _, x, scales, size, warps, mode = liger().rms_norm_forward(randn(rows, width), weight(), 1e-6, 0, "llama", None)
        return randn(rows, width), x, weight(), scales, 0.0, mode, size, warps

    def liger():
        return peer("liger_kernel.ops.rms_norm")

    return Case(
        "RmsNorm, backward",
        f"{rows} x {width}, {'trained' if with_d_weight else 'frozen'} weight",
        traffic,
        lambda: (randn(rows, width), randn(rows, width)),
        lambda d_out, x: op(d_out, x, weight(), None, with_d_weight),
        {
            "Liger": (for_liger, lambda *saved: liger().rms_norm_backward(*saved, False, None, with_d_weight)),
            "copy": copy_of(traffic),
        },
    )


def gated_activation_backward(tokens, width):
    def liger(d_out, gate, up):  # which writes over its inputs
        return peer("liger_kernel.ops.swiglu").swiglu_backward(gate, up, d_out)

    traffic = 10 * tokens * width
    return Case(
        "GatedActivation, backward",
        f"{tokens} x {width}",
        traffic,
        lambda: tuple(randn(3, tokens, width)),
        GatedActivationBackward(),
        {"Liger": liger, "copy": copy_of(traffic)},
    )


CASES = [
    *[case(tokens, width) for case in (rms_norm, gated_activation) for width in (4096, 7168) for tokens in (64, 16384)],
    *[
        rms_norm_backward(*shape, with_d_weight)
        for shape in ((16384, 2048), (4096, 4096), (16384, 4096), (16384, 7168), (16384 * 32, 128))
        for with_d_weight in (True, False)
    ],
    *[gated_activation_backward(*shape) for shape in ((16384, 8192), (4096, 14336))],
]
