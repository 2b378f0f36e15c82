"""Who gets the result of an attention module. Eager attention has weights in it, which other code may read."""

from __future__ import annotations

import sys
from types import CodeType

_GO_BETWEENS = ("cuops.", "torch.nn.", "transformers.utils.", "kernels.", "accelerate.")
"""The files that only hand the result on."""


class Caller:
    """Going through the stack takes microseconds, so it first looks where it last found transformers' code."""

    _found: tuple[int, CodeType | None] = 0, None

    def is_transformers(self) -> bool:
        """Of the attention module that is running."""
        depth, code = self._found
        try:
            if sys._getframe(depth).f_code is code:
                return True
        except ValueError:  # the stack is not that deep
            pass
        depth, frame = 0, sys._getframe()
        # The copy of the module's forward has no file.
        while (file := frame.f_globals.get("__name__", "cuops.")).startswith(_GO_BETWEENS) and frame.f_back:
            depth, frame = depth + 1, frame.f_back
        if not file.startswith("transformers."):
            return False
        self._found = depth, frame.f_code
        return True
