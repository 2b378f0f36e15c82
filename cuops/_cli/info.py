"""`python -m cuops info`: what is installed, and what is wrong with it. It has to work where nothing else does."""

from __future__ import annotations

import platform
import re
import tempfile
import warnings
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any, NamedTuple

import cuops
from cuops._runtime.compiler import cache_folder
from cuops._runtime.device import OLDEST_ARCH

_CUPY_WHEEL = re.compile(r"cupy(-cuda\d+x?|-rocm.*)?")
_WHICH_CUPY = "pip install cupy-cuda12x (or cupy-cuda13x, for CUDA 13)"


class Problem(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"Problem: {self.cause}\n    Fix: {self.fix}"


@dataclass
class Findings:
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    gpu: int | None = None
    """The first GPU that kernels can be compiled for and run on."""

    def problem(self, cause: str, fix: str) -> None:
        self.problems.append(Problem(cause, fix))


def info() -> int:
    found = examine()
    for name, value in found.facts.items():
        print(f"{name:<14}{value}")
    print()
    print("\n".join(map(str, found.problems)) or "No problems found. `python -m cuops check` tests every op.")
    if found.gpu is None:
        print("\nOps still run on arrays in host memory, through NumPy.")
    return 0


def examine() -> Findings:
    found = Findings({"cuops": cuops.__version__, "Python": f"{platform.python_version()} on {platform.platform()}"})
    _examine_packages(found)
    _examine_cache(found)
    if cupy := _import_cupy(found):
        _examine_gpus(found, cupy, _examine_nvrtc(found, cupy))
    return found


def _summary(error: Exception) -> str:
    """One line. CuPy wraps the cause of a failed import in a page of advice."""
    cause = error.__cause__ or error
    first_line, _, _ = str(cause).strip().partition("\n")
    return f"{type(cause).__name__}: {first_line}"


def _examine_packages(found: Findings) -> None:
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        fields = package.metadata
        if "Name" in fields:  # an interrupted uninstall leaves a folder without one
            versions.setdefault(fields["Name"].lower().replace("_", "-"), fields["Version"])
    wheels = sorted(filter(_CUPY_WHEEL.fullmatch, versions))
    found.facts |= {name: versions[name] for name in ("numpy", "ml-dtypes", *wheels, "torch") if name in versions}
    if len(wheels) > 1:
        found.problem(
            f"{' and '.join(wheels)} are installed together, and overwrite each other's files",
            f"pip uninstall {' '.join(wheels)}, then {_WHICH_CUPY}. With CUDA 13, install cuops with --no-deps",
        )


def _examine_cache(found: Findings) -> None:
    folder = cache_folder()
    found.facts["Kernel cache"] = str(folder)
    try:  # by trying, since permission bits say nothing of a read-only mount or a full disk
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"cuops")
    except OSError as error:
        found.problem(
            f"the kernel cache {folder} cannot be written ({error.strerror})",
            "set CUPY_CACHE_DIR to a folder that you can write to",
        )


def _import_cupy(found: Findings) -> Any:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of two wheels, which is reported above
            import cupy
    except OSError as error:  # the import creates the kernel cache, so its problem is the likely cause
        found.problem(f"CuPy cannot be imported ({_summary(error)})", "make that path writable, or set CUPY_CACHE_DIR")
    except Exception as error:
        found.problem(f"CuPy cannot be imported ({_summary(error)})", _WHICH_CUPY)
    else:
        return cupy
    return None


def _nvrtc_package(cupy: Any) -> str:
    return "nvidia-cuda-nvrtc-cu12" if cupy.cuda.driver.get_build_version() < 13000 else "nvidia-cuda-nvrtc"


def _examine_nvrtc(found: Findings, cupy: Any) -> tuple[int, ...]:
    """Returns the architectures that it compiles for."""
    try:
        found.facts["NVRTC"] = "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
        return tuple(cupy.cuda.nvrtc.getSupportedArchs())
    except Exception as error:
        found.facts["NVRTC"] = "none"
        found.problem(
            f"NVRTC, which compiles the kernels, cannot be loaded ({_summary(error)})",
            f"pip install {_nvrtc_package(cupy)}",
        )
        return ()


def _examine_gpus(found: Findings, cupy: Any, targets: tuple[int, ...]) -> None:
    runtime, needed = cupy.cuda.runtime, cupy.cuda.driver.get_build_version() // 1000
    major, minor = divmod(runtime.driverGetVersion() // 10, 100)
    found.facts["Driver"] = f"for CUDA {major}.{minor}" if major else "none"
    if not major:
        return found.problem(
            "there is no NVIDIA driver",
            f"install one for CUDA {needed} or later; no toolkit is needed. Start a container with --gpus all",
        )
    if major < needed:
        return found.problem(
            f"the driver is for CUDA {major}.{minor}, but this CuPy is for CUDA {needed}",
            "update the driver" + (f", or replace CuPy with cupy-cuda{major}x" if major >= 12 else ""),
        )
    try:
        gpus = [runtime.getDeviceProperties(index) for index in range(runtime.getDeviceCount())]
    except runtime.CUDARuntimeError as error:
        return found.problem(
            f"the driver finds no GPU ({error})", "see that nvidia-smi lists one and CUDA_VISIBLE_DEVICES includes it"
        )

    for index, gpu in enumerate(gpus):
        arch = 10 * gpu["major"] + gpu["minor"]
        found.facts[f"GPU {index}"] = f"{gpu['name'].decode()}, sm_{arch}, {gpu['totalGlobalMem'] / 2**30:.0f} GiB"
        if arch < OLDEST_ARCH:
            found.problem(f"GPU {index} is sm_{arch}", f"use a GPU with sm_{OLDEST_ARCH} (Turing) or later")
        elif targets and arch not in targets:
            found.problem(
                f"NVRTC {found.facts['NVRTC']} cannot compile for GPU {index}, which is sm_{arch}",
                f"pip install --upgrade {_nvrtc_package(cupy)}",
            )
        elif targets and found.gpu is None:
            found.gpu = index
