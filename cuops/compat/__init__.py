"""The ops under the names and argument orders of other libraries, with one module for each.

A function returns what its upstream returns, in the library of its first array. An upstream option that cuops lacks
raises `NotImplementedError`.

Nine of the functions are also here, where the two that make new arrays follow the rule of the classes: for Paddle or
JAX, those are NumPy's or CuPy's.
"""

from __future__ import annotations

import sys

from cuops._arrays import Array
from cuops._ops import checks
from cuops._ops.mask.attn_mask_q import AttnMaskQOfSlots
from cuops._ops.merge.state_variants import MergeWithOptions
from cuops.compat import flash_attn
from cuops.compat import flash_mla as flash_mla
from cuops.compat import paddle as paddle
from cuops.compat.deep_gemm import fp8_einsum
from cuops.compat.fastdeploy import fused_rotary_position_encoding, merge_prefill_decode_output
from cuops.compat.flashinfer import apply_rope_with_cos_sin_cache_inplace
from cuops.compat.vllm import merge_attn_states, reshape_and_cache_flash, rotary_embedding

__all__ = [
    "apply_rope_with_cos_sin_cache_inplace",
    "fp8_einsum",
    "fused_rotary_position_encoding",
    "get_attn_mask_q",
    "merge_attn_states",
    "merge_prefill_decode_output",
    "merge_state",
    "provide",
    "reshape_and_cache_flash",
    "rotary_embedding",
]

_MASK, _MERGE = AttnMaskQOfSlots(columns=4), MergeWithOptions(lse_layout="TH", lse_base="2")


def get_attn_mask_q(cu_seqlens_q: Array, cu_seqlens_k: Array, attn_mask_kv: Array | None, kv_token_num: int) -> Array:
    """FastDeploy's `get_attn_mask_q` with four columns."""
    return _MASK(cu_seqlens_q, cu_seqlens_k, attn_mask_kv, kv_token_num)


def merge_state(v_a: Array, s_a: Array, v_b: Array, s_b: Array) -> tuple[Array, Array]:
    """FlashInfer's `merge_state`."""
    return _MERGE(v_a, s_a, v_b, s_b)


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
