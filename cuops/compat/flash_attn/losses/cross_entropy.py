"""FlashAttention's cross-entropy as a module."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cuops._ops import checks
from cuops.compat.flash_attn.ops.triton.cross_entropy import cross_entropy_loss

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]


class CrossEntropyLoss(torch.nn.Module):  # type: ignore[misc]
    """`cross_entropy_loss`, reduced. The mean is over the labels that are not ignored."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        with checks.as_not_implemented():
            self.reduction = checks.one_of("reduction", reduction, ("mean", "sum", "none"))
        self.label_smoothing, self.logit_scale, self.lse_square_scale = label_smoothing, logit_scale, lse_square_scale
        self.ignore_index, self.inplace_backward = ignore_index, inplace_backward
        self.process_group, self.return_z_loss = process_group, return_z_loss

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        numbers = self.label_smoothing, self.logit_scale, self.lse_square_scale, self.ignore_index
        both = cross_entropy_loss(input, target, precomputed_lse, *numbers, self.inplace_backward, self.process_group)
        results = both if self.return_z_loss else both[:1]
        if self.reduction != "none":
            divisor = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            results = tuple([each.sum() / divisor for each in results])
        return results if self.return_z_loss else results[0]
