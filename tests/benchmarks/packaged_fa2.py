"""The flash-attn package, for its host time. Where its extension is not built, PyTorch's build of it stands in."""

import functools
import importlib.util
import sys
from types import SimpleNamespace

import pytest
import torch
from cases import peer

aten = torch.ops.aten


def _forward(q, k, v, *options):
    results = aten._flash_attention_forward.default(q, k, v, None, None, q.shape[1], k.shape[1], 0.0, False, False)
    return results[0], results[1], results[4], results[2]


def _backward(d_out, q, k, v, out, lse, *options):
    """It leaves dq, dk and dv unwritten, and allocates its own."""
    rest = None, None, q.shape[1], k.shape[1], 0.0, False, options[-1], options[-1]
    gradients = aten._flash_attention_backward.default(d_out, q, k, v, out, lse, *rest)
    return *gradients, gradients[0]


@functools.cache
def flash_attn_func():
    """For calls with the default options."""
    if not importlib.util.find_spec("flash_attn_2_cuda"):
        sys.modules["flash_attn_2_cuda"] = SimpleNamespace(fwd=_forward, bwd=_backward)
    function = peer("flash_attn.flash_attn_interface").flash_attn_func
    if function.__module__.startswith("cuops"):
        pytest.skip("flash_attn is the stand-in")
    return function
