import contextlib
import importlib.metadata

import pytest
from backends import gpu_problem
from results import Results, markdown_tables

_recorded = []
_PACKAGES = ("cupy-cuda12x", "cupy-cuda13x", "torch", "flashinfer-python", "sgl-deep-gemm", "deep-gemm", "flash-attn-4")


@pytest.fixture
def record(benchmark):
    """`benchmark`, labelled for the report."""

    def label(op, shape, name, traffic=None, flops=None):
        benchmark.group = f"{op}: {shape}"
        benchmark.extra_info.update(op=op, shape=shape, name=name, traffic=traffic, flops=flops)
        _recorded.append(benchmark)
        return benchmark

    return label


def pytest_benchmark_update_machine_info(machine_info):
    versions = machine_info["versions"] = {}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    if not gpu_problem():
        from cupy.cuda import nvrtc, runtime

        machine_info["gpu"] = runtime.getDeviceProperties(0)["name"].decode()
        versions["NVRTC"] = "{}.{}".format(*nvrtc.getVersion())


def pytest_terminal_summary(terminalreporter):
    measured = [(benchmark.extra_info, benchmark.stats.stats.median) for benchmark in _recorded if benchmark.stats]
    terminalreporter.write_line(markdown_tables(Results(measured)))
