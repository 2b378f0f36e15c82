"""ring-flash-attn on two ranks, forward and backward, against SDPA on whole sequences.

On a GPU the ranks share it. NCCL refuses that, and gloo sends only from host memory, so their messages go through that.
"""

import itertools
import sys
from types import SimpleNamespace

import torch
import transformers.modeling_flash_attention_utils
from common import assert_agree, on_ranks
from torch import distributed

# Its adapter for transformers 4 imports this name, which transformers 5 does not have, whatever flash_attn is.
vars(transformers.modeling_flash_attention_utils).setdefault("is_flash_attn_greater_or_equal_2_10", None)
import ring_flash_attn as ring  # noqa: E402

EXCHANGE = distributed.batch_isend_irecv


def exchange_through_the_host(operations):
    staged = [distributed.P2POp(each.op, each.tensor.cpu(), each.peer, each.group) for each in operations]
    for request in EXCHANGE(staged):
        request.wait()
    for each, copy in zip(operations, staged, strict=True):
        if each.op is distributed.irecv:
            each.tensor.copy_(copy.tensor)
    return [SimpleNamespace(wait=lambda: None)]


def share(kind, start, end, rank, ranks):
    """The tokens of a sequence that a rank holds."""
    tokens = torch.arange(start, end)
    if kind == "stripe":
        return tokens[rank::ranks]
    if kind == "zigzag_ring":
        return tokens.view(2 * ranks, -1)[[rank, -1 - rank]].flatten()
    return tokens.chunk(ranks)[rank]


def sdpa(q, k, v, causal):
    q, k, v = (each.transpose(0, 1).float() for each in (q, k, v))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True).transpose(0, 1)


def check(kind, causal, offsets, rank, ranks, device):
    """Two sequences: a batch if they are equally long, and else packed."""
    torch.manual_seed(0)
    *whole, d_out = (torch.randn(offsets[-1], heads, 64).to(device, torch.bfloat16) for heads in (4, 2, 2, 4))
    whole, bounds = [each.requires_grad_() for each in whole], list(itertools.pairwise(offsets))
    out = torch.cat([sdpa(*(each[start:end] for each in whole), causal) for start, end in bounds])
    expected = out, *torch.autograd.grad(out, whole, d_out.float())

    own = torch.cat([share(kind, *each, rank, ranks) for each in bounds]).to(device)
    parts = [each.detach()[own].requires_grad_() for each in whole]
    if offsets[2] == 2 * offsets[1]:
        function = getattr(ring, f"{kind}_flash_attn_func")
        out = function(*(each.unflatten(0, (2, -1)) for each in parts), causal=causal).flatten(0, 1)
    else:
        function = getattr(ring, f"{kind}_flash_attn_varlen_func")
        local = torch.tensor(offsets, dtype=torch.int32, device=device) // ranks
        out = function(*parts, local, local.diff().max().item(), causal=causal)
    actual = out, *torch.autograd.grad(out, parts, d_out[own])
    for name, one, other in zip(("out", "dq", "dk", "dv"), actual, expected, strict=True):
        assert_agree(one, other[own], f"{name} of {function.__name__} on rank {rank}")


def main(rank, ranks, device):
    if device == "cuda":
        distributed.batch_isend_irecv = exchange_through_the_host
    for kind, causal in (("ring", False), ("ring", True), ("zigzag_ring", True), ("stripe", True)):
        check(kind, causal, [0, 48, 96], rank, ranks, device)
        if kind != "stripe":
            check(kind, causal, [0, 24, 96], rank, ranks, device)


if __name__ == "__main__":
    on_ranks(2, main, sys.argv[1])
    print("passed")
