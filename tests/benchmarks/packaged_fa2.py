"""PyTorch's build of FlashAttention-2, behind the two layers of Python that the flash-attn package has.

Those are an autograd function and, for each pass, a custom operator. The forward one takes the package's options. The
backward one does less than the package's, which also writes to its arguments.
"""

import torch
from torch import Tensor

aten = torch.ops.aten


@torch.library.custom_op("packaged_fa2::forward", mutates_args=(), device_types="cuda")
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    scale: float,
    causal: bool,
    left: int,
    right: int,
    softcap: float,
    slopes: Tensor | None,
    with_probabilities: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return aten._flash_attention_forward.default(q, k, v, None, None, q.shape[1], k.shape[1], dropout, causal, False)[
        :4
    ]


@torch.library.custom_op("packaged_fa2::backward", mutates_args=(), device_types="cuda")
def _backward(arrays: list[Tensor]) -> list[Tensor]:
    lengths = None, None, arrays[1].shape[1], arrays[2].shape[1]
    return list(aten._flash_attention_backward.default(*arrays[:6], *lengths, 0.0, False, *arrays[6:]))


class PackagedFa2(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v):
        results = torch.ops.packaged_fa2.forward(q, k, v, 0.0, q.shape[-1] ** -0.5, False, -1, -1, 0.0, None, False)
        ctx.save_for_backward(q, k, v, *results)
        return results[0]

    @staticmethod
    def backward(ctx, d_out):
        return tuple(torch.ops.packaged_fa2.backward([d_out, *ctx.saved_tensors]))
