"""Whether the gradient of some code is the derivative of what it computes. Only then may an op's take its place.

Code can detach a value, as methods of attribution do, or bring its own backward pass. A probe of values misses both.
No backward pass runs here: it would start autograd's threads, after which a process cannot fork and train.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.probing import outcome

OTHER_GRADIENT = "gradients are enabled, and its code detaches a value or has a backward pass of its own"


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    is_plain = True

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(each.requires_grad for each in _floats((args, kwargs))):
            is_cut = not all(each.requires_grad and torch.is_grad_enabled() for each in _floats(result))
            self.is_plain &= not (is_cut or function is torch.Tensor.register_hook)
        return result


def _floats(nest: Any) -> list[torch.Tensor]:
    tensors = filter(torch.is_tensor, internals.tree_leaves(nest))
    return [each for each in tensors if each.is_floating_point() or each.is_complex()]


def has_plain_gradient(function: Callable[..., Any], *inputs: torch.Tensor | None) -> bool:
    leaves = [None if each is None else each.clone().requires_grad_() for each in inputs]
    with torch.enable_grad(), internals.only_mode(watch := _Watch()):
        results = _floats(outcome(function, *leaves))
    pending, seen = [each.grad_fn for each in results], {None}
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]
    return bool(results) and watch.is_plain and not any(isinstance(node, BackwardCFunction) for node in seen)
