"""Attention and PagedAttention against float64, with NaN in all that no query sees.

Each combination of compiled-in options costs the emulator a build, so the variants cover them pairwise.
"""

import contextlib

import numpy as np
import pytest
from attention_oracle import Case, assert_close, attend
from backends import NumPy, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from schedules import WAYS, force, mostly_variants, require_teams, runs

import cuops
from cuops._core.specialise import forget_calls
from cuops._ops.attention import teams

DECODES = [(1, keys) for keys in (0, 1, 15, 16, 17, 31, 33, 0, 150, 2, 64)]
MIXED = [(1, 70), (0, 9), (37, 37), (3, 1), (9, 130), (2, 0), (70, 100), (4, 33)]
DRAFTS = [(5, 70), (5, 3), (4, 200), (9, 20)]
LONG = [(1, 70), (0, 9), (37, 37), (6, 1), (9, 530), (7, 0), (70, 256), (20, 129)]
DROPOUT = {"dropout": 0.3}

VARIANTS = {
    "decode": (80, Case(DECODES, (8, 2), (128, 128), "bfloat16", 16, offsets=False, padding=2, alibi=True)),
    "decode, FP8": (90, Case(DECODES, (7, 1), (64, 128), "bfloat16", 3, (True, True), offsets=False, sinks=True)),
    "decode, 16 heads": (
        75,
        Case(DECODES, (16, 1), (72, 40), page_size=19, offsets=False, gaps=8, settings={"window": 20}),
    ),
    "decode, 20 heads": (120, Case(DECODES, (20, 1), page_size=256, offsets=False, settings={"softcap": 1.5})),
    "mixed": (80, Case(MIXED, (10, 2), (64, 64), page_size=16, padding=3, sinks=True, gaps=8)),
    "mixed, FP8 keys": (
        75,
        Case(MIXED, (2, 2), (24, 8), page_size=1, fp8=(True, False), settings={"window": (9, 2), "causal": False}),
    ),
    "mixed, FP8 values": (
        89,
        Case(MIXED, (6, 1), (32, 40), "bfloat16", 4, (False, True), gaps=8, settings={"scale": -0.3}),
    ),
    "tree": (80, Case(MIXED, (2, 1), page_size=8, tree=9, settings={"window": 7})),
    "drafts": (80, Case(DRAFTS, (4, 1), (64, 64), page_size=16, sinks=True, options={"max_query_len": 5})),
    "drafts, FP8": (90, Case(DRAFTS, (8, 1), (32, 32), "bfloat16", 16, (True, True), options={"max_query_len": 5})),
    "packed": (80, Case(MIXED, (4, 1), (128, 128), "bfloat16", padding=5)),
    "packed, encoder": (
        120,
        Case([(50, 50), (1, 1), (66, 66)], (2, 2), (80, 80), sinks=True, settings={"causal": False, "softcap": 3.0}),
    ),
    "heads of 192": (
        86,
        Case([(70, 81)], (1, 1), (192, 128), offsets=False, gaps=16, settings={"window": (-1, 3), "causal": False}),
    ),
    "heads of 256": (80, Case([(1, 50), (20, 40)], (2, 1), (256, 256), page_size=32)),
    "Hopper, packed": (90, Case(LONG, (4, 1), (128, 128), "bfloat16", padding=5)),
    "Hopper, pages": (90, Case(LONG, (10, 2), (64, 64), page_size=16, padding=3, sinks=True, gaps=8)),
    "Hopper, drafts": (90, Case(DRAFTS, (7, 1), (64, 64), page_size=16, options={"max_query_len": 9})),
    "Hopper, small pages": (90, Case(MIXED, (2, 1), (72, 72), page_size=3, tree=9, settings={"window": 7})),
    "Hopper, FP8": (
        90,
        Case(LONG, (3, 1), (32, 24), "bfloat16", 4, (True, True), gaps=8, settings={"scale": -0.3, "softcap": 9.0}),
    ),
    "Hopper, heads of 88": (90, Case(LONG, (1, 1), (88, 88), settings={"causal": False})),
    "Hopper, heads of 192": (
        90,
        Case([(140, 281)], (1, 1), (192, 128), offsets=False, settings={"window": (130, 3), "causal": False}),
    ),
    "Hopper, heads of 256": (90, Case([(70, 170), (20, 40)], (2, 1), (256, 256), page_size=32)),
    "ALiBi, dropout": (80, Case(MIXED, (3, 1), (64, 64), padding=2, alibi=True, settings=DROPOUT | {"softcap": 3.0})),
    "Hopper, ALiBi, dropout": (90, Case(LONG, (3, 1), padding=2, alibi=True, settings=DROPOUT | {"causal": False})),
    "heads of 512": (75, Case([(1, 40), (18, 20)], (1, 1), (512, 504), page_size=16, sinks=True)),
}


ON_KERNELS = ["emulator", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("name", VARIANTS)
def test_numpy_path(name):
    VARIANTS[name][1].check(NumPy())


WITH_TEAMS = ("decode", "decode, FP8", "decode, 16 heads", "decode, 20 heads", "drafts", "Hopper, drafts")
"""The loops of the others have no teams."""
LISTS_REPEAT = ("mixed, FP8 keys", "packed, encoder", "heads of 192", "heads of 256", "heads of 512", "ALiBi, dropout")
"""With a work list, these are close to other variants, on both loops."""
RUNS = [
    run
    for name in VARIANTS
    for way in WAYS
    if way != "teams" or name in WITH_TEAMS
    for run in runs(name, way, is_variant=way == "lists" and name.removeprefix("Hopper, ") in LISTS_REPEAT)
]


@pytest.mark.parametrize(("name", "way", "backend"), RUNS, indirect=["backend"])
def test_each_way_to_hand_out_work(backend, pretend, monkeypatch, name, way):
    arch, case = VARIANTS[name]
    pretend(backend, arch, WAYS[way])
    require_teams(monkeypatch) if way == "teams" else force(monkeypatch, way)
    case.check(backend)


@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.gpu
def test_this_gpus_own_plans(gpu_backend, name):
    VARIANTS[name][1].check(gpu_backend)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wide_dtypes_on_the_host(dtype):
    case = Case([*MIXED, (600, 700)], (16, 2), (8, 16), dtype, 5, (True, False), sinks=True, settings={"window": 300})
    out, lse = case.op(**{name: array for name, array in case.arrays.items()}, return_lse=True)
    assert_close((out.astype("float32"), lse), case.expected, np.float32)


def like(name, lengths, **changes):
    """A variant's compiled-in options on other lengths."""
    arch, case = VARIANTS[name]
    fields = {field: getattr(case, field) for field in case.__dataclass_fields__}
    return arch, Case(**{**fields, "lengths": lengths, **changes})


EDGES = st.sampled_from([0, 1, 2, 3, 4, 15, 16, 17, 25, 26, 31, 32, 33, 38, 39, 63, 64, 65, 127, 128, 129, 256, 257])


@pytest.mark.parametrize("backend", ["numpy", "emulator", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("name", ["mixed", "Hopper, pages"])
@given(st.lists(st.tuples(EDGES.filter(lambda n: n < 66), EDGES), min_size=1, max_size=4), st.data())
def test_lengths_either_side_of_every_boundary(backend, pretend, name, lengths, data):
    window = data.draw(st.sampled_from([None, 1, 16, 17, (40, 0)]))
    arch, case = like(name, lengths, settings={"window": window}, padding=data.draw(st.integers(1, 4)))
    pretend(backend, arch, data.draw(st.sampled_from([1, 2, 7, 40])))
    with pytest.MonkeyPatch.context() as monkeypatch:
        force(monkeypatch, data.draw(st.sampled_from(list(WAYS))))
        case.check(backend, max_query_len=data.draw(st.sampled_from([1, 1000])))


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
@pytest.mark.parametrize("way", ["whole", "shares", "lists"])
def test_more_sequences_than_a_block_has_threads(backend, pretend, monkeypatch, way):
    force(monkeypatch, way)
    lengths = [(0, 5)] * 1100 + [(1, 40), (20, 70)] + [(0, 0)] * 70 + [(1, 3), (2, 100)] * 5
    arch, case = like("mixed", lengths)
    pretend(backend, arch, 2)
    case.check(backend)


def test_one_sequence_in_more_splits_than_a_warp_has_lanes(backend, pretend):
    arch, case = like("decode", [(1, 2700)], padding=0)
    pretend(backend, arch, 132)
    case.check(backend)


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
@pytest.mark.parametrize("blocks", teams.SIZES)
def test_teams_of_every_size(backend, pretend, monkeypatch, blocks):
    """The second sequence leaves most members without keys."""
    arch, case = like("decode, FP8", [(1, 1100), (1, 33)])
    pretend(backend, arch, 132)
    monkeypatch.setattr("cuops._ops.attention.plan.team_blocks", lambda *arguments: blocks)
    forget_calls()
    case.check(backend)


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
@pytest.mark.parametrize("name", ["heads of 512", "Hopper, small pages", "Hopper, ALiBi, dropout"])
def test_teams_with_options_of_the_wide_loops(backend, pretend, monkeypatch, name):
    """Values in two slices, a tree mask, and dropout. With so few queries, these variants get a loop with teams."""
    _, case = like(name, [(5, 300), (0, 9), (2, 1)])
    pretend(backend, 90, 132)
    require_teams(monkeypatch)
    case.check(backend)


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
@pytest.mark.parametrize("name", ["drafts", "Hopper, drafts"])
def test_teams_report_bad_indices(backend, pretend, monkeypatch, name):
    arch, case = like(name, [(5, 300), (5, 40), (1, 0)])
    pretend(backend, arch, 9)
    require_teams(monkeypatch)
    for argument, index, value in (("cu_seqlens_q", 2, -5), ("seq_lens", 0, 2**31 - 1), ("block_table", 18, 10**6)):
        array = case.arrays[argument].copy()
        array.flat[index] = value
        with pytest.raises(IndexError, match=f"{argument} holds"):
            case.run(backend, **{argument: backend.put(array)})
    case.check(backend)


@pytest.mark.parametrize("barrier", ["  AnyTeam::publish();\n", "  AnyTeam::assemble();"])
def test_emulator_notices_a_missing_barrier_in_a_team(emulator_backend, pretend, plant, monkeypatch, barrier):
    force(monkeypatch, "teams")
    arch, case = VARIANTS["decode, FP8"]
    pretend(emulator_backend, arch, 9)
    plant(barrier, "")
    monkeypatch.setattr("emulator.EMULATOR.runs_ahead", True)
    with pytest.raises(AssertionError, match=r"rows are wrong|attend on"):
        case.check(emulator_backend)


@pytest.mark.parametrize("queries", [1, 40])
def test_batch_of_transposed_views(backend, queries):
    rng = np.random.default_rng(0)
    query, key, value = (
        rng.standard_normal((3, n, h, 32)).astype("float16") for n, h in ((queries, 4), (45, 2), (45, 2))
    )
    arrays = [backend.put(array, order=(0, 2, 1, 3)) for array in (query, key, value)]
    out = backend.put(np.zeros_like(query), gaps=8)
    results = backend.run(cuops.Attention(causal=True), *arrays, out=out, return_lse=True)
    assert results[0] is out
    expected = [np.stack(each) for each in zip(*map(attend, query, key, value), strict=True)]
    assert_close([backend.get(array) for array in results], expected, "float16")


def test_key_offsets_default_to_the_queries(backend, pretend):
    arch, case = VARIANTS["packed, encoder"]
    pretend(backend, arch)
    case.check(backend, cu_seqlens_k=None)


@pytest.mark.parametrize("name", ["mixed", "Hopper, pages"])
def test_batch_invariant_bits(backend, pretend, name):
    settings = {"batch_invariant": True}
    arch, case = like(name, [(1, 1100), (20, 150), (3, 40)], settings=settings, padding=0)
    pretend(backend, arch, 40)
    together = case.run(backend)
    assert_close(together, case.expected, "float16")
    arrays = case.arrays
    for b, (start, end) in enumerate(zip(case.starts, case.starts[1:], strict=False)):
        alone = {
            "query": arrays["query"][start:end],
            "block_table": np.tile(arrays["block_table"][b : b + 1], 3),
            "seq_lens": arrays["seq_lens"][b : b + 1],
            "cu_seqlens_q": np.array([0, end - start]),
        }
        results = case.run(backend, **{name: backend.put(array) for name, array in alone.items()}, max_query_len=b)
        for actual, expected in zip(results, together, strict=True):
            assert_same_bits(actual, expected[start:end])


@pytest.mark.parametrize("name", ["packed", "Hopper, packed"])
@pytest.mark.parametrize("gain", [2, 12, 300, 3e5])
def test_row_max_that_rises_in_a_later_tile(backend, pretend, name, gain):
    """By less than the softmax tolerates, by more, past where a weight overflows, and past where an fma is exact."""
    arch, case = like(name, [(20, 400)], padding=0, settings={"batch_invariant": True})
    for key, query in ((150, 3), (270, 4), (383, 19)):
        case.keys[0][0][key, 0] = case.query[query, 0].astype(np.float32) * gain / 11
    pretend(backend, arch)
    case.check(backend)


@pytest.mark.parametrize("arch", [80, 90])
def test_row_max_to_which_the_slack_cannot_be_added_exactly(backend, pretend, arch):
    query, key = np.zeros((20, 1, 64), "float16"), np.zeros((256, 1, 64), "float16")
    query[..., :2], key[..., 0], key[:128, 0, 1], key[128:, 0, 1] = (12288, 1), 12288, 16, 32
    pretend(backend, arch)
    out = backend.run(
        cuops.Attention(causal=False, scale=np.log(2)), *map(backend.put, (query, key, np.ones_like(key)))
    )
    np.testing.assert_allclose(backend.get(out), 1, atol=2e-3)


@pytest.mark.parametrize("way", ["shares", "lists"])
@pytest.mark.parametrize("keys", [3000, 100])
def test_device_cuts_only_where_a_work_tile_is_long(emulator_backend, pretend, plant, monkeypatch, way, keys):
    """The sizes of the arrays are the same, and so are the launches."""
    arch, case = like("Hopper, pages", [(100, 100), (70, keys), (70, 3000)], padding=0)
    case.arrays["seq_lens"][2], case.arrays["cu_seqlens_q"][3] = 0, 170
    pretend(emulator_backend, arch, 12)
    monkeypatch.setattr("cuops._ops.attention.plan.ONE_PASS_SEQUENCES", 0 if way == "lists" else 9)
    plant("if (whole) store_rows<Data>", "if (!whole) __builtin_trap(); if (whole) store_rows<Data>")
    with pytest.raises(AssertionError, match="attend on") if keys > 100 else contextlib.nullcontext():
        case.run(emulator_backend)


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
def test_heads_in_sections(backend, pretend, monkeypatch):
    force(monkeypatch, "lists")
    monkeypatch.setattr("cuops._ops.attention.key_value._CACHED_BYTES", 300 * 3 * 128)
    arch, case = like("packed, encoder", [(200, 250), (140, 900), (3, 3)], heads=(6, 6), sizes=(32, 32))
    pretend(backend, arch, 30)
    case.check(backend)


def test_parts_merge_into_the_whole(backend, pretend):
    arch, case = like("packed, encoder", [(20, 90)], padding=0)
    pretend(backend, arch)
    arrays = case.put(backend)
    first = backend.run(case.op, **{**arrays, "cu_seqlens_k": [0, 33]}, return_lse=True)
    rest = {
        "key": arrays["key"][33:],
        "value": arrays["value"][33:],
        "cu_seqlens_k": [0, 57],
        "sinks": backend.put(np.full(2, -np.inf, "float16")),
    }
    second = backend.run(case.op, **{**arrays, **rest}, return_lse=True)
    merged = backend.run(cuops.MergeStates(lse_layout="TH", lse_base="e"), *first, *second)
    assert_close([backend.get(array) for array in merged], case.expected, "float16")


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("decode", "    wait_for_copies<STAGES - 2>();", ""),
        ("mixed", "wait_for_copies<STAGES - 2>();", "wait_for_copies<STAGES - 1>();"),
        ("mixed", "    sync_worker();\n    loader", "loader"),
        ("decode", "  p.pdl.wait_and_release();\n\n  for (u32 base", "for (u32 base"),
    ],
    ids=["no wait", "late wait", "no barrier", "no wait for the partials"],
)
def test_emulator_notices_a_missing_wait(emulator_backend, pretend, plant, monkeypatch, name, old, new):
    force(monkeypatch, "shares")
    arch, case = VARIANTS[name]
    pretend(emulator_backend, arch, 9)
    plant(old, new)
    with pytest.raises(AssertionError, match=r"rows are wrong|previous (kernel|one)"):
        case.check(emulator_backend)


# The first line of each is removed.
HOPPERS_WAITS = {
    "keys": "    shared.key_ring.wait_until_filled(n);\n",
    "values": "    shared.value_ring.wait_until_filled(n);\n",
    "queries": "if (flags & OPENS) shared.query_ring.wait_until_filled(flags / TASK);",
    "scores": "wait_for<PENDING>(scores);",
    "output": "wait_for<0>(output);",
    "an empty buffer": "emptied[n % SIZE].wait(n / SIZE % 2 ^ 1),",
    "the first queries": "    shared.query_ring.wait_until_filled(0);\n",
    "the next work tile": "shared.task_ring.wait_until_filled(tasks);",
    "new barriers": "  __syncthreads();\n  const u32 warp = uniform_warp();",
    "registers": "  wgmma_fence();\n  wgmma<T, ADD>",
}


@pytest.mark.parametrize("name", mostly_variants(HOPPERS_WAITS, "keys", "scores", "an empty buffer"))
def test_emulator_notices_a_missing_wait_on_hopper(emulator_backend, pretend, plant, name):
    variant = "Hopper, pages" if name == "the next work tile" else "Hopper, packed"  # with several warps to a producer
    arch, case = like(variant, LONG, settings={"batch_invariant": True})  # so that all runs on this loop
    pretend(emulator_backend, arch, 1)
    plant(HOPPERS_WAITS[name], HOPPERS_WAITS[name].partition("\n")[2])
    with pytest.raises(AssertionError, match=r"rows are wrong|attend on"):
        for emulator_backend.backwards in (False, True):
            case.check(emulator_backend)
