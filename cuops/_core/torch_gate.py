"""Decides whether a call has to go through the PyTorch integration, without importing PyTorch to find out."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any


def pytorch() -> Any:
    """The integration with PyTorch. It imports PyTorch, so it is only imported when a call first needs it."""
    from cuops._integrations import torch

    return torch


def is_traced() -> bool:
    """Whether Dynamo, the tracer of torch.compile, is tracing the caller. This body only runs when it is not."""
    if "torch._dynamo" in sys.modules and "cuops._integrations.torch" not in sys.modules:
        pytorch()  # the caller may be in a part of a compiled function that runs eagerly; see eager.py there
    return False


# Dynamo traces this in the function's place, so the answer needs no import of PyTorch. It must never trace a use of
# `sys.modules`: it would inspect every module, and fail when a lazy one imports another.
vars(is_traced)["_torchdynamo_inline"] = lambda: True


def concerns_pytorch(values: Sequence[Any]) -> bool:
    """Whether PyTorch has to see a call that Dynamo is not tracing: for a mode, a fake tensor or a gradient."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    tensors = []
    for value in values:
        if value is not None and isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                return True
            tensors.append(value)
    from cuops._arrays.torch_arrays import holds_own_data, is_watched

    return bool(tensors) and (is_watched() or not all([holds_own_data(type(tensor)) for tensor in tensors]))
