"""mask_to_dense."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host
from cuops._ops import checks
from cuops._ops.mask import reference
from cuops._ops.mask.attn_mask_q import AttnMaskQ, example_offsets
from cuops._ops.mask.rows import Rows
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS = 256
_ROWS = 32


@dataclass(frozen=True)
class MaskToDense(Op):
    dtype: str = "bool"
    flashmask: bool = False

    _ARGUMENTS = (index("indices"), number("q_token_num", int))

    def _prepare(self, mask: Layout, queries: int) -> Job:
        checks.within("q_token_num", queries, 0)
        rows = Rows.checked(mask, self.flashmask)
        matrix = Layout.new("dense mask", self.dtype, (queries, rows.a.size))
        return Job(on_host(reference.mask_to_dense, matrix, rows), lambda gpu: [_launch(gpu, matrix, rows)], (matrix,))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        mask = AttnMaskQ()(*example_offsets(inputs.tokens).values())
        yield Example("mask_to_dense", mask_to_dense, {"indices": mask, "q_token_num": inputs.tokens})


def _launch(gpu: Gpu, matrix: Layout, rows: Rows) -> Plan:
    queries, keys = matrix.shape
    lowest = 0 if matrix.dtype == "bool" else int(reference.lowest(matrix.dtype).view(f"i{matrix.itemsize}"))
    flat = matrix.view((matrix.size,), (1,))
    fields: Fields = {"matrix": flat, "mask": rows.fields(), "queries": queries, "keys": keys, "lowest": lowest}
    constants = {"FOUR_COLUMNS": rows.four_columns, "BYTES": matrix.itemsize, "ROWS": _ROWS}
    count = ceil_div(queries, _ROWS) * ceil_div(keys, _THREADS)
    return plan_launch(gpu, "mask/dense.cu", "mask_to_dense", constants, fields, thread_blocks=count, threads=_THREADS)


_DTYPES = ("bool", *checks.FLOATS)
_TO_DENSE = {(dtype, flashmask): MaskToDense(dtype, flashmask) for dtype in _DTYPES for flashmask in (False, True)}


def mask_to_dense(indices: Array, q_token_num: int, dtype: object = None, *, flashmask: bool = False) -> Array:
    """The `[q_token_num, kv_token_num]` matrix of a result of AttnMaskQ: True where a query sees a key.

    Args:
        indices: `[1, 1, kv_token_num, 2 or 4]`.
        q_token_num: The number of queries, padding included.
        dtype: A float dtype or its name gives the mask that is added to the scores, as transformers' eager attention
            does: 0 where a query sees a key, and the dtype's lowest finite value elsewhere.
        flashmask: Reads a row `[a, b, c, d]` as FlashMask does, as hiding its key from the queries [a, b) and [c, d).
            By default the queries [d, a) see it, and a mask that AttnMaskQ cannot have made raises `IndexError`.

    Example:
        >>> from cuops import AttnMaskQ
        >>> mask_to_dense(AttnMaskQ()([0, 2], [0, 3]), 2).tolist()
        [[True, True, False], [True, True, True]]
        >>> mask_to_dense(AttnMaskQ()([0, 2], [0, 3]), 2, dtype="float16").tolist()
        [[0.0, 0.0, -65504.0], [0.0, 0.0, 0.0]]
    """
    name = "bool" if dtype is None else checks.dtype_name("dtype", dtype, _DTYPES)
    return _TO_DENSE[name, checks.flag("flashmask", flashmask)]._run((indices, q_token_num))[0]
