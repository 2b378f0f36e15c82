"""The launches that batches such as engines send get, with no GPU. Each bound is a way to be slow."""

import functools

import numpy as np
import pytest
import samples
from batches import AWKWARD, Batch, sweep

import cuops
from cuops._core.plannable import _checked
from cuops._ops.layer.head_major import HeadMajorAttention
from cuops._runtime.plan import scratch_of

BATCHES = [*AWKWARD.values(), *sweep(seed=5, count=300)]
ARCHS = [80, 90, 120]
MULTIPROCESSORS = 132


@functools.cache
def planned(arch):
    return [(batch, batch.plans(arch)) for batch in BATCHES]


def loops(plans):
    return [plan for plan in plans if plan.kernel == "attend"]


def rows_of(plan):
    return dict(plan._module.constants)["TILE_ROWS"]


@pytest.mark.parametrize("arch", ARCHS)
def test_few_launches(arch):
    for batch, plans in planned(arch):
        is_small_decode = max(batch.queries) == 1 and len(batch.keys) <= 256
        assert len(plans) <= (2 if is_small_decode else 1 + 2 * len(loops(plans))), str(batch)
        assert len({rows_of(plan) for plan in loops(plans)}) == len(loops(plans)) <= 2, str(batch)


@pytest.mark.parametrize("arch", ARCHS)
def test_grids_and_scratch_do_not_grow_with_the_batch(arch):
    """So no more blocks are ever idle than the GPU holds at once."""
    for batch, plans in planned(arch):
        for plan in plans:
            most = 2 if plan.kernel == "attend" else 2048 // plan.block[0]
            assert np.prod(plan.grid) <= most * MULTIPROCESSORS, f"{plan.kernel} for {batch}"
        assert sum(layout.size * layout.itemsize for layout in scratch_of(plans)) <= 48 * 2**20, str(batch)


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
    (loop,) = loops(Batch([4096] * 32, [queries] * 32, fp8=fp8).plans())
    assert rows_of(loop) <= most_rows


@pytest.mark.parametrize("count", [100, 9000, 70_000])
def test_long_sequence_may_be_cut_among_any_number_of_short_ones(count):
    assert Batch([32] * count + [65536], [1] * (count + 1)).plans()[-1].kernel == "combine"


@pytest.mark.parametrize(("count", "keys"), [(1, 300), (1, 32768), (2, 9000), (8, 1024)])
def test_decode_of_a_few_sequences_is_one_launch(count, keys):
    (plan,) = Batch([keys] * count, [1] * count).plans()
    assert plan._cluster > 1


@pytest.mark.parametrize(("count", "heads"), [(1, (8, 1)), (16, (32, 8))])
def test_no_team_is_left_alone_with_a_long_sequence(count, heads):
    """However short the sequences are today, the table could hold one that needs the whole GPU."""
    assert Batch([100] * count, [1] * count, heads, table_keys=32768).plans()[-1].kernel == "combine"


@pytest.mark.parametrize("arch", ARCHS)
def test_all_teams_run_at_once(arch):
    """A cluster has to lie within one of these groups of multiprocessors. A second wave would double the time."""
    gpcs = (18, 16, 16, 16, 16, 16, 16, 10, 2, 2, 2, 2)
    for batch, plans in planned(arch):
        for plan in loops(plans):
            at_once = dict(plan._module.constants)["BLOCKS"] * sum(size // plan._cluster for size in gpcs)
            assert plan.grid[0] <= at_once * plan._cluster, str(batch)
            assert plan._cluster == 1 or arch >= 90


@pytest.mark.parametrize("page_size", [1, 4, 16])
def test_prefill_over_any_pages_runs_on_wgmma(page_size):
    (loop,) = loops(Batch([4096] * 4, [4096] * 4, page_size=page_size).plans())
    assert loop._module.hopper_only


@pytest.mark.parametrize("arch", ARCHS)
def test_decode_step_with_a_mask_for_its_padding_runs_on_the_thin_loop(arch):
    query, cache = np.empty((8, 1, 32, 128), "float16"), np.empty((8, 4096, 8, 128), "float16")
    arguments = query, cache, cache, np.empty((8, 1, 4096, 2), np.int32)
    (loop,) = loops(_checked(cuops.MaskedAttention(), arguments, {}).job.plans(samples.gpu(arch)))
    assert rows_of(loop) <= 16

    # As a patched model calls it under capture, where it cannot read the lengths.
    query, cache = query.swapaxes(1, 2), cache.swapaxes(1, 2)
    arguments = query, cache, cache, None, None, arguments[-1], None
    (loop,) = loops(_checked(HeadMajorAttention(causal=False), arguments, {}).job.plans(samples.gpu(arch)))
    assert rows_of(loop) <= 16


@pytest.mark.parametrize("count", [4, 1024, 2000])
def test_prefill_among_empty_sequences_runs_on_wgmma(count):
    """As with offsets that are padded to a fixed size."""
    lengths = [1024] + [0] * (count - 1)
    assert loops(Batch(lengths, lengths, page_size=0).plans())[-1]._module.hopper_only


def test_hint_of_no_queries_counts_as_one():
    query, cache = np.empty((9, 96, 128), "float16"), np.empty((9, 16, 1, 128), "float16")
    arguments = query, cache, cache, np.empty((9, 99), np.int32), np.empty(9, np.int32), np.empty(10, np.int32)
    jobs = [_checked(cuops.PagedAttention(), arguments, {"max_query_len": hint}).job for hint in (0, 1)]
    assert jobs[0].plans(samples.gpu(90)) == jobs[1].plans(samples.gpu(90))


@pytest.mark.parametrize(("tokens", "rows"), [(1, 16), (8, 16), (16, 64), (4096, 64)])
def test_sparse_decode_of_few_tokens_gets_small_tiles(tokens, rows):
    arguments = np.empty((tokens, 64, 512), "float16"), np.empty((9, 64, 512), "float16"), np.empty((tokens, 640), "i4")
    (loop,) = loops(_checked(cuops.SparseAttention(0.1), arguments, {}).job.plans(samples.gpu(90, 132)))
    assert rows_of(loop) == rows


def test_latent_drafts_get_a_tile_of_their_mean_size():
    query, cache = np.empty((128, 8, 576), "float16"), np.empty((9, 64, 576), "float16")
    arguments = query, cache, np.empty((64, 64), np.int32), np.empty(64, np.int32), np.empty(65, np.int32)
    (loop,) = loops(_checked(cuops.LatentAttention(0.1), arguments, {}).job.plans(samples.gpu(90)))
    assert rows_of(loop) == 16
