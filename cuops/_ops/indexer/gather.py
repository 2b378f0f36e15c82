"""The copy from the index cache to packed keys and scales, which vLLM makes for DeepGEMM before a prefill."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Layout
from cuops._core import Example, Inputs, Job, Op, index, on_host, read, written
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.attention.reference import check_pages, extents_of
from cuops._ops.fp8.formats import FP8_DTYPES
from cuops._ops.indexer.cache import KEY_BYTES, KEY_SIZE, IndexCache
from cuops._ops.pieces import pieces
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS, _KEY_LANES = 128, 8
_BAD_OFFSET = IndexRule(
    "cu_seq_lens",
    "entry",
    "offsets need to start at 0, never decrease, and give no sequence more keys than a row of block_table holds",
)


@dataclass(frozen=True)
class IndexGather(Op):
    """Rows past the last offset stay as they are, and keys past the last row are left out."""

    _ARGUMENTS = (read("kv_cache"), written("dst_k"), written("dst_scale"), index("block_table"), index("cu_seq_lens"))

    def _prepare(self, stored: Layout, codes: Layout, scales: Layout, table: Layout, offsets: Layout) -> Job:
        cache = IndexCache.checked(stored, alignment=4)
        checks.dtype(codes, FP8_DTYPES)
        checks.shape(codes, "N", KEY_SIZE)
        checks.within(f"the number of {codes.name}'s rows", codes.shape[0], 0, LIMIT)
        checks.dtype(scales, ("float32", *FP8_DTYPES))
        is_vector = scales.ndim == 1 and scales.dtype == "float32"
        checks.shape(scales, codes.shape[0], *([] if is_vector else [4 // scales.itemsize]))
        scales = scales.elements() if is_vector else scales
        checks.block_table(table)
        sequences = table.shape[0]
        checks.index_vector(offsets, sequences + 1)
        batch = Batch(sequences, sequences, 0, LIMIT, key_offsets=offsets, table=table, page_size=cache.shape[1])
        packed = [checks.contiguous_rows(array).as_bytes() for array in (codes, scales)]
        arguments = batch._replace(bad_key_offset=_BAD_OFFSET), cache, packed[0], packed[1]
        return Job(on_host(_gather, *arguments), lambda gpu: [_launch(gpu, *arguments)])

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens = inputs.tokens
        arguments = {
            "kv_cache": inputs.rng.integers(0, 120, (9, 4, KEY_BYTES), np.uint8),
            "dst_k": np.ones((tokens, KEY_SIZE), np.uint8),
            "dst_scale": np.ones((tokens, 4), np.uint8),
            "block_table": inputs.rng.integers(0, 9, (2, tokens // 4 + 1), np.int32),
            "cu_seq_lens": np.array([0, tokens // 3, tokens], np.int32),
        }
        yield Example(
            "index_gather",
            IndexGather(),
            arguments,
            call=lambda op, **arrays: op._run(tuple(arrays.values())) or None,
            written=("dst_k", "dst_scale"),
            aligned=("kv_cache",),
            bad=("block_table", 0, 9),
        )


def _gather(batch: Batch, cache: IndexCache, codes: NDArray[Any], scales: NDArray[Any]) -> None:
    if len(codes) == 0:
        return
    _, _, starts, keys = extents_of(batch)
    keys = np.clip(len(codes) - starts, 0, keys)
    _BAD_OFFSET.enforce(batch.key_offsets, np.append(False, keys > batch.table.shape[1] * batch.page_size))
    check_pages(batch, np.zeros_like(keys), keys, cache.shape[0])
    for (piece,) in pieces([int(keys.sum())], KEY_SIZE):
        row = np.arange(piece.start, piece.stop)
        sequence = np.searchsorted(starts, row, side="right") - 1
        entry, slot = np.divmod(row - starts[sequence], batch.page_size)
        place = batch.table[sequence, entry], slot
        codes[piece], scales[piece] = cache.codes[place], cache.scales[place][:, None].view(np.uint8)


def _launch(gpu: Gpu, batch: Batch, cache: IndexCache, codes: Layout, scales: Layout) -> Plan:
    widths = {"WIDTH": math.gcd(cache.codes.width, codes.width), "SCALE_WIDTH": math.gcd(4, scales.width)}
    fields: Fields = {
        "batch": batch.fields(),
        "table": batch.table_fields(cache.shape[0]),
        "codes": cache.codes,
        "scales": cache.scales,
        "out_codes": codes,
        "out_scales": scales,
        "rows": codes.shape[0],
    }
    constants, count = {**batch.constants(), **widths}, ceil_div(codes.shape[0] * _KEY_LANES, _THREADS)
    return plan_launch(
        gpu, "indexer/gather.cu", "index_gather", constants, fields, thread_blocks=count, threads=_THREADS
    )
