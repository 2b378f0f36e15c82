"""transformers' loss for causal language models, without its float32 copies of the logits."""

from __future__ import annotations

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from transformers import GenerationMixin

from cuops._integrations.transformers import formulas, internals
from cuops._integrations.transformers.bindings import Bindings, options_read
from cuops._integrations.transformers.functions import attributes_in, own_classes
from cuops._integrations.transformers.probing import Unsuited, agree, normal, outcome
from cuops._integrations.transformers.records import eager_record_of
from cuops._integrations.transformers.tensors import OTHER_ARGUMENTS, attempt, in_use, option_refusal, refusal
from cuops._ops.layer.cross_entropy import CrossEntropy

_OTHER_FUNCTION = "its loss_function has been assigned, or is not transformers' loss for causal language models"
_PARAMETERS = ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")


def _causal_lm_loss(
    logits: Any = None,
    labels: Any = None,
    vocab_size: Any = None,
    num_items_in_batch: Any = None,
    ignore_index: Any = -100,
    shift_labels: Any = None,
) -> Any:
    """The loss, or a string that says why transformers' own function has to run."""
    given = labels if shift_labels is None else shift_labels
    if type(given) is not torch.Tensor or given.dtype != torch.int64 or given.is_nested or given.ndim == 0:
        return "its labels are not a plain tensor of int64"
    if reason := refusal(logits):
        return reason
    has_a_label_for_each_row = logits.shape[-1] == vocab_size and given.numel() * vocab_size == logits.numel()
    if not has_a_label_for_each_row or type(ignore_index) is not int or abs(ignore_index) >= 2**63:
        return OTHER_ARGUMENTS
    if shift_labels is None:  # a token predicts the next label, and the last one predicts nothing
        shift_labels = torch.nn.functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
    targets = shift_labels.flatten().to(logits.device)
    values = logits.reshape(len(targets), vocab_size), targets, None
    new: Any = attempt(_op(ignore_index), values, lambda *values: None, formulas.cross_entropy)
    if isinstance(new, str):
        return new
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return new[0].sum() / (count.to(logits.device) if torch.is_tensor(count) else count)


@functools.lru_cache(maxsize=16)
def _op(ignore_index: int) -> CrossEntropy:
    return CrossEntropy(ignore_index=ignore_index)


@dataclass(frozen=True)
class Loss:
    function: Any
    bindings: Bindings
    other_options: frozenset[str]
    """The other options that the function may read. It ignores the rest, and models pass it many."""

    def members(self, base: Any) -> dict[str, Any]:
        return {internals.ASSIGNED_LOSS: _Default(self)}

    def standing(self, module: Any) -> dict[str, str | None]:
        is_served = internals.has_stock_loss_property(type(module)) and isinstance(module.loss_function, _LossFunction)
        return {"loss": self.bindings.change() if is_served else _OTHER_FUNCTION}

    def refusal(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> str | None:
        if others := in_use(options, self.other_options):
            return option_refusal(others[0])
        return OTHER_ARGUMENTS if len(arguments) > len(_PARAMETERS) else self.bindings.change()


class _Default:
    """What `loss_function` finds on a patched model's class. A function that is assigned to the model comes first."""

    def __init__(self, loss: Loss) -> None:
        self.loss = loss

    def __get__(self, model: Any, kind: Any = None) -> Any:
        if model is None:
            return self
        own = internals.default_loss_of(model)
        # torch.compile fuses the model's own loss.
        return own if is_dynamo_compiling() or own is not self.loss.function else _LossFunction(self.loss, model)


class _LossFunction:
    """The `loss_function` of one model. Code may keep it, so it holds the model weakly, and pickles as the original."""

    def __init__(self, loss: Loss, model: Any) -> None:
        functools.update_wrapper(self, loss.function)
        self._function, self._loss, self._model = loss.function, loss, weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return next, (iter([self._function]),)

    def __call__(self, /, *arguments: Any, **options: Any) -> Any:
        if record := eager_record_of(self._model()):
            reason = internals.as_in_the_forward_pass(self._loss.refusal(arguments, options), record.refusals)
            loss = reason or _causal_lm_loss(*arguments, **{n: options[n] for n in _PARAMETERS if n in options})
            record.count("loss", loss if isinstance(loss, str) else None)
            if not isinstance(loss, str):
                return loss
        return self._function(*arguments, **options)


def recognise_loss(module: Any) -> Loss | None:
    kind = type(module)
    forwards = [vars(base).get("forward") for base in own_classes(kind) if isinstance(module, GenerationMixin)]
    if not any("loss_function" in attributes_in(forward) for forward in forwards):
        return None
    if not internals.has_stock_loss_property(kind) or hasattr(kind, internals.ASSIGNED_LOSS):
        raise Unsuited(_OTHER_FUNCTION)
    function = internals.default_loss_of(module)
    try:
        bindings = Bindings.of_stock_code(function)
    except Unsuited:
        raise Unsuited(_OTHER_FUNCTION) from None
    if not _agrees(function):
        raise Unsuited(_OTHER_FUNCTION)
    return Loss(function, bindings, frozenset(options_read(function) - set(_PARAMETERS)))


def _agrees(function: Any) -> bool:
    logits, labels = 20 * normal(2, 4, 8), torch.tensor([[1, 7, 0, 5], [3, 2, 5, 5]], device="cpu")
    padded = labels.where(labels != 5, -100)
    calls = [(logits, padded, 8), (logits.bfloat16(), labels, 8, 3, 5), (logits, labels, 8, None, -100, padded)]
    calls_by_name = [dict(zip(_PARAMETERS, call, strict=False)) for call in calls]
    results = [outcome(function, *call) for call in calls] + [outcome(function, **call) for call in calls_by_name]
    return all(map(agree, results, 2 * [_causal_lm_loss(*call) for call in calls]))
