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

MIXED = [(1, 70), (0, 9), (37, 37), (3, 1), (2, 0), (70, 260)]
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


ENCODER = {"causal": False}
VARIANTS = {
    "packed": (80, Case(MIXED, (2, 1), (64, 40), "bfloat16", padding=5, sinks=True, d_lse=True)),
    "Hopper, packed": (90, Case(LONG, (2, 1), (128, 128), "bfloat16", padding=5)),
    "Hopper, documents": (
        90,
        Case([(400, 400)], (2, 1), (64, 64), form="head major", flashmask=documents(400, 9, 270), settings=ENCODER),
    ),
    "Hopper, heads of 256": (90, Case([(70, 130)], (1, 1), (256, 256), form="batch", settings={"window": 100})),
    "masks for each head": (
        75,
        Case([(100, 200)], (2, 1), (24, 8), form="batch", flashmask=holes(2, 100, 200, 4), settings=ENCODER),
    ),
}
FURTHER = {
    "heads of 128": (80, Case(LONG, (3, 1), (128, 128), settings={"window": (40, 3), **ENCODER})),
    "heads of 80, one stage": (120, Case([(90, 90)] * 2, (2, 2), (80, 80), form="batch", settings={"softcap": 2.0})),
    "heads of 192": (86, Case([(70, 81)], (1, 1), (192, 128), "bfloat16", settings={"scale": -0.1})),
    "heads of 256": (80, Case([(70, 81), (3, 3)], (2, 1), (256, 256))),
    "heads of 512": (75, Case([(1, 20), (18, 35)], (2, 1), (512, 504), sinks=True)),
    "wide values": (89, Case([(40, 70)], (1, 1), (8, 264))),
    "left pads": (75, Case([(50, 140), (50, 9), (50, 0)], (2, 1), form="head major", sinks=True)),
    "causal FlashMask": (80, Case([(300, 300)] * 2, (4, 2), form="batch", flashmask=holes(2, 300, 300, 2))),
    "Hopper, left pads": (90, Case([(50, 270), (50, 9), (50, 0)], (2, 1), (40, 64), form="head major", d_lse=True)),
    "Hopper, heads of 72": (90, Case(LONG, (3, 1), (72, 88), sinks=True, settings={"softcap": 2.0, "window": 150})),
    "Hopper, heads of 192": (90, Case(MIXED, (2, 1), (192, 128), "bfloat16", settings={"scale": -0.1})),
    "Hopper, wide values": (90, Case([(70, 140)], (2, 1), (24, 136), settings=ENCODER)),
    "Hopper, any order": (90, Case([(70, 520)], (1, 1), settings={"deterministic": False, **ENCODER})),
    "Hopper, masks for each head": (
        90,
        Case([(260, 520)], (2, 1), (32, 72), form="batch", flashmask=holes(2, 260, 520, 4), settings=ENCODER),
    ),
}
ALL = VARIANTS | FURTHER
NAMES = [*VARIANTS, *[pytest.param(name, marks=pytest.mark.variant) for name in FURTHER]]
ON_KERNELS = ["emulator", pytest.param("cupy", marks=pytest.mark.gpu)]


@pytest.fixture
def side_by_side(monkeypatch):
    """Under the emulator, the main kernel's blocks run at once, and so have to wait for each other."""
    if Emulator().problem() is None:
        monkeypatch.setattr("emulator.EMULATOR.side_by_side", ("differentiate",))


def split_groups(monkeypatch, split):
    monkeypatch.setattr(plan, "PARALLEL_TASKS", 10**6 if split else 1)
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
    pretend(backend, arch, 3)
    case.check(backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ALL)
def test_this_gpus_own_plans(gpu_backend, name):
    ALL[name][1].check(gpu_backend)
