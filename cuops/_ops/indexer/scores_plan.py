"""The launch of either kernel of the index scores."""

from __future__ import annotations

import math
import operator
from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops.indexer.scoring import Scoring
from cuops._runtime.fields import Fields, Int, TensorMap, indices
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch, power_of_two_above

_MOST_SCORES = 2**35
"""The limit for a launch, in which each row counts 256 extra. It keeps the sum of shares.cuh's costs below 2^32."""
_CONSUMERS, _DECODE_CONSUMERS = 3, 2
"""Three consumers and the loaders get 128 registers a thread. Four are 2% faster, but make the loaders spill."""
_KEY_STAGES = 8
"""Enough to keep memory busy. With more, blocks start and end less evenly."""
_PORTABLE_THREADS = 256
"""The threads on a multiprocessor. They fill its registers."""


class Target(NamedTuple):
    """What a launch writes."""

    out: Layout
    """The scores of as many rows as it has."""
    fill: bool = False
    first_row: int = 0
    records: tuple[Layout, Layout] | None = None
    """For each of those rows, its length and its sequence."""


class _Kernel(NamedTuple):
    file: str
    constants: dict[str, int]
    threads: int
    blocks: int
    maps: Fields
    shared_bytes: int = 0


def _mappable(array: Layout) -> Layout | None:
    """The array with positive strides on all axes, as a tensor map needs. None if that cannot be, or if it is empty."""
    strides = [stride if length > 1 else 16 for length, stride in zip(array.shape, array.strides, strict=True)][:-1]
    return array.view(array.shape, (*strides, 1)) if array.size and all(0 < each < 2**40 for each in strides) else None


def _hopper(gpu: Gpu, scoring: Scoring, heads: int) -> _Kernel | None:
    query, codes = _mappable(scoring.query), _mappable(scoring.cache.codes)
    if gpu.arch != 90 or not (query and codes):
        return None
    padded, box_keys = max(power_of_two_above(heads), 32), math.gcd(scoring.batch.page_size, 64)
    is_decode = scoring.batch.has_one_query_each
    group_rows = 1 if is_decode else 128 // padded
    tile_rows, query_stages = (1, 4) if is_decode else (_CONSUMERS * group_rows, 2)
    # A head or a key takes its codes and a float. Tasks, barriers and the sums of costs fit the last 1024 bytes.
    other_bytes, step_bytes = query_stages * tile_rows * padded * 132 + 1024, 64 * 132
    constants = {
        "PADDED_HEADS": padded,
        "GROUP_ROWS": group_rows,
        "TILE_ROWS": tile_rows,
        "STEP_KEYS": 64,
        "START_COST": 4,
        "BOX_KEYS": box_keys,
        "QUERY_STAGES": query_stages,
        "KEY_STAGES": _KEY_STAGES,
        "EARLY_STEPS": 4,
    }
    maps = {"query_map": TensorMap(query, (1, padded, 128)), "key_map": TensorMap(codes, (1, box_keys, 128))}
    shared_bytes = ceil_div(other_bytes + _KEY_STAGES * step_bytes, 1024) * 1024
    threads = 128 * (1 + (_DECODE_CONSUMERS if is_decode else _CONSUMERS))
    return _Kernel("hopper.cu", constants, threads, gpu.multiprocessors, maps, shared_bytes)


def _portable(gpu: Gpu, scoring: Scoring, heads: int) -> _Kernel:
    padded = ceil_div(heads, 16) * 16
    tile_rows = 1 if scoring.batch.has_one_query_each else 128 // padded
    at_once = 2 if gpu.arch >= 80 else 1  # blocks, each with up to 33 KiB of shared memory
    constants = {
        "PADDED_HEADS": padded,
        "GROUP_ROWS": 1,
        "TILE_ROWS": tile_rows,
        "STEP_KEYS": 32,
        "START_COST": 24,
    }
    return _Kernel("portable.cu", constants, _PORTABLE_THREADS // at_once, at_once * gpu.multiprocessors, {})


def plan_scores(gpu: Gpu, scoring: Scoring, target: Target, portable: bool) -> Plan:
    batch, rows = scoring.batch, target.out.shape[0]
    if rows * (scoring.columns + 256) > _MOST_SCORES:
        raise ValueError(
            f"{scoring.query.name} has {rows} rows of {scoring.columns} scores, but the most is 2^35 in all"
        )
    heads, head_size = map(operator.index, scoring.query.shape[1:])
    kernel = (not portable and _hopper(gpu, scoring, heads)) or _portable(gpu, scoring, heads)
    if batch.query_offsets:
        tiles = rows // kernel.constants["TILE_ROWS"] + batch.sequences if batch.sequences else 0
    else:
        tiles = (
            rows
            if batch.has_one_query_each
            else batch.sequences * ceil_div(batch.queries, kernel.constants["TILE_ROWS"])
        )
    constants: Constants = {
        **batch.constants(),
        **kernel.constants,
        "HEADS": heads,
        "HEAD_SIZE": head_size,
        "RATIO": scoring.ratio,
        "ONE_QUERY": batch.has_one_query_each,
        "STARTS": scoring.starts is not None,
        "ENDS": scoring.ends is not None,
        "FROM_START": scoring.from_start,
        "FILL": target.fill,
        "RECORDS": target.records is not None,
    }
    absent = Layout.null("int32")
    lengths, sequences = target.records or (absent, absent)
    fields: Fields = {
        "rows": {
            "batch": batch.fields(),
            "first": Int(target.first_row),
            "count": Int(rows),
            "tiles": Int(tiles),
            "starts": indices(scoring.starts or absent),
            "ends": indices(scoring.ends or absent),
        },
        "table": batch.table_fields(scoring.cache.shape[0]),
        "query": scoring.query,
        "weights": scoring.weights,
        "codes": scoring.cache.codes,
        "scales": scoring.cache.scales,
        "out": target.out,
        "lengths": lengths,
        "sequences": sequences,
        "columns": Int(scoring.columns),
        "bad_end": scoring.bad_end,
        **kernel.maps,
    }
    return plan_launch(
        gpu,
        f"indexer/scores/{kernel.file}",
        "index_scores",
        constants,
        fields,
        thread_blocks=kernel.blocks if rows else 0,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        scratch=(target.out, *target.records) if target.records else (),
        hopper_only=bool(kernel.maps),
    )
