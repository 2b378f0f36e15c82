"""Fp8Einsum against float64: small sizes on every backend, then every configuration of both kernels on a GPU."""

import fp8_oracle as fp8
import numpy as np
import pytest
from backends import BFLOAT16, FP8, CuPy, NumPy, Torch
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from cuops import BlockQuant, Fp8Einsum
from cuops.compat import deep_gemm

HALF_STEP = {"bfloat16": 2**-8, "float16": 2**-11, "float32": 2**-24, "float8_e4m3fn": 2**-4}
"""The largest relative error of rounding to each `out_dtype`."""
RELATIVE_L2 = {"bfloat16": 4e-3, "float16": 2e-3, "float32": 2e-3, "float8_e4m3fn": 5e-2}
GPU_NOISE, FLOAT32_NOISE = 2e-2, 2e-5
"""The error of a sum, relative to the root of its squared terms. Hopper sums a block with about 14 bits."""

each_out_dtype = pytest.mark.parametrize("out_dtype", HALF_STEP)


def on_gpu(backend):
    return backend.on_device and isinstance(backend, (CuPy, Torch))


class OnASmallGpu(Fp8Einsum):
    """Plans for one multiprocessor, so that small problems reach the large tiles and the tiled kernel."""

    def _prepare(self, *arguments):
        job = super()._prepare(*arguments)
        return job._replace(plans=lambda gpu: job.plans(gpu._replace(multiprocessors=1)))


def einsums(backend, out_dtype="bfloat16"):
    """An op for each kernel that the backend has."""
    if not on_gpu(backend):
        return [Fp8Einsum(out_dtype=out_dtype)]
    return [op(out_dtype=out_dtype, portable=portable) for op in (Fp8Einsum, OnASmallGpu) for portable in (False, True)]


class Problem:
    """Random codes and float32 scales, which a test may change before it uses them."""

    def __init__(self, tokens, groups, columns, depth, formats=("float32", "float32"), w_block_rows=128):
        rng = np.random.default_rng([tokens, groups, columns, depth])
        self.shape, self.formats, self.w_block_rows = (tokens, groups, columns), formats, w_block_rows
        self.a, self.w = fp8.random_codes(rng, (tokens, groups, depth)), fp8.random_codes(rng, (groups, columns, depth))
        self.a_scales = fp8.random_scales(rng, (tokens, groups, depth // 128), formats[0])
        self.w_scales = fp8.random_scales(rng, (groups, -(-columns // w_block_rows), depth // 128), formats[1])

    def put(self, backend, values=None, scales=None):
        """The two pairs, with the given options of `backend.put`."""
        pairs = (self.a, self.a_scales, self.formats[0]), (self.w, self.w_scales, self.formats[1])
        return [
            (backend.put(x.view(FP8), **values or {}), backend.put(fp8.in_format(s, dtype), **scales or {}))
            for x, s, dtype in pairs
        ]

    def sums(self, power=1):
        a, w = fp8.dequantize(self.a, self.a_scales), fp8.dequantize(self.w, self.w_scales, self.w_block_rows)
        return np.einsum("bhr,hdr->bhd", a**power, w**power)

    def new_out(self, backend, out_dtype, **placement):
        out = backend.put(np.full(self.shape, np.nan, out_dtype), **placement)
        if out_dtype != "float8_e4m3fn":
            return out
        scales = np.full((*self.shape[:2], -(-self.shape[2] // 128)), np.nan, np.float32)
        return out, backend.put(scales, **placement)

    def check(self, backend, result, out_dtype="bfloat16"):
        expected = self.sums()
        allowed = (GPU_NOISE if on_gpu(backend) else FLOAT32_NOISE) * np.sqrt(self.sums(power=2))
        allowed += HALF_STEP[out_dtype] * np.abs(expected)
        if out_dtype == "float8_e4m3fn":
            codes, scales = fp8.as_codes(backend.get(result[0])), backend.get(result[1])
            actual = fp8.dequantize(codes, scales)
            allowed += fp8.dequantize(np.ones_like(codes), scales) / 2  # of the step between subnormal codes
            assert scales.dtype == np.float32 and (np.frexp(scales)[0] == 0.5).all()
            largest = np.maximum.reduceat(np.abs(fp8.VALUES[codes]), range(0, codes.shape[2], 128), axis=2)
            assert not (largest < 224).any(), "a scale is not the smallest that fits"
        else:
            assert backend.get(result).dtype == out_dtype
            actual = backend.get(result).astype(np.float64)
        assert actual.shape == self.shape
        assert (np.isnan(actual) == np.isnan(expected)).all()
        wrong = np.argwhere(np.abs(actual - expected) > allowed)
        assert not len(wrong), f"{len(wrong)} sums are wrong, from {wrong[0]} to {wrong[-1]}"
        assert np.nansum((actual - expected) ** 2) <= RELATIVE_L2[out_dtype] ** 2 * np.nansum(expected**2)


def run_and_check(backend, problem, out_dtype="bfloat16", **placements):
    for op in einsums(backend, out_dtype):
        problem.check(backend, backend.run(op, *problem.put(backend, **placements)), out_dtype)


def configuration(plan):
    return plan.kernel, plan._module


# Small sizes, on every backend


@pytest.mark.parametrize("tokens", [0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129])
def test_token_counts(backend, tokens):
    run_and_check(backend, Problem(tokens, 2, 24, 256))


@pytest.mark.parametrize(("out_dtype", "into"), [("bfloat16", False), ("bfloat16", True), ("float8_e4m3fn", False)])
def test_plain_linear_layer(backend, out_dtype, into):
    problem = Problem(5, 1, 136, 256)
    a, w = problem.put(backend)
    for op in einsums(backend, out_dtype):
        out = problem.new_out(backend, out_dtype)[:, 0] if into else None
        result = backend.run(op, [array[:, 0] for array in a], [array[0] for array in w], out=out)
        assert result is out or not into
        grouped = [array[:, None] for array in result] if out_dtype == FP8.name else result[:, None]
        problem.check(backend, grouped, out_dtype)


@pytest.mark.parametrize("groups", [1, 3, 16])
def test_group_counts(backend, groups):
    run_and_check(backend, Problem(3, groups, 24, 256))


@pytest.mark.parametrize(("columns", "depth"), [(8, 128), (72, 384), (136, 128), (264, 640)])
def test_partial_tiles(backend, columns, depth):
    for tokens in (3, 70):
        run_and_check(backend, Problem(tokens, 1, columns, depth))


def test_the_scale_keeps_its_mantissa(backend):
    a = backend.run(BlockQuant(scales="exact"), backend.put(np.full((1, 1, 128), 3, np.float32)))
    w = backend.run(BlockQuant((128, 128)), backend.put(np.ones((1, 8, 128), np.float32)))
    assert backend.get(a[1]).item() == np.float32(3) / np.float32(448)
    for op in einsums(backend):
        assert backend.get(backend.run(op, a, w)).astype(np.float32).ravel().tolist() == [384] * 8


@each_out_dtype
@pytest.mark.parametrize("tokens", [3, 70])
def test_exact_sums_are_rounded_once(backend, tokens, out_dtype):
    # Small integers and powers of two sum exactly in any order, even in Hopper's short accumulator.
    problem, rng = Problem(tokens, 1, 136, 256), np.random.default_rng(0)
    problem.a, problem.w = (fp8.encode(rng.integers(-3, 4, x.shape)) for x in (problem.a, problem.w))
    problem.a_scales, problem.w_scales = (
        np.exp2(rng.integers(-3, 3, x.shape)).astype(np.float32) for x in (problem.a_scales, problem.w_scales)
    )
    problem.a[1] = 0
    sums = problem.sums().astype(np.float32)
    for op in einsums(backend, out_dtype):
        result = backend.run(op, *problem.put(backend))
        if out_dtype == "float8_e4m3fn":
            codes, scales = fp8.quantize(sums)
            np.testing.assert_array_equal(backend.get(result[1]), scales)
            np.testing.assert_array_equal(fp8.VALUES[fp8.as_codes(backend.get(result[0]))], fp8.VALUES[codes])
        else:
            np.testing.assert_array_equal(backend.get(result).astype(float), sums.astype(out_dtype).astype(float))


@pytest.mark.parametrize("tokens", [2, 70])
def test_every_code_in_either_operand(backend, tokens):
    # Each sum has one term, which is exact.
    every_code = np.arange(256, dtype=np.uint8).reshape(2, 128)
    every_code[:, 127] = 0  # the NaNs, which would reach every sum
    one_hot = fp8.encode(np.eye(128))
    problem = Problem(tokens, 2, 128, 128)
    problem.a_scales[:] = problem.w_scales[:] = 1
    for in_weights in (False, True):
        problem.a[:], problem.w[:] = every_code, one_hot
        if in_weights:
            problem.a[:] = one_hot[:tokens, None]
            problem.w[:] = np.stack([np.roll(every_code, shift, axis=1) for shift in range(128)], axis=1)
        for op in einsums(backend, "float32"):
            np.testing.assert_array_equal(backend.get(backend.run(op, *problem.put(backend))), problem.sums())


@pytest.mark.parametrize("tokens", [3, 70])
@pytest.mark.parametrize(("scale_format", "out_dtype"), [("float32", "bfloat16"), ("int32", "float8_e4m3fn")])
def test_a_nan_reaches_its_own_sums_and_no_others(backend, tokens, scale_format, out_dtype):
    problem = Problem(tokens, 2, 136, 256, (scale_format, scale_format))
    problem.a[0, 0, 5], problem.a[-1, 1, 255] = 0x7F, 0xFF
    problem.w[0, 7, 130], problem.w[1, 135, 0] = 0xFF, 0x7F
    problem.a_scales[1, 1, 0] = problem.w_scales[0, 1, 1] = np.nan
    assert 0 < np.isnan(problem.sums()).mean() < 0.6
    run_and_check(backend, problem, out_dtype)


@pytest.mark.parametrize("tokens", [3, 70])
def test_scales_of_any_value(backend, tokens):
    problem = Problem(tokens, 2, 136, 256)
    problem.a_scales[0, 0, 0] = problem.a_scales[1, 0, 1] = problem.w_scales[1, 1, 0] = 0
    problem.a_scales[2] *= -1
    problem.a_scales[:, 1] *= np.float32(1e20)
    problem.w_scales[1] *= np.float32(1e-20)
    run_and_check(backend, problem)


@pytest.mark.parametrize(
    "formats", [(name, fp8.SCALE_FORMATS[i - 1]) for i, name in enumerate(fp8.SCALE_FORMATS)], ids=str
)
def test_scale_formats_and_layouts(backend, formats):
    # Five blocks, so that packed scales have a second, partial word.
    for tokens, order in [(3, (0, 1, 2)), (3, (1, 2, 0)), (70, (2, 1, 0))]:
        run_and_check(backend, Problem(tokens, 2, 8, 640, formats), scales={"order": order, "gaps": 1, "shift": 1})


def test_broadcast_scales(backend):
    problem = Problem(3, 2, 24, 256)
    problem.a_scales[:] = problem.w_scales[:] = 0.01
    scale = backend.buffer(4)
    backend.write(scale, 0, np.float32([0.01]).view(np.uint8))
    (a, a_scales), (w, w_scales) = problem.put(backend)
    a_scales, w_scales = (
        backend.view(scale, np.dtype(np.float32), s.shape, (0, 0, 0), 0) for s in (a_scales, w_scales)
    )
    for op in einsums(backend):
        problem.check(backend, backend.run(op, (a, a_scales), (w, w_scales)))


@pytest.mark.parametrize("tokens", [3, 70])
def test_groups_that_share_one_weight(backend, tokens):
    # Hopper's copy engine takes no stride of zero, so this needs another way there.
    problem = Problem(tokens, 2, 24, 256)
    problem.w[1] = problem.w[0]
    weight = backend.buffer(problem.w[0].size)
    backend.write(weight, 0, problem.w[0].ravel())
    a, (_, w_scales) = problem.put(backend)
    w = backend.view(weight, FP8, problem.w.shape, (0, 256, 1), 0)
    problem.check(backend, backend.run(Fp8Einsum(), a, (w, w_scales)))


@seed(1)
@settings(max_examples=settings().max_examples * 2 // 3)
@given(
    tokens=st.sampled_from([5, 1, 13, 31, 67, 130]),
    sizes=st.sampled_from([(2, 40, 256), (1, 136, 128), (3, 8, 384)]),
    formats=st.tuples(*[st.sampled_from(fp8.SCALE_FORMATS)] * 2),
    out_dtype=st.sampled_from(list(HALF_STEP)),
    value_gaps=st.sampled_from([0, (1, 1, 16), (0, 2, 48)]),
    value_order=st.sampled_from([(0, 1, 2), (1, 0, 2)]),
    scale_order=st.permutations(range(3)),
    out_gaps=st.sampled_from([0, 1, 2, 8]),
    out_shift=st.sampled_from([0, 1, 2]),
    out_order=st.sampled_from([(0, 1, 2), (1, 0, 2)]),
)
def test_any_layout(
    backend, tokens, sizes, formats, out_dtype, value_gaps, value_order, scale_order, out_gaps, out_shift, out_order
):
    problem = Problem(tokens, *sizes, formats)
    operands = problem.put(backend, {"gaps": value_gaps, "order": value_order, "shift": 16}, {"order": scale_order})
    for op in einsums(backend, out_dtype):
        out = problem.new_out(backend, out_dtype, gaps=out_gaps, shift=out_shift, order=out_order)
        result = backend.run(op, *operands, out=out)
        assert (result[0] is out[0] and result[1] is out[1]) if isinstance(out, tuple) else result is out
        problem.check(backend, out, out_dtype)
    backend.check_guards()


@each_out_dtype
def test_a_misaligned_output(backend, out_dtype):
    for tokens in (3, 70):
        problem = Problem(tokens, 1, 136, 128)
        for op in einsums(backend, out_dtype):
            out = problem.new_out(backend, out_dtype, gaps=1, shift=1)
            problem.check(backend, backend.run(op, *problem.put(backend), out=out), out_dtype)


@pytest.mark.parametrize("out_dtype", ["bfloat16", "float32"])
def test_deepgemm_s_fp8_einsum(backend, out_dtype):
    problem = Problem(3, 2, 24, 256)
    out = problem.new_out(backend, out_dtype)
    assert backend.run(deep_gemm.fp8_einsum, "bhr,hdr->bhd", *problem.put(backend), out) is None
    problem.check(backend, out, out_dtype)


@pytest.mark.parametrize(("scales", "arch"), [("int32", 90), ("float32", 80)])
@pytest.mark.parametrize(("tokens", "kernel"), [(3, "einsum_streaming"), (130, "einsum_tiled")])
def test_deepgemm_s_recipe_with_scales_for_each_row(backend, pretend, tokens, kernel, scales, arch):
    """vLLM's scales are packed exponents with the token or the row innermost, padded to a multiple of 4."""
    pretend(backend, arch, multiprocessors=1)
    problem = Problem(tokens, 2, 136, 640, (scales, scales), w_block_rows=1)
    (a, _), (w, _) = problem.put(backend)
    a_scales = backend.put(fp8.in_format(problem.a_scales, scales), order=(1, 2, 0), gaps=(-tokens % 4, 0, 0))
    w_scales = backend.put(fp8.in_format(problem.w_scales, scales), order=(0, 2, 1))
    out = problem.new_out(backend, "bfloat16")
    backend.run(deep_gemm.fp8_einsum, "bhr,hdr->bhd", (a, a_scales), (w, w_scales), out, recipe=(1, 1, 128))
    problem.check(backend, out)
    if backend.on_device:
        assert Fp8Einsum._from_settings({"_w_block_rows": 1}).plan((a, a_scales), (w, w_scales)).kernel == kernel


def test_scales_for_each_row_are_not_hopper_s_and_have_to_fit_the_recipe():
    a, w = Problem(3, 2, 24, 256, w_block_rows=1).put(NumPy())
    assert Fp8Einsum._from_settings({"_w_block_rows": 1}).plan(a, w).kernel == "einsum_streaming"  # on an H100
    with pytest.raises(ValueError, match=r"^w_scales has shape \[2, 24, 2\], but needs \[2, 1, 2\]"):
        deep_gemm.fp8_einsum("bhr,hdr->bhd", a, w, np.empty((3, 2, 24), BFLOAT16))


# Plans and errors


def host_operands(tokens=3, groups=2, columns=8, depth=128):
    """Memory that is never touched, so that any size is free. The scales lie as the quantisers return them."""
    a_scales = np.empty((groups, depth // 128, tokens), np.float32).transpose(2, 0, 1)
    w_scales = np.empty((groups, -(-columns // 128), depth // 128), np.float32)
    return (np.empty((tokens, groups, depth), FP8), a_scales), (np.empty((groups, columns, depth), FP8), w_scales)


SCANNED_TOKENS = sorted({*range(1, 258), *(tile + more for tile in range(256, 16385, 64) for more in (0, 1))})
"""Every small count, and then both sides of each multiple of the smallest tile."""


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("groups", [1, 2, 8, 16])
def test_a_few_modules_serve_every_token_count(groups, portable):
    op = Fp8Einsum(portable=portable)
    modules = {tokens: op.plan(*host_operands(tokens, groups, 1024, 4096))._module for tokens in SCANNED_TOKENS}
    assert len(set(modules.values())) <= 12
    assert {module.hopper_only for module in modules.values()} == {not portable}


def test_one_multiprocessor_gets_large_tiles_and_a_block_for_them():
    operands = host_operands(70, 1, 136, 256)
    assert Fp8Einsum(portable=True).plan(*operands).kernel == "einsum_streaming"
    assert OnASmallGpu(portable=True).plan(*operands).kernel == "einsum_tiled"
    assert OnASmallGpu().plan(*host_operands(1000, 1, 1024, 256)).grid == (2, 1, 1)


def changed(a=None, a_scales=None, w=None, w_scales=None, **sizes):
    old = [array for pair in host_operands(**sizes) for array in pair]
    new = [old if new is None else new for old, new in zip(old, (a, a_scales, w, w_scales), strict=True)]
    return tuple(new[:2]), tuple(new[2:])


@pytest.mark.parametrize(
    ("operands", "error", "message"),
    [
        ((host_operands()[0][0], host_operands()[1]), TypeError, "^a is a ndarray, but needs to be a pair"),
        ((host_operands()[0], host_operands()[1][:1]), TypeError, "^w is a tuple of 1, but needs to be a pair"),
        (changed(a=np.empty((3, 2, 128), BFLOAT16)), TypeError, "^a has dtype bfloat16"),
        (changed(w=np.empty((2, 8, 128), np.int8)), TypeError, "^w has dtype int8"),
        (changed(a_scales=np.empty((3, 2, 1), np.float16)), TypeError, "^a_scales has dtype float16"),
        (changed(a=np.empty((3, 256), FP8)), ValueError, r"^w has shape .* as a, which has shape \[3, 256\]"),
        (changed(a=np.empty(256, FP8)), ValueError, r"^a has shape \[256\]"),
        (changed(a=np.empty((3, 128), FP8), w=np.empty((8, 128), FP8)), ValueError, r"^a_scales .* needs \[3, 1\]"),
        (changed(depth=192), ValueError, r"^[aw] has shape \[.*192\].*128"),
        (changed(columns=12), ValueError, r"^w has shape \[2, 12, 128\].*8"),
        (changed(w=np.empty((3, 8, 128), FP8)), ValueError, "^[aw] has shape"),
        (changed(w=np.empty((2, 8, 256), FP8)), ValueError, "^[aw] has shape"),
        (changed(a_scales=np.empty((2, 2, 1), np.float32)), ValueError, r"^a_scales has shape .*\[3, 2, 1\]"),
        (changed(w_scales=np.empty((2, 8, 1), np.float32)), ValueError, r"^w_scales has shape .*\[2, 1, 1\]"),
        (changed(a=np.empty((3, 2, 256), FP8)[..., ::2]), ValueError, "^a has a stride of 2"),
        (changed(a=np.empty((3, 2, 144), FP8)[..., 8:136]), ValueError, "^a .*16"),
        (changed(w=np.empty((2, 8, 136), FP8)[..., :128]), ValueError, "^w .*16"),
    ],
)
def test_bad_operands(operands, error, message):
    with pytest.raises(error, match=message):
        Fp8Einsum()(*operands)


@pytest.mark.parametrize(
    ("out_dtype", "out", "error", "message"),
    [
        ("bfloat16", np.empty((3, 2, 8), np.float32), TypeError, "^out has dtype float32, but needs bfloat16"),
        ("bfloat16", np.empty((3, 16), BFLOAT16), ValueError, r"^out has shape \[3, 16\], but needs \[3, 2, 8\]"),
        ("bfloat16", np.empty((3, 2, 16), BFLOAT16)[..., ::2], ValueError, "^out has a stride of 2"),
        ("bfloat16", (np.empty((3, 2, 8), FP8), np.empty((3, 2, 1), np.float32)), TypeError, "^out is a tuple"),
        ("float8_e4m3fn", np.empty((3, 2, 8), FP8), TypeError, "^out is a ndarray, but needs to be a pair"),
        ("float8_e4m3fn", (np.empty((3, 2, 8), FP8), None), TypeError, "^out"),
        ("float8_e4m3fn", (np.empty((3, 2, 8), FP8), np.empty((3, 2, 2), np.float32)), ValueError, "^out.* has shape"),
    ],
)
def test_bad_out(out_dtype, out, error, message):
    with pytest.raises(error, match=message):
        Fp8Einsum(out_dtype=out_dtype)(*host_operands(), out=out)


def test_a_bad_out_dtype():
    with pytest.raises(ValueError, match="out_dtype is 'float64', but needs"):
        Fp8Einsum(out_dtype="float64")


@pytest.mark.parametrize(
    "change", [{"expr": "bhd,hdr->bhr"}, {"c": np.zeros((3, 2, 8), np.float32)}, {"recipe": (1, 1, 32)}], ids="".join
)
def test_deepgemm_options_that_cuops_lacks(change):
    a, b = host_operands()
    with pytest.raises(NotImplementedError, match=rf"\b{''.join(change)}\b"):
        deep_gemm.fp8_einsum(**{"expr": "bhr,hdr->bhd", "a": a, "b": b, "d": np.empty((3, 2, 8), BFLOAT16), **change})


# Model sizes, on a GPU


class LargeProblem:
    """Operands that are made and checked on the GPU, a piece at a time. A call takes their first tokens."""

    device = "cuda"

    def __init__(self, tokens, groups, columns, depth, scale_format="float32", scale_order=(1, 2, 0)):
        if problem := Torch().problem() if self.device == "cuda" else None:
            pytest.skip(problem)
        import torch

        self.torch, self.groups, self.columns = torch, groups, columns
        generator, rng = torch.Generator(self.device).manual_seed(0), np.random.default_rng(0)

        def values(*shape):
            array = torch.empty(shape, dtype=torch.float8_e4m3fn, device=self.device)
            for piece in array.view(-1).split(2**26):
                piece.copy_(
                    torch.randn(piece.shape, generator=generator, device=self.device).mul_(100).clamp_(-448, 448)
                )
            return array

        def scales(*shape):
            """As float32, and as the op gets them."""
            plain = fp8.random_scales(rng, shape, scale_format)
            stored = torch.from_numpy(fp8.in_format(plain, scale_format).transpose(scale_order).copy()).to(self.device)
            return torch.from_numpy(plain).to(self.device), stored.permute(np.argsort(scale_order).tolist())

        self.a, self.w = values(tokens, groups, depth), values(groups, columns, depth)
        self.a_scales, self._a_scales = scales(tokens, groups, depth // 128)
        self.w_scales, self._w_scales = scales(groups, -(-columns // 128), depth // 128)

    def operands(self, tokens):
        return (self.a[:tokens], self._a_scales[:tokens]), (self.w, self._w_scales)

    def boundaries(self, op):
        """The token counts either side of each kind of change of configuration, and the least and the most."""
        counts = [tokens for tokens in SCANNED_TOKENS if tokens < len(self.a)] + [len(self.a)]
        chosen = [configuration(op.plan(*self.operands(tokens))) for tokens in counts]
        changes = {}
        for i in range(1, len(counts)):
            if chosen[i - 1] != chosen[i]:
                changes.setdefault((chosen[i - 1], chosen[i]), counts[i - 1 : i + 1])
        return sorted({1, len(self.a), *(tokens for pair in changes.values() for tokens in pair)})

    def run_and_check(self, op, tokens, margin=16):
        """Writes `margin` elements into a larger buffer of NaNs, so that a missing or a stray write shows."""
        torch = self.torch
        dtype = getattr(torch, op.out_dtype)
        shape = (tokens + 1, self.groups, (self.columns + 2 * margin) * dtype.itemsize)
        buffer = torch.full(shape, 0xFF, dtype=torch.uint8, device=self.device)
        out = buffer.view(dtype)[:tokens, :, margin : margin + self.columns]
        scales = None
        if op.out_dtype == "float8_e4m3fn":
            scales = torch.full((tokens, self.groups, -(-self.columns // 128)), torch.nan, device=self.device)
        op(*self.operands(tokens), out=out if scales is None else (out, scales))

        where = f"{tokens} tokens, {op.plan(*self.operands(tokens))._module}"
        edge = margin * dtype.itemsize
        assert all(bool((part == 0xFF).all()) for part in (buffer[tokens], buffer[..., :edge], buffer[..., -edge:])), (
            where
        )
        for group in range(self.groups):
            w = self._dequantize(self.w[group], self.w_scales[group].repeat_interleave(128, 0)[: self.columns])
            for start in range(0, tokens, 8192):
                rows = slice(start, min(start + 8192, tokens))
                a = self._dequantize(self.a[rows, group], self.a_scales[rows, group])
                result = out[rows, group], None if scales is None else scales[rows, group]
                self._compare(*result, a, w, op.out_dtype, f"{where}, group {group}, from token {start}")

    @staticmethod
    def _dequantize(values, scales):
        return values.float().double() * scales.repeat_interleave(128, 1)[:, : values.shape[1]]

    def _compare(self, values, scales, a, w, out_dtype, where):
        expected = a @ w.T
        allowed = GPU_NOISE * (a.square() @ w.square().T).sqrt() + HALF_STEP[out_dtype] * expected.abs()
        error = (values.double() if scales is None else self._dequantize(values, scales)) - expected
        wrong = (~(error.abs() <= allowed)).nonzero()
        assert not len(wrong), f"{where}: {len(wrong)} wrong, from {wrong[0].tolist()} to {wrong[-1].tolist()}"
        if error.numel() >= 64:
            assert float(error.norm() / expected.norm()) <= RELATIVE_L2[out_dtype], where
        if scales is not None:
            largest = self.torch.stack([block.amax(1) for block in values.float().abs().split(128, 1)])
            assert float(largest.min()) >= 224 and (np.frexp(scales.cpu().numpy())[0] == 0.5).all(), where


@pytest.fixture
def large_problem():
    yield LargeProblem
    if not Torch().problem():
        import torch

        torch.cuda.empty_cache()  # other test processes share the GPU


each_kernel = pytest.mark.parametrize("portable", [False, True], ids=["default", "portable"])


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("groups", [1, 2, 8, 16])
def test_either_side_of_each_configuration(large_problem, groups, portable):
    problem, op = large_problem(16385, groups, 1024, 4096), Fp8Einsum(portable=portable)
    # The fixed counts make odd numbers of tiles, which leaves one block of a pair without tokens.
    for tokens in sorted({*problem.boundaries(op), 2, 3, 4, 5, 63, 64, 65, 127, 128, 129, 191, 383, 639, 1151, 4223}):
        problem.run_and_check(op, tokens)


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("groups", [2, 16])
@pytest.mark.parametrize(
    ("out_dtype", "scale_format", "scale_order", "margin"),
    [
        ("float8_e4m3fn", "float32", (0, 1, 2), 16),
        ("float16", "int32", (1, 2, 0), 1),
        ("float32", "uint8", (2, 0, 1), 2),
    ],
)
def test_other_formats_in_each_configuration(
    large_problem, groups, portable, out_dtype, scale_format, scale_order, margin
):
    problem = large_problem(4223, groups, 1024, 4096, scale_format, scale_order)
    op = Fp8Einsum(out_dtype=out_dtype, portable=portable)
    for tokens in problem.boundaries(op):
        problem.run_and_check(op, tokens, margin)


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize(
    ("groups", "columns", "depth", "out_dtype"),
    [
        (1, 8, 128, "bfloat16"),
        (3, 72, 384, "bfloat16"),
        (5, 136, 640, "float8_e4m3fn"),
        (1, 136, 4224, "float32"),
        (1, 1000, 384, "float8_e4m3fn"),
        (7, 1000, 1408, "bfloat16"),
        (13, 1000, 128, "float16"),
    ],
)
def test_odd_sizes_in_each_configuration(large_problem, groups, columns, depth, out_dtype, portable):
    problem, op = large_problem(8321, groups, columns, depth), Fp8Einsum(out_dtype=out_dtype, portable=portable)
    for tokens in problem.boundaries(op):
        problem.run_and_check(op, tokens)


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("groups", [2, 16])
def test_repeated_runs_give_the_same_bits(large_problem, groups, portable):
    problem, op = large_problem(4223, groups, 1024, 4096), Fp8Einsum(portable=portable)
    for tokens in problem.boundaries(op):
        # No wait between the calls, so that a launch overlaps the end of the one before.
        first, *others = [op(*problem.operands(tokens)) for _ in range(12)]
        assert all(first.equal(other) for other in others), tokens


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize("groups", [2, 16])
def test_a_nan_stays_in_its_row_or_column_in_each_configuration(large_problem, groups, portable):
    problem, op = large_problem(4223, groups, 1024, 4096), Fp8Einsum(portable=portable)
    a, w = (x.view(problem.torch.uint8) for x in (problem.a, problem.w))
    a[0, 0, 4095], w[1, 1023, 2000] = 0x7F, 0xFF
    problem.operands(1)[1][1][0, 3, 17] = np.nan
    for tokens in problem.boundaries(op):
        found = op(*problem.operands(tokens)).isnan()
        expected = found.new_zeros(found.shape)
        expected[0, 0] = expected[:, 1, 1023] = expected[:, 0, 384:512] = True
        assert found.equal(expected), tokens


@pytest.mark.gpu
@each_kernel
@pytest.mark.parametrize(("columns", "depth"), [(1024, 4096), (4096, 128)], ids=["input", "output"])
def test_more_than_2_to_the_31_elements(large_problem, columns, depth, portable):
    large_problem(65537, 8, columns, depth).run_and_check(Fp8Einsum(portable=portable), 65537)
