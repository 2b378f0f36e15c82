"""A result whose gradient is refused only when a backward pass asks for it. Importing this module imports PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, held: list[Tensor], *sources: Tensor) -> Tensor:
        return held[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> None:
        raise NotImplementedError(
            "a gradient is asked of attention over a cache, but cuops has none, like FlashAttention"
        )
