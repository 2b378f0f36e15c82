"""FP8 values and their block scales, as arguments and as results."""

from __future__ import annotations

import math
from typing import Literal, TypeAlias

from cuops._arrays import Layout
from cuops._arrays.layout import dense_strides
from cuops._ops import checks
from cuops._ops.fp8.quant_reference import BLOCK
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, ceil_div

FP8 = "float8_e4m3fn"
FP8_DTYPES = (FP8, "uint8")
QUANTIZABLE = ("float16", "bfloat16", "float32")

ScaleKind: TypeAlias = Literal["pow2", "exact", "ue8m0"]
SCALE_KINDS: tuple[ScaleKind, ...] = ("pow2", "exact", "ue8m0")


def check_scales(scales: Layout, *shape: int) -> None:
    """`shape` counts blocks. Packed exponents come four to an element."""
    checks.dtype(scales, ("float32", "uint8", "float8_e8m0fnu", "int32"))
    checks.shape(scales, *shape[:-1], ceil_div(shape[-1], 4) if scales.dtype == "int32" else shape[-1])


def scale_format(scales: Layout) -> str:
    """The `Format` of scales.cuh."""
    return "uint8" if scales.itemsize == 1 else scales.dtype


def scale_fields(scales: Layout) -> Fields:
    """A `Scales` struct."""
    return {"rows": scales, "block_stride": scales.strides[-1]}


def new_quantized(shape: tuple[int, ...], kind: ScaleKind, block_rows: int = 1) -> tuple[Layout, Layout]:
    """The values and scales of an array of this shape."""
    blocks = (*shape[:-2], ceil_div(shape[-2], block_rows), ceil_div(shape[-1], BLOCK))
    # An einsum reads one block's scales for a tile of tokens at a time, so the token axis goes innermost.
    strides = (1, *dense_strides((*blocks[1:], blocks[0]))[:-1]) if block_rows == 1 else None
    scales = Layout.new("new scales", "uint8" if kind == "ue8m0" else "float32", blocks, strides)
    return Layout.new("new values", FP8, shape), scales


def quant_constants(values: Layout, scales: Layout, x: Layout, exact: bool) -> Constants:
    """The input's type, and the parameters of `Quantizer` in quant.cuh."""
    columns = x.shape[-1]
    return {
        "Data": x.dtype,
        "Scale": scales.dtype,
        "EXACT": exact,
        "COLUMNS": columns or 1,
        "VEC": math.gcd(x.width, columns, 8),
        "OUT_VEC": math.gcd(values.width, columns, 8),
    }
