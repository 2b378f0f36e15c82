"""For the programs of this folder, which are written for flash-attn and run by test_standin.py."""

import contextlib
import datetime
import os
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed


def assert_agree(actual, expected, what, tolerance=0.02):
    """By their norms, since each side has the rounding of 16 bits."""
    actual, expected = actual.detach().float(), expected.detach().float()
    assert actual.shape == expected.shape, what
    error = ((actual - expected).norm() / expected.norm()).item()
    assert error < tolerance, f"{what} is off by {error:.4f}"


@contextlib.contextmanager
def calling(*names):
    """Fails unless cuops' functions of these names are called. A library could have fallen back on something else."""
    called = set()

    def note(frame, event, _):
        if event == "call" and frame.f_globals.get("__name__", "").startswith("cuops.compat.flash_attn"):
            called.add(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        yield
    finally:
        sys.setprofile(None)
    assert called >= set(names), f"only these were called: {called}"


def _as_rank(rank, ranks, store, main, arguments):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    patience = datetime.timedelta(seconds=120)
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks, timeout=patience)
    main(rank, ranks, *arguments)
    distributed.barrier()
    distributed.destroy_process_group()


def on_ranks(ranks, main, *arguments):
    """Runs `main(rank, ranks, *arguments)` in spawned processes that form a group."""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_as_rank, (ranks, Path(folder, "store").as_uri(), main, arguments), ranks)
