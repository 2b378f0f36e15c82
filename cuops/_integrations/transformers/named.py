"""The implementation that a model gets by `attn_implementation="cuops"`, and what it falls back on."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers import PreTrainedModel, masking_utils
from transformers.integrations import sdpa_attention

from cuops._integrations.transformers import attention, internals
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.functions import asks_for_implementation, own_classes
from cuops._integrations.transformers.mask_rules import UNLIMITED, Rule
from cuops._integrations.transformers.masks import Contents, LazyMask, copy_to_host, lazy_mask
from cuops._integrations.transformers.records import record_of
from cuops._integrations.transformers.tensors import in_use, option_refusal
from cuops._integrations.transformers.visibility import Pattern, Visibility

NAME = "cuops"

_KNOWN = {
    # What cuops does.
    *("scaling", "softcap", "s_aux", "is_causal", "cu_seq_lens_q", "cu_seq_lens_k"),
    # What the mask or the offsets say as well.
    *("sliding_window", "position_ids", "max_length_q", "max_length_k", "seq_idx"),
    # What models pass on to every layer.
    *("use_cache", "cache_position", "return_dict", "output_hidden_states", "output_router_logits", "deterministic"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "token_type_ids", "mm_token_type_ids"),
}


def make_mask(**arguments: Any) -> Any:
    """The function for `AttentionMaskInterface`. A rule that cuops cannot express gives eager attention's own mask."""
    if type(offset := arguments.get("q_offset")) is Deferred:
        return offset.step.mask(**arguments)
    mask = lazy_mask(copy_to_host(arguments.get("attention_mask")), **arguments)
    return masking_utils.eager_mask(**arguments) if mask is None else mask


def attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Any, Any]:
    """The function for `AttentionInterface`. It takes `[B, H, S, D]`, and returns `[B, S, H, Dv]` and no weights."""
    if internals.is_collecting_weights():  # some models, such as OPT, keep the option to themselves
        options["output_attentions"] = True
    mask = _mask_for(module, attention_mask, query, key, options)
    unknown = in_use(options, options.keys() - _KNOWN)
    if unknown:
        result = option_refusal(unknown[0])
    elif not isinstance(mask, Contents):
        result = attention.DENSE_MASK
    else:
        scoring = options.get("scaling"), options.get("softcap"), options.get("s_aux"), dropout
        reason = attention.mask_refusal(mask, query, key)
        result = reason or attention.attend_in_cuops(query, key, value, mask.visibility, *scoring)
    if record := record_of(module):
        record.count("attention", result if isinstance(result, str) else None)
    if not isinstance(result, str):
        return result, None

    function = _fallback(module, unknown, mask is None, options)
    if isinstance(mask, Contents):
        if mask.is_exposed or function is not sdpa_attention.sdpa_attention_forward:
            mask = mask.dense(mask.dtype)
        elif mask.visibility.is_plain():  # which lets SDPA choose its fastest kernels
            options["is_causal"], mask = mask.visibility.window[1] != UNLIMITED, None
        else:
            mask = mask.dense(torch.bool)
    return function(module, query, key, value, mask, dropout=dropout, **options)  # type: ignore[no-any-return]


def _mask_for(module: Any, mask: Any, query: Any, key: Any, options: dict[str, Any]) -> Any:
    """The model's mask with the layer's `is_causal` and the call's offsets applied: `Contents`, a tensor or None."""
    offsets = _offsets(options)
    if isinstance(mask, LazyMask) and not mask.contents.is_exposed:
        if not _flag_overrules(module, mask.contents.visibility, options):
            return mask.contents if offsets is None else mask.contents.within(*offsets)
        mask = None
    if offsets is None and mask is not None:
        return mask.contents if isinstance(mask, LazyMask) else mask

    shape = query.shape[0], query.shape[-2], key.shape[-2]
    is_causal = mask is None and shape[1] > 1 and attention.is_causal(module, options)
    pattern = Pattern(Rule(right=0 if is_causal else UNLIMITED), shape, 0, None, None, query.device)
    if offsets is None:  # eager attention would hide nothing, and SDPA would go by the flag
        return None if is_causal else Contents(pattern, Visibility(shape), query.dtype, query.device)
    packed = pattern.packed(*offsets)
    if mask is None:
        return Contents(pattern, packed, query.dtype, query.device)
    hidden = False if mask.dtype == torch.bool else torch.finfo(mask.dtype).min
    return torch.where(packed.dense(query.device), mask, hidden)


def _flag_overrules(module: Any, seen: Visibility, options: dict[str, Any]) -> bool:
    """Where a causal mask says no more than `is_causal=True` would, SDPA and FlashAttention go by that flag."""
    if seen.window[1] != 0 or attention.is_causal(module, options) or not seen.is_plain():
        return False
    return _has_a_model_with_sdpa(type(module))  # type: ignore[no-any-return]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_a_model_with_sdpa(kind: type) -> bool:
    """Beside the class, in its file. Models that only know eager attention do not keep the flag right."""
    files = {base.__module__ for base in own_classes(kind)}
    things = [thing for file in files & sys.modules.keys() for thing in vars(sys.modules[file]).values()]
    classes = [thing for thing in things if isinstance(thing, type) and thing.__module__ in files]
    models = [each for each in classes if issubclass(each, PreTrainedModel)]
    return any(map(internals.supports_sdpa, models))


def _offsets(options: dict[str, Any]) -> tuple[Any, Any] | None:
    if (queries := options.get("cu_seq_lens_q")) is None:
        return None
    keys = queries if options.get("cu_seq_lens_k") is None else options["cu_seq_lens_k"]
    for name, offsets in (("cu_seq_lens_q", queries), ("cu_seq_lens_k", keys)):
        if not isinstance(offsets, torch.Tensor) or offsets.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} needs to be a tensor of int32 or int64")
        if offsets.ndim != 1 or offsets.shape[0] < 2 or offsets.shape != queries.shape:
            raise ValueError(f"{name} has shape {list(offsets.shape)}, but needs one more entry than there are texts")
    return queries, keys


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _asks_for_implementation(kind: type) -> bool:
    return asks_for_implementation(kind)


def _fallback(module: Any, unknown: list[str], has_no_mask: bool, options: dict[str, Any]) -> Any:
    """SDPA if that has all that the call asks for, and else eager attention."""
    arrays = [name for name in unknown if isinstance(options[name], torch.Tensor)]
    if arrays and _asks_for_implementation(type(module)):
        raise NotImplementedError(
            f"{type(module).__name__} takes {NAME!r} for a kernel that has the option {arrays[0]}, but cuops lacks "
            "it: load the model with attn_implementation='sdpa' or 'eager', and call cuops.patch on it"
        )
    if not (unknown or has_no_mask or in_use(options, ("softcap", "s_aux"))):
        return sdpa_attention.sdpa_attention_forward
    if (function := attention.eager_of(type(module))) is None:
        raise NotImplementedError(f"{type(module).__name__} needs eager attention for this call, but has none")
    return function
