"""The operators and settings that programs saved by release 0.2.0 name, and that are now private settings of an op."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple


class Migration(NamedTuple):
    op: str
    """The op that runs in the operator's place. It takes the same arguments, in the same order."""
    settings: Mapping[str, Any] = {}
    """The settings that the operator's name stood for."""
    arguments: tuple[str, ...] = ()
    """The names that a program has for the arguments, if they are not the op's."""


MIGRATIONS = {
    "AttnMaskQOfSlots": Migration("AttnMaskQ", {"_spare_entries": True}),
    "CacheCopy": Migration("CacheAppend", {"_unquantized": True}),
    "FlashMasked": Migration("MaskedAttention"),
    "FlashPacked": Migration("Attention"),
    "FlashPaged": Migration("PagedAttention"),
    "Fp8EinsumInto": Migration("Fp8Einsum", {"_like_deep_gemm": True}),
    "MergeOfSlots": Migration("MergePrefillDecode", {"_spare_entries": True}),
    "MergeStackByToken": Migration("MergeStack", {"_any_lse_dtype": True, "_by_token": True}),
    "MergeWithOptions": Migration("MergeStates", {"_any_lse_dtype": True}),
    "NamedAppend": Migration("LatentAppend", arguments=("kv_c", "k_pe", "kv_cache", "slot_mapping", "scale")),
    "RotaryOfSlots": Migration("FusedRotary", {"_spare_entries": True}),
}
"""The keys are the names of the old operators."""

RENAMED_SETTINGS = {"version": "_flash_version", "kv_cache_dtype": "_kv_cache_dtype"}
"""These apply to every operator."""
