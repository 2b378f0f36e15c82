"""mask_to_dense."""

from __future__ import annotations

from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Job, Op, on_host
from cuops._ops import checks
from cuops._reference import mask as reference
from cuops._runtime.plan import Gpu, Plan, ceil_div, indices, plan_launch

_THREADS = 256
_ROWS = 32


def visible_ranges(mask: Layout) -> tuple[Layout, Layout]:
    """The `first` and `end` of each key, from a result of AttnMaskQ."""
    checks.dtype(mask, checks.INTEGERS)
    if mask.ndim != 4 or mask.shape[:2] != (1, 1) or mask.shape[3] not in (2, 4):
        raise checks.wrong_shape(mask, "[1, 1, kv_token_num, 2 or 4]")
    checks.token_count(mask, mask.shape[2])
    rows = mask.select(0).select(0)
    return rows.select(1, mask.shape[3] - 1), rows.select(1, 0)


@dataclass(frozen=True)
class MaskToDense(Op):
    _INPUTS = (Input("indices", integers=True),)

    def _prepare(self, mask: Layout, queries: int) -> Job:
        first, end = visible_ranges(mask)
        keys = first.size
        visible = Layout.new("dense mask", "bool", (queries, keys))

        def plans(gpu: Gpu) -> list[Plan]:
            arguments = (visible.view((visible.size,), (1,)), *indices(first), *indices(end), queries, keys)
            blocks = ceil_div(queries, _ROWS) * ceil_div(keys, _THREADS)
            constants = {"ROWS": _ROWS}
            return [
                plan_launch(
                    gpu, "mask_dense.cu", "mask_to_dense", constants, arguments, blocks=blocks, threads=_THREADS
                )
            ]

        return Job(on_host(reference.mask_to_dense, visible, first, end), plans, (visible,))


_TO_DENSE = MaskToDense()


def mask_to_dense(indices: Array, q_token_num: int) -> Array:
    """The bool `[q_token_num, kv_token_num]` matrix of a result of AttnMaskQ: True where a query sees a key.

    Example:
        >>> from cuops import AttnMaskQ
        >>> mask_to_dense(AttnMaskQ()([0, 2], [0, 3]), 2).tolist()
        [[True, True, False], [True, True, True]]
    """
    return _TO_DENSE._run((indices,), (checks.integer("q_token_num", q_token_num, 0),))[0]
