"""FlashAttention's norms. A plain RMSNorm, with or without a residual, is `RmsNorm`. PyTorch computes the rest."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from cuops._ops import checks
from cuops._ops.layer.rms_norm import RmsNorm
from cuops.compat._arrays import with_plain_rows
from cuops.compat._shared import _op

__all__ = ["LayerNormFn", "RMSNorm", "layer_norm_fn", "rms_norm_fn"]

_KERNEL_DTYPES = tuple(getattr(torch, name) for name in checks.FLOATS_TO_32_BITS)


def _fused(x: Tensor, weight: Tensor, residual: Tensor | None, eps: float, offset: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    op = _op(RmsNorm, eps=eps, weight_offset=offset)
    if residual is None:
        return op(with_plain_rows(x), with_plain_rows(weight)), x
    normed, total = op(with_plain_rows(x), with_plain_rows(weight), residual=with_plain_rows(residual), inplace=False)
    return normed, total


def _dropped(x: Tensor, probability: float) -> tuple[Tensor, Tensor | None]:
    """`x` after dropout, in float32, and the mask of what is kept."""
    return torch.native_dropout(x.float(), probability, True) if probability else (x.float(), None)


def _affine(normed: Tensor, weight: Tensor, bias: Tensor | None, offset: float) -> Tensor:
    factor = weight.float() + offset if offset else weight
    return normed * factor if bias is None else torch.addcmul(bias, normed, factor)


def _into(target: Tensor | None, result: Tensor, dtype: torch.dtype) -> Tensor:
    if target is None:
        return result.to(dtype)
    result = result.to(target.dtype)
    target.detach().copy_(result.detach().reshape(target.shape))
    return result if result.requires_grad else target.reshape(result.shape)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """Normalises the sum `dropout(x * rowscale) + dropout(x1) + residual` over its last axis.

    Returns the norm under `weight` and `bias`. Then come that under `weight1` and `bias1`, if given; with `prenorm`,
    the sum, in the residual's dtype; and with `return_dropout_mask`, the masks of `x` and `x1`, or None for each.
    """
    columns = x.shape[-1:]
    rows = {"residual": residual, "x1": x1}
    for name, array in {**rows, "weight": weight, "bias": bias, "weight1": weight1, "bias1": bias1}.items():
        needed = x.shape if name in rows else columns
        if array is not None and array.shape != needed:
            raise ValueError(f"{name} has shape {list(array.shape)}, but needs {list(needed)}")
    if x1 is not None and rowscale is not None:
        raise ValueError("rowscale is given, but cannot be combined with x1")
    eps, dropout_p, offset = float(eps), float(dropout_p), 1.0 if zero_centered_weight else 0.0
    checks.finite("dropout_p", dropout_p, 0)
    sum_dtype = residual.dtype if residual is not None else torch.float32 if residual_in_fp32 else x.dtype
    out_dtype = out.dtype if out is not None else out_dtype or x.dtype

    masks, further = [None, None], []
    is_plain = is_rms_norm and not dropout_p and all([each is None for each in (bias, x1, weight1, rowscale)])
    if is_plain and x.dtype in _KERNEL_DTYPES and weight.dtype in _KERNEL_DTYPES:
        is_mixed = out_dtype != x.dtype or (residual is not None and residual.dtype != x.dtype)
        if is_mixed:  # the op has one dtype for all its rows
            x, residual = x.float(), None if residual is None else residual.float()
        normed, total = _fused(x, weight, residual, eps, offset)
    else:
        scaled = x if rowscale is None else x.float() * rowscale.reshape(*x.shape[:-1], 1)
        total, masks[0] = _dropped(scaled, dropout_p)
        if x1 is not None:
            second, masks[1] = _dropped(x1, dropout_p)
            total = total + second
        total = total if residual is None else total + residual
        unit = (functional.rms_norm if is_rms_norm else functional.layer_norm)(total, columns, eps=eps)
        normed = _affine(unit, weight, bias, offset)
        if weight1 is not None:
            further.append(_affine(unit, weight1, bias1, offset).to(out_dtype))

    if prenorm or residual_out is not None:
        total = _into(residual_out, total, sum_dtype)
    further += [*([total] if prenorm else []), *(masks if return_dropout_mask else [])]
    normed = _into(out, normed, out_dtype)
    return (normed, *further) if further else normed


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    return_dropout_mask: bool = False,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    residual_out: Tensor | None = None,
) -> Any:
    """`layer_norm_fn` with `is_rms_norm`."""
    arrays = x, weight, bias, residual, x1, weight1, bias1
    options = eps, dropout_p, rowscale, prenorm, residual_in_fp32, zero_centered_weight
    return layer_norm_fn(*arrays, *options, True, return_dropout_mask, out_dtype, out, residual_out)


class LayerNormFn:
    apply = staticmethod(layer_norm_fn)


class RMSNorm(torch.nn.Module):  # type: ignore[misc]
    """`rms_norm_fn` with a weight of its own, and with dropout while it trains."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        zero_centered_weight: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_weight = eps, zero_centered_weight
        self.drop = torch.nn.Dropout(dropout_p) if dropout_p else None
        self.weight = torch.nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.constant_(self.weight, 0 if self.zero_centered_weight else 1)

    def forward(
        self, x: Tensor, residual: Tensor | None = None, prenorm: bool = False, residual_in_fp32: bool = False
    ) -> Any:
        dropout_p = self.drop.p if self.training and self.drop is not None else 0.0
        options = self.eps, dropout_p, None, prenorm, residual_in_fp32, self.zero_centered_weight
        return rms_norm_fn(x, self.weight, self.bias, residual, None, None, None, *options)
