"""The patch's ops in PyTorch's own operations. A model has second derivatives and batched ones, and kernels do not."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.nn import functional

from cuops._integrations.transformers.visibility import Visibility
from cuops._ops.attention.dropout import gains
from cuops._ops.layer.cross_entropy import CrossEntropy
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.rms_norm import RmsNorm
from cuops._ops.rotary.by_token import RotaryByToken, members


def rms_norm(op: RmsNorm, x: Any, weight: Any, *absent: None) -> list[Any]:
    """Of `RmsNormWithCopy`."""
    normed = x.float() * (x.float().square().mean(-1, keepdim=True) + op.eps).rsqrt()
    return [(normed if weight is None else normed * (op.weight_offset + weight.float())).to(x.dtype), x]


def cross_entropy(op: CrossEntropy, logits: Any, labels: Any, with_copy: bool) -> list[Any]:
    losses = functional.cross_entropy(logits.float(), labels, ignore_index=op.ignore_index, reduction="none")
    return [losses, None, logits]


def gated_activation(op: GatedActivation, gate: Any, up: Any = None, *absent: None) -> Any:
    gate, up = gate.chunk(2, -1) if up is None else (gate, up)
    if op.limit is not None:
        gate, up = gate.clamp(max=op.limit), up.clamp(-op.limit, op.limit)
    if op.kind == "silu":
        return functional.silu(gate) * up
    return functional.gelu(gate, approximate="none" if op.kind == "gelu" else "tanh") * up


def rotation(op: RotaryByToken, query: Any, key: Any, cos: Any, sin: Any) -> list[Any]:
    pairs, axis = cos.shape[-1] // op.columns_per_pair, 2 if op.token_major else 1
    (cos_x, cos_y), (sin_x, sin_y) = (members(each.unsqueeze(axis), op.angles, pairs) for each in (cos, sin))
    results = []
    for heads in (query,) if key is None else (query, key):
        x, y = members(heads, op.source, pairs)
        rotated = torch.stack([x * cos_x - y * sin_x, y * cos_y + x * sin_y], -2 if op.target == "halves" else -1)
        results.append(torch.cat([rotated.flatten(-2).to(heads.dtype), heads[..., 2 * pairs :]], -1))
    return results


def attention(op: Any, query: Any, key: Any, value: Any, *others: Any) -> Any:
    (*indices, sinks, _, seed), (batch, heads, queries, size) = others, query.shape
    key, value = (each.float().repeat_interleave(heads // each.shape[1], 1) for each in (key, value))
    scores = query.float() @ key.mT * (size**-0.5 if op.scale is None else op.scale)
    if op.softcap is not None:
        scores = op.softcap * (scores / op.softcap).tanh()
    seen = Visibility((batch, queries, key.shape[2]), op.window, *indices).dense(query.device)
    # A last column without a value. It takes all the weight of a query that sees no key.
    last = scores.new_full((heads,), torch.finfo(scores.dtype).min) if sinks is None else sinks.float()
    scores = torch.cat([scores.masked_fill(~seen, -torch.inf), last[:, None, None].expand(batch, -1, queries, 1)], -1)
    weights = scores.softmax(-1)[..., :-1]
    if op.dropout:
        weights = weights * _dropout_gains(op.dropout, int(seed), indices[1], *weights.shape).to(weights)
    return (weights @ value).transpose(1, 2).to(query.dtype)


def _dropout_gains(chance: float, seed: int, left_pads: Any, *shape: int) -> Any:
    """The mask that the kernel drew, `[B, H, queries, keys]`. It counts keys from the end of the padding."""
    batch, heads, queries, keys = shape
    starts = enumerate([0] * batch if left_pads is None else left_pads.tolist())
    drawn = [gains(chance, seed, row, heads, np.arange(queries), np.arange(keys) - start) for row, start in starts]
    return torch.from_numpy(np.stack(drawn))
