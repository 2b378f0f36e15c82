"""Goes through a model, finds out what each module computes, and only then replaces those that cuops can serve."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn.utils.parametrize import is_parametrized
from transformers import GenerationMixin

from cuops._integrations.transformers import classes
from cuops._integrations.transformers.activations import recognise_activation
from cuops._integrations.transformers.adapters import recognise_adapter
from cuops._integrations.transformers.attention_modules import (
    looks_like_attention,
    may_take_lazy_masks,
    recognise_attention,
    uses_interface,
    weights_readers,
)
from cuops._integrations.transformers.checkpoints import sparing_checkpoints
from cuops._integrations.transformers.generation.entry import Generator
from cuops._integrations.transformers.losses import recognise_loss
from cuops._integrations.transformers.mask_makers import recognise_mask_maker
from cuops._integrations.transformers.norms import recognise_norm
from cuops._integrations.transformers.probing import Unsuited, probing
from cuops._integrations.transformers.records import RECORD, Record, record_of


def modules_of(models: list[Any]) -> list[Any]:
    return list(dict.fromkeys([module for model in models for module in model.modules()]))


def apply(models: list[Any], generate: bool) -> None:
    with sparing_checkpoints(modules_of(models)):
        _put_back(models)
        _replace(models, generate)


def restore(models: list[Any]) -> None:
    with sparing_checkpoints(modules_of(models)):
        _put_back(models)


def _replace(models: list[Any], generate: bool) -> None:
    readers = {module: reader for model in models for module, reader in weights_readers(model)}
    records = {module: Record(weights_reader=readers.get(module), generates=generate) for module in modules_of(models)}
    with probing():
        parts = {module: _recognise(module, record) for module, record in records.items()}
    for module, record in records.items():
        if part := parts[module]:
            classes.replace(module, part)
        if classes.part_of(module) or record.left or module in models:
            vars(module)[RECORD] = record


def apply_again(module: Any) -> None:
    """Patches one module that has just been unpickled, and was patched when it was saved."""
    record = vars(module)[RECORD] = record_of(module) or Record()
    with probing():
        part = _recognise(module, record)
    if part:
        classes.replace(module, part)


def _put_back(models: list[Any]) -> None:
    for module in modules_of(models):
        classes.put_back(module)
        vars(module).pop(RECORD, None)


def _recognise(module: Any, record: Record) -> classes.Part | None:
    """Finds what can be replaced, without changing the module. The record gets the reason for anything that cannot."""
    if classes.part_of(module):  # another class was put on top of an earlier patch, so it needs only a new record
        return None
    recognisers: dict[str, Any] = {
        "adapter": recognise_adapter,
        "norm": recognise_norm,
        "activation": recognise_activation,
    }
    if uses_interface(module) or looks_like_attention(module):
        recognisers = {"attention": recognise_attention}
    for kind, recognise in recognisers.items():
        if part := _try(kind, recognise, module, record):
            return part
    parts = [_try("loss", recognise_loss, module, record)]
    if not is_parametrized(module):
        if any(map(may_take_lazy_masks, module.modules())):
            parts.append(recognise_mask_maker(module))
        if record.generates and isinstance(module, GenerationMixin):
            parts.append(Generator())
    return classes.Several(tuple(filter(None, parts))) if any(parts) else None


def _try(
    kind: str, recognise: Callable[[Any], classes.Part | None], module: Any, record: Record
) -> classes.Part | None:
    try:
        part = recognise(module)
        if part and kind != "loss" and not classes.runs_class_forward(module):
            raise Unsuited(classes.OWN_FORWARD)
        if part and is_parametrized(module):  # removing the parametrization needs the class that it made
            raise Unsuited("it has a parametrization")
    except Unsuited as reason:
        record.left[kind] = str(reason)
    except Exception as error:  # a model's attributes and properties may hold or do anything
        record.left[kind] = f"probing it raised {error!r}"
    else:
        return part
    return None
