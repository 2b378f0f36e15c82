"""FlashAttention's collectives for tensor and sequence parallelism. They split and join the first axis."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

__all__ = [
    "AllGatherFunc",
    "AllReduceFunc",
    "ReduceScatterFunc",
    "all_gather",
    "all_gather_raw",
    "all_reduce",
    "all_reduce_raw",
    "allreduce_sequence_parallel_grad",
    "get_dim_for_local_rank",
    "reduce_scatter",
    "reduce_scatter_raw",
    "sync_shared_params",
]


def all_gather_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The rows of every rank, without a gradient, and with `async_op` the handle to wait on."""
    rows = input_.new_empty((len(input_) * distributed.get_world_size(process_group), *input_.shape[1:]))
    return rows, distributed.all_gather_into_tensor(rows, input_.contiguous(), process_group, async_op)


def reduce_scatter_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """This rank's share of the rows, summed over the ranks, and the handle."""
    ranks = distributed.get_world_size(process_group)
    if len(input_) % ranks:
        raise ValueError(f"input_ has {len(input_)} rows, but needs a multiple of the {ranks} ranks")
    share = input_.new_empty((len(input_) // ranks, *input_.shape[1:]))
    return share, distributed.reduce_scatter_tensor(share, input_.contiguous(), group=process_group, async_op=async_op)


def all_reduce_raw(input_: Tensor, process_group: Any, async_op: bool = False) -> tuple[Tensor, Any]:
    """The sum over the ranks, in place if the input is contiguous, and the handle."""
    total = input_.contiguous()
    return total, distributed.all_reduce(total, group=process_group, async_op=async_op)


class _Collective(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Any], output: Tensor) -> None:
        ctx.process_group = inputs[1]


class AllGatherFunc(_Collective):
    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return all_gather_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter_raw(gradient, ctx.process_group)[0], None


class ReduceScatterFunc(_Collective):
    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return reduce_scatter_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return all_gather_raw(gradient, ctx.process_group)[0], None


class AllReduceFunc(_Collective):
    """Every rank goes on to compute the same loss from the sum, so the gradients are not summed."""

    @staticmethod
    def forward(input_: Tensor, process_group: Any) -> Tensor:
        return all_reduce_raw(input_, process_group)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


all_gather, reduce_scatter, all_reduce = AllGatherFunc.apply, ReduceScatterFunc.apply, AllReduceFunc.apply


def _marked(model: torch.nn.Module, mark: str) -> list[Tensor]:
    """The parameters with this mark. They are sorted by name, since ranks may register them in different orders."""
    return [parameter for _, parameter in sorted(model.named_parameters()) if getattr(parameter, mark, False)]


def sync_shared_params(model: torch.nn.Module, process_group: Any) -> None:
    """Gives the parameters that are marked `_shared_params` the values of the group's first rank."""
    for parameter in _marked(model, "_shared_params"):
        distributed.broadcast(parameter.detach(), distributed.get_global_rank(process_group, 0), process_group)


def allreduce_sequence_parallel_grad(model: torch.nn.Module, process_group: Any) -> None:
    """Sums over the ranks, in one message, the gradients of the parameters that are marked `_sequence_parallel`."""
    if gradients := [parameter.grad.detach() for parameter in _marked(model, "_sequence_parallel")]:
        totals, _ = all_reduce_raw(torch.cat([gradient.flatten() for gradient in gradients]), process_group)
        for gradient, total in zip(gradients, totals.split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(total.view(gradient.shape))


def get_dim_for_local_rank(dim: int, world_size: int, local_rank: int, multiple_of: int = 1) -> int:
    """A rank's share of `dim`, when blocks of `multiple_of` are dealt out in turn."""
    return len(range(local_rank, dim // multiple_of, world_size)) * multiple_of
