"""The FP8 einsum, and the output projection around it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._reference.quant import BLOCK, block_quant, decode_fp8, decode_scales, inverse_rope_quant
from cuops._reference.rotary import Rotation


def fp8_einsum(
    out: NDArray[Any],
    out_scales: NDArray[Any] | None,
    a: NDArray[Any],
    a_scales: NDArray[Any],
    w: NDArray[Any],
    w_scales: NDArray[Any],
) -> None:
    """`out[t, g, n]` is the sum over r of `a[t, g, r] * w[g, n, r]`. With `out_scales`, it is quantised."""
    tokens, groups, columns = out.shape
    blocks = a.shape[2] // BLOCK
    a_scales, w_scales = decode_scales(a_scales, blocks), decode_scales(w_scales, blocks)
    total = np.zeros((groups, tokens, columns), np.float32)
    for block in range(blocks if total.size else 0):
        terms = slice(block * BLOCK, (block + 1) * BLOCK)
        sums = decode_fp8(a[..., terms]).swapaxes(0, 1) @ decode_fp8(w[..., terms]).swapaxes(1, 2)
        sums *= a_scales[..., block].T[:, :, None] * w_scales[..., block].repeat(BLOCK, 1)[:, None, :columns]
        total += sums
    if out_scales is None:
        out[...] = total.swapaxes(0, 1)
    else:
        block_quant(out, out_scales, total.swapaxes(0, 1), block_rows=1, exact=False)


def output_projection(
    out: NDArray[Any],
    w: NDArray[Any],
    w_scales: NDArray[Any],
    o: NDArray[Any],
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    rotation: Rotation,
) -> None:
    tokens, heads, head_size = o.shape
    groups, _, width = w.shape
    a, a_scales = np.empty(o.shape, np.uint8), np.empty((tokens, heads, head_size // BLOCK), np.float32)
    inverse_rope_quant(a, a_scales, o, positions, cos, sin, rotation, exact=False)
    fp8_einsum(
        out, None, a.reshape(tokens, groups, width), a_scales.reshape(tokens, groups, width // BLOCK), w, w_scales
    )
