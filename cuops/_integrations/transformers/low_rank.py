"""A frozen linear layer in bfloat16 with a LoRA adapter in float32, without float32 copies of the activations.

PEFT widens the layer's input and its result to float32, and those passes over memory take longer than the products.
Here only the small factors are in float32. Each is split into two terms of bfloat16, which together keep 16 bits of
it. So the products run on tensor cores, with sums in float32, and are added to the layer's result in place.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _split(small: Tensor) -> tuple[Tensor, Tensor]:
    high = small.bfloat16()
    return high, (small - high).bfloat16()


def _narrow_product(large: Tensor, small: Tensor) -> Tensor:
    """`large @ small` in float32, for `large` in bfloat16."""
    terms = torch.cat(_split(small), 1)
    if large.is_cuda and not torch.is_grad_enabled():
        both = torch.mm(large, terms, out_dtype=torch.float32)
    else:  # `out_dtype` has no CPU kernel, and no gradient
        both = large.float() @ terms.float()
    return torch.add(*both.chunk(2, 1))


def _wide_factors(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Two matrices in bfloat16 with the same product. It leaves out only that of the two low terms."""
    (left_high, left_low), (right_high, right_low) = _split(left), _split(right)
    return torch.cat([left_high, left_low, left_high], 1), torch.cat([right_high, right_high, right_low])


class _AdaptedLinear(torch.autograd.Function):  # type: ignore[misc]
    """`linear(x, weight, bias) + scale * branch @ a.T @ b.T`, for rows `x` and the adapter's input `branch`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor, a: Tensor, b: Tensor, *constants: Any) -> Tensor:
        weight, bias, ctx.scale, ctx.branch_equals_x = constants
        hidden = _narrow_product(branch, a.T) * ctx.scale
        ctx.save_for_backward(branch, a, b, weight, hidden)
        return functional.linear(x, weight, bias).addmm_(*_wide_factors(hidden, b.T))

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        branch, a, b, weight, hidden = ctx.saved_tensors
        needs_x, _, needs_a, needs_b, *_ = ctx.needs_input_grad
        with torch.autocast(d_out.device.type, enabled=False):
            if torch.is_grad_enabled():  # for a second derivative, which needs to know where `hidden` came from
                hidden = _narrow_product(branch, a.T) * ctx.scale
            d_hidden, d_x, d_branch = _narrow_product(d_out, b) * ctx.scale, None, None
            if needs_x and ctx.branch_equals_x:
                d_x = (d_out @ weight).addmm_(*_wide_factors(d_hidden, a))
            elif needs_x:
                d_x, d_branch = d_out @ weight, torch.mm(*_wide_factors(d_hidden, a))
            d_a = _narrow_product(branch.T, d_hidden).T if needs_a else None
            d_b = _narrow_product(d_out.T, hidden) if needs_b else None
        return d_x, d_branch, d_a, d_b, None, None, None, None


def adapted_linear(x: Tensor, dropped: Tensor, weight: Tensor, bias: Any, a: Tensor, b: Tensor, scale: float) -> Tensor:
    """`dropped` is what the adapter's dropout has made of `x`, and may be `x` itself."""
    is_x = dropped is x
    if is_x and torch.is_grad_enabled():
        dropped = x.clone()  # PEFT saves a copy too, so its caller may overwrite x before the backward pass
    rows = [each.reshape(-1, x.shape[-1]) for each in (x, dropped)]
    with torch.autocast(x.device.type, enabled=False):
        return _AdaptedLinear.apply(*rows, a, b, weight, bias, scale, is_x).view(*x.shape[:-1], -1)
