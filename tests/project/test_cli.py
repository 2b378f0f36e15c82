"""`python -m cuops check`."""

import dataclasses
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import samples

import cuops
from cuops._cli.check import TOKEN_COUNTS, run_examples
from cuops._core import Example, Op
from cuops._core.op import all_examples
from cuops._runtime.plan import H100
from cuops._runtime.source import KERNEL_FOLDER

ROOT = Path(__file__).parents[2]


def command(*arguments, first_on_path=None, **variables):
    path = os.pathsep.join(map(str, filter(None, [first_on_path, ROOT, os.environ.get("PYTHONPATH")])))
    return subprocess.run(
        [sys.executable, "-m", "cuops", *arguments],
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
        timeout=180,
    )


def test_a_command_is_required():
    result = command()
    assert result.returncode == 2
    assert "{info,check}" in result.stderr


# check


def test_check_fails_without_a_gpu():
    result = command("check", CUDA_VISIBLE_DEVICES="")
    assert (result.returncode, result.stderr) == (1, "")
    assert "Nothing was checked" in result.stdout


@pytest.mark.gpu
def test_check_on_a_gpu_with_cupy_alone(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('PyTorch is not installed')")
    result = command("check", first_on_path=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    assert len(re.findall(r"^ok ", result.stdout, re.MULTILINE)) == len(samples.KERNEL_NAMES) * len(TOKEN_COUNTS)


def test_check_calls_every_op(monkeypatch):
    called = set()
    ops = {op for op in vars(cuops).values() if isinstance(op, type) and issubclass(op, Op)} | {cuops.OutputProjection}
    for op in ops:

        def spy(self, *arguments, call=op.__call__, **options):
            called.add(type(self))
            return call(self, *arguments, **options)

        monkeypatch.setattr(op, "__call__", spy)
    assert run_examples(all_examples(5), np.copy, np.copy) == 0
    assert called == ops


def test_check_reaches_every_kernel_and_every_file():
    sizes = [samples.make(name, tokens) for name in samples.KERNEL_NAMES for tokens in TOKEN_COUNTS]
    texts = [path.read_text() for path in KERNEL_FOLDER.rglob("*.cu*")]
    kernels = {name for text in texts for name in re.findall(r"(\w+)\(const __grid_constant__", text)}
    jobs = [sample.job() for sample in sizes]
    on_hopper, on_ampere = ([plan for job in jobs for plan in job.plans(gpu)] for gpu in (H100, samples.gpu(80)))
    assert {plan.kernel for plan in on_hopper} == kernels
    files = {path.relative_to(KERNEL_FOLDER).as_posix() for path in KERNEL_FOLDER.rglob("*.cu")}
    assert {plan._module.file for plan in on_hopper + on_ampere} == files


def named(name):
    return samples.make(name, TOKEN_COUNTS[0]).example


@pytest.mark.parametrize("name", samples.KERNEL_NAMES)
def test_check_passes_under_the_emulator(name, emulator_backend, capsys):
    status = run_examples([named(name)], emulator_backend.put, emulator_backend.get)
    assert status == 0, capsys.readouterr().out


def test_check_fails_on_a_wrong_kernel(emulator_backend, capsys):
    def backwards_on_the_device(query, **rest):
        return cuops.FusedRotary(128, inverse=not isinstance(query, np.ndarray))(query, **rest)

    wrong = dataclasses.replace(named("rotary"), op=backwards_on_the_device)
    assert run_examples([wrong, named("mask")], emulator_backend.put, emulator_backend.get) == 1
    assert re.fullmatch(
        r"FAILED +rotary +result\[0\] differs .*\nok +mask +identical\n1 of 2 checks passed.\n", capsys.readouterr().out
    )


@pytest.mark.parametrize(
    ("exact", "planted", "status"),
    [(True, 1 + 2**-23, 1), (False, 1 + 2**-23, 0), (False, 1.001, 1), (False, np.nan, 1), (False, np.inf, 1)],
)
def test_check_sees_one_wrong_element_in_an_argument(exact, planted, status, capsys):
    def download(array):
        array[2, 3] = planted
        return array

    example = Example("planted", lambda x: None, {"x": np.ones((4, 5), np.float32)}, tolerance=0 if exact else 1e-3)
    assert run_examples([example], np.copy, download) == status
    message = "x differs from NumPy in 1 of 20 elements, first at [2, 3]"
    assert (message in capsys.readouterr().out) == bool(status)


def test_check_reports_an_exception_and_goes_on(capsys):
    broken = Example("broken", cuops.AttnMaskQ(), {"cu_seqlens_q": np.ones(2), "cu_seqlens_k": np.ones(2)})
    assert run_examples([broken, named("mask")], np.copy, np.copy) == 1
    assert re.match(r"FAILED +broken +TypeError: cu_seqlens_q.*\nok ", capsys.readouterr().out)
