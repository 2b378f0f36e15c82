"""OutputProjection's one kernel on Hopper, against float64 and against the bits of the two that it replaces."""

import fp8_oracle as fp8
import numpy as np
import pytest
import samples
from backends import BFLOAT16, assert_same_bits
from test_projection import assert_close, checkpoint

from cuops import Fp8Einsum, InverseRopeQuant, OutputProjection
from cuops._ops.fp8 import projection_plan

on_devices = pytest.mark.parametrize(
    "backend",
    ["emulator", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("cupy", "torch"))],
    indirect=True,
)


@pytest.fixture
def fuse(backend, pretend, monkeypatch):
    """Always, with tiles of one width, and on two clusters, which so take several."""

    def fuse(width):
        pretend(backend, 90, 8)
        monkeypatch.setattr(projection_plan, "_WAVE_TIMES", {width: 0})

    return fuse


class Case:
    def __init__(self, tokens, groups, columns, heads, size, rotary_dim=64, dtype=BFLOAT16, scale_format="float32"):
        rng = np.random.default_rng(0)
        self.groups, self.table, self.scale_format = groups, fp8.rotary_table(16, rotary_dim), scale_format
        self.codes, self.scales = checkpoint(groups, columns, heads * size, scale_format)
        gains = np.exp2(rng.integers(-6, 6, (tokens, groups * heads, size // 128))).repeat(128, 2)
        self.o = (rng.normal(size=gains.shape) * gains).astype(dtype)
        self.positions = rng.integers(16, size=tokens)

    def run(self, backend, **placement):
        put, scales = backend.put, fp8.in_format(self.scales, self.scale_format)
        op = OutputProjection(put(self.codes), put(scales), self.groups)
        arguments = put(self.o, **placement), put(self.positions), put(self.table)
        out = put(np.zeros((len(self.o), self.groups, len(self.codes) // self.groups), BFLOAT16), gaps=8)
        assert op.plan(*arguments, out=out).kernel == "projection_hopper"
        return backend.get(backend.run(op, *arguments, out=out))

    def by_group(self, array):
        return array.reshape(self.groups, -1, array.shape[1])

    def in_two_steps(self, backend):
        put = backend.put
        a = InverseRopeQuant(self.groups)(put(self.o), put(self.positions), put(self.table))
        return backend.get(
            backend.run(Fp8Einsum(), a, (put(self.by_group(self.codes)), put(self.by_group(self.scales))))
        )

    def expected(self):
        a = fp8.unrotate(self.o, self.positions, self.table).reshape(len(self.o), self.groups, -1)
        w = self.by_group(fp8.dequantize(self.codes, self.scales, 128))
        return np.einsum("bhr,hdr->bhd", fp8.dequantize(*fp8.quantize(a)), w, optimize=True)


@on_devices
@pytest.mark.parametrize(
    ("width", "case", "placement"),
    [
        (256, Case(70, 2, 1024, 1, 384), {}),
        (128, Case(131, 1, 512, 5, 256, 130, np.float16, "int32"), {"gaps": 8, "order": (1, 0, 2)}),
        (128, Case(65, 3, 1024, 1, 128, 0), {}),
    ],
    ids=["wide tiles", "a long sum", "a sum of one block"],
)
def test_against_float64(backend, fuse, width, case, placement):
    fuse(width)
    assert_close(case.run(backend, **placement), case.expected(), error=5e-3)


@on_devices
def test_special_values_give_the_bits_of_two_steps(backend, fuse):
    case = Case(70, 2, 512, 2, 256)
    case.o[0], case.o[1, 0, 5], case.o[33, 3, 250], case.o[69, 1] = 0, np.inf, np.nan, 1e-30
    fuse(128)
    result = case.run(backend)
    assert np.isnan(result.astype(np.float32)).any(2).nonzero()[0].tolist() == [1, 33]
    assert_same_bits(result, case.in_two_steps(backend))


@on_devices
def test_a_bad_position(backend, fuse):
    case = Case(70, 2, 512, 2, 256)
    case.positions[68] = 2**32
    fuse(128)
    with pytest.raises(IndexError, match=f"position_ids holds {2**32} at token 68"):
        case.run(backend)


@pytest.mark.parametrize(
    "change",
    [lambda o: o.astype(np.float32), lambda o: o[::-1], lambda o: np.pad(o, ((0, 0), (0, 0), (0, 4)))[..., :128]],
)
def test_what_the_tma_cannot_fetch_takes_two_kernels(change):
    op, o = OutputProjection(*checkpoint(2, 512, 128), 2), np.zeros((2048, 2, 128), BFLOAT16)
    rest = np.zeros(2048, np.int32), fp8.rotary_table(1, 64)
    assert [op.plan(each, *rest).kernel for each in (o, change(o))] == ["projection_hopper", "einsum_hopper"]


def test_out_that_overlaps_o_takes_two_kernels():
    op, rows = OutputProjection(*checkpoint(2, 512, 512), 2), np.zeros((4096, 2, 512), BFLOAT16)
    arguments = rows[:2048], np.zeros(2048, np.int32), fp8.rotary_table(1, 64)
    kernels = [op.plan(*arguments, out=out).kernel for out in (rows[2048:], rows[2047:-1], rows[-2:2046:-1])]
    assert kernels == ["projection_hopper", "einsum_hopper", "einsum_hopper"]


def test_warm_up_without_tokens_compiles_it():
    plans = samples.make("output_projection_out", 0).job().alternatives(samples.gpu(90))
    assert "projection_hopper" in [plan.kernel for plan in plans]


def test_every_run_at_model_size_has_the_bits_of_two_steps(gpu_backend):
    """All clusters take several tiles, and no call waits for the one before."""
    case, put = Case(4099, 2, 1024, 8, 512), gpu_backend.put
    op, arguments = (
        OutputProjection(put(case.codes), put(case.scales), 2),
        (put(case.o), put(case.positions), put(case.table)),
    )
    expected = case.in_two_steps(gpu_backend)
    for result in [op(*arguments) for _ in range(20)]:
        assert_same_bits(gpu_backend.get(result), expected)


@pytest.mark.parametrize("backend", ["emulator"], indirect=True)
@pytest.mark.parametrize(
    "wait",
    [
        "shared.fetcher.fetched[at.stage].wait(at.phase);",
        "ring.empty[at.stage].wait(at.phase ^ 1);",
    ],
)
def test_emulator_notices_a_missing_wait(backend, fuse, plant, wait):
    case = Case(70, 3, 512, 4, 256)
    fuse(128)
    expected = case.run(backend)
    plant(wait, "")
    with pytest.raises(AssertionError, match=r"projection_hopper on|differ; at"):
        assert_same_bits(case.run(backend), expected)
