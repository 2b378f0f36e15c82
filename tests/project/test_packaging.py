"""Both wheels, and each way to install."""

import email
import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from installs import FOLDERS, ROOT, Environment, copy_checkout, git_url, run
from packaging.requirements import Requirement

import cuops
from cuops._cli.info import _CU12, _CU13, _CUPY_PLATFORMS
from cuops._runtime.compiler import compile_cubin

each_distribution = pytest.mark.parametrize("name", FOLDERS)

# Runs an op, and assembles its kernel from the installed text.
PROGRAM = """
import json, sys
import numpy as np
import cuops
from cuops._runtime import source

imported = sorted({"cuda.bindings", "cupy", "torch"} & set(sys.modules))
rotary, arguments = cuops.FusedRotary(2), (np.array([[1.0, 2.0]]), None, [0], np.array([[0.0, 1.0]]))
plan = rotary.plan(*arguments)
print(json.dumps({
    "package": cuops.__file__,
    "kernels": str(source.KERNEL_FOLDER),
    "imported": imported,
    "rotated": rotary(*arguments)[0].tolist(),
    "kernel": plan.kernel,
    "source": plan.source,
}))
"""


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    pytest.importorskip("hatchling")
    folder = copy_checkout(tmp_path_factory.mktemp("checkout"))
    (folder / "kernels_cu/nested").mkdir()
    (folder / "kernels_cu/nested/header.cuh").write_text("// in a subfolder\n")
    (folder / "cuops/__pycache__").mkdir()
    (folder / "cuops/__pycache__/stale.pyc").touch()
    return folder


@pytest.fixture(scope="module")
def wheels(checkout, tmp_path_factory):
    """Built from the source distributions, which are therefore complete too."""
    pytest.importorskip("build.__main__")
    paths = {}
    for name, source in FOLDERS.items():
        folder = tmp_path_factory.mktemp("dist")
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, checkout / source, cwd=folder)
        (paths[name],) = folder.glob("*.whl")
    return paths


def read(wheel, name):
    """A file of its .dist-info folder."""
    with zipfile.ZipFile(wheel) as archive:
        return archive.read(f"{wheel.name.removesuffix('-py3-none-any.whl')}.dist-info/{name}")


def needs(wheel, system="linux", machine="x86_64"):
    """What pip installs with it on that platform, without extras."""
    requirements = map(Requirement, email.message_from_bytes(read(wheel, "METADATA")).get_all("Requires-Dist"))
    target = {"sys_platform": system, "platform_machine": machine, "extra": ""}
    return {each.name: each.specifier for each in requirements if not each.marker or each.marker.evaluate(target)}


def install_and_run(name, folder, *requirement):
    """Installs into a new environment, checks that it works, and returns where the package and its kernels are."""
    pytest.importorskip("cupy")
    environment = Environment(folder)
    environment.install(*requirement)
    assert (environment.packages / f"{name.replace('-', '_')}-{cuops.__version__}.dist-info").is_dir()
    assert not list(environment.packages.glob("flash*"))  # the stand-in is a choice of its own

    report = json.loads(environment.python("-c", PROGRAM))
    assert (report["imported"], report["rotated"]) == ([], [[-2.0, 1.0]])
    assert report["kernel"].encode() in compile_cubin(report["source"], "sm_90")[0]
    assert environment.python("-m", "cuops", "info").split()[:2] == ["cuops", cuops.__version__]
    return Path(report["package"]).resolve().parent, Path(report["kernels"])


@each_distribution
def test_wheel_is_pure_python_with_the_kernels_as_text(name, wheels, checkout):
    assert wheels[name].name == f"{name.replace('-', '_')}-{cuops.__version__}-py3-none-any.whl"
    kernels = [path for path in (checkout / "kernels_cu").rglob("*") if path.is_file()]
    modules = [*(checkout / "cuops").rglob("*.py"), checkout / "cuops/py.typed"]
    expected = {f"cuops/{path.relative_to(checkout).as_posix()}": path.read_bytes() for path in kernels}
    expected |= {path.relative_to(checkout).as_posix(): path.read_bytes() for path in modules}
    with zipfile.ZipFile(wheels[name]) as archive:
        assert {file: archive.read(file) for file in archive.namelist() if ".dist-info/" not in file} == expected
    assert read(wheels[name], "licenses/LICENSE") == (ROOT / "LICENSE").read_bytes()


def test_wheels_differ_only_in_their_name_and_their_cuda(wheels):
    def rest(name):
        lines = read(wheels[name], "METADATA").decode().splitlines()
        own = ("Name: ", "Requires-Dist: cupy-", "Requires-Dist: cuda-bindings", "Requires-Dist: nvidia-")
        return sorted(line.partition("; sys_platform")[0] for line in lines if not line.startswith(own))

    assert rest("cuops") == rest("cuops-cu13")
    assert "Requires-Python: >=3.10" in rest("cuops")
    assert not [line for line in rest("cuops") if line.startswith("Requires-Dist: flash")]
    assert needs(wheels["cuops"])["cupy-cuda12x"] == needs(wheels["cuops-cu13"])["cupy-cuda13x"]


@pytest.mark.parametrize("distribution", [_CU12, _CU13], ids=lambda each: each.name)
@pytest.mark.parametrize(
    ("system", "machine", "cudas"),
    [
        ("linux", "x86_64", {12, 13}),
        ("linux", "aarch64", {12, 13}),
        ("win32", "AMD64", {12, 13}),
        ("darwin", "arm64", set()),
        ("darwin", "x86_64", set()),
        ("linux", "ppc64le", set()),
        ("win32", "ARM64", {13}),
    ],
)
def test_wheel_needs_one_cuda_and_only_where_cupy_has_a_wheel(distribution, system, machine, cudas, wheels):
    """The names are those that `info` advises."""
    cuda = {distribution.cupy, distribution.nvrtc, distribution.headers, "cuda-pathfinder", "cuda-bindings"}
    expected = {"numpy", "ml-dtypes"} | (cuda if distribution.cuda in cudas else set())
    assert set(needs(wheels[distribution.name], system, machine)) == expected
    assert ((system, machine) in _CUPY_PLATFORMS) == bool(cudas)


@pytest.mark.parametrize(
    ("name", "package", "oldest", "refused"),
    [
        ("cuops", "numpy", "2.1.2", "2.1.1"),
        ("cuops", "nvidia-cuda-nvrtc-cu12", "12.4.127", "12.3.107"),
        ("cuops", "cuda-bindings", "12.9.4", "13.0.0"),
        ("cuops-cu13", "cuda-bindings", "13.0.3", "14.0"),
        ("cuops-cu13", "nvidia-cuda-nvrtc", "13.0.48", "14.0"),
        ("cuops-cu13", "nvidia-cuda-runtime", "13.0.48", "14.0"),
    ],
)
def test_versions_that_a_wheel_accepts(name, package, oldest, refused, wheels):
    assert list(needs(wheels[name])[package].filter([oldest, refused])) == [oldest]


@each_distribution
def test_install_from_the_wheel(name, wheels, tmp_path):
    package, kernels = install_and_run(name, tmp_path, wheels[name])
    assert package.is_relative_to(tmp_path)
    assert kernels == package / "kernels_cu"


@pytest.mark.variant
@each_distribution
def test_install_from_a_git_url(name, checkout, tmp_path):
    """pip builds in its clone, so this is the install from a folder too."""
    url = git_url(shutil.copytree(checkout, tmp_path / "repository"))
    fragment = "" if name == "cuops" else "#subdirectory=cu13"
    package, kernels = install_and_run(name, tmp_path, url + fragment)
    assert package.is_relative_to(tmp_path / "env")
    assert kernels == package / "kernels_cu"


@each_distribution
def test_editable_install_reads_the_checkout(name, checkout, tmp_path):
    found = install_and_run(name, tmp_path, "--editable", checkout / FOLDERS[name])
    assert found == (checkout / "cuops", checkout / "kernels_cu")


@pytest.fixture
def make(tmp_path):
    """Runs `make test` beside a driver of the test's choice. Returns the pip commands, which do nothing."""
    if sys.platform != "linux" or not (shutil.which("make") and shutil.which("g++")):
        pytest.skip("needs Linux, make and g++")
    for name in ("pyproject.toml", "cu13/pyproject.toml", ".venv/bin/pip", ".venv/bin/python"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("#!/bin/sh\n")
        (tmp_path / name).chmod(0o755)

    def call(driver, *arguments):
        if driver:
            source = f'extern "C" int cuDriverGetVersion(int* version) {{ *version = {driver}; return 0; }}'
            (tmp_path / "driver.cpp").write_text(source)
            run("g++", "-shared", "-fPIC", "-o", "libcuda.so.1", "driver.cpp", cwd=tmp_path)
        else:
            (tmp_path / "libcuda.so.1").write_text("cannot be loaded, and hides a real one")
        for stamp in tmp_path.glob(".venv/.*"):  # or a stamp of this call could get the same time as one of the last
            os.utime(stamp, ns=(0, stamp.stat().st_mtime_ns - 10**9))
        for project in tmp_path.rglob("pyproject.toml"):
            os.utime(project, (1, 1))
        path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")]))
        output = run("make", "-f", ROOT / "Makefile", "test", *arguments, cwd=tmp_path, LD_LIBRARY_PATH=path)
        return re.findall(r"-m pip (.+)", output.replace(" --quiet", ""))

    return call


FOR_12 = ["uninstall --yes cuops-cu13 cupy-cuda13x", "install --editable .", 'install --editable ".[test]"']
FOR_13 = ["uninstall --yes cuops cupy-cuda12x", "install --editable ./cu13", 'install --editable "./cu13[test]"']
ONLY_12 = [f"{FOR_12[0]} nvidia-cuda-nvrtc nvidia-cuda-runtime", *FOR_12[1:]]


@pytest.mark.parametrize(("driver", "commands"), [(None, FOR_12), (12090, ONLY_12), (13000, FOR_13), (14010, FOR_13)])
def test_make_installs_what_fits_the_driver_once(driver, commands, make):
    assert make(driver) == commands
    assert make(driver) == []


def test_make_replaces_one_distribution_with_the_other(make):
    make(12090)
    assert make(13000) == FOR_13[:2]
    assert make(13000, "CUDA=12") == FOR_12[:2]


def test_make_installs_nothing_into_a_named_interpreter(make):
    assert make(13000, "PYTHON=.venv/bin/python") == []
