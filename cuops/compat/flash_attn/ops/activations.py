"""FlashAttention's SwiGLU."""

from __future__ import annotations

import torch
from torch import Tensor

from cuops._ops.layer.gated_activation import GatedActivation
from cuops.compat._arrays import with_plain_rows
from cuops.compat._shared import _op

__all__ = ["SwiGLUFunction", "swiglu"]


def swiglu(x: Tensor, y: Tensor) -> Tensor:
    """`silu(x) * y` by `GatedActivation`. The two broadcast, and their dtypes are promoted."""
    dtype = torch.promote_types(x.dtype, y.dtype)
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)
    if dtype == torch.float64 or x.ndim == 0:
        return torch.nn.functional.silu(x.to(dtype)) * y
    return _op(GatedActivation)(with_plain_rows(x.to(dtype)), with_plain_rows(y.to(dtype)))


class SwiGLUFunction:
    apply = staticmethod(swiglu)
