"""The programs that release 0.2.0 saved with `torch.export` still load, and give the results that they gave then.

That release wrote the archive beside this file, with PyTorch 2.11: never write it anew. Its programs name every
operator that the public classes, the compat functions and a patched model could export. Each holds its inputs, and
`results.pt` has what each returned and what its inputs became.
"""

import tarfile
from pathlib import Path

import pytest
from backends import run_python

torch = pytest.importorskip("torch")

ARCHIVE = Path(__file__).with_name("release-0.2.0-programs.tar.xz")

RUN_PROGRAMS = """
import os, pathlib, traceback
import torch, cuops.torch

folder, results = pathlib.Path(os.environ["PROGRAMS"]), {}
for path in folder.glob("*.pt2"):
    try:
        program = torch.export.load(path)
        inputs, _ = program.example_inputs
        results[path.stem] = program.module()(*inputs), inputs
    except Exception:
        results[path.stem] = traceback.format_exc(limit=-3)
torch.save(results, folder / "actual.pt")
"""


def assert_close(actual, expected):
    """Integers are equal. Floats may be one rounding apart, since the order of a sum depends on NumPy's build."""
    assert (actual.dtype, actual.shape, actual.stride()) == (expected.dtype, expected.shape, expected.stride())
    if not expected.is_floating_point():
        return torch.testing.assert_close(actual, expected)
    step = max(torch.finfo(expected.dtype).eps, 1e-5)
    torch.testing.assert_close(actual.float(), expected.float(), rtol=step, atol=1e-5)


def test_programs_of_0_2_0_run_in_a_new_process(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    run_python(RUN_PROGRAMS, PROGRAMS=str(tmp_path))
    actual, expected = torch.load(tmp_path / "actual.pt"), torch.load(tmp_path / "results.pt")
    assert len(expected) == 102

    failures = []
    for name, (results, inputs) in expected.items():
        try:
            assert not isinstance(actual[name], str), actual[name]
            for pair in zip([*actual[name][0], *actual[name][1]], [*results, *inputs], strict=True):
                assert_close(*pair)
        except AssertionError as error:
            failures.append(f"{name}: {error}")
    assert not failures, "\n\n".join(failures)
