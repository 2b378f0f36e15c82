"""The ops under the names and argument orders of other libraries, with one module for each.

A function returns what its upstream returns, in the library of its first array. An upstream option that cuops lacks
raises `NotImplementedError`.
"""

from __future__ import annotations

from cuops._ops import checks
from cuops.compat import deep_gemm, fastdeploy, flash_attn, flash_attn_3, flash_mla, flashinfer, paddle, vllm

__all__ = [
    "deep_gemm",
    "fastdeploy",
    "flash_attn",
    "flash_attn_3",
    "flash_mla",
    "flashinfer",
    "paddle",
    "provide",
    "vllm",
]


def provide(name: str) -> None:
    """Makes `import flash_attn` give `cuops.compat.flash_attn` in this process, for model code that is not yours.

    Libraries that are imported afterwards also find it as an installed distribution. Spawned processes do not: they
    need the stand-in, which docs/install.md describes.

    Args:
        name: "flash_attn", or "flash_attn_interface" for `cuops.compat.flash_attn_3`.

    Raises:
        RuntimeError: If the real package is already imported.
    """
    from cuops.compat._provide import ALIASES  # importlib.metadata is slow to import

    ALIASES[checks.one_of("name", name, tuple(ALIASES))].install()
