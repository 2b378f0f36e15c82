"""Attention's gradients against float64 autograd, with NaN in all that nothing sees.

Each combination of compiled-in options costs the emulator two builds, so the variants cover them pairwise.
"""

import dataclasses

import numpy as np
import pytest
from backends import Emulator, NumPy, assert_same_bits
from gradient_oracle import Case
from hypothesis import given
from hypothesis import strategies as st

from cuops._core.specialise import forget_calls
from cuops._ops.attention.backward import plan

MIXED = [(1, 70), (0, 9), (37, 37), (3, 1), (2, 0), (130, 260)]
LONG = [(5, 3), (0, 9), (130, 300), (7, 0)]


def documents(tokens, *ends):
    """A causal FlashMask of two columns, as `AttnMaskQ` makes it."""
    key = np.arange(tokens)
    return np.stack([np.array([*ends, tokens])[np.searchsorted(ends, key, side="right")], key], 1)[None, None]


def holes(heads, queries, keys, columns):
    """Ranges that change every 128 keys, give or take a few queries: whole tiles are hidden, and parts of others."""
    rng = np.random.default_rng(1)
    bounds = np.sort(rng.integers(-queries // 4, queries * 5 // 4, (1, heads, keys // 128 + 1, columns)))
    return np.int32(bounds.repeat(128, axis=2)[:, :, :keys] + rng.integers(0, 3, (1, heads, keys, columns)))


ENCODER, DROPOUT = {"causal": False}, {"dropout": 0.3}
VARIANTS = {
    "packed": (80, Case(MIXED, (2, 1), (64, 40), "bfloat16", padding=5, sinks=True, d_lse=True)),
    "Hopper, packed": (90, Case(LONG, (2, 1), (128, 128), "bfloat16", padding=5)),
    "Hopper, documents": (
        90,
        Case([(400, 400)], (2, 1), (64, 64), form="head major", flashmask=documents(400, 9, 270), settings=ENCODER),
    ),
    "Hopper, heads of 256": (90, Case([(70, 130)], (1, 1), (256, 256), form="batch", settings={"window": 100})),
    "Hopper, ALiBi, dropout": (90, Case(LONG, (2, 1), (64, 64), alibi=True, settings=DROPOUT | ENCODER)),
    "masks for each head": (
        75,
        Case([(100, 200)], (2, 1), (24, 8), form="batch", flashmask=holes(2, 100, 200, 4), settings=ENCODER),
    ),
}
FURTHER = {
    "ALiBi, dropout": (80, Case(MIXED, (3, 1), sinks=True, alibi=True, settings=DROPOUT | {"softcap": 2.0})),
    "Hopper, dropout": (90, Case(MIXED, (2, 2), (128, 128), "bfloat16", d_lse=True, settings=DROPOUT)),
    "Hopper, dropout, wide": (90, Case([(70, 140)] * 2, (1, 1), (256, 256), form="batch", settings=DROPOUT)),
    "heads of 128": (80, Case(LONG, (3, 1), (128, 128), settings={"window": (40, 3), **ENCODER})),
    "heads of 80, one stage": (120, Case([(90, 90)] * 2, (2, 2), (80, 80), form="batch", settings={"softcap": 2.0})),
    "heads of 192": (86, Case([(70, 81)], (1, 1), (192, 128), "bfloat16", settings={"scale": -0.1})),
    "heads of 256": (80, Case([(70, 81), (3, 3)], (2, 1), (256, 256))),
    "heads of 512": (75, Case([(1, 20), (18, 35)], (2, 1), (512, 504), sinks=True)),
    "wide values": (89, Case([(40, 70)], (1, 1), (8, 264))),
    "left pads": (75, Case([(50, 140), (50, 9), (50, 0)], (2, 1), form="head major", sinks=True)),
    "causal FlashMask": (80, Case([(300, 300)] * 2, (4, 2), form="batch", flashmask=holes(2, 300, 300, 2))),
    "Hopper, left pads": (90, Case([(50, 270), (50, 9), (50, 0)], (2, 1), (40, 64), form="head major", d_lse=True)),
    "left pads, dropout": (80, Case([(50, 140), (50, 9)], form="head major", settings=DROPOUT)),
    "Hopper, documents, dropout": (
        90,
        Case([(400, 400)], form="head major", flashmask=documents(400, 9, 270), settings=DROPOUT | ENCODER),
    ),
    "Hopper, heads of 72": (90, Case(LONG, (3, 1), (72, 88), sinks=True, settings={"softcap": 2.0, "window": 150})),
    "Hopper, heads of 192": (90, Case(MIXED, (2, 1), (192, 128), "bfloat16", settings={"scale": -0.1})),
    "Hopper, pairs, packed": (90, Case([(5, 3), (140, 400), (130, 70)], (2, 1), (192, 128), padding=5, sinks=True)),
    "Hopper, pairs, documents": (
        90,
        Case([(300, 300)], (2, 1), (136, 256), form="batch", flashmask=documents(300, 9, 200), settings=ENCODER),
    ),
    "Hopper, wide values": (90, Case([(70, 140)], (2, 1), (24, 136), settings=ENCODER)),
    "Hopper, sliding": (90, Case([(520, 520)], (4, 2), settings={"window": 70})),
    "Hopper, any order": (90, Case([(70, 520)], (1, 1), settings={"deterministic": False, **ENCODER})),
    "Hopper, masks for each head": (
        90,
        Case([(260, 520)], (2, 1), (32, 72), form="batch", flashmask=holes(2, 260, 520, 4), settings=ENCODER),
    ),
}
ALL = VARIANTS | FURTHER
NAMES = [*VARIANTS, *[pytest.param(name, marks=pytest.mark.variant) for name in FURTHER]]
ON_KERNELS = ["emulator", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def without_repair(monkeypatch):
    """A missing wait shows as NaN, and the last kernel would compute those rows again."""
    monkeypatch.setattr(plan, "_hides_pairs", lambda problem: False)


@pytest.fixture
def side_by_side(monkeypatch):
    """Under the emulator, the main kernel's blocks run at once, and so have to wait for each other. Warps drift."""
    if Emulator().problem() is None:
        monkeypatch.setattr("emulator.EMULATOR.side_by_side", ("differentiate",))
        monkeypatch.setattr("emulator.EMULATOR.runs_ahead", True)


def split_groups(monkeypatch, way):
    """`way` is "whole", or how the splits of a group add up their sums: "in turn" or "apart"."""
    monkeypatch.setattr(plan, "PARALLEL_TASKS", 1 if way == "whole" else 10**6)
    monkeypatch.setattr(plan, "APART_BYTES", 2**30 if way == "apart" else 0)
    monkeypatch.setattr(plan, "LEAST_APART", 2 if way == "apart" else plan.LEAST_APART)
    forget_calls()


def like(name, lengths, **changes):
    """A variant's compiled-in options on other lengths."""
    arch, case = ALL[name]
    return arch, dataclasses.replace(case, lengths=lengths, **changes)


@pytest.mark.parametrize("name", ALL)
def test_numpy_path(name):
    ALL[name][1].check(NumPy())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wide_dtypes_on_the_host(dtype):
    settings = {"window": 300, "softcap": 3.0}
    Case([*MIXED, (300, 600)], (16, 2), (8, 16), dtype, sinks=True, d_lse=True, settings=settings).check(NumPy())


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
@pytest.mark.parametrize("name", NAMES)
def test_blocks_that_take_turns(backend, pretend, side_by_side, name):
    arch, case = ALL[name]
    pretend(backend, arch, 4)
    case.check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_this_gpus_own_plans(gpu_backend, name):
    ALL[name][1].check(gpu_backend)


@pytest.mark.parametrize("backend", [*ON_KERNELS, "emulator_backwards"], indirect=True)
@pytest.mark.parametrize(
    "name", ["packed", "Hopper, packed", pytest.param("Hopper, pairs, packed", marks=pytest.mark.variant)]
)
@pytest.mark.parametrize("way", ["whole", "in turn", "apart"])
def test_bits_do_not_depend_on_which_blocks_run(backend, pretend, monkeypatch, request, name, way):
    """One block alone must not wait for another. Under the emulator, the first of several is alone as well."""
    arch, case = like(name, [(130, 260), (3, 3)])
    split_groups(monkeypatch, way)
    pretend(backend, arch, 1 if backend.on_device and not isinstance(backend, Emulator) else 2)
    alone = case.run(backend)
    case.assert_close(alone)
    request.getfixturevalue("side_by_side")
    pretend(backend, arch, 4)
    for actual, expected in zip(case.run(backend), alone, strict=True):
        assert_same_bits(actual, expected)


EDGES = st.sampled_from([0, 1, 2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257])


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
@pytest.mark.parametrize("name", ["packed", "Hopper, packed"])
@given(st.lists(st.tuples(EDGES, EDGES), min_size=1, max_size=2), st.data())
def test_lengths_either_side_of_every_boundary(backend, pretend, name, lengths, data):
    window = data.draw(st.sampled_from([None, 1, 2, 64, 65, 66, (129, 0), (1, 63), (0, 129)]))
    arch, case = like(name, lengths, settings={"window": window, "causal": data.draw(st.booleans())})
    pretend(backend, arch, 2)
    case.check(backend)
    backend.check_guards()  # which lets go of the arrays


@pytest.mark.parametrize("backend", ON_KERNELS, indirect=True)
def test_more_sequences_than_a_block_has_threads(backend, pretend):
    arch, case = like("packed", [(0, 0)] * 250 + [(3, 3), (0, 2)] * 5 + [(20, 140)])
    pretend(backend, arch, 2)
    case.check(backend)


@pytest.mark.parametrize("backend", ["numpy", *ON_KERNELS], indirect=True)
def test_batch_invariant_bits(backend, pretend, monkeypatch):
    arch, case = like("packed", [(140, 140), (9, 9)], settings={"batch_invariant": True})
    pretend(backend, arch)
    results = []
    for way in ("whole", "apart"):  # as beside many other sequences, and beside none
        split_groups(monkeypatch, way)
        results.append(case.run(backend))
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


def test_hidden_tiles_get_no_step(emulator_backend, pretend, plant):
    """Three documents of a tile each."""
    arch, case = like("Hopper, documents", [(384, 384)], flashmask=documents(384, 128, 256))
    pretend(emulator_backend, arch)
    plant(
        "u32 flags = FINISHED,",
        "if (place.exists() && place.first_query != task.first_key) __builtin_trap();\nu32 flags = FINISHED,",
    )
    case.check(emulator_backend)


@pytest.mark.parametrize(("kind", "slides"), [("window", True), ("FlashMask of a window", True), ("documents", False)])
def test_order_of_steps_under_a_sliding_window(
    emulator_backend, pretend, plant, side_by_side, monkeypatch, kind, slides
):
    key = np.arange(520)
    arch, case = {
        "window": like("packed", [(520, 520)], settings={"window": 70}),
        "FlashMask of a window": like("Hopper, documents", [(520, 520)], flashmask=np.c_[key + 70, key][None, None]),
        "documents": like("Hopper, documents", [(520, 520)], flashmask=documents(520, 300)),
    }[kind]
    split_groups(monkeypatch, "whole")
    pretend(emulator_backend, arch)
    plant("const bool by_head =", f"if (task.is_head_by_head != {int(slides)}) __builtin_trap(); const bool by_head =")
    case.check(emulator_backend)


def wait(name, old, new="", always=False):
    return pytest.param(name, old, new, marks=[pytest.mark.variant] * (not always), id=f"{name}: {old.strip()[:50]}")


TURN = "if (value / 2 == own || !(ORDERED || is_first || is_last)) return;"
WAITS = [
    wait("packed", TURN, "return;", always=True),
    wait("Hopper, packed", "< task.split * WARPS", "< 0"),
    wait("packed", "commit_copies(), wait_for_copies<0>();", "commit_copies(), wait_for_copies<1>();"),
    wait("packed", "__syncthreads();  // the step's tiles", "//"),
    wait("packed", "__syncthreads();  // the weights", "//"),
    wait("packed", "__syncthreads();  // the keys", "//"),
    wait("heads of 80, one stage", "if (STAGES == 1) __syncthreads(),", "if (STAGES == 1)"),
    wait("Hopper, packed", TURN, "return;"),
    wait("Hopper, packed", "    wait_for_bulk_writes();\n", always=True),
    wait("Hopper, packed", "shared.round_ring.wait_until_filled(number);"),
    wait("Hopper, packed", "shared->fetched[writer].wait(number / WRITERS % 2);"),
    wait("Hopper, packed", "shared->query_ring.wait_until_filled(n);"),
    wait("Hopper, packed", "shared->d_out_ring.wait_until_filled(n);", ";"),
    wait("Hopper, packed", "shared->key_ring.wait_until_filled(task);", ";"),
    wait("Hopper, packed", "shared.step_ring.wait_until_filled(n);"),
    wait("Hopper, packed", "emptied[n % SIZE].wait(n / SIZE % 2 ^ 1),"),
    wait("Hopper, packed", "meet_at(CONSUMERS_MEET, CONSUMER_THREADS);", "__syncwarp();"),
    wait("Hopper, packed", "wait_for<1>(scores);"),
    wait("Hopper, packed", "wait_for<WIDE ? 0 : 1>(d_probabilities);"),
    wait("Hopper, packed", "wait_for<1>(d_query),"),
    wait("Hopper, packed", "wait_for<0>(d_key), wait_for<0>(d_value),"),
    wait("Hopper, heads of 256", "    wait_for<0>(d_key), shared", "shared"),
    wait("Hopper, heads of 256", "wait_for<1>(d_value),"),
    wait("Hopper, heads of 192", "wait_for<1>(d_query[0]),"),
    wait("Hopper, pairs, packed", "shared->received[n % 2].wait(n / 2 % 2);"),
    wait("Hopper, pairs, packed", "number + WRITERS - BUFFERS", "number"),
    wait("Hopper, heads of 256", "wait_for<0>(d_query[BLOCK_ROUNDS - 1]);"),
]


@pytest.mark.parametrize(("name", "old", "new"), WAITS)
def test_emulator_notices_a_missing_wait(emulator_backend, pretend, plant, side_by_side, monkeypatch, name, old, new):
    arch, case = ALL[name]
    split_groups(monkeypatch, "in turn")
    pretend(emulator_backend, arch, 4 if "pairs" in name else 3)
    plant(old, new)
    with pytest.raises(AssertionError, match=r"rows are wrong|differentiate on"):
        for emulator_backend.backwards in (False, True):
            case.check(emulator_backend)
