"""The attention function of the implementation "cuops", and what it falls back on."""

from __future__ import annotations

import sys
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.utils.output_capturing import _active_collector

from cuops._integrations.transformers.functions import asks_for_implementation, globals_of
from cuops._integrations.transformers.mask_rules import UNLIMITED
from cuops._integrations.transformers.masks import LazyMask
from cuops._integrations.transformers.tensors import attempt, ops_take, products_take
from cuops._integrations.transformers.visibility import Visibility
from cuops._ops.attention.problem import MAX_HEAD_SIZE
from cuops._ops.layer.head_major import HeadMajorAttention
from cuops.compat._shared import _op

NAME = "cuops"

_KNOWN = {
    # What cuops does.
    *("scaling", "softcap", "s_aux", "is_causal"),
    # What eager attention ignores as well, since its mask says the same.
    *("sliding_window", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    # What models pass on to every layer.
    *("use_cache", "cache_position", "return_dict", "output_hidden_states", "output_router_logits", "deterministic"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep", "token_type_ids", "mm_token_type_ids"),
}


def _unknown(options: dict[str, Any]) -> list[str]:
    """The options in use that cuops lacks, such as `position_bias` and `output_attentions`."""
    return [name for name, value in options.items() if name not in _KNOWN and value is not None and value is not False]


def _collects_weights() -> bool:
    """Some models, such as OPT, keep `output_attentions` to themselves, and transformers' hooks take the weights."""
    collected = None if torch.compiler.is_dynamo_compiling() else _active_collector.get()
    return bool(collected and any(name.endswith("attentions") for name in collected))


def attend(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any, dropout: float = 0.0, **options: Any
) -> tuple[Any, Any]:
    """The function for `AttentionInterface`. It takes `[B, H, S, D]`, and returns `[B, S, H, Dv]` and no weights."""
    if _collects_weights():
        options["output_attentions"] = True
    seen = None if dropout or _unknown(options) else _visibility(module, attention_mask, query, key, options)
    scale, softcap = options.get("scaling"), options.get("softcap")
    if seen is not None and not isinstance(scale, torch.Tensor):
        op = _op(HeadMajorAttention, scale=scale, softcap=softcap, causal=False, window=seen.window)
        values = query, key, value, seen.lengths, seen.left_pads, seen.ranges, options.get("s_aux")
        if new := attempt(op, values, _kernels_take):
            return new[0], None
    return _fall_back(module, query, key, value, attention_mask, dropout, options)


def takes_head_size(size: int) -> bool:
    return size % 8 == 0 and size <= MAX_HEAD_SIZE


def _kernels_take(query: Any, key: Any, value: Any, lengths: Any, left_pads: Any, ranges: Any, sinks: Any) -> bool:
    return (
        ops_take(query, key, value, sinks)
        and query.dtype == key.dtype == value.dtype
        and products_take(query)
        and takes_head_size(query.shape[-1])
        and takes_head_size(value.shape[-1])
    )


def _is_causal(module: Any, options: dict[str, Any]) -> bool:
    return bool(getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"])


def _visibility(module: Any, mask: Any, query: Any, key: Any, options: dict[str, Any]) -> Visibility | None:
    shape = query.shape[0], query.shape[-2], key.shape[-2]
    if isinstance(mask, LazyMask):
        contents = mask.contents
        return None if contents.is_exposed or contents.visibility.shape != shape else contents.visibility
    # Without a mask, eager attention hides nothing, but SDPA goes by `is_causal`.
    return Visibility(shape) if mask is None and (shape[1] == 1 or not _is_causal(module, options)) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _asks_for_implementation(kind: type) -> bool:
    return asks_for_implementation(kind)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _place_of_eager(kind: Any) -> tuple[str, str] | None:
    """A module's name and a name in it. A function would not do as a constant of torch.compile."""
    for base in kind.__mro__:
        for name in globals_of(vars(base).get("forward")):
            if "eager_attention" in name and hasattr(sys.modules.get(base.__module__), name):
                return base.__module__, name
    return None


def eager_of(kind: Any) -> Any:
    """The attention function that a class of modules has for `attn_implementation="eager"`, or None."""
    place = _place_of_eager(kind)
    return None if place is None else getattr(sys.modules[place[0]], place[1])


def _fall_back(
    module: Any, query: Any, key: Any, value: Any, mask: Any, dropout: float, options: dict[str, Any]
) -> tuple[Any, Any]:
    """A patched model runs what it ran before. Another runs SDPA if that has all it asks for, and else eager."""
    before, unknown = getattr(module, "_cuops_fallback", None), _unknown(options)
    arrays = [name for name in unknown if isinstance(options[name], torch.Tensor)]
    if before is None and arrays and _asks_for_implementation(type(module)):
        raise NotImplementedError(
            f"{type(module).__name__} takes {NAME!r} for a kernel that has the option {arrays[0]}, but cuops lacks "
            "it: load the model with attn_implementation='sdpa' or 'eager', and call cuops.patch on it"
        )
    is_special = unknown or mask is None or options.get("softcap") is not None or options.get("s_aux") is not None
    if before == "eager" or (before is None and is_special):
        if (function := eager_of(type(module))) is None:
            raise NotImplementedError(f"{type(module).__name__} needs eager attention for this call, but has none")
    else:
        function = sdpa_attention_forward

    if isinstance(mask, LazyMask):
        contents = mask.contents
        if contents.is_exposed or function is not sdpa_attention_forward:
            mask = contents.dense(contents.dtype)
        elif contents.visibility.is_plain():  # which lets SDPA choose its fastest kernels
            mask, options = None, {**options, "is_causal": contents.visibility.window[1] != UNLIMITED}
        else:
            mask = contents.dense(torch.bool)
    return function(module, query, key, value, mask, dropout=dropout, **options)  # type: ignore[no-any-return]
