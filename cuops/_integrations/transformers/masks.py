"""The mask that a model makes for the implementation "cuops".

To the model it is eager attention's additive mask `[B, 1, queries, keys]`. It has no elements, though, until something
other than cuops reads it. So a model that edits its mask, or adds it to scores of its own, computes what it always did.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers.masking_utils import causal_mask_function, eager_mask

from cuops._integrations.transformers.mask_rules import read_rule
from cuops._integrations.transformers.tensors import is_transformed
from cuops._integrations.transformers.visibility import Visibility, visibility_of

# What models ask of a mask, and what torch.compile asks of an input.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad grad_fn _base is_leaf is_cpu is_cuda is_meta is_nested"
_PROPERTIES += " is_sparse is_quantized is_mkldnn"
_METHODS = "size dim numel stride storage_offset untyped_storage is_floating_point is_conj is_neg is_inference _is_view"
_READS_NO_ELEMENT = (
    *[getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split()],
    *[getattr(torch.Tensor, name) for name in _METHODS.split()],
)


@dataclass
class Contents:
    visibility: Visibility
    dtype: torch.dtype
    device: torch.device
    is_exposed: bool = False
    """Whether the model has had the elements, and so may have changed them."""
    forms: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """As bools, or else additive. It is built once for all layers."""
        if dtype in self.forms:
            return self.forms[dtype]
        dense = self.visibility.dense(self.device)
        if dtype != torch.bool:
            dense = torch.where(dense, torch.zeros((), dtype=dtype, device=self.device), torch.finfo(dtype).min)
        if self.is_exposed or not torch.compiler.is_compiling():  # a checkpointed layer's graph may have no side effect
            self.forms[dtype] = dense
        return dense

    def expose(self) -> torch.Tensor:
        self.is_exposed = True
        return self.dense(self.dtype)


class LazyMask(torch.Tensor):  # type: ignore[misc]
    contents: Contents

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is torch.Tensor.contiguous or (function is torch.Tensor.to and _stays(*args, **kwargs)):
            return args[0]
        if function not in _READS_NO_ELEMENT:
            args, kwargs = tree_map_only(LazyMask, lambda mask: mask.contents.expose(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)


def _stays(mask: Any, *targets: Any, non_blocking: bool = False, **others: Any) -> bool:
    """Whether `mask.to(...)` asks for the device or the dtype that it has."""
    own = (mask.contents.device, mask.contents.dtype) if isinstance(mask, LazyMask) else ()
    return all([isinstance(each, (torch.device, torch.dtype)) and each in own for each in (*targets, *others.values())])


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Any = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = causal_mask_function,
    attention_mask: torch.Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    use_vmap: bool = False,
    **options: Any,
) -> torch.Tensor | None:
    """The function for `AttentionMaskInterface`. A rule that cuops cannot express gives eager attention's own mask."""
    # `use_vmap` says that the model has added a function of its own, which may do anything. The function of packed
    # sequences indexes a tensor, which Dynamo cannot do with symbols. transformers then forbids skipping the mask.
    may_skip = options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
    may_be_packed = attention_mask is None and not may_skip and q_length == kv_length
    is_readable = not (use_vmap or is_transformed() or (torch.compiler.is_dynamo_compiling() and may_be_packed))
    rule = read_rule(mask_function) if is_readable else None
    nothing = torch.full((), torch.nan, dtype=dtype, device=device)
    if (
        rule is None
        or type(nothing) is not torch.Tensor  # a tracer's
        or nothing.is_meta
        or (attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.dtype != torch.bool))
        or (rule.documents is not None and (q_length != kv_length or rule.documents.shape != (batch_size, kv_length)))
    ):
        sizes = batch_size, q_length, kv_length, q_offset, kv_offset
        return eager_mask(*sizes, mask_function, attention_mask, dtype, device=device, use_vmap=use_vmap, **options)

    padding = None if attention_mask is None else attention_mask[:, kv_offset : kv_offset + kv_length]
    shape, is_static = (batch_size, q_length, kv_length), q_length == 1 and not may_skip
    visibility = visibility_of(rule, shape, q_offset - kv_offset, padding, nothing.device, is_static)
    mask = nothing.expand(batch_size, 1, q_length, kv_length).as_subclass(LazyMask)
    mask.contents = Contents(visibility, dtype, nothing.device)
    return mask
