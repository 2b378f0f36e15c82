"""FlashAttention 2.8. The stand-in, or `cuops.compat.provide("flash_attn")`, gives it that package's name.

The modules that are imported here need no framework. The others import PyTorch.
"""

from cuops.compat.flash_attn import bert_padding as bert_padding
from cuops.compat.flash_attn import layers as layers
from cuops.compat.flash_attn.flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"
"""The version of the interface, for code that tests for features by version."""

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]
