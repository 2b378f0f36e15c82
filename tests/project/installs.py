"""Installs into new environments. Dependencies are borrowed from this interpreter, so nothing is fetched."""

import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FOLDERS = {"cuops": ".", "cuops-cu13": "cu13"}


def run(*command, cwd, **variables):
    # Without the variables of git and make, which would carry over the real repository and the real make's arguments.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_", "MAKE"))}
    result = subprocess.run(command, cwd=cwd, env=env | variables, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_checkout(folder):
    """A copy of the working tree, so that edits are tested before they are committed."""
    for name in ("cuops", "kernels_cu", "cu13", "standin", "tests", "examples"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "build", "*.egg-info"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def git_url(folder):
    """Makes a repository of the folder."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], ["commit", "--message", "Everything"]):
        run(*git, *command, cwd=folder)
    return f"git+{folder.as_uri()}"


class Environment:
    """A virtual environment in `folder / "env"`, whose programs run in `folder`."""

    def __init__(self, folder):
        pytest.importorskip("pip")
        venv.create(folder / "env", symlinks=os.name != "nt")
        self.folder = folder
        self.packages = Path(self.python("-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
        self.borrow(*[path for path in sys.path if Path(path).name in ("site-packages", "dist-packages")])

    def borrow(self, *folders):
        # Last by its name, so that a new installation wins. A listed folder's own .pth files are not run.
        with (self.packages / "zz_borrowed.pth").open("a") as file:
            file.writelines(f"{folder}\n" for folder in folders)

    def python(self, *arguments, **variables):
        program = self.folder / "env" / ("Scripts" if os.name == "nt" else "bin") / "python"
        return run(program, *arguments, cwd=self.folder, **variables)

    def install(self, *requirement):
        offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")
        self.python("-m", "pip", "install", "--no-compile", *offline, *requirement)
