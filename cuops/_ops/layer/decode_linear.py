"""A linear layer with the steps around it, for the decode steps of `cuops.patch`."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, on_host, read, written
from cuops._ops import checks
from cuops._ops.attention.arguments import check_gpu_dtype
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.reference import gated_activation, rms_norm
from cuops._ops.layer.rms_norm import RmsNorm
from cuops._ops.layer.rows import as_rows, row_fields, rows_like
from cuops._ops.pieces import pieces
from cuops._runtime.fields import Fields, Int
from cuops._runtime.plan import MAX_INT, Constants, Gpu, Plan, ceil_div, plan_launch

_PARTS = ("first", "second", "third")
_THREADS, _STEP, _MOST_STAGES = 256, 64, 6
_SHARED_GRANULE = 128
"""Shared memory is allocated in multiples of so many bytes."""


class Weights(NamedTuple):
    """The weight and the bias of one linear layer, as layouts or as arrays of any library."""

    weight: Any
    bias: Any

    def rows(self, start: int, count: int) -> Weights:
        if count == self.weight.shape[0]:
            return self
        return Weights(*[None if each is None else each[start : start + count] for each in self])


@dataclass(frozen=True)
class DecodeLinear(Op):
    """`norm(x) @ weights.T + biases`, for `x` `[..., N]`. Sums are in float32.

    The results of up to three weights lie side by side, and a residual is added to them. With an activation, two
    weights give its gate and up instead.

    Args:
        eps, weight_offset: The settings of the `RmsNorm`, which runs if a call has a `norm_weight`.
        tokens: 8 or 16. The weights are read once for each group of that many tokens.
        weights_are_settled: No kernel that may still be running writes the weights, so they are read before the wait.
    """

    activation: GatedActivation | None = None
    eps: float = 1e-6
    weight_offset: float = 0.0
    tokens: int = 8
    weights_are_settled: bool = False

    _ARGUMENTS = (
        read("x"),
        read("norm_weight", optional=True),
        read("residual", optional=True),
        written("out", optional=True),
        *[
            read(f"{part}_{kind}", optional=(part, kind) != ("first", "weight"))
            for part in _PARTS
            for kind in Weights._fields
        ],
    )

    @property
    def widest_norm(self) -> int:
        """The longest row that the norm takes, since a block holds all of x in registers."""
        return 2**15 // self.tokens

    @staticmethod
    def values(x: Array, parts: Sequence[Any], norm_weight: Any = None, residual: Any = None, out: Any = None) -> Any:
        """The arguments of a call. A part is a weight, and its bias or None."""
        return x, norm_weight, residual, out, *itertools.chain(*parts), *[None] * 2 * (len(_PARTS) - len(parts))

    def _prepare(
        self, x: Layout, norm_weight: Layout | None, residual: Layout | None, out: Layout | None, *arrays: Any
    ) -> Job:
        rows, width = as_rows(x), x.shape[-1]
        if width % 8 or not width:
            raise checks.wrong_shape(x, "a last axis that is a positive multiple of 8")
        parts = [_checked_part(x, *pair) for pair in zip(arrays[::2], arrays[1::2], strict=True) if pair[0]]
        if self.activation and (len(parts) != 2 or residual):
            raise ValueError("activation is given, and needs two weights and no residual")
        if self.activation:
            checks.shape(parts[1].weight, *parts[0].weight.shape)
        if norm_weight:
            checks.same_dtype(norm_weight, x)
            checks.shape(norm_weight, checks.within("the length of norm_weight", width, 8, self.widest_norm))
            norm_weight = _aligned(norm_weight)
        outputs = sum(part.weight.shape[0] for part in parts[: 1 if self.activation else None])
        shape = *x.shape[:-1], checks.within("the number of outputs", outputs, 1, MAX_INT // 2)
        result = out or Layout.new("result", x.dtype, shape)
        residual = residual and rows_like(residual, x, shape)
        checked: Any = rows_like(result, x, shape), _aligned(rows), norm_weight, residual, *parts
        return Job(
            on_host(self._reference, *checked), lambda gpu: [self._launch(gpu, *checked)], () if out else (result,)
        )

    def _reference(self, out: NDArray[Any], x: NDArray[Any], norm_weight: Any, residual: Any, *parts: Weights) -> None:
        real = np.float32 if x.itemsize == 4 else np.float64  # so that the order of a sum does not show in 16 bits
        weights = [part.weight.T.astype(real, copy=False) for part in parts]
        biases = [np.float32(0) if part.bias is None else part.bias.astype(np.float32) for part in parts]
        for piece in pieces(x.shape[:-1], max(x.shape[-1], out.shape[-1])):
            rows = x[piece].copy()
            if norm_weight is not None:
                rms_norm(rows, None, rows, norm_weight, None, self.eps, self.weight_offset)
            sums = [rows.astype(real) @ weight + bias for weight, bias in zip(weights, biases, strict=True)]
            if self.activation:
                gated_activation(out[piece], sums[0], sums[1], self.activation.kind, self.activation.limit)
            else:
                out[piece] = np.concatenate(sums, -1) + (0 if residual is None else residual[piece].astype(np.float32))

    def _launch(
        self, gpu: Gpu, out: Layout, x: Layout, norm_weight: Layout | None, residual: Layout | None, *parts: Weights
    ) -> Plan:
        check_gpu_dtype(gpu, x)
        checks.row_size(x, x.shape[-1])
        activation, outputs, warps = self.activation or GatedActivation(), out.shape[-1], _THREADS // 32
        # With PDL, the next kernel's block has to fit beside this one's. Each takes 1 KiB more than it asks for.
        room = (gpu.shared_bytes - 1024) // 2 if gpu.arch >= 90 else gpu.shared_bytes
        stage_bytes, sum_bytes = warps * 16 * _STEP * 2, warps * self.tokens * (2 * 16 + 1) * 4
        stages = min((room - sum_bytes) // stage_bytes, _MOST_STAGES)
        # But the call after attention would then put two blocks on each multiprocessor that attention leaves idle.
        # Later calls would crowd onto the rest, which slows a step by up to 10%. So a call without a norm or a gate
        # asks for just over half of the shared memory. That spreads its blocks, and with them those of the next call.
        is_plain = gpu.arch >= 90 and not (norm_weight or self.activation)
        least_bytes = room + _SHARED_GRANULE if is_plain else 0
        constants: Constants = {
            "Data": x.dtype,
            **activation._constants(),
            "AXES": x.ndim - 1,
            "WIDTH": operator.index(x.shape[-1]),
            "NORM": norm_weight is not None,
            "GATED": self.activation is not None,
            "CONTIGUOUS": all(part.weight.strides[0] == x.shape[-1] for part in parts),
            "TOKENS": self.tokens,
            "STEP": _STEP,
            "STAGES": stages,
        }
        counts = [part.weight.shape[0] for part in parts[: 1 if self.activation else None]]
        blocks = [max(min(gpu.multiprocessors * count // outputs, count // 4), 1) for count in counts]
        fields: Fields = {
            "x": x,
            "residual": residual or Layout.null(x.dtype, x.ndim),
            "out": out,
            "parts": _part_fields(parts, counts, blocks),
            "norm_weight": norm_weight or Layout.null(x.dtype),
            **row_fields(x),
            **{"blocks": Int(sum(blocks)), "weights_are_settled": Int(int(self.weights_are_settled))},
            **{"eps": self.eps, "weight_offset": self.weight_offset, "limit": activation.limit or 0.0},
        }
        return plan_launch(
            gpu,
            "layer/decode_linear.cu",
            "decode_linear",
            constants,
            fields,
            thread_blocks=sum(blocks) * ceil_div(math.prod(x.shape[:-1]), self.tokens),
            threads=_THREADS,
            shared_bytes=max(stages * stage_bytes + sum_bytes, least_bytes),
            read_early=("parts",) if self.weights_are_settled else (),
            least_l1=True,
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        def gated(x: Array, norm_weight: Array, first_weight: Array, second_weight: Array) -> Array:
            op = DecodeLinear(GatedActivation())
            return op._run(op.values(x, [(first_weight, None), (second_weight, None)], norm_weight))[0]

        def added(x: Array, residual: Array, first_weight: Array, first_bias: Array) -> Array:
            op = DecodeLinear(tokens=16)
            return op._run(op.values(x, [(first_weight, first_bias)], residual=residual))[0]

        shapes = {"x": (inputs.tokens, 64), "first_weight": (24, 64)}
        for function, more in (
            (gated, {"norm_weight": (64,), "second_weight": (24, 64)}),
            (added, {"residual": (inputs.tokens, 24), "first_bias": (24,)}),
        ):
            arrays = {name: inputs.normal(*shape, dtype="float16") for name, shape in (shapes | more).items()}
            aligned = tuple([name for name in arrays if name == "x" or name.endswith("weight")])
            yield Example(f"decode_linear_{function.__name__}", function, arrays, aligned=aligned, tolerance=1e-3)


def beats_matrix_library(tokens: int, width: int, outputs: int) -> bool:
    """Whether the op is faster than cuBLAS. With 16 wide rows, a block reads as much of x as of the weights."""
    return tokens <= 8 or (tokens <= 16 and min(width, outputs) <= 2048)


def linear_for(tokens: int, norm: RmsNorm | None, activation: GatedActivation | None) -> DecodeLinear:
    """The op for a decode step, none of whose kernels writes a weight."""
    norm = norm or RmsNorm()
    return DecodeLinear(activation, norm.eps, norm.weight_offset, 8 if tokens <= 8 else 16, True)


def _checked_part(x: Layout, weight: Layout, bias: Layout | None) -> Weights:
    checks.same_dtype(weight, x)
    checks.shape(weight, "outputs", x.shape[-1])
    if bias:
        checks.same_dtype(bias, x)
        checks.shape(bias, weight.shape[0])
    return Weights(_aligned(weight), bias and checks.contiguous_rows(bias))


def _part_fields(parts: Sequence[Weights], counts: Sequence[int], blocks: Sequence[int]) -> Fields:
    """The kernel's `parts`. `counts` and `blocks` are the outputs and the blocks of each part that has its own."""
    fields, dtype = dict[str, Fields](), parts[0].weight.dtype
    for place, name in enumerate(_PARTS):
        weight, bias = parts[place] if place < len(parts) else (Layout.null(dtype, 2), None)
        fields[name] = {
            "weight": weight,
            "bias": bias or Layout.null(dtype),
            **{"first_output": Int(sum(counts[:place])), "outputs": Int(sum(counts[place : place + 1]))},
            **{"first_block": Int(sum(blocks[:place])), "blocks": Int(sum(blocks[place : place + 1]))},
        }
    return fields


def _aligned(array: Layout) -> Layout:
    array = checks.contiguous_rows(array)
    if array.size and array.width * array.itemsize < 16:
        raise ValueError(f"{array.name} needs each row aligned to 16 bytes, as a contiguous copy has")
    return array
