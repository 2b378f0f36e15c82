"""Programmatic dependent launch: kernels overlap, and no other library's kernel reads stale data for it."""

import numpy as np
import pytest
import samples
from backends import BFLOAT16, CuPy, NumPy, assert_same_bits, run_python
from foreign import launch_with_pdl

import cuops
import cuops.compat.vllm
from cuops._runtime.device import get_device
from cuops._runtime.pdl import PDL

SETTINGS = {"default": {"enabled": True}, "early": {"enabled": True, "early": True}, "off": {"enabled": False}}


@pytest.fixture(params=SETTINGS)
def pdl(request, monkeypatch):
    monkeypatch.setattr(type(PDL), "setting", PDL.setting)  # to have it restored
    cuops.set_pdl(**SETTINGS[request.param])
    return request.param


@pytest.mark.parametrize("value", [0, "off", None])
def test_switch_takes_bools(value):
    with pytest.raises(TypeError, match=r"enabled is .* True or False"):
        cuops.set_pdl(value)
    with pytest.raises(TypeError, match=r"early is .* True or False"):
        cuops.set_pdl(True, early=value)
    with pytest.raises(ValueError, match="early is True, but needs enabled"):
        cuops.set_pdl(False, early=True)


@pytest.mark.parametrize(("variable", "enabled"), [("0", False), ("1", True)])
def test_environment_variable(variable, enabled):
    code = "from cuops._runtime.pdl import PDL; print(PDL.setting[0])"
    assert run_python(code, CUOPS_PDL=variable).strip() == str(enabled)


def releases(backend, sample):
    from emulator import EMULATOR

    EMULATOR.releases.clear()
    backend.run(sample.on(backend))
    return EMULATOR.releases


@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_by_default_no_call_releases_the_kernel_after_it(emulator_backend, pretend, name):
    pretend(emulator_backend, 90, 1)
    *inner, last = releases(emulator_backend, samples.make(name))
    assert last == "never"
    assert "before its wait" not in inner


def test_each_setting_reaches_the_kernels(emulator_backend, pretend, pdl):
    pretend(emulator_backend, 90, 1)
    expected = {
        "default": ["after its wait", "never"],
        "early": ["after its wait", "before its wait"],
        "off": ["never", "never"],
    }
    assert releases(emulator_backend, samples.make("mask_stops")) == expected[pdl]


def pipeline(put, tokens):
    """A step in which each kernel reads or overwrites what the one before it touched. It returns its outputs."""
    rng = np.random.default_rng(0)
    x, y = (put(rng.standard_normal((tokens, 4, 128), np.float32).astype(BFLOAT16)) for _ in range(2))
    positions, table = put(rng.integers(0, 64, tokens)), put(samples.rope_table(64, 128))
    slots = put(np.arange(tokens)[::-1].copy())  # so that the first blocks need what the last blocks wrote
    spare = put(np.zeros((tokens, 1, 4, 128), BFLOAT16))
    decoding = [put(np.int32([value])) for value in (0, 1, tokens, 0)]
    rotary, merge, append = cuops.FusedRotary(128), cuops.MergePrefillDecode(4, 128), cuops.CacheAppend()
    quant = cuops.InverseRopeQuant(2)

    def step():
        rotary(x, None, positions, table)
        append(x, x, y[:, None], spare, slots)
        rotary(y, None, positions, table)
        merge(x, y, *decoding, tokens)
        return [x, y, *quant(x, positions, table)]

    return step


@pytest.mark.parametrize("tokens", [2, 3000])
@pytest.mark.parametrize("graph", [False, True], ids=["eager", "graph"])
def test_chain_of_different_ops(gpu_backend, pdl, tokens, graph):
    steps, on_host = 8, pipeline(NumPy().put, tokens)
    expected = [on_host() for _ in range(1 + steps)][-1]
    with gpu_backend.side_stream():
        step = pipeline(gpu_backend.put, tokens)
        gpu_backend.run(step)
        if graph:
            results, replay = gpu_backend.capture(lambda: [step() for _ in range(steps)])
            replay()
        else:
            gpu_backend.stall()  # kernels overlap only if they are queued before their turn
            results = [step() for _ in range(steps)]
        for actual, array in zip(results[-1], expected, strict=True):
            assert_same_bits(gpu_backend.get(actual), array)


@pytest.mark.gpu
@pytest.mark.parametrize("name", samples.NAMES)
def test_chain_of_one_op_equals_separate_calls(pdl, name):
    backend, sample = CuPy(), samples.make(name, 700)
    chained, separate = sample.on(backend), sample.on(backend)
    expected = separate.outputs([backend.run(separate) for _ in range(11)][-1])
    backend.run(chained)
    backend.stall()
    for _ in range(10):
        result = chained()  # new arrays and scratch memory are freed, and reused, while their kernels are queued
    for actual, array in zip(chained.outputs(result), expected, strict=True):
        assert_same_bits(backend.get(actual), backend.get(array))


FOREIGN = r"""
// As FlashMLA's decode, and FlashInfer's fused all-reduce, it reads before any wait.
extern "C" __global__ void snapshot(const volatile unsigned* from, unsigned* to) {
  *to = *from;
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

extern "C" __global__ void write_late(volatile unsigned* to) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (const long long start = clock64(); clock64() - start < 400000;) {}
  *to = 1;
}
"""


def stale_reads(prepare):
    """Of 50 replays. `prepare` returns an array that starts as 0, and what makes its last word something else."""
    import cupy

    backend = CuPy()
    if get_device(0).gpu.arch < 90:
        pytest.skip("PDL needs sm_90")
    with backend.side_stream() as stream:
        (target, write), seen = prepare(backend, stream), cupy.zeros(1, "uint32")

        def step():
            write()
            launch_with_pdl(FOREIGN, "snapshot", 1, 1, stream.ptr, target.data.ptr + target.nbytes - 4, seen.data.ptr)

        backend.run(step)
        _, replay = backend.capture(step)
        stale = 0
        for _ in range(50):
            target.data.memset_async(0, target.nbytes, stream)
            replay()
            stale += int(seen.get()[0] == 0)
    return stale


@pytest.mark.gpu
def test_next_kernel_that_does_not_wait_sees_what_a_call_wrote(pdl):
    def prepare(backend, stream):
        import cupy

        tokens = 512  # few enough that all blocks start at once
        rows, cache = cupy.ones((tokens, 576), "float16"), cupy.zeros((tokens // 64, 64, 576), "float16")
        late, slots = cupy.zeros(1, "uint32"), cupy.arange(tokens)

        def write():
            launch_with_pdl(FOREIGN, "write_late", 1, 1, stream.ptr, late.data.ptr)  # which holds the append up
            cuops.compat.vllm.concat_and_cache_mla(rows[:, :512], rows[:, 512:], cache, slots, "auto", None)

        return cache, write

    assert (stale_reads(prepare) > 0) == (pdl == "early")  # which shows that this test can see it


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["rms_norm", "mask_stops", "paged_decode"])
def test_next_kernel_does_not_overtake_the_one_before_a_call(pdl, name):
    def prepare(backend, stream):
        late, call = backend.put(np.zeros(1, np.uint32)), samples.make(name).on(backend)
        return late, lambda: (launch_with_pdl(FOREIGN, "write_late", 1, 1, stream.ptr, late.data.ptr), call())

    stale = stale_reads(prepare)
    if pdl != "early" or name == "rms_norm":  # the others release after their wait, also then
        assert (stale > 0) == (pdl == "early")
