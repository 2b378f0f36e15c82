"""The FP8 einsum, and the output projection around it."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._ops.fp8.quant_reference import BLOCK, block_quant, decode_fp8, decode_scales, inverse_rope_quant
from cuops._ops.rotary.reference import RotarySettings, check_positions

_ROWS, _COLUMNS = 512, 2048
"""A tile of the result: large enough to be worth decoding its operands, and 4 MiB."""
_QUANTIZED_BYTES = 16 * 2**20


def fp8_einsum(
    out: NDArray[Any],
    out_scales: NDArray[Any] | None,
    a: NDArray[Any],
    a_scales: NDArray[Any],
    w: NDArray[Any],
    w_scales: NDArray[Any],
    w_block_rows: int = BLOCK,
) -> None:
    """`out[t, g, n]` is the sum over r of `a[t, g, r] * w[g, n, r]`. With `out_scales`, it is quantised."""
    tokens, groups, columns = out.shape
    blocks = slice(0, a.shape[2] // BLOCK)
    for group, top, left in itertools.product(range(groups), range(0, tokens, _ROWS), range(0, columns, _COLUMNS)):
        g, t, n = slice(group, group + 1), slice(top, top + _ROWS), slice(left, left + _COLUMNS)
        n_blocks = slice(n.start // BLOCK, n.stop // BLOCK)
        of_w = decode_scales(w_scales, (g, n if w_block_rows == 1 else n_blocks, blocks))[0].repeat(
            w_block_rows, axis=0
        )
        total = _product(a[t, group], w[group, n], decode_scales(a_scales, (t, g, blocks))[:, 0], of_w)
        if out_scales is None:
            out[t, group, n] = total
        else:
            block_quant(out[t, group, n], out_scales[t, group, n_blocks], total, block_rows=1, exact=False)


def _product(a: NDArray[Any], w: NDArray[Any], a_scales: NDArray[Any], w_scales: NDArray[Any]) -> NDArray[np.float32]:
    total = np.zeros((len(a), len(w)), np.float32)
    for block in range(a_scales.shape[1]):
        terms = slice(block * BLOCK, (block + 1) * BLOCK)
        sums = decode_fp8(a[:, terms]) @ decode_fp8(w[:, terms]).T
        sums *= a_scales[:, block, None] * w_scales[: len(w), block]
        total += sums
    return total


def output_projection(
    out: NDArray[Any],
    w: NDArray[Any],
    w_scales: NDArray[Any],
    o: NDArray[Any],
    positions: NDArray[Any],
    cos: NDArray[Any],
    sin: NDArray[Any],
    settings: RotarySettings,
) -> None:
    check_positions(positions, cos)
    groups, _, width = w.shape
    run = max(_QUANTIZED_BYTES // (groups * width), 1)
    for top in range(0, len(o), run):
        heads = o[(t := slice(top, top + run))]
        a, a_scales = np.empty(heads.shape, np.uint8), np.empty((*heads.shape[:2], o.shape[2] // BLOCK), np.float32)
        inverse_rope_quant(a, a_scales, heads, positions[..., t], cos, sin, settings, exact=False)
        fp8_einsum(out[t], None, a.reshape(len(a), groups, -1), a_scales.reshape(len(a), groups, -1), w, w_scales)
