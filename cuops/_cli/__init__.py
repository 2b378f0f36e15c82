"""The command line."""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from cuops._cli.check import check
from cuops._cli.info import info


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = argparse.ArgumentParser(prog="python -m cuops", description="Examine and test this installation of cuops.")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="print versions, GPUs and the kernel cache, and how to fix what is wrong")
    commands.add_parser("check", help="run every op on the GPU against NumPy; fails on a mismatch or without a GPU")
    return {"info": info, "check": check}[parser.parse_args(arguments).command]()
