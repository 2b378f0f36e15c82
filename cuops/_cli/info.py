"""`python -m cuops info`: what is installed, and what is wrong with it. It has to work where nothing else does."""

from __future__ import annotations

import platform
import re
import sys
import tempfile
import warnings
from ctypes import byref, c_int
from dataclasses import dataclass, field
from importlib import metadata, util
from pathlib import Path
from typing import Any, NamedTuple

import cuops
from cuops._runtime import driver
from cuops._runtime.compiler import cache_folder
from cuops._runtime.device import OLDEST_ARCH

_CUPY_WHEEL = re.compile(r"cupy(-cuda\d+x?|-rocm.*)?")
_CUPY_PLATFORMS = {("linux", "x86_64"), ("linux", "aarch64"), ("win32", "AMD64"), ("win32", "ARM64")}


class Distribution(NamedTuple):
    """cuops for one major version of CUDA: its folder in a clone, and the packages that it brings."""

    name: str
    cuda: int
    folder: str
    cupy: str
    nvrtc: str
    headers: str


_CU12 = Distribution("cuops", 12, ".", "cupy-cuda12x", "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-runtime-cu12")
_CU13 = Distribution("cuops-cu13", 13, "./cu13", "cupy-cuda13x", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")


class Problem(NamedTuple):
    cause: str
    fix: str

    def __str__(self) -> str:
        return f"Problem: {self.cause}\n    Fix: {self.fix}"


@dataclass
class Findings:
    packages: dict[str, str]
    """The version of everything that is installed."""
    driver: int
    """The newest CUDA that the driver runs, as in 12080 for 12.8, or 0 without a driver."""
    facts: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    gpu: int | None = None
    """The first GPU that kernels can be compiled for and run on."""

    def problem(self, cause: str, fix: str) -> None:
        self.problems.append(Problem(cause, fix))

    @property
    def cuops_wheels(self) -> list[str]:
        return [each.name for each in (_CU12, _CU13) if each.name in self.packages]

    @property
    def cupy_wheels(self) -> list[str]:
        return sorted(filter(_CUPY_WHEEL.fullmatch, self.packages))


def info() -> int:
    found = examine()
    for name, value in found.facts.items():
        print(f"{name:<15}{value}")
    print()
    for note in found.notes:
        print(f"Note: {note}")
    print("\n".join(map(str, found.problems)) or "No problems found. `python -m cuops check` tests every op.")
    if found.gpu is None:
        print("\nOps still run on arrays in host memory, through NumPy.")
    return 0


def examine() -> Findings:
    found = Findings(_installed(), _driver_version())
    found.facts |= {"cuops": cuops.__version__, "Python": f"{platform.python_version()} on {platform.platform()}"}
    _examine_packages(found)
    found.facts["flash_attn"] = _which_flash_attn(found)
    _examine_cache(found)
    if cupy := _import_cupy(found):
        built_for = _CU12 if cupy.cuda.driver.get_build_version() < 13000 else _CU13
        targets = _examine_nvrtc(found, cupy, built_for)
        _examine_headers(found, built_for)
        has_bindings = _examine_bindings(found, built_for)
        _examine_gpus(found, cupy, built_for, targets if has_bindings else ())
    return found


def _installed() -> dict[str, str]:
    versions: dict[str, str] = {}
    for package in metadata.distributions():
        fields = package.metadata
        if "Name" in fields:  # an interrupted uninstall leaves a folder without one
            versions.setdefault(fields["Name"].lower().replace("_", "-"), fields["Version"])
    return versions


def _driver_version() -> int:
    """Asks the driver directly, since the answer decides which CuPy and cuda-bindings to recommend."""
    version = c_int()
    try:
        return 0 if driver.library().cuDriverGetVersion(byref(version)) else version.value
    except OSError:
        return 0


def _best_distribution(found: Findings) -> Distribution:
    """A distribution that the driver supports. A driver for CUDA 13 supports both, so the installed one is kept."""
    if platform.machine() == "ARM64":  # Windows on Arm, which CUDA 12 does not have
        return _CU13
    if 0 < found.driver < 13000:
        return _CU12
    for each in (_CU13, _CU12):
        if each.name in found.packages or each.cupy in found.packages:
            return each
    return _CU13 if found.driver else _CU12


def _reinstall(found: Findings) -> str:
    """The commands for a clean install. All wheels are removed first, since they share files."""
    install = f"in a clone of cuops, pip install {_best_distribution(found).folder}"
    wheels = found.cuops_wheels + found.cupy_wheels
    if 0 < found.driver < 13000:  # even CuPy for CUDA 12 prefers these to its own
        wheels += [name for name in (_CU13.nvrtc, _CU13.headers) if name in found.packages]
    return f"pip uninstall {' '.join(wheels)}, then {install}" if wheels else install


def _restore(found: Findings, package: str, cuda: int) -> str:
    if package in found.packages:  # Its files are damaged. Keep the version, which PyTorch may have pinned.
        return f"pip install --force-reinstall {package}=={found.packages[package]}"
    return f'pip install "{package}=={cuda}.*"'


def _summary(error: Exception) -> str:
    """One line. CuPy wraps the cause of a failed import in a page of advice."""
    cause = error.__cause__ or error
    first_line, _, _ = str(cause).strip().partition("\n")
    return f"{type(cause).__name__}: {first_line}"


def _examine_packages(found: Findings) -> None:
    shown = (_CU13.name, "numpy", "ml-dtypes", *found.cupy_wheels, "cuda-bindings", "torch")
    found.facts |= {name: found.packages[name] for name in shown if name in found.packages}
    if clashes := [" and ".join(wheels) for wheels in (found.cuops_wheels, found.cupy_wheels) if len(wheels) > 1]:
        found.problem(
            f"{', and also '.join(clashes)} are installed together, and overwrite each other's files", _reinstall(found)
        )
    for one, other in ((_CU12, _CU13), (_CU13, _CU12)):
        if (found.cuops_wheels, found.cupy_wheels) == ([one.name], [other.cupy]):
            found.notes.append(
                f"{one.name} depends on {one.cupy}, which pip may install over this {other.cupy}. To keep the "
                f"latter: pip uninstall {one.name}, then in a clone of cuops, pip install {other.folder}"
            )


def _which_flash_attn(found: Findings) -> str:
    """Finds out without an import, which takes seconds for FlashAttention and often fails."""
    spec, version = util.find_spec("flash_attn"), found.packages.get("flash-attn", "")
    if spec is None or spec.origin is None:  # an uninstall can leave an empty folder
        return "none"
    file = Path(spec.origin)
    if file.is_file() and b"cuops.compat" in file.read_bytes():
        return f"cuops, through the stand-in in {file.parent}"
    if version.endswith("+cuops"):
        found.problem(f"{file} hides the stand-in for flash-attn", "remove it, or take its folder off PYTHONPATH")
        return f"not cuops, but {file}"
    return f"not cuops, but {f'flash-attn {version} in {file.parent}' if version else file}"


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
            warnings.simplefilter("ignore")  # CuPy warns of two wheels, which is reported above
            import cupy.cuda  # `import cupy` succeeds on the empty folder that an uninstall can leave
    except OSError as error:  # the import creates the kernel cache, so its problem is the likely cause
        found.problem(f"CuPy cannot be imported ({_summary(error)})", "make that path writable, or set CUPY_CACHE_DIR")
    except Exception as error:
        if found.cupy_wheels:
            found.problem(f"CuPy cannot be imported ({_summary(error)})", _reinstall(found))
        elif (sys.platform, platform.machine()) in _CUPY_PLATFORMS:
            found.problem(f"CuPy is not installed ({_summary(error)})", _reinstall(found))
        else:
            found.problem(
                f"CuPy, which runs the kernels, has no wheel for {sys.platform} on {platform.machine()}",
                "for a GPU, use Linux or Windows, on x86-64 or Arm64",
            )
    else:
        return cupy
    return None


def _examine_nvrtc(found: Findings, cupy: Any, built_for: Distribution) -> tuple[int, ...]:
    """Returns the architectures that it compiles for."""
    try:
        major, minor = cupy.cuda.nvrtc.getVersion()
        targets = tuple(cupy.cuda.nvrtc.getSupportedArchs())
    except Exception as error:
        found.facts["NVRTC"] = "none"
        found.problem(
            f"NVRTC, which compiles the kernels, cannot be loaded ({_summary(error)})",
            _restore(found, built_for.nvrtc, built_for.cuda),
        )
        return ()
    found.facts["NVRTC"] = f"{major}.{minor}"
    if built_for.cuda <= found.driver // 1000 < major:
        found.problem(
            f"CuPy loads NVRTC {major}.{minor}, whose kernels need a driver for CUDA {major}",
            f"update the driver, or {_reinstall(found)}",
        )
        return ()
    return targets


def _examine_headers(found: Findings, built_for: Distribution) -> None:
    try:
        from cuda.pathfinder import find_nvidia_header_directory  # as CuPy finds them

        folder = find_nvidia_header_directory("cudart")
    except (ImportError, RuntimeError):  # CuPy 13 comes without it
        folder = None
    found.facts["CUDA headers"] = folder or "none"
    if not folder:
        found.problem(
            "the headers of the CUDA runtime, which CuPy compiles with, are missing",
            _restore(found, built_for.headers, built_for.cuda),
        )


def _examine_bindings(found: Findings, built_for: Distribution) -> bool:
    """Returns whether they can be used."""
    try:
        driver.bindings()
    except Exception as error:
        found.problem(
            f"cuda-bindings, through which cuops calls the driver, cannot be imported ({_summary(error)})",
            _restore(found, "cuda-bindings", built_for.cuda),
        )
        return False
    return True


def _examine_gpus(found: Findings, cupy: Any, built_for: Distribution, targets: tuple[int, ...]) -> None:
    runtime, needed = cupy.cuda.runtime, built_for.cuda
    major, minor = divmod(found.driver // 10, 100)
    found.facts["Driver"] = f"for CUDA {major}.{minor}" if major else "none"
    if not major:
        return found.problem(
            "there is no NVIDIA driver",
            f"install one for CUDA {needed} or later; no toolkit is needed. Start a container with --gpus all",
        )
    if major < needed:
        return found.problem(
            f"the driver is for CUDA {major}.{minor}, but this CuPy is for CUDA {needed}",
            "update the driver" + (f", or {_reinstall(found)}" if major >= 12 else ""),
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
        elif targets:
            if found.gpu is None:
                found.gpu = index
            if arch not in targets:
                loaded = _CU12 if found.facts["NVRTC"].startswith("12.") else _CU13
                found.notes.append(
                    f"NVRTC {found.facts['NVRTC']} does not know GPU {index}, which is sm_{arch}, so its kernels are "
                    f'compiled for an older GPU. Try pip install --upgrade "{loaded.nvrtc}=={loaded.cuda}.*"'
                )
