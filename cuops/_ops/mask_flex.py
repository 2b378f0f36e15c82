"""mask_to_flex."""

from __future__ import annotations

import operator
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Job, Op, on_host
from cuops._ops import checks
from cuops._ops.mask_dense import visible_ranges
from cuops._reference.mask_flex import mask_to_blocks
from cuops._runtime.plan import Gpu, Plan, ceil_div, indices, plan_launch

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_THREADS = 128
_WARPS = _THREADS // 32


@dataclass(frozen=True)
class MaskToBlocks(Op):
    """The tensors of a BlockMask: `first` and `end` of each key, then its lists in the order of its constructor.

    The two ranges are a copy, clamped to the queries and padded to whole blocks with keys that nothing sees. So the
    BlockMask outlives a reused `out` of AttnMaskQ, and attention kernels may look past the last key.
    """

    _INPUTS = (Input("indices"),)

    def _prepare(self, mask: Layout, queries: int, block_size: int) -> Job:
        first, end = visible_ranges(mask)
        keys = first.size
        rows, columns = ceil_div(queries, block_size), ceil_div(keys, block_size)
        ranges = [Layout.new(name, "int32", (columns * block_size,)) for name in ("first", "end")]
        by_query = [*_list("kv", rows, columns), *_list("full_kv", rows, columns)]
        by_key = [*_list("q", columns, rows), *_list("full_q", columns, rows)]
        new = (*ranges, *by_query, *by_key)

        def plans(gpu: Gpu) -> list[Plan]:
            kinds = Layout.new("kinds of tiles", "uint8", (columns * rows,))
            flat = [array.view((array.size,), (1,)) for array in new]
            arguments = (*indices(first), *indices(end), *flat, kinds, queries, keys, block_size, rows, columns)
            return [
                plan_launch(
                    gpu, "mask_flex.cu", kernel, {}, arguments, blocks=blocks, threads=_THREADS, scratch=(kinds,)
                )
                for kernel, blocks in (
                    ("flex_columns", ceil_div(columns, _WARPS)),
                    ("flex_rows", ceil_div(rows, _WARPS)),
                )
            ]

        return Job(on_host(mask_to_blocks, first, end, *new, queries=queries, block_size=block_size), plans, new)


def _list(name: str, lines: int, length: int) -> tuple[Layout, Layout]:
    counts = Layout.new(f"{name}_num_blocks", "int32", (1, 1, lines))
    return counts, Layout.new(f"{name}_indices", "int32", (1, 1, lines, length))


_TO_BLOCKS = MaskToBlocks()


def mask_to_flex(indices: Array, q_token_num: int, *, block_size: int = 128) -> BlockMask:
    """The FlexAttention `BlockMask` of a result of AttnMaskQ, built without visiting every (query, key) pair.

    Args:
        indices: A PyTorch tensor `[1, 1, kv_token_num, 2 or 4]`. The BlockMask is on its device, and does not refer
            to it.
        q_token_num: The number of queries, padding included.
        block_size: The side of a tile, which attention skips, takes whole, or masks element by element.
    """
    if not ("torch" in sys.modules and sys.modules["torch"].is_tensor(indices)):
        raise TypeError(f"indices is a {type(indices).__name__}, but needs to be a PyTorch tensor")
    from cuops._torch.flex import block_mask

    queries = checks.integer("q_token_num", q_token_num, 0)
    block_size = operator.index(checks.integer("block_size", block_size, 1))  # a constant, even in a dynamic graph
    return block_mask(_TO_BLOCKS._run((indices,), (queries, block_size)), queries, indices.shape[2], block_size)
