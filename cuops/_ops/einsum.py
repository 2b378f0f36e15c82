"""Fp8Einsum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Job, Op, Options, on_host
from cuops._ops import checks, fp8
from cuops._ops.block_quant import plan_quant
from cuops._ops.einsum_plan import Operands, plan_einsum
from cuops._reference.einsum import fp8_einsum
from cuops._reference.quant import BLOCK
from cuops._runtime.plan import Gpu, Plan, ceil_div

_FLOAT_RESULTS = ("bfloat16", "float16", "float32")
_SUMS_BYTES = 64 * 2**20
"""The most float32 sums that wait to be quantised."""


@dataclass(frozen=True, kw_only=True)
class Fp8Einsum(Op):
    """`"bhr,hdr->bhd"` on block-scaled FP8: each group of activations times that group's weight.

    Args:
        out_dtype: "bfloat16", "float16", "float32", or "float8_e4m3fn", which quantises the float32 sums in
            (1, 128) blocks with power-of-two scales.
        portable: Runs the kernel that every other GPU gets on Hopper too.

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

    _INPUTS = (
        Input("a"),
        Input("a_scales"),
        Input("w"),
        Input("w_scales"),
        Input("out", optional=True),
        Input("out[1]", optional=True),
    )

    def __post_init__(self) -> None:
        given: Any = self.out_dtype  # a dtype object of NumPy or PyTorch will do for its name
        name = given.__name__ if isinstance(given, type) else str(given).removeprefix("torch.")
        self._set(
            out_dtype=checks.one_of("out_dtype", name, (*_FLOAT_RESULTS, fp8.FP8)),
            portable=checks.flag("portable", self.portable),
        )

    def __call__(self, a: tuple[Array, Array], w: tuple[Array, Array], *, out: Any = None) -> Any:
        """Returns `[T, G, N]`, or `(values, scales)` for an FP8 result.

        Args:
            a: Values `[T, G, R]` and scales `[T, G, R/128]`. R is a multiple of 128.
            w: Values `[G, N, R]` and scales `[G, ceil(N/128), R/128]`. N is a multiple of 8.
            out: The array to fill and return, or the pair for an FP8 result.

        Rows of values have to be aligned to 16 bytes. Scales may have any strides, and be float32, exponent bytes
        (UE8M0), or int32 with four such bytes each.
        """
        new = self._run(self._arrays(a, w, out))
        if out is not None:
            return out
        return (new[0], new[1]) if self.out_dtype == fp8.FP8 else new[0]

    def plan(self, a: tuple[Array, Array], w: tuple[Array, Array], *, out: Any = None) -> Plan:
        """The launch of the matrix kernel that this call would make."""
        return self._plan(self._arrays(a, w, out))

    def _arrays(self, a: object, w: object, out: object) -> tuple[Array, ...]:
        quantized = out is not None and self.out_dtype == fp8.FP8
        outs = checks.array_pair("out", out, "values, scales") if quantized else (out, None)
        return *checks.pair("a", a, "values, scales"), *checks.pair("w", w, "values, scales"), *outs

    def _written(self, options: Options) -> tuple[str, ...]:
        return ("out", "out[1]")

    def _out_dtypes(self) -> tuple[str, ...]:
        return fp8.FP8_DTYPES if self.out_dtype == fp8.FP8 else (self.out_dtype,)

    def _prepare(
        self, a: Layout, a_scales: Layout, w: Layout, w_scales: Layout, out: Layout | None, out_scales: Layout | None
    ) -> Job:
        for values in (a, w):
            checks.dtype(values, fp8.FP8_DTYPES)
        if a.ndim != 3 or a.shape[2] == 0 or a.shape[2] % BLOCK:
            raise checks.wrong_shape(a, f"[T, G, R] with R a multiple of {BLOCK}")
        tokens, groups, width = a.shape
        checks.token_count(a, tokens)
        checks.shape(w, groups, "N", width)
        columns = w.shape[1]
        if columns % 8:
            raise checks.wrong_shape(w, "[G, N, R] with N a multiple of 8")
        fp8.check_scales(a_scales, tokens, groups, width // BLOCK)
        fp8.check_scales(w_scales, groups, ceil_div(columns, BLOCK), width // BLOCK)
        operands = Operands(aligned_rows(a), a_scales, aligned_rows(w), w_scales)

        shape = (tokens, groups, columns)
        new: tuple[Layout, ...] = ()
        if out is None and self.out_dtype == fp8.FP8:
            out, out_scales = new = fp8.new_quantized(shape, "pow2")
        elif out is None:
            (out,) = new = (Layout.new("result", self.out_dtype, shape),)
        checks.dtype(out, self._out_dtypes())
        checks.shape(out, *shape)
        result = checks.contiguous_rows(out)
        reference = on_host(fp8_einsum, result, out_scales, *operands)
        if out_scales is None:
            return Job(reference, lambda gpu: [plan_einsum(gpu, operands, result, self.portable)], new)
        checks.dtype(out_scales, ("float32",))
        checks.shape(out_scales, tokens, groups, ceil_div(columns, BLOCK))
        return Job(
            reference, lambda gpu: _plan_quantized(gpu, operands, result, out_scales, self.portable), new, main=0
        )


@dataclass(frozen=True, kw_only=True)
class Fp8EinsumInto(Fp8Einsum):
    """The einsum whose `out` decides the dtype."""

    def _out_dtypes(self) -> tuple[str, ...]:
        return _FLOAT_RESULTS


def aligned_rows(values: Layout) -> Layout:
    """An operand whose rows all start on 16 bytes. An axis of one element gets a stride that the copy engine takes."""
    values = checks.contiguous_rows(values)
    strides = [16 if length == 1 else stride for length, stride in zip(values.shape, values.strides, strict=True)]
    if values.size and (values.misalignment or any(stride % 16 for stride in strides[:-1])):
        start = f"starts {values.misalignment} bytes past a multiple of 16"
        problem = start if values.misalignment else f"has strides {values.strides}"
        raise ValueError(f"{values.name} {problem}, but needs each row aligned to 16 bytes, as a contiguous copy has")
    return values.view(values.shape, tuple(strides))


def _plan_quantized(gpu: Gpu, operands: Operands, values: Layout, scales: Layout, portable: bool) -> list[Plan]:
    """The einsum into float32 and BlockQuant from there, a run of tokens at a time to bound the memory between them."""
    tokens, groups, columns = values.shape
    run = max(min(tokens, _SUMS_BYTES // max(4 * groups * columns, 1)), 1)
    buffer = Layout.new("float32 sums", "float32", (run, groups, columns))
    plans = []
    for start in range(0, max(tokens, 1), run):
        count = min(run, tokens - start)
        a, a_scales, *results = (array.narrow(0, start, count) for array in (*operands[:2], values, scales))
        sums = buffer.narrow(0, 0, count)
        plans.append(plan_einsum(gpu, operands._replace(a=a, a_scales=a_scales), sums, portable, (buffer,)))
        plans.append(plan_quant(gpu, results[0], results[1], sums, block_rows=1, exact=False))
    return plans
