"""mask_to_flex."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cuops._arrays import Array, Layout, is_tensor
from cuops._core import Example, Inputs, Job, Op, number, on_host, read
from cuops._core.torch_gate import pytorch
from cuops._ops import checks
from cuops._ops.mask.attn_mask_q import AttnMaskQ, example_offsets
from cuops._ops.mask.flex_reference import mask_to_blocks
from cuops._ops.mask.rows import Rows
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_THREADS = 128
_WARPS = _THREADS // 32


@dataclass(frozen=True)
class MaskToBlocks(Op):
    """Makes the tensors of a BlockMask: the ranges of queries that see each key, and then the lists of tiles.

    A key has one range, or three if four columns are read. The results are the `first` of each range, the `end` of
    each, and the lists in the order of BlockMask's constructor. The ranges are a copy, so the BlockMask stays valid
    when an `out` of AttnMaskQ is reused. They are clamped to the queries, and padded to whole blocks with keys that no
    query sees, because attention kernels may read past the last key.
    """

    flashmask: bool = False

    _ARGUMENTS = (read("indices"), number("q_token_num", int), number("block_size", int))

    def _prepare(self, mask: Layout, queries: int, block_size: int) -> Job:
        checks.within("q_token_num", queries, 0)
        given = Rows.checked(mask, self.flashmask)
        keys = given.a.size
        rows, columns = ceil_div(queries, block_size), ceil_div(keys, block_size)
        names = [f"{name}[{i}]" for name in ("first", "end") for i in range(3 if given.four_columns else 1)]
        ranges = [Layout.new(name, "int32", (columns * block_size,)) for name in names]
        by_query = [*_list("kv", rows, columns), *_list("full_kv", rows, columns)]
        by_key = [*_list("q", columns, rows), *_list("full_q", columns, rows)]
        new = (*ranges, *by_query, *by_key)

        def plans(gpu: Gpu) -> list[Plan]:
            kinds = Layout.new("kinds of tiles", "uint8", (columns * rows,))
            flat = [array.view((array.size,), (1,)) for array in (*by_query, *by_key)]
            lists = [{"counts": counts, "indices": tiles} for counts, tiles in zip(flat[::2], flat[1::2], strict=True)]
            fields: Fields = {
                "mask": given.fields(),
                **{array.name: array for array in ranges},
                **dict(
                    zip(("partial_by_row", "full_by_row", "partial_by_column", "full_by_column"), lists, strict=True)
                ),
                "kinds": kinds,
                "queries": queries,
                "keys": keys,
                "block_size": block_size,
                "rows": rows,
                "columns": columns,
            }
            constants = {"FOUR_COLUMNS": given.four_columns}
            launch = functools.partial(plan_launch, gpu, "mask/flex.cu", threads=_THREADS, scratch=(kinds,))
            return [
                launch("flex_columns", constants, fields, thread_blocks=ceil_div(columns, _WARPS)),
                launch("flex_rows", constants, fields, thread_blocks=ceil_div(rows, _WARPS)),
            ]

        return Job(on_host(mask_to_blocks, given, *new, queries=queries, block_size=block_size), plans, new)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        arguments = {"indices": AttnMaskQ()(*example_offsets(inputs.tokens).values()), "q_token_num": inputs.tokens}
        yield Example(
            "flex_blocks",
            MaskToBlocks(),
            arguments,
            call=lambda op, indices, q_token_num: tuple(op._run((indices, q_token_num, 16))),
        )


def _list(name: str, lines: int, length: int) -> tuple[Layout, Layout]:
    counts = Layout.new(f"{name}_num_blocks", "int32", (1, 1, lines))
    return counts, Layout.new(f"{name}_indices", "int32", (1, 1, lines, length))


_TO_BLOCKS = {flashmask: MaskToBlocks(flashmask) for flashmask in (False, True)}


def mask_to_flex(indices: Array, q_token_num: int, *, block_size: int = 128, flashmask: bool = False) -> BlockMask:
    """The FlexAttention `BlockMask` of a result of AttnMaskQ, built without visiting every (query, key) pair.

    Args:
        indices: A PyTorch tensor `[1, 1, kv_token_num, 2 or 4]`. The BlockMask is on its device, and does not refer
            to it.
        q_token_num: The number of queries, padding included.
        block_size: The side of a tile, which attention skips, takes whole, or masks element by element.
        flashmask: Reads all four columns, as in `mask_to_dense`.
    """
    if not is_tensor(indices):
        raise TypeError(f"indices is a {type(indices).__name__}, but needs to be a PyTorch tensor")
    block_size = operator.index(checks.integer("block_size", block_size, 1))  # a constant, even in a dynamic graph
    tensors = _TO_BLOCKS[checks.flag("flashmask", flashmask)]._run((indices, q_token_num, block_size))
    return pytorch().block_mask(tensors, q_token_num, indices.shape[2], block_size)
