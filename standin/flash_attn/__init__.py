"""This is cuops, not FlashAttention. Importing it puts `cuops.compat.flash_attn` in its place."""

import sys

try:
    from cuops import compat
    from cuops.compat.flash_attn import *  # noqa: F403 (for editors, and for a thread that already holds this module)
except ModuleNotFoundError as error:
    if error.name not in ("cuops", "cuops.compat"):
        raise
    raise ModuleNotFoundError(
        "this flash_attn is the stand-in for cuops, which is not installed. In a clone of cuops, run `pip install .`, "
        "or for CUDA 13 `pip install ./cu13`. For FlashAttention itself, run `pip uninstall flash-attn` first.",
        name="cuops",
    ) from None

sys.modules[__name__] = compat.flash_attn
compat.provide(__name__)
