"""Programmatic dependent launch (PDL): when each kernel of a call lets the next one start."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator

OFF, NEVER, AFTER_WAIT, BEFORE_WAIT = range(4)
"""When a kernel releases the next one, as `Pdl` in core.cuh has it. With `OFF`, it does not start early either."""


class _Pdl(threading.local):
    """The class attribute is the setting of the process. A thread can override it on the instance."""

    setting: tuple[bool, int, int]
    """Whether it is on, then the release of a call's inner kernels, and that of its last."""


PDL = _Pdl()


def set_pdl(enabled: bool, *, early: bool = False) -> None:
    """Turns programmatic dependent launch on or off, for all later calls. `CUOPS_PDL=0` starts with it off.

    With it, on sm_90 and later, a kernel is set up while the one before it ends, and the kernels of one call overlap.
    That is safe beside any other kernel.

    Args:
        early: Also lets the kernel after a call start at once, which saves small calls about a microsecond. It needs
            every later kernel that is launched with PDL to wait before it reads anything that an earlier one writes.
    """
    for name, value in (("enabled", enabled), ("early", early)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} is {value!r}, but needs to be True or False")
    if early and not enabled:
        raise ValueError("early is True, but needs enabled to be True as well")
    releases = (BEFORE_WAIT, BEFORE_WAIT) if early else (AFTER_WAIT, NEVER) if enabled else (OFF, OFF)
    _Pdl.setting = enabled, *releases


@contextlib.contextmanager
def releasing_early() -> Iterator[None]:
    """`early=True` for this thread's calls, unless PDL is off."""
    try:
        if PDL.setting[0]:
            PDL.setting = True, BEFORE_WAIT, BEFORE_WAIT
        yield
    finally:
        PDL.__dict__.clear()  # Not `vars(PDL)`: Ctrl-C can come after any call, and would then skip this.


set_pdl(os.environ.get("CUOPS_PDL", "1").strip().lower() not in ("0", "false", "off", "no"))
