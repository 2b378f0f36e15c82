"""The stand-in for flash-attn, in new environments: each way to install it, and the libraries that look for it."""

import email
import importlib.util
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from installs import FOLDERS, ROOT, Environment, copy_checkout, git_url, run

from cuops.compat import flash_attn

variant = pytest.mark.variant
PROGRAMS = Path(__file__).parent / "for_flash_attn"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    need("setuptools")
    return copy_checkout(tmp_path_factory.mktemp("clone"))


@pytest.fixture(scope="module")
def wheel(clone, tmp_path_factory):
    pytest.importorskip("build.__main__")
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, clone / "standin", cwd=folder)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def environment(clone, tmp_path_factory):
    """With cuops and the stand-in, both from a clone."""
    environment = Environment(tmp_path_factory.mktemp("standin"))
    environment.borrow(*os.environ.get("PYTHONPATH", "").split(os.pathsep), ROOT)
    environment.install(*[clone] * bool(importlib.util.find_spec("hatchling")), clone / "standin")
    return environment


def run_program(environment, name, *arguments):
    """Each asserts its own results."""
    shutil.copytree(PROGRAMS, environment.folder, dirs_exist_ok=True)
    assert environment.python(f"{name}.py", *arguments, OMP_NUM_THREADS="1").splitlines()[-1] == "passed"


def which_flash_attn(environment, **variables):
    return re.search(r"(?ms)^flash_attn +(.*)", environment.python("-m", "cuops", "info", **variables))[1]


def test_the_wheel_says_what_it_is(wheel):
    assert wheel.name == f"flash_attn-{flash_attn.__version__}+cuops-py3-none-any.whl"
    with zipfile.ZipFile(wheel) as archive:
        assert [name for name in archive.namelist() if ".dist-info/" not in name] == ["flash_attn/__init__.py"]
        fields = email.message_from_bytes(archive.read("flash_attn-2.8.3+cuops.dist-info/METADATA"))
    assert "cuops, not FlashAttention" in fields["Summary"]
    assert "Private :: Do Not Upload" in fields.get_all("Classifier")
    assert fields.get_all("Requires-Dist") == ["einops"]


def test_a_program_and_its_spawned_worker_import_it(environment):
    run_program(environment, "imports")


def test_it_satisfies_a_pin(environment):
    output = environment.python("-m", "pip", "install", "--no-index", "--no-deps", "flash-attn==2.8.3")
    assert re.search(r"already satisfied: flash.attn==2\.8\.3 .*\(2\.8\.3\+cuops\)", output)


def test_info_names_it_and_what_hides_it(environment, tmp_path):
    assert which_flash_attn(environment).startswith(f"cuops, through the stand-in in {environment.packages}")
    (tmp_path / "flash_attn.py").write_text("raise ImportError('undefined symbol')")
    hidden = which_flash_attn(environment, PYTHONPATH=str(tmp_path))
    assert hidden.startswith(f"not cuops, but {tmp_path}") and "flash_attn.py hides the stand-in" in hidden


def test_without_cuops_its_import_says_what_to_install(clone):
    program = "try:\n import flash_attn\nexcept ImportError as error:\n print(error)"
    assert "`pip install ./cu13`" in run(sys.executable, "-S", "-c", program, cwd=clone / "standin")


@variant
@pytest.mark.parametrize(("name", "source"), [("cuops", "wheel"), ("cuops-cu13", "git"), ("cuops-cu13", "editable")])
def test_other_ways_to_install(name, source, wheel, tmp_path):
    pytest.importorskip("hatchling")
    clone, environment = copy_checkout(tmp_path / "clone"), Environment(tmp_path)
    environment.install(clone / FOLDERS[name])
    if source == "git":
        environment.install(f"{git_url(clone)}#subdirectory=standin")
    else:
        environment.install(*([wheel] if source == "wheel" else ["--editable", clone / "standin"]))
    run_program(environment, "imports")
    environment.python("-m", "pip", "uninstall", "--yes", "flash-attn")
    assert not which_flash_attn(environment).startswith("cuops")


ON_BOTH = [pytest.param("cpu", marks=variant), pytest.param("cuda", marks=pytest.mark.gpu)]


def need(*packages):
    """Without importing them, which needs flash_attn, takes seconds, or for setuptools fails once pip is imported."""
    for package in packages:
        if not importlib.util.find_spec(package):
            pytest.skip(f"{package} is not installed")


def test_transformers(environment, torch_device):
    need("transformers")
    run_program(environment, "with_transformers", torch_device)


@pytest.mark.parametrize("device", ON_BOTH)
def test_diffusers(environment, torch_device):
    need("diffusers")
    run_program(environment, "with_diffusers", torch_device)


@pytest.mark.parametrize("device", ON_BOTH)
def test_ring_flash_attn(environment, torch_device):
    need("ring_flash_attn", "transformers")
    run_program(environment, "with_ring_flash_attn", torch_device)


@variant
def test_collectives_on_two_ranks(environment):
    need("torch", "einops")
    run_program(environment, "collectives")
