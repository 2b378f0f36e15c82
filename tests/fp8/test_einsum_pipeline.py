"""The Hopper einsum's pipeline under the emulator, in every tiling that a plan can pick."""

import fp8_oracle as fp8
import numpy as np
import pytest
from backends import FP8, assert_same_bits

import cuops
from cuops._ops.fp8 import einsum_plan
from cuops._runtime.plan import H100

TILINGS = sorted(
    {
        einsum_plan.choose_tiling(2**tokens, groups, 1024, 32, 132, overlapped)
        for tokens in range(15)
        for groups in (1, 2, 4, 8, 16)
        for overlapped in (False, True)
    }
)


def operand(random, groups, rows, scale_rows, blocks):
    """Small integers and powers of two, so that every order of summing gives the same bits."""
    values = random.integers(-3, 4, (groups, rows, 128 * blocks)).astype(np.float32).astype(FP8)
    return values, np.exp2(random.integers(-2, 3, (groups, scale_rows, blocks))).astype(np.float32)


@pytest.fixture
def check(emulator_backend, monkeypatch):
    from emulator import EMULATOR

    # Two multiprocessors, so that blocks take several tiles and their rings wrap around within a tile and between two.
    monkeypatch.setattr(EMULATOR, "gpu", H100._replace(multiprocessors=2))
    random, op, put = np.random.default_rng(0), cuops.Fp8Einsum(), emulator_backend.put

    def check(tiling, tokens, groups, columns, blocks, scale_format="float32"):
        monkeypatch.setattr(einsum_plan, "choose_tiling", lambda *_: tiling)
        a = [array.swapaxes(0, 1) for array in operand(random, groups, tokens, tokens, blocks)]
        w = operand(random, groups, columns, -(-columns // 128), blocks)
        a_scales, w_scales = (fp8.in_format(scales, scale_format) for _, scales in (a, w))
        operands = (put(a[0]), put(a_scales, gaps=1)), (put(w[0], gaps=(0, 1, 16)), put(w_scales))
        out = put(np.zeros((tokens, groups, columns), "bfloat16"), gaps=8)

        assert op.plan(*operands).kernel.startswith("einsum_hopper")
        assert_same_bits(emulator_backend.get(op(*operands, out=out)), op(a, w))

    return check


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("tiling", TILINGS, ids=lambda tiling: "-".join(str(int(field)) for field in tiling))
def test_pipeline(check, emulator_backend, monkeypatch, tiling, backwards):
    monkeypatch.setattr(emulator_backend, "backwards", backwards)
    check(tiling, 3, 3, 40, 10 * tiling.split + 1)
    check(tiling, tiling.rows + 9, 1, tiling.columns + 8, 4)


def test_tiles_in_a_whole_band_and_a_partial_one(check):
    check(einsum_plan.Tiling(64, 64), 6 * 64 + 1, 2, 72, 1)


def test_scales_that_have_to_be_decoded(check):
    check(einsum_plan.Tiling(128, 64), 73, 1, 8, 19, "int32")
