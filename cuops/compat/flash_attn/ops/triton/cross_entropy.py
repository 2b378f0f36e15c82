"""FlashAttention's cross entropy. Kernels pass over the logits, and PyTorch combines their results for each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.autograd.function import once_differentiable

from cuops._ops.layer.cross_entropy import CrossEntropy, CrossEntropyBackward
from cuops.compat.flash_attn.utils.distributed import all_gather_raw, all_reduce_raw

__all__ = ["cross_entropy_loss"]


class _Settings(NamedTuple):
    smoothing: float
    scale: float
    z_scale: float
    ignore_index: int
    inplace_backward: bool
    group: Any
    rank: int
    ranks: int


def _own_labels(labels: Tensor, classes: int, rank: int) -> tuple[Tensor, Tensor]:
    """Each label's column among this rank's classes, and whether it is among them."""
    columns = labels.long() - rank * classes
    inside = columns.clamp(0, classes - 1)
    return inside, inside == columns


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, labels: Tensor, lse: Tensor | None, given: _Settings
    ) -> tuple[Tensor, Tensor]:
        columns, is_own = _own_labels(labels, logits.shape[1], given.rank)
        # The mean of the logits under the smoothed target, from which the LSE differs by the loss.
        expected = logits.gather(1, columns[:, None])[:, 0].float().where(is_own, 0) * (
            given.scale * (1 - given.smoothing)
        )
        if lse is None:
            peak, log_sum = CrossEntropy(scale=given.scale)(logits, columns)[1].unbind(1)
            lse = given.scale * peak + log_sum
        if given.smoothing:
            expected += logits.mean(1, dtype=torch.float32) * (given.scale * given.smoothing / given.ranks)
        if given.ranks > 1:
            lse = all_gather_raw(lse[None], given.group)[0].logsumexp(0)
            expected, _ = all_reduce_raw(expected, given.group)

        counts = labels != given.ignore_index
        z_losses = (given.z_scale * lse.square()).where(counts, 0)
        # What the target sums to. A label that is no class leaves only the smoothing, as in FlashAttention.
        mass = torch.where((labels >= 0) & (labels < logits.shape[1] * given.ranks), 1.0, given.smoothing).float()
        ctx.given = given
        ctx.save_for_backward(logits, labels, lse, mass)
        ctx.mark_non_differentiable(z_losses)
        return (mass * lse - expected + z_losses).where(counts, 0), z_losses

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_losses: Tensor, _: Tensor) -> tuple[Tensor, None, None, None]:
        (logits, labels, lse, mass), given = ctx.saved_tensors, ctx.given
        columns, is_own = _own_labels(labels, logits.shape[1], given.rank)
        weights = d_losses.where(labels != given.ignore_index, 0)
        d_own = weights * is_own * (1 - given.smoothing)  # of the plain cross entropy, on the rank that has the label
        d_lse = weights * (mass + 2 * given.z_scale * lse) - d_own
        d_sum = weights * (-given.smoothing / (logits.shape[1] * given.ranks))
        statistics, out = torch.stack([torch.zeros_like(lse), lse], 1), logits.data if given.inplace_backward else None
        d_logits = CrossEntropyBackward(scale=given.scale)(d_own, logits, columns, statistics, d_lse, d_sum, out)
        return d_logits, None, None, None


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """The float32 losses `[N]` of `logits` `[N, V]`, and the part `lse_square_scale * lse^2` of each.

    With `inplace_backward`, the gradient overwrites the logits. With `process_group`, each rank has V of the classes.
    `precomputed_lse` serves only without smoothing and scaling.
    """
    if logits.ndim != 2 or not logits.shape[1]:
        raise ValueError(f"logits has shape {list(logits.shape)}, but needs [N, V] with V at least 1")
    for name, vector in (("labels", labels), ("precomputed_lse", precomputed_lse)):
        if vector is not None and vector.shape != logits.shape[:1]:
            raise ValueError(f"{name} has shape {list(vector.shape)}, but needs [{len(logits)}]")
    if not logit_scale > 0:
        raise ValueError(f"logit_scale is {logit_scale}, but needs to be positive")
    rank, ranks = 0, 1
    if process_group is not None:
        rank, ranks = distributed.get_rank(process_group), distributed.get_world_size(process_group)
    numbers = float(label_smoothing), float(logit_scale), float(lse_square_scale), int(ignore_index)
    lse = None if precomputed_lse is None or label_smoothing or logit_scale != 1 else precomputed_lse.float()
    given = _Settings(*numbers, inplace_backward, process_group, rank, ranks)
    logits = logits.float() if logits.dtype == torch.float64 else logits
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    return _CrossEntropy.apply(logits, labels, lse, given)  # type: ignore[no-any-return]
