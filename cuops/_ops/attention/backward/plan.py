"""The launches of a backward pass, and their scratch memory. kernels_cu/attention/backward/ explains the terms."""

from __future__ import annotations

import operator

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows, check_gpu_dtype
from cuops._ops.attention.backward.shapes import Shape, shape_for
from cuops._ops.attention.flashmask import flashmask_parts
from cuops._ops.attention.hopper import mappable
from cuops._ops.attention.problem import LIMIT, Gradients, Problem
from cuops._ops.attention.schedule import mask_constants, mask_fields
from cuops._runtime.fields import Fields, Int, TensorMap, ints
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

PARALLEL_TASKS = 128
"""Groups are split so that this many tasks can share the steps. It affects the bits, so it is the same on every GPU."""
CACHED_BYTES = 24 * 2**20
"""The most queries, d_out and sums that one task should go through. With more, the next task misses the L2 cache."""
MOST_SPLITS = 16
APART_BYTES = 48 * 2**20
"""If the splits' sums of dK and dV need no more, each has its own, and none waits for another."""
LEAST_APART = 4
"""Fewer splits are faster if they add up one after another."""
LONG_KEYS = 128
"""From this mean length on, pairs of blocks share the tasks of wide heads. Below it, one of the two is often idle."""
SECTION_STEPS = 2
"""How many steps apart two tasks that take turns should start."""
_MOST_SORTED, _TASK_INTS = 1024, 13
_PREPARE_THREADS, _FINISH_THREADS, _SINK_THREADS = 256, 512, 1024


def _scratch(name: str, dtype: str, *shape: int) -> Layout:
    """A scratch array that is never empty, so that it has an address."""
    return Layout.new(name, dtype, (*shape[:-1], shape[-1] + 16))


def _readable_d_out(gradients: Gradients) -> Layout:
    """Returns d_out itself if its rows suit the TMA, and else the place for a copy.

    The copy lies in dQ if it fits there. A tile of dQ is written only after the last step that reads its d_out.
    """
    d_out: Layout = gradients.out
    if d_out.strides[-1] == 1 and (own := mappable(d_out)) and own.width == 8:
        return aligned_rows(d_out, 16)
    if d_out.shape[3] <= gradients.query.shape[3]:
        return gradients.query.narrow(3, 0, d_out.shape[3])  # type: ignore[no-any-return]
    copy = Layout.new("copy of d_out", d_out.dtype, d_out.shape)
    return copy if d_out.shape[0] > 1 else copy.select(0).broadcast(0)


def _division(problem: Problem, shape: Shape, workers: int, invariant: bool) -> dict[str, int]:
    (key_heads, head_size), value_size = problem.key.shape[2:], problem.value.shape[3]
    may_split = problem.key_heads == key_heads  # they differ if each head has a mask of its own
    return {
        "parallel": 0 if invariant else ceil_div(PARALLEL_TASKS, shape.cluster),
        "cached_steps": CACHED_BYTES // (shape.queries * (6 * head_size + 2 * value_size)),
        "most_splits": min(problem.group, MOST_SPLITS) if may_split else 1,
        "section_steps": SECTION_STEPS * workers,
        "sorted": min(workers, _MOST_SORTED // 2),  # more would mix too many heads in the L2 cache
    }


def _hides_pairs(problem: Problem) -> bool:
    """Whether some query of a sequence may not see some of its keys."""
    return bool(problem.flashmask) or min(problem.scoring.left, problem.scoring.right) < LIMIT


def plan_backward(
    gpu: Gpu, problem: Problem, gradients: Gradients, deterministic: bool, invariant: bool, portable: bool
) -> list[Plan]:
    check_gpu_dtype(gpu, problem.query)
    batch, d_out = problem.batch, _readable_d_out(gradients)
    heads, head_size, key_heads, value_size = map(operator.index, (*problem.query.shape[2:], *problem.value.shape[2:]))
    inputs = {"query": problem.query, "key": problem.key, "value": problem.value, "d_out": d_out}
    mapped = {name: own for name, array in inputs.items() if (own := mappable(array))}
    wgmma = gpu.arch == 90 and not portable and len(mapped) == len(inputs)
    long = head_size > 128 and (invariant or batch.keys >= LONG_KEYS * (batch.sequences if batch.key_offsets else 1))
    shape = shape_for(gpu, head_size, value_size, wgmma, bool(long))
    workers = max(gpu.multiprocessors // shape.cluster, 1)
    division = _division(problem, shape, workers, invariant)

    entries, key_tiles = problem.query.shape[0], ceil_div(batch.keys, shape.keys)
    tokens, query_tiles = entries * batch.queries, entries * ceil_div(batch.queries, shape.queries)
    all_key_tiles = entries * key_tiles
    if batch.query_offsets:
        query_tiles, all_key_tiles = batch.queries // shape.queries + batch.entries, key_tiles + batch.sequences
    tasks = checks.within("the number of tiles of keys", all_key_tiles * key_heads * division["most_splits"], 0, LIMIT)
    key_sums, value_sums = (16 * ceil_div(size, 16) for size in (head_size, value_size))
    splits, sums_of_head = division["most_splits"], entries * batch.keys * (key_sums + value_sums)
    apart = bool(splits >= LEAST_APART and not invariant and 4 * splits * key_heads * sums_of_head <= APART_BYTES)
    scratch = {
        "statistics": _scratch("statistics", "float32", 2, heads, tokens),
        "query_sums": _scratch("sums of dQ", "float32", heads, tokens * key_sums),
        "key_sums": _scratch(
            "sums of dK and dV", "float32", splits if apart else 1, key_heads, sums_of_head * (splits > 1)
        ),
        "query_turns": _scratch("turns at dQ", "int32", query_tiles * heads * shape.rounds),
        "key_turns": _scratch("turns at dK and dV", "int32", tasks),
        "list": _scratch("tasks", "int32", (tasks + 2 * division["sorted"]) * _TASK_INTS),
    }

    flashmask_constants, flashmask, summarize = flashmask_parts(gpu, problem, shape.keys)
    constants: Constants = {
        **mask_constants(problem),
        **flashmask_constants,
        "Data": problem.query.dtype,
        "KEY_HEADS": key_heads,
        "GROUP": heads // key_heads,
        "LEAST_APART": LEAST_APART,
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": value_size,
        "TILE_QUERIES": shape.queries,
        "HEAD_MASKS": problem.key_heads != key_heads,
        "REPAIRS": _hides_pairs(problem),
        "ROUNDS": shape.rounds,
        "ORDERED": deterministic or not shape.on_wgmma,
        **problem.scoring_constants(),
        "FUSES_SCALE": False,
    }
    fields: Fields = {
        **mask_fields(problem),
        "flashmask": flashmask,
        "scoring": problem.scoring_fields(),
        **inputs,
        **{f"d_{name}": getattr(gradients, name) for name in ("query", "key", "value")},
        **scratch,
        "has_room_apart": int(apart),
    }

    key_blocks = entries * key_tiles * bool(batch.key_offsets or batch.lengths or batch.left_pads)
    has_work = tokens + entries * batch.keys > 0
    prepare = plan_launch(
        gpu,
        "attention/backward/prepare.cu",
        "prepare",
        {**constants, "COPIES_D_OUT": d_out.name != gradients.out.name, "MOST_SORTED": _MOST_SORTED},
        {
            **fields,
            "given_d_out": gradients.out.elements(),
            "out": problem.out,
            "lse": problem.lse.elements(),
            "d_lse": (gradients.lse or Layout.null("float32", 3)).elements(),
            "delta": (gradients.delta or Layout.null("float32", 3)).elements(),
            "division": ints(division),
            **ints({"key_blocks": key_blocks, "query_tiles": query_tiles}),
        },
        thread_blocks=(1 + key_blocks + query_tiles * heads) * has_work,
        threads=_PREPARE_THREADS,
        scratch=(*scratch.values(), *[d_out] * (d_out.name not in (gradients.out.name, gradients.query.name))),
    )
    maps = {
        f"{name}_map": TensorMap(array, (1, shape.block_keys if name in ("key", "value") else shape.queries, 1, 64))
        for name, array in mapped.items()
    }
    tiles = {"KEY_WIDTH": shape.key_width, "VALUE_WIDTH": shape.value_width, "STAGES": shape.stages}
    tiles |= {"VALUES_IN_SHARED": shape.values_in_shared, "SHARED_BYTES": shape.shared_bytes, "CLUSTER": shape.cluster}
    differentiate = plan_launch(
        gpu,
        shape.file,
        "differentiate",
        {**constants, **tiles},
        {**fields, **maps} if shape.on_wgmma else fields,
        thread_blocks=min(tasks, workers) * shape.cluster * has_work,
        threads=shape.threads,
        cluster=shape.cluster,
        shared_bytes=shape.shared_bytes,
        hopper_only=shape.on_wgmma,
    )
    plans = [*summarize, prepare, differentiate]
    if constants["REPAIRS"] or apart:
        finish = plan_launch(
            gpu,
            "attention/backward/finish.cu",
            "finish",
            {**constants, "MOST_SPLITS": splits},
            {**fields, "given_d_out": gradients.out.elements(), "entries": entries},
            thread_blocks=gpu.multiprocessors * has_work,
            threads=_FINISH_THREADS,
        )
        plans.append(finish)
    return [*plans, *_sinks(gpu, problem, gradients, scratch["statistics"], tokens)]


def _sinks(gpu: Gpu, problem: Problem, gradients: Gradients, statistics: Layout, tokens: int) -> list[Plan]:
    if not (sinks := problem.sinks):
        return []
    fields: Fields = {"statistics": statistics, "sinks": sinks.elements(), "d_sinks": gradients.sinks}
    return [
        plan_launch(
            gpu,
            "attention/backward/sinks.cu",
            "sinks",
            {"Sink": sinks.dtype, "HEADS": sinks.size},
            {**fields, "tokens": Int(tokens)},
            thread_blocks=sinks.size,
            threads=_SINK_THREADS,
            scratch=(statistics,),
        )
    ]
