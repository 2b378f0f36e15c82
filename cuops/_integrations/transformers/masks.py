"""The mask that a model makes when cuops serves its attention.

To the model it is the usual `[B, 1, queries, keys]`: bools for SDPA, and otherwise additive. It has no elements,
though, until something other than cuops reads it. So a model that edits its mask, or adds it to scores of its own,
computes what it always did.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from transformers.masking_utils import causal_mask_function
from transformers.utils.import_utils import is_tracing

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.mask_rules import Chunks, read_rule
from cuops._integrations.transformers.visibility import Pattern, Visibility

# What models ask of a mask, and what torch.compile and gradient checkpointing ask of an input.
_PROPERTIES = "shape ndim dtype device layout requires_grad grad grad_fn is_leaf is_cpu is_cuda is_meta is_nested"
_PROPERTIES += " is_sparse is_quantized is_mkldnn"
_METHODS = "size dim numel stride storage_offset untyped_storage is_floating_point is_conj is_neg is_inference"
_METHODS += " get_device"
_READS_NO_ELEMENT = (
    *[getattr(torch.Tensor, name).__get__ for name in _PROPERTIES.split() + internals.TENSOR_PROPERTIES],
    *[getattr(torch.Tensor, name) for name in _METHODS.split() + internals.TENSOR_METHODS],
    torch.Tensor.requires_grad.__set__,
)
_GIVES_ITSELF = (torch.Tensor.contiguous, torch.Tensor.detach)


@dataclass
class Contents:
    pattern: Pattern
    visibility: Visibility
    dtype: torch.dtype
    device: torch.device
    is_exposed: bool = False
    """Whether the model has had the elements, and so may have changed them."""
    blind_queries: torch.Tensor | None = None
    """In the mask of a patched model's eager attention: the queries that see no key, if there may be any."""
    packed: tuple[Any, Any, Contents] | None = None
    """The latest offsets of packed sequences, and the mask with them."""
    forms: dict[torch.dtype, torch.Tensor] = field(default_factory=dict)

    def dense(self, dtype: torch.dtype) -> torch.Tensor:
        """The elements, as bools or else as an additive mask. They are built once for all layers."""
        if dtype in self.forms:
            return self.forms[dtype]
        dense = self.visibility.dense(self.device)
        if dtype != torch.bool:
            dense = torch.where(dense, torch.zeros((), dtype=dtype, device=self.device), torch.finfo(dtype).min)
        if self.is_exposed or not torch.compiler.is_compiling():  # a checkpointed layer's graph may have no side effect
            self.forms[dtype] = dense
        return dense

    def within(self, query_offsets: torch.Tensor, key_offsets: torch.Tensor) -> Contents:
        """This mask, with the packed sequences kept apart. It is built once for all layers."""
        if self.packed is not None and self.packed[0] is query_offsets and self.packed[1] is key_offsets:
            return self.packed[2]
        contents = Contents(self.pattern, self.pattern.packed(query_offsets, key_offsets), self.dtype, self.device)
        if not torch.compiler.is_compiling():
            self.packed = query_offsets, key_offsets, contents
        return contents

    def expose(self) -> torch.Tensor:
        self.is_exposed = True
        return self.dense(self.dtype)


class _Dispatch:
    """The `__torch_dispatch__` of a mask, for `torch.tensor(mask)` and all else that passes `__torch_function__` by.

    PyTorch looks it up on the instance. Dynamo looks on the class, and cannot trace one that has its own.
    """

    def __get__(self, mask: Any, kind: Any = None) -> Any:
        return torch.Tensor.__torch_dispatch__ if mask is None else MethodType(self._run, kind)

    @staticmethod
    def _run(kind: Any, function: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _exposed(args, kwargs or {})
        return function(*args, **kwargs)


class LazyMask(torch.Tensor):  # type: ignore[misc]
    contents: Contents
    __torch_dispatch__ = _Dispatch()

    def as_subclass(self, kind: Any) -> Any:
        return self.contents.expose().as_subclass(kind)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in _GIVES_ITSELF or (function is torch.Tensor.to and _stays(*args, **kwargs)):
            return args[0]
        if function not in _READS_NO_ELEMENT:
            args, kwargs = _exposed(args, kwargs)
        with internals.as_plain_tensors():
            return function(*args, **kwargs)


def _exposed(args: Any, kwargs: Any) -> Any:
    return internals.tree_map_only(LazyMask, lambda mask: mask.contents.expose(), (args, kwargs))


def _stays(mask: Any, *targets: Any, non_blocking: bool = False, **others: Any) -> bool:
    """Whether `mask.to(...)` asks for the device or the dtype that it has."""
    own = (mask.contents.device, mask.contents.dtype) if isinstance(mask, LazyMask) else ()
    return all([isinstance(each, (torch.device, torch.dtype)) and each in own for each in (*targets, *others.values())])


def copy_to_host(padding: Any) -> torch.Tensor | None:
    """The one wait for the GPU that a mask costs. None if a graph is being traced or captured, which cannot wait."""
    is_readable = type(padding) is torch.Tensor and not (padding.is_meta or is_tracing(padding))
    return padding.cpu() if is_readable and not internals.is_transformed() else None


def lazy_mask(
    padding_on_host: torch.Tensor | None,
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
    **options: Any,
) -> LazyMask | None:
    """Takes the keywords of a function in `AttentionMaskInterface`. None for a mask that cuops cannot express."""
    # `use_vmap` says that the model has added a function of its own, which may do anything.
    if options.get("use_vmap") or internals.is_transformed() or (rule := read_rule(mask_function)) is None:
        return None
    nothing = torch.full((), False if dtype == torch.bool else torch.nan, dtype=dtype, device=device)
    if (
        type(nothing) is not torch.Tensor  # a tracer's
        or not (nothing.is_cuda or nothing.is_cpu)
        or (attention_mask is not None and (attention_mask.ndim != 2 or attention_mask.dtype != torch.bool))
        or (attention_mask is not None and attention_mask.shape[0] < batch_size)
        or (rule.documents is not None and (q_length != kv_length or rule.documents.shape != (batch_size, kv_length)))
        or (rule.chunks is not None and rule.chunks.origins.shape[0] < batch_size)
    ):
        return None

    if rule.chunks is not None:
        rule.chunks = Chunks(rule.chunks.size, rule.chunks.origins[:batch_size] - kv_offset)
    used = slice(batch_size), slice(kv_offset, kv_offset + kv_length)  # transformers ignores any further rows too
    padding = None if attention_mask is None else attention_mask[used]
    on_host = None if padding_on_host is None else padding_on_host.numpy()[used]
    past = (q_offset if on_host is None else int(q_offset)) - kv_offset
    pattern = Pattern(rule, (batch_size, q_length, kv_length), past, padding, on_host, nothing.device)
    may_skip = options.get("allow_is_causal_skip") or options.get("allow_is_bidirectional_skip")
    return as_lazy_mask(
        nothing, Contents(pattern, pattern.visibility(q_length == 1 and not may_skip), dtype, nothing.device)
    )


def as_lazy_mask(element: torch.Tensor, contents: Contents) -> LazyMask:
    """`element` gives the mask its dtype and device, and is expanded to its shape."""
    batch, queries, keys = contents.visibility.shape
    mask: LazyMask = element.expand(batch, 1, queries, keys).as_subclass(LazyMask)
    mask.contents = contents
    return mask
