"""From a plan to a binary, with NVRTC and no GPU."""

import functools
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import compressor_oracle
import numpy as np
import pytest
import samples
from batches import Batch

import cuops
from cuops._core.plannable import _checked
from cuops._runtime import compiler, source

# sm_86 has the instructions of sm_80, and the plans of sm_89, which are those of sm_120.
# Builds for later GPUs mostly repeat the code of sm_80 or sm_90.
ARCHS = (75, 80, 90, *(pytest.param(arch, marks=pytest.mark.variant) for arch in (89, 100, 120)))
TINY = 'extern "C" __global__ void tiny(int* x) { *x = 1; }'

compile_once = functools.cache(compiler.compile_cubin)  # samples share modules


def nvrtc_version():
    from cupy.cuda import nvrtc

    return nvrtc.getVersion()


def plans_of(name, arch, tokens=5):
    return samples.make(name, tokens).plans(samples.gpu(arch))


def allowed_spill(module):
    """In bytes. A few tile shapes use every register, and are faster than their neighbours that spill nothing."""
    constants = dict(module.constants)
    if module.file in ("attention/backward/hopper/differentiate.cu", "attention/backward/portable.cu"):
        return 128  # in Hopper's warps of 24 registers, and beside the portable kernel's two accumulators
    if module.file == "attention/hopper/attend.cu" and (constants["ROW_WARPS"] == 12 or constants["SLICE"] > 128):
        return 96  # mostly in the warp that finds the next work tile
    if constants.get("WARP_ROWS") == 32 and constants["SLICE"] > 64:
        return 160 if constants["TILE_KEYS"] == 64 else 32
    return 0


def assert_compiles_cleanly(plans, arch):
    if arch >= 100 and nvrtc_version() < (12, 8):
        pytest.skip("Blackwell needs NVRTC 12.8")
    for module in {plan._module for plan in plans}:
        assert arch == 90 or not module.hopper_only
        target = "sm_90a" if module.hopper_only else f"sm_{arch}"
        cubin, log = compile_once(source.assemble(module), target, "--ptxas-options=-v")
        assert cubin.startswith(b"\x7fELF")
        assert all(f"function '{plan.kernel}'" in log for plan in plans if plan._module == module), log
        assert max(map(int, re.findall(r"(\d+) bytes spill", log))) <= allowed_spill(module), log
        assert "warning" not in log.lower(), log


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_compiles_without_spills_or_warnings(name, arch):
    assert_compiles_cleanly(plans_of(name, arch), arch)


@pytest.mark.parametrize("arch", ARCHS)
@pytest.mark.parametrize(("dtype", "vocabulary"), [("float32", 128256), ("bfloat16", 50257)])
def test_sampler_at_the_sizes_of_models(arch, dtype, vocabulary):
    sample = samples.make("sampler").replace(logits=np.zeros((5, vocabulary), dtype))
    assert_compiles_cleanly(sample.plans(samples.gpu(arch)), arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_index_scores_at_the_sizes_of_models(arch):
    arrays = {"query": np.zeros((5, 64, 128), np.uint8), "weights": np.zeros((5, 64), np.float32)}
    sample = samples.make("indexer_to_slots").replace(**arrays, cache=np.zeros((9, 64, 132), np.uint8))
    assert_compiles_cleanly(sample.plans(samples.gpu(arch))[:1], arch)


MODELS = [(32, 8, 128), (64, 8, 64), (32, 32, 96), (16, 8, 256)]
SLOW_CACHES = [{"page_size": 0}, {"page_size": 1}, {"fp8": True}]
CACHES = [{}, *[pytest.param(c, marks=pytest.mark.variant) for c in SLOW_CACHES]]


@pytest.mark.parametrize("arch", ARCHS[1:])
@pytest.mark.parametrize("cache", CACHES, ids=str)
def test_attention_at_the_sizes_of_models(arch, cache):
    for *heads, size in MODELS:
        for queries in (4096, 8) if cache.get("page_size", 16) else (4096,):
            assert_compiles_cleanly(Batch([4096] * 4, [queries] * 4, heads, size, **cache).plans(arch), arch)


def hopper_einsum_plans(groups):
    """One for each module that DeepSeek-V4's sizes need, over all token counts. The arrays are never touched."""
    most, op = 2**15, cuops.Fp8Einsum()
    a, a_scales = np.empty((most, groups, 4096), np.uint8), np.empty((most, groups, 32), np.float32)
    weights = np.empty((groups, 1024, 4096), np.uint8), np.empty((groups, 8, 32), np.float32)
    plans = [op.plan((a[:tokens], a_scales[:tokens]), weights) for tokens in (*range(1, 2048, 16), 4096, 8192, most)]
    return {plan._module: plan for plan in plans}


@pytest.mark.parametrize("arch", [90, *(pytest.param(arch, marks=pytest.mark.variant) for arch in (75, 80, 120))])
@pytest.mark.parametrize(("ratio", "size", "groups"), [(4, 512, 2), (4, 128, 2), (128, 512, 1)])
def test_compressor_at_the_sizes_of_models(arch, ratio, size, groups):
    case = compressor_oracle.Case([(9, 9)], ratio, size, groups, page_size=64, dtype="float32")
    job = _checked(cuops.Compressor(ratio), (), case.arrays()).job
    assert_compiles_cleanly(job.plans(samples.gpu(arch)), arch)


def test_hopper_einsum_has_few_tilings_and_none_spills():
    by_groups = [hopper_einsum_plans(groups) for groups in (1, 2, 8, 16)]
    assert all(len(plans) <= 8 for plans in by_groups)
    assert_compiles_cleanly([plan for plans in by_groups for plan in plans.values()], 90)


def test_tilings_that_only_the_projection_picks_do_not_spill():
    op = cuops.OutputProjection(np.empty((2048, 4096), np.uint8), np.empty((16, 32), np.float32), 2)
    o, positions, table = np.empty((512, 16, 512), "bfloat16"), np.zeros(512, np.int64), samples.rope_table(1, 64)
    plans = [op.plan(o[:tokens], positions[:tokens], table) for tokens in (256, 512)]
    assert all(dict(plan._module.constants)["PAIRED"] for plan in plans)
    assert_compiles_cleanly(plans, 90)


@pytest.mark.parametrize("arch", [80, 90])
@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_no_token_count_needs_a_module_that_warm_up_leaves_out(name, arch):
    alternatives = samples.make(name).job().alternatives(samples.gpu(arch))
    assert not alternatives or re.match(
        "attention|masked|paged|latent_decode|sparse|fp8_einsum|output_proj|top_k|indexer", name
    )
    compiled = {plan._module for plan in [*plans_of(name, arch), *alternatives]}
    assert {plan._module for tokens in (1, 2, 64, 129, 1031) for plan in plans_of(name, arch, tokens)} <= compiled


def test_edited_header_changes_the_source(monkeypatch, tmp_path):
    """Caches are keyed by the source, so it has to hold all that the compiler reads."""
    plan = samples.make("rotary").plan()
    before = plan.source
    assert "#include" not in before
    folder = shutil.copytree(source.KERNEL_FOLDER, tmp_path / "kernels")
    with (folder / "include/ptx.cuh").open("a") as header:  # which rotary.cu includes only through other headers
        header.write("constexpr int EDITED = 1;\n")
    monkeypatch.setattr(source, "KERNEL_FOLDER", folder)
    monkeypatch.setattr(source, "_read", source._read.__wrapped__)  # as in a new process
    assert "EDITED" in plan.source
    assert "EDITED" not in before


def test_compiler_errors_name_the_file_and_line():
    lines = (source.KERNEL_FOLDER / "rotary/rotary.cu").read_text().splitlines()
    number = lines.index("struct Params {") + 1
    broken = samples.make("rotary").plan().source.replace("struct Params {", "nonsense; struct Params {")
    with pytest.raises(RuntimeError, match=rf"rotary\.cu\({number}\): error"):
        compiler.compile_cubin(broken, "sm_80")


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_cached_binary_is_compiled_once_for_each_source_and_target(cache, monkeypatch):
    jobs = [(TINY, "sm_90a"), (TINY, "sm_80"), (TINY.replace("1", "2"), "sm_90a")]
    binaries = [compiler.cached_cubin(*job) for job in jobs]
    assert len(set(binaries)) == len(list(cache.iterdir())) == 3
    monkeypatch.delattr(compiler, "compile_cubin")
    assert [compiler.cached_cubin(*job) for job in jobs] == binaries


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:32], lambda data: data[:-1], lambda data: data[:99] + b"?!" + data[101:]],
    ids=["empty", "checksum alone", "truncated", "overwritten"],
)
def test_corrupt_entry_is_rebuilt(cache, damage):
    binary = compiler.cached_cubin(TINY, "sm_90a")
    (entry,) = cache.iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert compiler.cached_cubin(TINY, "sm_90a") == binary
    assert entry.read_bytes() == whole


def test_cache_that_cannot_be_written(cache):
    cache.write_text("a file in the folder's place")
    assert compiler.cached_cubin(TINY, "sm_90a").startswith(b"\x7fELF")


def test_racing_writers_leave_one_entry(cache):
    with ThreadPoolExecutor(4) as threads:
        binaries = set(threads.map(compiler.cached_cubin, [TINY] * 4, ["sm_90a"] * 4))
    (entry,) = cache.iterdir()
    (binary,) = binaries
    assert entry.read_bytes().endswith(binary)


def test_cache_in_memory_writes_nothing(cache, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    assert compiler.cached_cubin(TINY, "sm_90a").startswith(b"\x7fELF")
    assert not cache.exists()


@pytest.mark.parametrize(
    ("arch", "newest", "target"),
    [(89, 90, "sm_89"), (103, 120, "sm_100"), (121, 120, "sm_120"), (110, 120, "compute_100"), (120, 90, "compute_90")],
)
def test_gpu_that_is_newer_than_nvrtc(arch, newest, target):
    known = [each for each in (75, 80, 86, 87, 89, 90, 100, 101, 120) if each <= newest]
    assert compiler.nearest_target(arch, known) == target
    if target == "compute_90":
        (plan,) = plans_of("rotary", arch)
        ptx, _ = compiler.compile_cubin(plan.source, target)
        assert b".target sm_90" in ptx
        assert ptx.endswith(b"\0")


def test_sm90_headers_take_other_types_and_ranks():
    text = source._inline('#include "include/sm90/tma.cuh"\n#include "include/sm90/wgmma.cuh"', "test", set())
    kernel = """
    extern "C" __global__ void k(const __grid_constant__ TensorMap<2> a, const __grid_constant__ TensorMap<5> b,
                                 float* out) {
      Barrier& done = dynamic_shared<Barrier>();
      a.copy(&done + 128, done, {0, 0});
      b.multicast(&done + 128, done, {0, 0, 0, 0, 0}, 3);
      float d[32] = {};
      const u64 rows = describe_rows(&done + 128);
      wgmma_fence();
      wgmma<Half, true>(d, rows, rows);
      wgmma<BFloat16, true>(d, rows, rows);
      wgmma_commit();
      wgmma_wait<0>();
      *out = d[0];
    }"""
    assert compiler.compile_cubin(f"#define ARCH 90\n{text}\n{kernel}", "sm_90a")[0].startswith(b"\x7fELF")
