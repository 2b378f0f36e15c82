"""OutputProjection."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, Plannable, is_traced, on_host, read, scales, written
from cuops._core.intake import layout_of
from cuops._core.torch_gate import concerns_pytorch
from cuops._ops import checks
from cuops._ops.fp8 import formats
from cuops._ops.fp8.einsum import aligned_rows
from cuops._ops.fp8.einsum_plan import Operands, plan_einsum, plan_every_tiling
from cuops._ops.fp8.einsum_reference import output_projection
from cuops._ops.fp8.inverse_rope_quant import Unrotation
from cuops._ops.fp8.quant_reference import BLOCK
from cuops._ops.rotary.rope import BAD_EXAMPLE, ROPE_ARGUMENTS, table_arrays

_WEIGHT, _WEIGHT_SCALES = read("weight"), scales("weight_scales")


class OutputProjection(Plannable):
    """DeepSeek-V4's first output projection: `InverseRopeQuant`, then `Fp8Einsum` with `wo_a`.

    Args:
        weight: FP8 `[G*N, R]`, as a checkpoint stores it, with N and R multiples of 128. Held by reference.
        weight_scales: `[G*N/128, R/128]`, in any scale format. Held by reference.
        groups: G.
        portable: As for `Fp8Einsum`.

    Example:
        >>> import numpy as np
        >>> from cuops import BlockQuant
        >>> project = OutputProjection(*BlockQuant((128, 128))(np.ones((256, 512), np.float32)), groups=2)
        >>> result = project(np.ones((3, 2, 512), np.float32), [0, 0, 0], np.array([[1.0, 0.0]]))
        >>> result.shape, float(result[0, 0, 0])
        ((3, 2, 128), 512.0)
    """

    _op: Project

    def __init__(self, weight: Array, weight_scales: Array, groups: int, *, portable: bool = False) -> None:
        self._op = Project(checks.integer("groups", groups, 1), checks.flag("portable", portable))
        # A graph has no addresses to check yet, and each call checks the weight again.
        if not (is_traced() or concerns_pytorch([weight, weight_scales])):
            self._op.check_weight(layout_of(_WEIGHT, weight), layout_of(_WEIGHT_SCALES, weight_scales))
        self._weights = weight, weight_scales

    def __call__(self, o: Array, position_ids: Array, cos_sin_cache: Array, *, out: Array | None = None) -> Array:
        """Returns bfloat16 `[T, G, N]`. The arguments are those of `InverseRopeQuant`, with H*D = G*R."""
        new = self._run((o, position_ids, *table_arrays(cos_sin_cache), *self._weights, out))
        return new[0] if out is None else out

    def _run(self, values: tuple[Any, ...]) -> Sequence[Array]:
        return self._op._run(values)

    def __getstate__(self) -> dict[str, Any]:
        return {"settings": (self._op.groups, self._op.portable), "_weights": self._weights}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._op, self._weights = state.get("_op") or Project(*state["settings"]), state["_weights"]  # 0.1.0 has "_op"

    def __repr__(self) -> str:
        shape = list(layout_of(_WEIGHT, self._weights[0]).shape)
        return f"OutputProjection(weight={shape}, groups={self._op.groups}, portable={self._op.portable})"


@dataclass(frozen=True)
class Project(Op):
    """The projection with its weights as arguments."""

    groups: int
    portable: bool

    _ARGUMENTS = (read("o"), *ROPE_ARGUMENTS, _WEIGHT, _WEIGHT_SCALES, written("out", optional=True))

    def check_weight(self, weight: Layout, scales: Layout) -> tuple[Layout, Layout]:
        """Returns the weight and its scales, each with a leading axis for the groups."""
        checks.dtype(weight, formats.FP8_DTYPES)
        if weight.ndim != 2 or weight.size == 0 or weight.shape[0] % (self.groups * BLOCK) or weight.shape[1] % BLOCK:
            raise checks.wrong_shape(weight, f"[G*N, R] with G = groups = {self.groups}, and N and R multiples of 128")
        rows, width = weight.shape
        formats.check_scales(scales, rows // BLOCK, width // BLOCK)
        columns = rows // self.groups
        return aligned_rows(weight).split(0, self.groups, columns), scales.split(0, self.groups, columns // BLOCK)

    def _prepare(
        self,
        o: Layout,
        positions: Layout,
        table: Layout,
        sines: Layout | None,
        weight: Layout,
        weight_scales: Layout,
        out: Layout | None,
    ) -> Job:
        w, w_scales = self.check_weight(weight, weight_scales)
        step = Unrotation.checked(o, positions, table, sines, self.groups, "pow2")
        a, a_scales = step.results
        if a.shape[2] != w.shape[2]:
            raise checks.wrong_shape(
                o, f"H*D = {self.groups * w.shape[2]}: groups times the weight's {w.shape[2]} columns"
            )
        shape = (o.shape[0], self.groups, w.shape[1])
        new: tuple[Layout, ...] = () if out else (Layout.new("result", "bfloat16", shape),)
        result = out or new[0]
        checks.dtype(result, ("bfloat16",))
        checks.shape(result, *shape)
        result = checks.contiguous_rows(result)

        einsum = Operands(a, a_scales, w, w_scales), result, self.portable
        return Job(
            on_host(output_projection, result, w, w_scales, step.o, *step.rope),
            lambda gpu: [step.plan(gpu, scratch=step.results), plan_einsum(gpu, *einsum, overlapped=True)],
            new,
            alternatives=lambda gpu: plan_every_tiling(gpu, *einsum, overlapped=True),
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        held = dict(zip(("weight", "weight_scales"), inputs.quantised(256, 256, block_rows=BLOCK), strict=True))
        for name, out in (("", {}), ("_out", {"out": np.ones((inputs.tokens, 2, 128), "bfloat16")})):
            yield Example(
                f"output_projection{name}",
                lambda weight, weight_scales: OutputProjection(weight, weight_scales, 2),
                {**inputs.heads(o=4), **inputs.rope(64), **out, **held},
                held=tuple(held),
                written=tuple(out),
                aligned=("weight",),
                bad=BAD_EXAMPLE,
                tolerance=5e-3,
            )
