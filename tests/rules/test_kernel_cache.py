"""Ops still run after the kernel cache is damaged, and after a compilation is cut short."""

import subprocess
import sys
import time

import pytest
from backends import python_environment, run_python

pytestmark = pytest.mark.gpu

# On Hopper, the second kernel has a cache entry of cuops' own making.
TWO_OPS = "import samples; samples.check_on_cupy('rotary', 'fp8_einsum')"


def entries(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:200] + bytes(len(data) - 200)],
    ids=["empty", "truncated", "zeroed"],
)
def test_corrupt_cache_entries_are_rebuilt(tmp_path, damage):
    run_python(TWO_OPS, CUPY_CACHE_DIR=str(tmp_path))
    damaged = {path: damage(path.read_bytes()) for path in entries(tmp_path) if path.suffix == ".cubin"}
    assert len(damaged) >= 2
    for path, data in damaged.items():
        path.write_bytes(data)
    run_python(TWO_OPS, CUPY_CACHE_DIR=str(tmp_path))
    assert all(path.read_bytes() != data for path, data in damaged.items())


@pytest.mark.parametrize("damage", ["shutil.rmtree(cache)", "shutil.rmtree(cache); open(cache, 'w').close()"])
def test_cache_that_is_gone_or_cannot_be_written_after_the_first_kernel(tmp_path, damage):
    first, rest = "samples.check_on_cupy('mask')", "samples.check_on_cupy('rotary', 'fp8_einsum')"
    cache = str(tmp_path / "cache")
    run_python(f"import shutil, samples; cache = {cache!r}; {first}; {damage}; {rest}", CUPY_CACHE_DIR=cache)


def test_gpu_that_nvrtc_does_not_know_runs_ptx(tmp_path):
    code = """
import cupy, samples
from cuops._runtime.device import get_device
get_device(0).gpu, cupy.cuda.nvrtc.getSupportedArchs = samples.gpu(80), lambda: (80,)
samples.check_on_cupy("merge")
"""
    run_python(code, CUPY_CACHE_DIR=str(tmp_path))


def test_process_killed_while_compiling(tmp_path):
    code = "import samples; samples.check_on_cupy('rotary', 'fp8_einsum', *samples.NAMES)"
    with subprocess.Popen([sys.executable, "-c", code], env=python_environment(CUPY_CACHE_DIR=str(tmp_path))) as victim:
        try:
            deadline = time.monotonic() + 120
            # The first file to appear is a draft of the first entry, and there are many more to compile.
            while not any(tmp_path.iterdir()) and victim.poll() is None and time.monotonic() < deadline:
                time.sleep(0.001)
            assert victim.poll() is None
            assert any(tmp_path.iterdir())
        finally:
            victim.kill()
    run_python(TWO_OPS, CUPY_CACHE_DIR=str(tmp_path))


CTRL_C = """
import _thread, threading, pytest, samples
from cuops._runtime import compiler

def load(*arguments, own=compiler.load):
    if timer := timers.pop() if timers else None:
        timer.start()
    return own(*arguments)

compiler.load = load
for name in ("rotary", "attention"):  # one module in this thread, and several in a pool of threads
    timers = [threading.Timer(0.03, _thread.interrupt_main)]
    with pytest.raises(KeyboardInterrupt) as caught:
        samples.check_on_cupy(name)
    assert "compile" in [entry.name for entry in caught.traceback]
    samples.check_on_cupy(name)
"""


def test_ctrl_c_while_compiling(tmp_path):
    run_python(CTRL_C, CUPY_CACHE_DIR=str(tmp_path))
