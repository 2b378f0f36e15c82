"""The ops under the names and argument orders of other libraries, with one module for each.

A function returns what its upstream returns, in the library of its first array. An upstream option that cuops lacks
raises `NotImplementedError`.
"""

from __future__ import annotations

import sys

from cuops._ops import checks
from cuops.compat import deep_gemm, fastdeploy, flash_attn, flash_mla, flashinfer, paddle, vllm

__all__ = ["deep_gemm", "fastdeploy", "flash_attn", "flash_mla", "flashinfer", "paddle", "provide", "vllm"]


def provide(name: str) -> None:
    """Makes `import flash_attn` give `cuops.compat.flash_attn` in this process, for model code that is not yours.

    Args:
        name: "flash_attn".

    Raises:
        RuntimeError: If the real package is already imported.
    """
    checks.one_of("name", name, ("flash_attn",))
    if sys.modules.get(name) not in (None, flash_attn):
        raise RuntimeError(f"{name} is already imported, so call provide before whatever imports it")
    own = {key: module for key, module in sys.modules.copy().items() if key.startswith(flash_attn.__name__)}
    sys.modules.update({key.removeprefix(f"{__name__}."): module for key, module in own.items()})
