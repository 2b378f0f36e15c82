"""Finds out who calls an attention module, since that code may read the weights of eager attention."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

_GO_BETWEENS = ("cuops.", "torch.nn.", "transformers.utils.", "kernels.", "accelerate.")
"""The modules whose code only passes the result on."""


def _beyond_go_betweens(frame: FrameType) -> tuple[int, FrameType]:
    """The first frame outside those modules, and how far up the stack it is."""
    depth = 0
    # The copy of a module's forward has no file.
    while frame.f_globals.get("__name__", "cuops.").startswith(_GO_BETWEENS) and frame.f_back:
        depth, frame = depth + 1, frame.f_back
    return depth, frame


class Caller:
    """Walking the stack takes microseconds, so this first looks at the depth where it last found transformers' code."""

    _found: tuple[int, CodeType | None] = 0, None

    def is_transformers(self) -> bool:
        """Whether transformers' own code called the attention module that is running."""
        depth, code = self._found
        try:
            if sys._getframe(depth).f_code is code:
                return True
        except ValueError:  # the stack is not that deep
            pass
        depth, frame = _beyond_go_betweens(sys._getframe())
        if not frame.f_globals.get("__name__", "").startswith("transformers."):
            return False
        self._found = depth, frame.f_code
        return True
