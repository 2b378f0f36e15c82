"""The launches that batches such as engines send get, with no GPU. Each bound is a way to be slow."""

import functools

import numpy as np
import pytest
import samples
from backends import FP8
from batches import AWKWARD, Batch, sweep

import cuops
from cuops._core.op import _checked
from cuops._runtime.plan import ceil_div, scratch_of

BATCHES = [*AWKWARD.values(), *sweep(seed=5, count=300)]
ARCHS = [80, 90, 120]
MULTIPROCESSORS = 132


def nothing(*shape, dtype="bfloat16"):
    """Never touched, it takes no memory."""
    return np.empty(shape, dtype)


def plans_of(op, *arguments, arch=90, **options):
    return _checked(op, arguments, options).job.plans(samples.gpu(arch, MULTIPROCESSORS))


def plans_for(batch, arch=90):
    (heads, key_heads), count, most = batch.heads, len(batch.keys), max(batch.queries)
    query, offsets = nothing(sum(batch.queries), heads, batch.size), nothing(count + 1, dtype="int32")
    if not batch.page_size:
        op, key = cuops.Attention(causal=batch.causal, window=batch.window), query[:, :key_heads]
        return plans_of(op, query, key, key, offsets, arch=arch)
    cache = nothing(9, batch.page_size, key_heads, batch.size, dtype=FP8 if batch.fp8 else "bfloat16")
    table = nothing(count, ceil_div(max(*batch.keys, batch.table_keys), batch.page_size), dtype="int32")
    arguments = query, cache, cache, table, offsets[1:], offsets if most > 1 else None
    return plans_of(cuops.PagedAttention(window=batch.window), *arguments, arch=arch, max_query_len=most)


@functools.cache
def planned(arch):
    return [(batch, plans_for(batch, arch)) for batch in BATCHES]


def loops(plans):
    return [plan for plan in plans if plan.kernel == "attend"]


def rows_of(plan):
    return dict(plan._module.constants)["TILE_ROWS"]


@pytest.mark.parametrize("arch", ARCHS)
def test_few_launches(arch):
    for batch, plans in planned(arch):
        is_small_decode = max(batch.queries) == 1 and len(batch.keys) <= 512
        assert len(plans) <= (2 if is_small_decode else 1 + 2 * len(loops(plans))), str(batch)
        assert len({rows_of(plan) for plan in loops(plans)}) == len(loops(plans)) <= 2, str(batch)


@pytest.mark.parametrize("arch", ARCHS)
def test_grids_and_scratch_do_not_grow_with_the_batch(arch):
    """So no more blocks are ever idle than the GPU holds at once."""
    for batch, plans in planned(arch):
        for plan in plans:
            most = 2 if plan.kernel == "attend" else 2048 // plan.block[0]
            assert np.prod(plan.grid) <= most * MULTIPROCESSORS, f"{plan.kernel} for {batch}"
        assert sum(layout.size * layout.itemsize for layout in scratch_of(plans)) <= 96 * 2**20, str(batch)


def tile_rows(batch, plans):
    """Those of each sequence's work tiles."""
    rows, schedule = [rows_of(plan) for plan in loops(plans)], plans[0]._fields
    if len(rows) == 1:
        return np.full(len(batch.keys), rows[0])
    thin = {name: field.number for name, field in schedule["thin"].items()}
    most = np.where(np.array(batch.keys) <= thin["short_keys"], thin["most_short_queries"], thin["most_queries"])
    return np.where(np.array(batch.queries) <= most, *rows)


@pytest.mark.parametrize("arch", ARCHS)
def test_work_tiles_are_mostly_full(arch):
    """Rows up to 16 cost nothing, since memory is then the limit. Nor do a few work tiles for each multiprocessor."""
    for batch, plans in planned(arch):
        (heads, key_heads), rows = batch.heads, tile_rows(batch, plans)
        real = np.array(batch.queries) * (heads // key_heads)
        tiles = -(-real // rows)
        if tiles.sum() * key_heads > 12 * MULTIPROCESSORS:
            assert np.maximum(real, 16).sum() >= 0.25 * (tiles * rows).sum(), str(batch)


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("queries", "most_rows"), [(1, 8), (4, 16), (5, 64), (16, 64), (17, 128)])
def test_draft_tokens_get_a_tile_of_their_size(queries, most_rows, fp8):
    (loop,) = loops(plans_for(Batch([4096] * 32, [queries] * 32, fp8=fp8)))
    assert rows_of(loop) <= most_rows


@pytest.mark.parametrize("count", [100, 9000, 70_000])
def test_long_sequence_may_be_cut_among_any_number_of_short_ones(count):
    assert plans_for(Batch([32] * count + [65536], [1] * (count + 1)))[-1].kernel == "combine"


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_prefill_over_any_pages_runs_on_wgmma(page_size):
    (loop,) = loops(plans_for(Batch([4096] * 4, [4096] * 4, page_size=page_size)))
    assert loop._module.hopper_only


@pytest.mark.parametrize("arch", ARCHS)
def test_decode_step_with_a_mask_for_its_padding_runs_on_the_thin_loop(arch):
    """As a patched model calls it under capture, where it cannot read the lengths."""
    query, cache, mask = nothing(8, 1, 32, 128), nothing(8, 4096, 8, 128), nothing(8, 1, 4096, 2, dtype="int32")
    (loop,) = loops(plans_of(cuops.MaskedAttention(), query, cache, cache, mask, arch=arch))
    assert rows_of(loop) <= 16
