"""LatentAttention and SparseAttention against float64, on both loops and in every format."""

import dataclasses
import functools

import numpy as np
import pytest
from backends import NumPy, assert_same_bits
from hypothesis import given
from hypothesis import strategies as st
from latent_oracle import Dense, Sparse
from schedules import WAYS, force, mostly_variants, require_teams, runs

MIXED = [(1, 70), (0, 9), (5, 5), (3, 1), (1, 0), (2, 140)]
DECODES = [(1, 200), (1, 0), (1, 33)]
WIDE = {"heads": 20, "sizes": (160, 128)}

# Each option on each loop, with the GPU that is planned for.
VARIANTS = {
    "decode": (75, Dense, (DECODES, False, 2), {"page_size": 3}),
    "mixed": (80, Dense, (MIXED, True, 3), {"heads": 6, "dtype": "bfloat16", "split": 64, "gaps": 1}),
    "FP8": (86, Dense, (MIXED,), {"kind": "fp8", "sizes": (160, 128), "gaps": 1, "settings": {"causal": False}}),
    "FP8, bfloat16, odd heads": (89, Dense, (DECODES,), {"kind": "fp8", "dtype": "bfloat16", "heads": 37}),
    "full size": (75, Dense, ([(1, 40), (2, 20)],), {"sizes": (576, 512), "page_size": 1}),
    "V3.2, pages": (80, Dense, (DECODES, False), {"kind": "v32", "sizes": (576, 192), "page_size": 19}),
    "lists": (75, Sparse, (4, (131, 1), (True, False)), {"sinks": True, "index_type": np.int64, "heads": 34}),
    "V3.2, lists": (90, Sparse, (3, (70,)), {"kind": "v32", "exact": True, "sizes": (576, 512), "split": 512}),
    "V4, lists": (120, Sparse, (3, (9, 70), (True, True)), {"kind": "v4", "heads": 20, "sinks": True, "gaps": 1}),
    "wide, decode": (90, Dense, (DECODES, False, 1), {"heads": 66, "sizes": (128, 128), "page_size": 64}),
    "wide, mixed": (90, Dense, (MIXED, True, 2), {**WIDE, "split": 136, "page_size": 5}),
    "wide, FP8": (90, Dense, (DECODES,), {**WIDE, "kind": "fp8", "dtype": "bfloat16"}),
    "wide, lists": (90, Sparse, (4, (150, 70), (True, True)), {**WIDE, "sinks": True}),
    "wide, V3.2": (90, Sparse, (2, (70,)), {"kind": "v32", "heads": 17, "sizes": (576, 512), "exact": True}),
    "wide, V4": (90, Sparse, (3, (5, 65)), {"kind": "v4", "heads": 17, "sizes": (512, 256), "sinks": True}),
}


@functools.cache
def variant(name):
    arch, kind, arguments, options = VARIANTS[name]
    return arch, kind(*arguments, **options)


@pytest.fixture
def cut_everything(monkeypatch):
    force(monkeypatch, "shares")


@pytest.mark.parametrize("name", VARIANTS)
def test_numpy_path(name):
    variant(name)[1].check(NumPy())


RUNS = [
    run
    for name, (arch, kind, _, _) in VARIANTS.items()
    for way in WAYS
    if (way != "lists" or kind is Dense) and (way != "teams" or arch >= 90)  # a latent team is a cluster
    for run in runs(name, way)
]


@pytest.mark.parametrize(("name", "way", "backend"), RUNS, indirect=["backend"])
def test_each_way_to_hand_out_work(backend, pretend, monkeypatch, name, way):
    arch, case = variant(name)
    pretend(backend, arch, WAYS[way])
    require_teams(monkeypatch) if way == "teams" else force(monkeypatch, way)
    case.check(backend)


@pytest.mark.parametrize("name", VARIANTS)
def test_this_gpus_own_plans(gpu_backend, name):
    variant(name)[1].check(gpu_backend)


EDGES = st.sampled_from([0, 1, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 128, 129, 193])
FEW_BACKENDS = ["numpy", "emulator", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("backend", FEW_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", ["mixed", "wide, mixed"])
@given(st.lists(st.tuples(st.integers(0, 4), EDGES), min_size=1, max_size=3), st.sampled_from([1, 2, 7]))
def test_lengths_either_side_of_every_boundary(backend, pretend, cut_everything, name, lengths, multiprocessors):
    arch, case = variant(name)
    pretend(backend, arch, multiprocessors)
    dataclasses.replace(case, lengths=lengths).check(backend, max_query_len=9)


@pytest.mark.parametrize("backend", FEW_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", ["lists", "wide, lists"])
@pytest.mark.parametrize("widths", [(0, 0), (1, 0), (0, 64), (63, 2), (64, 65)])
def test_lists_either_side_of_every_boundary(backend, pretend, cut_everything, name, widths):
    arch, case = variant(name)
    pretend(backend, arch, 7)
    dataclasses.replace(case, widths=widths, tokens=2).check(backend)


@pytest.mark.parametrize("backend", FEW_BACKENDS, indirect=True)
@pytest.mark.parametrize("name", ["mixed", "wide, mixed"])
def test_prefill_beside_a_long_context(backend, pretend, name):
    """The device cuts no keys in the first batch, and some in the second."""
    arch, case = variant(name)
    pretend(backend, arch, 2)
    for lengths in ([(40, 40), (1, 9)], [(40, 40), (1, 1500)]):
        dataclasses.replace(case, lengths=lengths).check(backend)


@pytest.mark.parametrize("name", ["mixed", "wide, mixed"])
def test_batch_invariance_of_pages(backend, pretend, cut_everything, name):
    arch, case = variant(name)
    pretend(backend, arch, 7)
    case = dataclasses.replace(case, lengths=[(2, 150), (1, 70), (9, 9)], settings={"batch_invariant": True})
    together, arrays = (
        case.run(backend),
        {"block_table": case.table[:1, :-1], "seq_lens": [150], "cu_seqlens_q": [0, 2]},
    )
    alone = case.run(backend, max_query_len=1, **{name: backend.put(np.int32(a)) for name, a in arrays.items()})
    for a, b in zip(together, alone, strict=True):
        assert_same_bits(a[:2], b[:2])


@pytest.mark.parametrize("name", ["lists", "wide, lists"])
def test_batch_invariance_of_lists(backend, pretend, cut_everything, name):
    arch, case = variant(name)
    pretend(backend, arch, 7)
    case = dataclasses.replace(case, settings={"batch_invariant": True})
    together = case.run(backend)
    case.query, case.lists = case.query[3:], [(c, s[3:], n if n is None else n[3:]) for c, s, n in case.lists]
    for a, b in zip(together, case.run(backend), strict=True):
        assert_same_bits(a[3:], b)


# The first line of each is removed.
WAITS = {
    "copies": ("mixed", "    wait_for_copies<STAGES - 2>();\n"),
    "a tile": ("mixed", "    __syncthreads();\n    copy_tile"),
    "the other halves": ("mixed", "    __syncthreads();\n\n    Scores scores;"),
    "a wide tile": ("wide, mixed", "  shared.tile_ring.wait_until_filled(n);\n"),
    "queries": ("wide, mixed", "    if (!work.keys.is_empty()) shared.query_ring.wait_until_filled(work_tiles++);\n"),
    "probabilities": ("wide, mixed", "      shared.probability_ring.wait_until_filled(tiles);\n"),
    "an empty buffer": ("wide, mixed", "emptied[n % SIZE].wait(n / SIZE % 2 ^ 1),"),
}


@pytest.mark.parametrize("name", mostly_variants(WAITS, "a tile", "probabilities"))
def test_emulator_notices_a_missing_wait(emulator_backend, pretend, plant, name):
    (arch, case), text = variant(WAITS[name][0]), WAITS[name][1]
    pretend(emulator_backend, arch, 1)
    plant(text, text.partition("\n")[2])
    with pytest.raises(AssertionError, match=r"rows are wrong|attend on"):
        for emulator_backend.backwards in (False, True):
            case.check(emulator_backend)
