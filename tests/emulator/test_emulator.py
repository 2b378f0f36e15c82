"""The emulator finds faults that are planted in the real kernels, which pass without them."""

import contextlib

import numpy as np
import pytest
import samples
from backends import Emulator, EmulatorBackwards

import cuops
from cuops._arrays import Layout
from cuops._core.specialise import forget_calls
from cuops._runtime.fields import field_checks
from cuops._runtime.plan import H100

pytestmark = pytest.mark.usefixtures("emulator_backend")
STORE = "void store(T* to, const Vec<T, N>& values) {"


@pytest.fixture
def emulator():
    import emulator

    return emulator


def run(sample, backend, **placement):
    placed = sample.on(backend, **placement)
    placed.check(backend.run(placed), backend.get)
    backend.check_guards()


@pytest.mark.parametrize("sign", ["+", "-"], ids=["after the end", "before the start"])
def test_overrun(emulator, plant, sign):
    run(samples.make("rotary"), Emulator())
    plant(STORE, f"{STORE} to {sign}= N;")
    with pytest.raises(emulator.KernelError, match=r"(?s)AddressSanitizer.*WRITE of size"):
        run(samples.make("rotary"), Emulator())


def test_missing_bounds_check(emulator, plant):
    plant("return u64(index) < u64(size);", "return true;")
    with pytest.raises(emulator.KernelError, match=r"(?s)AddressSanitizer.*READ of size"):
        Emulator().run(samples.make("rotary").spoiled().on(Emulator()))


def test_overrun_into_the_gaps_of_a_view(plant):
    """ASan sees only the two ends of a view. The guard bytes see the rest."""
    backend = Emulator()
    plant(STORE, f"{STORE} to += N;")
    query = backend.put(np.ones((2, 2), np.float32), gaps=2)
    with pytest.raises(IndexError):  # the bad position keeps the kernel from the last row
        backend.run(cuops.FusedRotary(2), query, None, [0, 1], backend.put(samples.rope_table(1, 2)))
    with pytest.raises(AssertionError, match="a byte outside a view"):
        backend.check_guards()


def test_misaligned_access(monkeypatch, emulator):
    run(samples.make("rotary"), Emulator(), gaps=1, shift=1)
    monkeypatch.setattr("cuops._arrays.Layout.width", property(lambda layout: 16 // layout.itemsize))
    forget_calls()
    with pytest.raises(emulator.KernelError, match="misaligned address"):
        run(samples.make("rotary"), Emulator(), gaps=1, shift=1)


def test_missing_barrier(plant):
    def is_right(backend):
        offsets, pairs = [0, 20_000], np.arange(20_000).repeat(2) - 19_499
        pairs[15] = 500  # query 7 sees all keys, and the others follow the causal rule
        mask = backend.run(cuops.AttnMaskQ(), backend.put(offsets), [0, 500], backend.put(pairs))
        return (backend.get(mask)[0, 0, :, 3] == 7).all()

    assert is_right(Emulator())
    assert is_right(EmulatorBackwards())
    plant("= through_lane;\n  __syncthreads();", "= through_lane;")
    assert not (is_right(Emulator()) and is_right(EmulatorBackwards()))


def test_shuffle_after_part_of_a_warp_has_returned(emulator, plant):
    plant("  begin_kernel(p.pdl);", "  begin_kernel(p.pdl); if (threadIdx.x == 7) return;")
    with pytest.raises(emulator.KernelError, match="a warp shuffles after some of its threads have returned"):
        run(samples.make("mask"), Emulator())


@pytest.mark.parametrize("name", ["rotary", "mask", "merge", "cache_append", "fp8_einsum"])
def test_access_before_the_pdl_wait(emulator, plant, name):
    plant("wait_for_previous_kernel();", ";")
    with pytest.raises(emulator.KernelError, match="before the wait for the previous kernel"):
        run(samples.make(name), Emulator())


@pytest.mark.parametrize(
    ("name", "old", "new", "when"),
    [
        ("rotary", "if (release >= AFTER_WAIT)", "if (release >= NEVER)", "after"),
        (
            "mask_stops",
            "  p.pdl.wait_and_release();  //",
            "launch_dependents(), wait_for_previous_kernel(); //",
            "before",
        ),
    ],
    ids=["by a call's last kernel", "before the wait"],
)
def test_release_that_comes_too_early(emulator, monkeypatch, plant, name, old, new, when):
    monkeypatch.setattr(emulator.EMULATOR, "gpu", H100._replace(multiprocessors=1))
    run(samples.make(name), Emulator())
    plant(old, new)
    with pytest.raises(emulator.KernelError, match=f"releases the next kernel too early, {when} its wait"):
        run(samples.make(name), Emulator())


def test_read_of_unwritten_shared_memory(plant):
    """With zeros there, the sums would be right."""
    plant("warp_totals[warp][i][lane] = total[i];", "if (warp < 2) warp_totals[warp][i][lane] = total[i];")
    with pytest.raises(AssertionError, match="nan for"):
        run(samples.make("fp8_einsum"), Emulator())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    wgmma_commit();", ""),
        ("    wgmma_wait<0>();", ""),
        ("i < RUN ? wgmma_wait<1>()", "i < RUN ? wgmma_wait<2>()"),
        ("shared.full[at.stage].arrive_after_copies();", "shared.full[at.stage].arrive();"),
        ("      shared.full[at.stage].wait(at.phase);", ""),
        ("      shared.empty[at.stage].wait(at.phase ^ 1);\n      full", "full"),
        ("  p.pdl.wait_and_release();", ""),
        ("Cursor at;", "Cursor at;"),
    ],
    ids=["commit", "wgmma wait", "late wgmma wait", "cp.async wait", "full", "empty", "PDL wait", "none"],
)
def test_hopper_pipeline_needs_each_wait(emulator, monkeypatch, plant, old, new):
    monkeypatch.setattr(emulator.EMULATOR, "gpu", H100._replace(multiprocessors=1))
    plant(old, new)
    with (
        pytest.raises(AssertionError, match=r"differ; at|einsum_hopper on") if old != new else contextlib.nullcontext()
    ):
        run(samples.make("fp8_einsum_long"), Emulator())


@pytest.mark.parametrize(
    "change",
    [
        lambda fields: {**fields, "queries": 1.0},
        lambda fields: dict(reversed(fields.items())),
        lambda fields: {name: value for name, value in fields.items() if name != "keys"},
        lambda fields: {**fields, "visible": Layout.null("int32")},
    ],
    ids=["type", "order", "missing", "element size"],
)
def test_fields_that_differ_from_the_struct_do_not_compile(monkeypatch, change):
    monkeypatch.setattr("cuops._runtime.plan.field_checks", lambda fields: field_checks(change(fields)))
    with pytest.raises(RuntimeError, match="static assertion failed"):
        run(samples.make("mask_to_dense"), Emulator())
