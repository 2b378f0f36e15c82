"""Fp8Einsum."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read, scales, written
from cuops._ops import checks
from cuops._ops.fp8 import formats
from cuops._ops.fp8.block_quant import plan_quant
from cuops._ops.fp8.einsum_plan import Operands, plan_einsum, plan_every_tiling
from cuops._ops.fp8.einsum_reference import fp8_einsum
from cuops._ops.fp8.quant_reference import BLOCK
from cuops._runtime.plan import Gpu, Plan, ceil_div

_FLOAT_RESULTS = ("bfloat16", "float16", "float32")
_SUMS_BYTES = 64 * 2**20
"""The size limit of the float32 buffer from which an FP8 result is quantised."""


@dataclass(frozen=True, kw_only=True)
class Fp8Einsum(Op):
    """`"bhr,hdr->bhd"` on block-scaled FP8: each group of activations times that group's weight.

    Without the group axis, it is a plain linear layer.

    Args:
        out_dtype: "bfloat16", "float16", "float32", or "float8_e4m3fn", which quantises the float32 sums in
            (1, 128) blocks with power-of-two scales.
        portable: Makes Hopper run the kernel that all other GPUs run.

    Example:
        >>> import numpy as np
        >>> from cuops import BlockQuant
        >>> a = BlockQuant()(np.full((1, 1, 128), 3, np.float32))
        >>> w = BlockQuant((128, 128))(np.ones((1, 8, 128), np.float32))
        >>> Fp8Einsum(out_dtype="float32")(a, w)[0, 0, :2].tolist()
        [384.0, 384.0]
    """

    out_dtype: Literal["bfloat16", "float16", "float32", "float8_e4m3fn"] = "bfloat16"
    portable: bool = False
    _like_deep_gemm: bool = field(default=False, init=False, repr=False)
    """As in DeepGEMM, the operands need a group axis, and the dtype of `out` is that of the result."""
    _w_block_rows: int = field(default=BLOCK, init=False, repr=False)
    """The rows of `w` that share their scales: 1 in DeepGEMM's recipe (1, 1, 128)."""

    _ARGUMENTS = (
        read("a"),
        scales("a_scales"),
        read("w"),
        scales("w_scales"),
        written("out", optional=True),
        written("out[1]", optional=True),
    )

    def __post_init__(self) -> None:
        self._set(
            out_dtype=checks.dtype_name("out_dtype", self.out_dtype, (*_FLOAT_RESULTS, formats.FP8)),
            portable=checks.flag("portable", self.portable),
        )

    def __call__(self, a: tuple[Array, Array], w: tuple[Array, Array], *, out: Any = None) -> Any:
        """Returns `[T, G, N]`, or `(values, scales)` for an FP8 result.

        Args:
            a: Values `[T, G, R]` and scales `[T, G, R/128]`. R is a multiple of 128.
            w: Values `[G, N, R]` and scales `[G, ceil(N/128), R/128]`. N is a multiple of 8.
            out: The array to fill and return, or the pair for an FP8 result.

        With `a` `[T, R]` and `w` `[N, R]`, the scales and the result have no G either.

        Rows of values have to be aligned to 16 bytes. Scales may have any strides, and be float32, exponent bytes
        (UE8M0), or int32 with four such bytes each.
        """
        quantized = self.out_dtype == formats.FP8
        outs = checks.array_pair("out", out, "values, scales") if quantized and out is not None else (out, None)
        new = self._run((*checks.pair("a", a, "values, scales"), *checks.pair("w", w, "values, scales"), *outs))
        if out is not None:
            return out
        return (new[0], new[1]) if quantized else new[0]

    def _out_dtypes(self) -> tuple[str, ...]:
        if self._like_deep_gemm:
            return _FLOAT_RESULTS
        return formats.FP8_DTYPES if self.out_dtype == formats.FP8 else (self.out_dtype,)

    def _prepare(
        self, a: Layout, a_scales: Layout, w: Layout, w_scales: Layout, out: Layout | None, out_scales: Layout | None
    ) -> Job:
        if self._like_deep_gemm:
            _check_deep_gemm(a, w)
        for values in (a, w):
            checks.dtype(values, formats.FP8_DTYPES)
        if a.ndim not in (2, 3) or a.shape[-1] == 0 or a.shape[-1] % BLOCK:
            raise checks.wrong_shape(a, f"[T, G, R] or [T, R] with R a multiple of {BLOCK}")
        tokens, *groups, width = a.shape
        checks.token_count(a, tokens)
        if w.ndim != a.ndim:
            raise checks.wrong_shape(w, f"as many axes as a, which has shape {list(a.shape)}")
        checks.shape(w, *groups, "N", width)
        columns = w.shape[-2]
        if columns % 8:
            raise checks.wrong_shape(w, f"[{'G, ' * len(groups)}N, R] with N a multiple of 8")
        formats.check_scales(a_scales, tokens, *groups, width // BLOCK)
        formats.check_scales(w_scales, *groups, ceil_div(columns, self._w_block_rows), width // BLOCK)

        def grouped(array: Layout, axis: int = 1) -> Layout:
            return array if groups else array.broadcast(axis)

        operands = Operands(
            aligned_rows(grouped(a)),
            grouped(a_scales),
            aligned_rows(grouped(w, 0)),
            grouped(w_scales, 0),
            self._w_block_rows,
        )
        shape = (tokens, *groups, columns)
        new: tuple[Layout, ...] = ()
        if out is None and self.out_dtype == formats.FP8:
            out, out_scales = new = formats.new_quantized(shape, "pow2")
        elif out is None:
            (out,) = new = (Layout.new("result", self.out_dtype, shape),)
        checks.dtype(out, self._out_dtypes())
        checks.shape(out, *shape)
        result = grouped(checks.contiguous_rows(out))
        if out_scales:
            checks.dtype(out_scales, ("float32",))
            checks.shape(out_scales, tokens, *groups, ceil_div(columns, BLOCK))
            out_scales = grouped(out_scales)
        reference = on_host(fp8_einsum, result, out_scales, *operands)
        portable = self.portable
        if out_scales is None:
            return Job(
                reference,
                lambda gpu: [plan_einsum(gpu, operands, result, portable)],
                new,
                alternatives=lambda gpu: plan_every_tiling(gpu, operands, result, portable),
            )
        sums = Layout.new("sums", "float32", result.shape)
        return Job(
            reference,
            lambda gpu: _plan_quantized(gpu, operands, result, out_scales, portable),
            new,
            main=0,
            alternatives=lambda gpu: plan_every_tiling(gpu, operands, sums, portable),
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        def example(name: str, op: Fp8Einsum, groups: int, columns: int, width: int, **out: Array) -> Example:
            a, a_scales = inputs.quantised(inputs.tokens, groups, width)
            w, w_scales = inputs.quantised(groups, columns, width, block_rows=BLOCK)
            return Example(
                name,
                op,
                {"a": a, "a_scales": a_scales, "w": w, "w_scales": w_scales, **out},
                call=lambda op, a, a_scales, w, w_scales, out=None: op((a, a_scales), (w, w_scales), out=out),
                written=tuple(out),
                aligned=("a", "w"),
            )

        yield example("fp8_einsum", Fp8Einsum(), 2, 128, 256)
        yield example("fp8_einsum_long", Fp8Einsum(), 2, 16, 4224)  # long enough for every loop of Hopper's kernel
        yield example("fp8_einsum_fp8", Fp8Einsum(out_dtype="float8_e4m3fn"), 2, 128, 256)
        out = np.ones((inputs.tokens, 2, 128), np.float32)
        yield example("fp8_einsum_portable_out", Fp8Einsum(out_dtype="float32", portable=True), 2, 128, 256, out=out)


def _check_deep_gemm(a: Layout, w: Layout) -> None:
    checks.shape(a, "T", "G", "R")
    checks.shape(w, a.shape[1], "N", a.shape[2])
    if a.shape[2] % BLOCK or w.shape[1] % 8:
        raise NotImplementedError(
            f"b has shape {list(w.shape)}, but cuops has only multiples of 8 rows and of {BLOCK} columns"
        )
    with checks.as_not_implemented():
        aligned_rows(a)
        aligned_rows(w)


def aligned_rows(values: Layout) -> Layout:
    """Checks that each row is aligned to 16 bytes. An axis of one element gets a stride that the TMA accepts."""
    values = checks.contiguous_rows(values)
    strides = [16 if length == 1 else stride for length, stride in zip(values.shape, values.strides, strict=True)]
    if values.size and (values.address % 16 or any(stride % 16 for stride in strides[:-1])):
        start = f"starts {values.address % 16} bytes past a multiple of 16"
        problem = start if values.address % 16 else f"has strides {values.strides}"
        raise ValueError(f"{values.name} {problem}, but needs each row aligned to 16 bytes, as a contiguous copy has")
    return values.view(values.shape, tuple(strides))


def _plan_quantized(gpu: Gpu, operands: Operands, values: Layout, scales: Layout, portable: bool) -> list[Plan]:
    """Runs the einsum into a float32 buffer and quantises that, for one run of tokens at a time to limit its size."""
    tokens, groups, columns = values.shape
    # The runs have equal lengths and their number is a power of two, so that few launchers serve all token counts.
    runs, most = 1, max(_SUMS_BYTES // max(4 * groups * columns, 1), 1)
    while tokens > runs * most:
        runs *= 2
    run = ceil_div(tokens, runs)
    buffer = Layout.new("float32 sums", "float32", (run, groups, columns))
    plans = []
    for start in [number * run for number in range(runs) if number == 0 or number * run < tokens]:
        count = min(run, tokens - start)
        a, a_scales, *results = (array.narrow(0, start, count) for array in (*operands[:2], values, scales))
        sums = buffer.narrow(0, 0, count)
        plans.append(plan_einsum(gpu, operands._replace(a=a, a_scales=a_scales), sums, portable, (buffer,)))
        plans.append(plan_quant(gpu, results[0], results[1], sums, block_rows=1, exact=False))
    return plans
