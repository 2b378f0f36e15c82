"""The DeepSeek-V4 example runs, and notices a wrong result."""

import functools
import sys

import pytest
from test_examples import EXAMPLES, environment, load, run

import cuops

torch = pytest.importorskip("torch")


def test_runs(device):
    output = run(sys.executable, EXAMPLES / "deepseek_v4_decode.py", env=environment(device))
    assert "cuops                   relative error 0.0" in output
    assert (" us" in output) == (device == "cuda")


def test_notices_a_missing_rotation(monkeypatch):
    monkeypatch.setattr(cuops, "FusedRotary", functools.partial(cuops.FusedRotary, inverse=True))
    with pytest.raises(SystemExit, match="differs from plain PyTorch"):
        load("deepseek_v4_decode").main(["--batch", "2"])
