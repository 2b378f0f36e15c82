"""Runs a test's function under compute-sanitizer, on arrays that are allocations of their exact size."""

import shutil

import numpy as np
import pytest
from backends import CuPy, run_python

VERDICTS = {"memcheck": "ERROR SUMMARY: 0 errors", "racecheck": "0 hazards displayed"}
needs_sanitizer = pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="compute-sanitizer is not on PATH")


def tight(backend, array):
    buffer = backend.buffer(array.nbytes)
    backend.write(buffer, 0, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
    return backend.view(buffer, array.dtype, array.shape, [stride // array.itemsize for stride in array.strides], 0)


def tight_backend(convert=np.asarray):
    backend = CuPy()
    backend.put = lambda array, **placement: tight(backend, convert(array))
    return backend


def report_of(tool, module, call, *options):
    """What the sanitizer prints about a call of a function of that module."""
    # CuPy probes for features with calls that may fail, which are no memory errors.
    command = ("compute-sanitizer", "--tool", tool, "--report-api-errors", "no", *options)
    return run_python(f"import cupy, {module}; cupy.cuda.set_allocator(None); {module}.{call}", under=command)


def assert_is_clean(tool, module, call):
    """The call prints "all ran" at its end."""
    report = report_of(tool, module, call)
    assert "all ran" in report
    assert VERDICTS[tool] in report, report[:4000]
