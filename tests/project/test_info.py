"""`python -m cuops info`, and the problems that `check` reports with it."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import cuops
from cuops._cli import main
from cuops._cli.info import examine
from cuops._runtime import driver as cuda_driver

ROOT = Path(__file__).parents[2]
FOR_12 = ("cuops", "cupy-cuda12x")
FOR_13 = ("cuops-cu13", "cupy-cuda13x")
FROM_A_CLONE = "in a clone of cuops, pip install"


def command(*arguments, first_on_path=None, **variables):
    path = os.pathsep.join(map(str, filter(None, [first_on_path, ROOT, os.environ.get("PYTHONPATH")])))
    return subprocess.run(
        [sys.executable, "-m", "cuops", *arguments],
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
        timeout=180,
    )


def test_info_prints_versions_and_the_cache(tmp_path):
    cupy = pytest.importorskip("cupy")
    result = command("info", CUPY_CACHE_DIR=str(tmp_path))
    assert (result.returncode, result.stderr) == (0, "")
    facts = dict(re.findall(r"^(\S+(?: \S+)?)  +(.+)$", result.stdout, re.MULTILINE))
    assert (facts["cuops"], facts["numpy"], facts["Kernel cache"]) == (cuops.__version__, np.__version__, str(tmp_path))
    assert facts["NVRTC"] == "{}.{}".format(*cupy.cuda.nvrtc.getVersion())
    assert Path(facts["CUDA headers"], "cuda_runtime.h").is_file()
    assert cupy.__version__ in facts.values()
    assert not list(tmp_path.iterdir())


def test_info_names_two_cupy_wheels(tmp_path):
    for name in ("cupy_cuda12x", "cupy_cuda13x"):
        (tmp_path / f"{name}-14.0.dist-info").mkdir()
        (tmp_path / f"{name}-14.0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 14.0\n")
    (tmp_path / "half_removed-1.0.dist-info").mkdir()
    result = command("info", first_on_path=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search("Fix: pip uninstall .*cupy-cuda12x cupy-cuda13x, then", result.stdout)


def test_info_names_a_flash_attn_that_is_not_cuops(tmp_path):
    files = {
        "flash_attn/__init__.py": "raise ImportError",
        "flash_attn-2.7.dist-info/METADATA": "Name: flash_attn\nVersion: 2.7",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    output = command("info", first_on_path=tmp_path).stdout
    assert f"flash_attn     not cuops, but flash-attn 2.7 in {tmp_path / 'flash_attn'}\n" in output


def test_info_names_an_unwritable_cache(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder inside a file
    result = command("info", CUPY_CACHE_DIR=str(tmp_path / "file" / "cache"))
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(r"cache .*file.cache cannot be written.*\n +Fix: set CUPY_CACHE_DIR", result.stdout)


def test_info_survives_a_broken_cupy(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "cupy.py").write_text("raise ImportError('pages\\nof advice') from ImportError('libcudart is missing')")
    result = command("info", first_on_path=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert "CuPy cannot be imported (ImportError: libcudart is missing)\n    Fix: pip uninstall" in result.stdout


def test_info_survives_the_empty_folder_of_a_removed_cupy(tmp_path):
    pytest.importorskip("cupy")
    (tmp_path / "cupy.py").touch()
    result = command("info", first_on_path=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert re.search(f"Problem: CuPy .*cupy.cuda.*\n +Fix: .*{FROM_A_CLONE}", result.stdout)


@pytest.fixture
def machine(monkeypatch):
    """Packages, a driver, GPUs, an NVRTC and headers of the test's choice. With `cupy_for=None`, CuPy is missing."""
    cupy, pathfinder = pytest.importorskip("cupy"), pytest.importorskip("cuda.pathfinder")

    def pretend(driver=12080, archs=(90,), nvrtc=(12, 6), cupy_for=12090, headers="/include", packages=FOR_12):
        def driver_library():
            if not driver:
                raise OSError("libcuda.so.1: cannot open shared object file")
            return SimpleNamespace(cuDriverGetVersion=lambda result: setattr(result._obj, "value", driver))

        def count():
            if not archs:
                raise cupy.cuda.runtime.CUDARuntimeError(100)
            return len(archs)

        def properties(index):
            return {"name": b"Card", "major": archs[index] // 10, "minor": archs[index] % 10, "totalGlobalMem": 2**33}

        def version():
            if not nvrtc:
                raise RuntimeError("libnvrtc.so.12: cannot open shared object file")
            return nvrtc

        monkeypatch.setattr(sys.modules[examine.__module__], "_installed", lambda: dict.fromkeys(packages, "1.2"))
        monkeypatch.setattr(cuda_driver, "library", driver_library)
        monkeypatch.setattr(pathfinder, "find_nvidia_header_directory", {"cudart": headers}.get)
        monkeypatch.setattr(cupy.cuda.driver, "get_build_version", lambda: cupy_for)
        monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", count)
        monkeypatch.setattr(cupy.cuda.runtime, "getDeviceProperties", properties)
        monkeypatch.setattr(cupy.cuda.nvrtc, "getVersion", version)
        monkeypatch.setattr(cupy.cuda.nvrtc, "getSupportedArchs", lambda: (75, 80, 90))
        if not cupy_for:
            monkeypatch.setitem(sys.modules, "cupy.cuda", None)

    return pretend


def test_info_lists_each_gpu(machine, capsys):
    machine(archs=(90, 75))
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"Driver +for CUDA 12.8\nGPU 0 +Card, sm_90, 8 GiB\nGPU 1 +Card, sm_75, 8 GiB\n", output)
    assert "No problems found" in output


def test_info_accepts_cuda_13(machine, capsys):
    machine(driver=13000, cupy_for=13020, nvrtc=(13, 5), packages=FOR_13)
    main(["info"])
    output = capsys.readouterr().out
    assert re.search(r"cuops-cu13 +1.2\ncupy-cuda13x +1.2\n", output)
    assert "\n\nNo problems found" in output


@pytest.mark.parametrize(
    ("state", "cause", "fix"),
    [
        ({"driver": 0}, "no NVIDIA driver", "install one for CUDA 12.*"),
        ({"driver": 11080}, "driver is for CUDA 11.8", "update the driver"),
        (
            {"cupy_for": 13000, "nvrtc": (13, 0), "packages": FOR_13},
            "this CuPy is for CUDA 13",
            rf"update the driver, or pip uninstall cuops-cu13 cupy-cuda13x, then {FROM_A_CLONE} \.",
        ),
        (
            {"nvrtc": (13, 0), "packages": [*FOR_12, "nvidia-cuda-nvrtc"]},
            "NVRTC 13.0, whose kernels need a driver for CUDA 13",
            rf"update the driver, or pip uninstall cuops cupy-cuda12x nvidia-cuda-nvrtc, then {FROM_A_CLONE} \.",
        ),
        ({"archs": ()}, "finds no GPU", ".*CUDA_VISIBLE_DEVICES.*"),
        ({"archs": (70,)}, "GPU 0 is sm_70", ".*sm_75.*"),
        ({"nvrtc": ()}, "libnvrtc.so.12", r'pip install "nvidia-cuda-nvrtc-cu12==12\.\*"'),
        ({"nvrtc": (), "driver": 13000, "cupy_for": 13000}, "NVRTC", r'pip install "nvidia-cuda-nvrtc==13\.\*"'),
        (
            {"nvrtc": (), "packages": ["nvidia-cuda-nvrtc-cu12"]},
            "NVRTC",
            "pip install --force-reinstall nvidia-cuda-nvrtc-cu12==1.2",
        ),
        ({"cupy_for": None}, "CuPy cannot be imported", rf"pip uninstall cuops cupy-cuda12x, then {FROM_A_CLONE} \."),
    ],
)
def test_both_commands_name_a_problem_and_its_fix(state, cause, fix, machine, capsys):
    machine(**state)
    for name, status in (("info", 0), ("check", 1)):
        assert main([name]) == status
        output = capsys.readouterr().out
        assert output.count("Problem: ") == 1
        assert re.search(f"Problem: .*{cause}.*\n +Fix: {fix}\n", output)


@pytest.mark.parametrize(
    ("cupy_for", "package"), [(12090, "nvidia-cuda-runtime-cu12==12.*"), (13000, "nvidia-cuda-runtime==13.*")]
)
def test_missing_headers(cupy_for, package, machine):
    machine(driver=13000, cupy_for=cupy_for, headers=None)
    ((cause, fix),) = examine().problems
    assert ("headers" in cause, fix) == (True, f'pip install "{package}"')


@pytest.mark.parametrize(
    ("packages", "fix"),
    [
        ([], 'pip install "cuda-bindings==12.*"'),
        (["cuda-bindings"], "pip install --force-reinstall cuda-bindings==1.2"),
    ],
)
def test_missing_or_broken_bindings(packages, fix, machine, monkeypatch):
    machine(packages=[*FOR_12, *packages])
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(cuda_driver, "bindings", cuda_driver.bindings.__wrapped__)  # as in a new process
    found = examine()
    (problem,) = found.problems
    assert (problem.cause.startswith("cuda-bindings"), problem.fix, found.gpu) == (True, fix, None)
    assert "GPU 0" in found.facts


@pytest.mark.parametrize(("driver", "folder"), [(12080, "."), (13000, "./cu13")])
@pytest.mark.parametrize(
    ("packages", "names"),
    [
        ("cuops cuops-cu13 cupy-cuda12x", "cuops and cuops-cu13"),
        ("cuops cupy-cuda12x cupy-cuda13x", "cupy-cuda12x and cupy-cuda13x"),
        ("cuops cuops-cu13 cupy-cuda12x cupy-cuda13x", "cuops and cuops-cu13, and also cupy-cuda12x and cupy-cuda13x"),
    ],
)
def test_a_mixed_install_is_replaced_by_what_fits_the_driver(packages, names, driver, folder, machine):
    machine(driver=driver, packages=packages.split())
    ((cause, fix),) = examine().problems
    assert cause.startswith(f"{names} are installed together")
    assert fix == f"pip uninstall {packages}, then {FROM_A_CLONE} {folder}"


@pytest.mark.parametrize(
    ("driver", "packages", "fix"),
    [
        (0, [], f"{FROM_A_CLONE} ."),
        (12080, [], f"{FROM_A_CLONE} ."),
        (13000, [], f"{FROM_A_CLONE} ./cu13"),
        (13000, ["cuops"], f"pip uninstall cuops, then {FROM_A_CLONE} ."),
        (0, ["cuops-cu13"], f"pip uninstall cuops-cu13, then {FROM_A_CLONE} ./cu13"),
    ],
)
def test_missing_cupy(driver, packages, fix, machine):
    machine(driver=driver, packages=packages, cupy_for=None)
    (problem,) = examine().problems
    assert (problem.cause.startswith("CuPy is not installed"), problem.fix) == (True, fix)


def test_nvrtc_13_stays_where_the_driver_runs_it(machine):
    machine(driver=13000, packages=["nvidia-cuda-nvrtc", "nvidia-cuda-runtime"], cupy_for=None)
    assert [problem.fix for problem in examine().problems] == [f"{FROM_A_CLONE} ./cu13"]


def test_windows_on_arm_has_only_cuda_13(machine, monkeypatch):
    machine(driver=13000, packages=["cuops"], cupy_for=None)
    with monkeypatch.context() as windows:
        windows.setattr(sys, "platform", "win32")
        windows.setattr(platform, "machine", lambda: "ARM64")
        (problem,) = examine().problems
    assert problem.fix == f"pip uninstall cuops, then {FROM_A_CLONE} ./cu13"


def test_no_install_is_advised_where_cupy_has_no_wheel(machine, monkeypatch, capsys):
    machine(driver=0, packages=["cuops"], cupy_for=None)
    monkeypatch.setattr(platform, "machine", lambda: "ppc64le")
    assert main(["info"]) == 0
    output = capsys.readouterr().out
    assert f"has no wheel for {sys.platform} on ppc64le" in output
    assert "through NumPy" in output
    assert "pip install" not in output


@pytest.mark.parametrize(
    ("state", "advice"),
    [
        ({"archs": (120,)}, 'pip install --upgrade "nvidia-cuda-nvrtc-cu12==12.*"'),
        ({"archs": (130,), "driver": 13000, "nvrtc": (13, 0)}, 'pip install --upgrade "nvidia-cuda-nvrtc==13.*"'),
        ({"packages": ["cuops-cu13", "cupy-cuda12x"]}, f"pip uninstall cuops-cu13, then {FROM_A_CLONE} ."),
        (
            {"packages": ["cuops", "cupy-cuda13x"], "driver": 13000, "cupy_for": 13000},
            f"pip uninstall cuops, then {FROM_A_CLONE} ./cu13",
        ),
    ],
)
def test_what_works_and_could_be_better_is_a_note(state, advice, machine, capsys):
    machine(**state)
    assert examine().gpu == 0  # on which `check` runs
    main(["info"])
    assert re.search(f"\n\nNote: .*{re.escape(advice)}\nNo problems found", capsys.readouterr().out)


def test_the_first_usable_gpu_is_chosen(machine):
    machine(archs=(70, 103, 90))
    assert examine().gpu == 1


@pytest.mark.gpu
def test_info_on_a_gpu():
    output = command("info").stdout
    assert re.search(r"GPU 0 +.+, sm_\d+, \d+ GiB", output)
    assert "No problems found" in output
