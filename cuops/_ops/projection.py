"""OutputProjection."""

from __future__ import annotations

from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Job, Op, describe_one, is_traced, on_host
from cuops._ops import checks, fp8
from cuops._ops.einsum import aligned_rows
from cuops._ops.einsum_plan import Operands, plan_einsum
from cuops._ops.inverse_rope_quant import Unrotation
from cuops._ops.rope import ROPE_INPUTS, table_arrays
from cuops._reference.einsum import output_projection
from cuops._reference.quant import BLOCK
from cuops._runtime.plan import Gpu, Plan

_WEIGHT, _WEIGHT_SCALES = Input("weight"), Input("weight_scales")


class OutputProjection:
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

    def __init__(self, weight: Array, weight_scales: Array, groups: int, *, portable: bool = False) -> None:
        self._op = Project(checks.integer("groups", groups, 1), checks.flag("portable", portable))
        if not is_traced():  # a graph has no addresses to check yet, and each call checks the weight again
            self._op.check_weight(describe_one(_WEIGHT, weight), describe_one(_WEIGHT_SCALES, weight_scales))
        self._weights = weight, weight_scales

    def __call__(self, o: Array, position_ids: Array, cos_sin_cache: Array, *, out: Array | None = None) -> Array:
        """Returns bfloat16 `[T, G, N]`. The arguments are those of `InverseRopeQuant`, with H*D = G*R."""
        new = self._op._run((o, position_ids, *table_arrays(cos_sin_cache), *self._weights, out))
        return new[0] if out is None else out

    def plan(self, o: Array, position_ids: Array, cos_sin_cache: Array, *, out: Array | None = None) -> Plan:
        """The launch of the matrix kernel that this call would make."""
        return self._op._plan((o, position_ids, *table_arrays(cos_sin_cache), *self._weights, out))

    def __repr__(self) -> str:
        shape = list(describe_one(_WEIGHT, self._weights[0]).shape)
        return f"OutputProjection(weight={shape}, groups={self._op.groups}, portable={self._op.portable})"


@dataclass(frozen=True)
class Project(Op):
    """The projection with its weights as arguments."""

    groups: int
    portable: bool

    _INPUTS = (Input("o"), *ROPE_INPUTS, _WEIGHT, _WEIGHT_SCALES, Input("out", optional=True))

    def check_weight(self, weight: Layout, scales: Layout) -> tuple[Layout, Layout]:
        """Both with a leading axis for the groups."""
        checks.dtype(weight, fp8.FP8_DTYPES)
        if weight.ndim != 2 or weight.size == 0 or weight.shape[0] % (self.groups * BLOCK) or weight.shape[1] % BLOCK:
            raise checks.wrong_shape(weight, f"[G*N, R] with G = groups = {self.groups}, and N and R multiples of 128")
        rows, width = weight.shape
        fp8.check_scales(scales, rows // BLOCK, width // BLOCK)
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

        def plans(gpu: Gpu) -> list[Plan]:
            einsum = plan_einsum(gpu, Operands(a, a_scales, w, w_scales), result, self.portable)
            return [step.plan(gpu, scratch=step.results), einsum]

        return Job(on_host(output_projection, result, w, w_scales, step.o, *step.rope), plans, new)
