"""What a patched model runs in place of its attention function, which is SDPA or its own eager attention.

The two differ: in the dtype of their mask, in what no mask means, in what a query gets that sees no key, and in the
options that they apply. Probes find out which is which, and the stand-in then does as its function does.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cuops._integrations.torch.autograd import is_recording
from cuops._integrations.transformers import attention, internals, probing
from cuops._integrations.transformers.bindings import functions_reached, options_read
from cuops._integrations.transformers.callers import Caller
from cuops._integrations.transformers.classes import runs_class_forward
from cuops._integrations.transformers.functions import attributes_in, strings_in
from cuops._integrations.transformers.mask_rules import UNLIMITED
from cuops._integrations.transformers.masks import LazyMask
from cuops._integrations.transformers.plain_gradients import OTHER_GRADIENT, has_plain_gradient
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.records import Record, record_of
from cuops._integrations.transformers.settings import Settings
from cuops._integrations.transformers.tensors import OTHER_ARGUMENTS, in_use, option_refusal
from cuops._integrations.transformers.visibility import Visibility
from cuops._ops.layer.head_major import HeadMajorAttention

_ARRAYS = ("query", "key", "value", "attention_mask")
_PROBED = {*_ARRAYS, "scaling", "dropout", "is_causal", "sliding_window"}
_BLIND_GRADIENT = "eager attention gives a gradient to queries that see no key; pad on the right, or use 'sdpa'"


@dataclass(frozen=True)
class AttentionFunction:
    function: Any
    settings: Settings
    is_eager: bool
    """Eager attention takes an additive mask, is never causal without one, and returns its weights."""
    has_default_scale: bool
    """Whether it scales by the root of the head size if it is given no `scaling`."""
    applies_softcap: bool
    applies_sinks: bool
    applies_dropout: bool
    other_options: frozenset[str]
    """The other options that it may read. It ignores the rest, as SDPA ignores the offsets of packed sequences."""
    has_plain_gradient: bool
    caller: Caller = field(default_factory=Caller, compare=False)

    def __call__(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        if record := record_of(module):
            arrays = arguments
            if len(arrays) < 4:
                arrays += tuple([options[name] for name in _ARRAYS[len(arrays) :] if name in options])
            result = self._attend(module, record, options, *arrays) if len(arrays) == 4 else OTHER_ARGUMENTS
            if not isinstance(result, str):
                record.count("attention")
                return result, None
            record.count("attention", result)
        return call_own(self.function, module, arguments, options)

    def _attend(self, module: Any, record: Record, options: dict[str, Any], *arrays: Any) -> Any:
        """The result, or a string that says why the model's own function has to run."""
        reason = self.settings.change(module) or self._option_refusal(module, record, options)
        if reason := internals.as_in_the_forward_pass(reason, record.refusals):
            return reason
        query, key, value, mask = arrays
        blind = None
        if mask is None:
            queries, window = query.shape[-2], (UNLIMITED, UNLIMITED)
            if not self.is_eager and queries > 1 and attention.is_causal(module, options):
                if key.shape[-2] < queries:
                    return "it is causal, and has fewer keys than queries"
                if key.shape[-2] > queries:  # SDPA aligns the queries with the first keys
                    key, value = key[..., :queries, :], value[..., :queries, :]
                window = (UNLIMITED, 0)
            seen = Visibility((query.shape[0], queries, key.shape[-2]), window)
        elif not isinstance(mask, LazyMask) or (mask.contents.dtype == torch.bool) == self.is_eager:
            return attention.DENSE_MASK
        elif reason := attention.mask_refusal(mask.contents, query, key):
            return reason
        else:
            seen, blind = mask.contents.visibility, mask.contents.blind_queries

        softcap = options.get("softcap") if self.applies_softcap else None
        sinks = options.get("s_aux") if self.applies_sinks else None
        if blind is not None and sinks is None and is_recording((query, key)):
            return _BLIND_GRADIENT
        if (dropout := options.get("dropout")) and not (self.applies_dropout and module.training and blind is None):
            return attention.OTHER_DROPOUT
        result = attention.attend_in_cuops(query, key, value, seen, options.get("scaling"), softcap, sinks, dropout)
        if self.is_eager and not isinstance(result, str) and result.requires_grad:
            result = result.clone()  # the op has saved it, and eager attention's may be changed in place
        if blind is None or sinks is not None or isinstance(result, str):
            return result
        # An additive mask makes all of such a query's scores equal. Some models let the result reach other tokens.
        mean = value.mean(2).to(result.dtype).repeat_interleave(query.shape[1] // key.shape[1], 1)
        return torch.where(blind, mean[:, None], result)

    def _option_refusal(self, module: Any, record: Record, options: dict[str, Any]) -> str | None:
        if not self.has_plain_gradient and torch.is_grad_enabled():
            return OTHER_GRADIENT
        if self.is_eager:
            if options.get("output_attentions") or internals.is_collecting_weights():
                return attention.WEIGHTS
            if internals.has_hooks_on_result(module):
                return "a hook may read its weights"
            if not runs_class_forward(module) or not (is_dynamo_compiling() or self.caller.is_transformers()):
                return "its caller is not transformers' own code, and may read its weights"
            if record.weights_reader:
                return weights_refusal(record.weights_reader)
        if others := in_use(options, self.other_options):
            return option_refusal(others[0])
        lacks_scale = not self.has_default_scale and options.get("scaling") is None
        return OTHER_ARGUMENTS if lacks_scale or (self.applies_sinks and options.get("s_aux") is None) else None


def weights_refusal(reader: str) -> str:
    return f"{reader} may use the weights of eager attention; SDPA has none"


def call_own(function: Any, module: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Calls the model's own function with a dense mask. The lazy one stays unexposed, so other layers can use it."""

    def dense(value: Any) -> Any:
        return value.contents.dense(value.contents.dtype) if isinstance(value, LazyMask) else value

    if "attention_mask" in options:
        options = {**options, "attention_mask": dense(options["attention_mask"])}
    return function(module, *[dense(each) for each in arguments], **options)


def recognise_function(module: Any, function: Any, is_eager: bool) -> AttentionFunction:
    """Raises unless cuops can compute what the function does for this module."""
    words = options_read(function)
    reads_sinks = any("sinks" in attributes_in(each) for each in functions_reached(function))
    has_sinks = (reads_sinks or "s_aux" in words) and torch.is_tensor(getattr(module, "sinks", None))
    # Each call reads SDPA's flag. Its layer's number is for a paged cache, and would give each layer its own graph.
    settings = Settings.of_function(module, function, () if is_eager else ("is_causal", "layer_idx"))
    probe = _Probe(module, function, is_eager, has_sinks)
    if not probe.agrees_on_masks():
        raise Unsuited(f"its {'eager attention' if is_eager else 'SDPA function'} computes something else")
    applies_softcap = "softcap" in words and probe.agrees("causal", scaling=3.0, softcap=2.0)
    others = words - _PROBED - {"softcap" if applies_softcap else "", "s_aux" if has_sinks else ""}
    return AttentionFunction(
        function,
        settings,
        is_eager,
        has_default_scale=probe.agrees("causal"),
        applies_softcap=applies_softcap,
        applies_sinks=has_sinks,
        applies_dropout=probe.applies_dropout(),
        other_options=frozenset(others),
        has_plain_gradient=probe.has_plain_gradient(applies_softcap),
    )


class _Probe:
    _TOKENS = 5

    def __init__(self, module: Any, function: Any, is_eager: bool, has_sinks: bool) -> None:
        self.module, self.function, self.is_eager = module, function, is_eager
        heads = 2 * int(getattr(module, "num_key_value_groups", 1))
        self.arrays = normal(2, heads, self._TOKENS, 8), *normal(2, 2, 2, self._TOKENS, 8)
        self.sinks = normal(heads) if has_sinks else None

    def agrees_on_masks(self) -> bool:
        # Large scores show a cap, and the window has to be left to the mask.
        options = {"sliding_window": 2} if "sliding_window" in strings_in(type(self.module).forward) else {}
        masked = [self.agrees("padded", scaling=0.3, **options), self.agrees("causal", True, True, scaling=30.0)]
        flags = itertools.product((True, False), (None, True, False))
        return all(masked) and all(self.agrees(None, flag, scaling=0.3, is_causal=option) for flag, option in flags)

    def _in_training(self, query: Any, key: Any, value: Any, sinks: Any, **options: Any) -> Any:
        options = {"dropout": 0.0, "scaling": 0.3, **options} | ({} if sinks is None else {"s_aux": sinks})
        module = probing.stand_in(self.module, training=True, sinks=sinks)
        mask = torch.zeros((2, 1, self._TOKENS, self._TOKENS), dtype=query.dtype)
        return self.function(module, query, key, value, mask, **options)[0]

    def has_plain_gradient(self, applies_softcap: bool) -> bool:
        own = functools.partial(self._in_training, **{"softcap": 2.0} if applies_softcap else {})
        return has_plain_gradient(own, *self.arrays, self.sinks)

    def applies_dropout(self) -> bool:
        """Whether it zeroes some weights and scales the others. With the identity as values, those are the result."""
        query, key, value = self.arrays
        arrays = query, key, torch.eye(self._TOKENS, 8, dtype=value.dtype).expand_as(value), self.sinks
        weights, dropped = (outcome(self._in_training, *arrays, dropout=chance) for chance in (0.0, 0.5))
        if weights is None or dropped is None:
            return False
        is_kept = dropped != 0
        return 0 < is_kept.sum() < weights.count_nonzero() and agree(dropped, 2 * weights * is_kept)

    def agrees(self, mask_kind: str | None, flag: bool = True, training: bool = False, /, **options: Any) -> bool:
        """Whether the function and the op agree on one call. `flag` is the module's `is_causal`."""
        query, key, value = self.arrays
        flags = {} if self.is_eager else {"is_causal": flag}
        module = probing.stand_in(self.module, training=training, sinks=self.sinks, **flags)
        is_causal = mask_kind is not None or (not self.is_eager and attention.is_causal(module, options))
        left_pads = torch.tensor([0, 2]) if mask_kind == "padded" else None
        scale = options.get("scaling")
        op = HeadMajorAttention(scale=scale, softcap=options.get("softcap"), causal=is_causal)
        ours = op(query, key, value, None, left_pads, None, self.sinks)

        mask = None
        if mask_kind is not None:
            mask = Visibility((2, self._TOKENS, self._TOKENS), (UNLIMITED, 0), None, left_pads).dense(query.device)
            if self.is_eager:
                mask = torch.where(mask, query.new_zeros(()), torch.finfo(torch.float32).min)
        if left_pads is not None and self.is_eager and self.sinks is None:
            ours[1, :2] = value[1].mean(1).repeat_interleave(query.shape[1] // 2, 0)
        if self.sinks is not None:
            options["s_aux"] = self.sinks
        own = outcome(self.function, module, query, key, value, mask, dropout=0.0, **options)
        is_pair = isinstance(own, tuple) and len(own) == 2 and torch.is_tensor(own[0])
        if not is_pair or not (self.is_eager or own[1] is None):
            return False
        return agree(own[0].flatten(1), ours.flatten(1), 1e-5 * max(scale or 1, 1))
