"""The DeepSeek-V4 example runs, and notices a wrong result."""

import functools
import sys

import pytest
from test_examples import EXAMPLES, environment, load, run

import cuops

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", minversion="5.17")


def test_runs(device):
    output = run(sys.executable, EXAMPLES / "deepseek_v4_decode.py", env=environment(device))
    assert "Relative error with the same keys    0.0" in output
    assert (" us" in output) == (device == "cuda")


@pytest.mark.parametrize(("op", "setting"), [("FusedRotary", {"inverse": True}), ("Compressor", {"eps": 1.0})])
def test_notices_a_wrong_op(monkeypatch, op, setting):
    monkeypatch.setattr(cuops, op, functools.partial(getattr(cuops, op), **setting))
    with pytest.raises(SystemExit, match="differs from transformers"):
        load("deepseek_v4_decode").main(["--batch", "1", "--heads", "8"])
