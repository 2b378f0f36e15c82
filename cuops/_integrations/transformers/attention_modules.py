"""Attention modules. They run a copy of their own forward, in which two kinds of global name lead to cuops.

One is the rotary function. The other is the `AttentionInterface` in which the forward looks up its attention function.
The config keeps the name that it had, so all code that goes by that name works as before.
"""

from __future__ import annotations

import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.compiler import is_dynamo_compiling
from transformers import AttentionInterface, PreTrainedModel

from cuops._integrations.transformers import internals, named
from cuops._integrations.transformers.attention import WEIGHTS, eager_of, head_size_refusal
from cuops._integrations.transformers.attention_functions import (
    AttentionFunction,
    call_own,
    recognise_function,
    weights_refusal,
)
from cuops._integrations.transformers.bindings import Bindings, is_stock
from cuops._integrations.transformers.classes import part_of
from cuops._integrations.transformers.functions import globals_of, strings_in, variables_in, with_globals
from cuops._integrations.transformers.probing import Unsuited
from cuops._integrations.transformers.records import Record, record_of
from cuops._integrations.transformers.rotary import Rotation, recognise_rotation
from cuops._integrations.transformers.tensors import option_refusal


class _Running(threading.local):
    record: Record | None = None
    """The record of the attention module that this thread entered last. A rotary function is not given its module."""


_RUNNING = _Running()


def _count_rotation(reason: str | None) -> None:
    if not is_dynamo_compiling() and _RUNNING.record:
        _RUNNING.record.count("rotary", reason)


class _Interface:
    """Stands in for an `AttentionInterface`."""

    def __init__(self, interface: Any, functions: dict[str, AttentionFunction | str]) -> None:
        self._interface, self._functions = interface, functions

    def get_interface(self, name: str, default: Any) -> Any:
        own = self._interface.get_interface(name, default)
        found = self.find(name, own)
        return functools.partial(_fall_back, own, found) if isinstance(found, str) else found

    def find(self, name: str | None, own: Any) -> Any:
        """What runs in cuops for a function, or a string that says why nothing does."""
        if own is named.attend:
            return own
        found = self._functions.get(name or "eager")
        if found is None:
            return f"it runs {name}; load the model with 'sdpa' or 'eager'"
        if isinstance(found, str) or found.function is own:
            return found
        return f"another function has been registered as {name!r} since the patch"

    def __getitem__(self, name: str) -> Any:
        return self.get_interface(name, self._interface[name])

    def __contains__(self, name: str) -> bool:
        return name in self._interface

    def __getattr__(self, name: str) -> Any:
        return getattr(self._interface, name)


def _fall_back(own: Any, reason: str, module: Any, /, *arguments: Any, **options: Any) -> Any:
    if record := record_of(module):
        record.count("attention", reason)
    return call_own(own, module, arguments, options)


def _reader_of_option(forward: Any, name: str) -> Callable[[tuple[Any, ...], dict[str, Any]], Any]:
    """Finds a parameter's value in a call. A forward that names an option seldom passes it on to its function."""
    names = list(inspect.signature(forward).parameters)[1:]
    if name not in names:
        return lambda arguments, options: None
    place = names.index(name)
    return lambda arguments, options: arguments[place] if place < len(arguments) else options.get(name)


@dataclass(frozen=True)
class AttentionModule:
    bindings: Bindings
    """The forward, and the globals that its copy has frozen."""
    interface_name: str | None
    functions: tuple[tuple[str, AttentionFunction | str], ...]
    """For "sdpa" and "eager", between which a model may switch at any time: the stand-in, or why there is none."""
    rotations: tuple[tuple[str, Rotation], ...]
    """The rotary functions, by their global names."""
    rotary_refusal: str | None

    def members(self, base: Any) -> dict[str, Any]:
        stand_ins: dict[str, Any] = {name: rotation.stand_in(_count_rotation) for name, rotation in self.rotations}
        kinds = ["rotary"] * bool(self.rotations)
        if self.interface_name:
            stand_ins[self.interface_name] = self._interface()
            kinds.append("attention")
        copy, change = with_globals(base.forward, stand_ins), self.bindings.change
        asks_for_weights = _reader_of_option(base.forward, "output_attentions")

        @functools.wraps(base.forward)
        def forward(module: Any, /, *arguments: Any, **options: Any) -> Any:
            if record := record_of(module):
                if not (reason := WEIGHTS if asks_for_weights(arguments, options) else change()):
                    if not is_dynamo_compiling():
                        _RUNNING.record = record
                    return copy(module, *arguments, **options)
                for kind in kinds:
                    record.count(kind, reason)
            return base.forward(module, *arguments, **options)

        return {"forward": forward}

    def _interface(self) -> _Interface:
        interface = next(value for _, name, value in self.bindings.entries if name == self.interface_name)
        return _Interface(interface, dict(self.functions))

    def standing(self, module: Any) -> dict[str, str | None]:
        change = self.bindings.change()
        standing = {"attention": change or self._attention_refusal(module)}
        if self.rotations or self.rotary_refusal:
            changes = [rotation.bindings.change() for _, rotation in self.rotations]
            standing["rotary"] = change or self.rotary_refusal or next(filter(None, changes), None)
        return standing

    def _attention_refusal(self, module: Any) -> str | None:
        if self.interface_name is None:
            return _NO_INTERFACE
        interface, name = self._interface(), internals.implementation_of(module)
        found = interface.find(name, interface.get(name, eager_of(type(module))))
        if isinstance(found, str):
            return found
        if reason := _module_refusal(module):
            return reason
        if found is named.attend:
            return None
        reader = (record_of(module) or Record()).weights_reader
        return weights_refusal(reader) if reader and found.is_eager else found.settings.change(module)


_NO_INTERFACE = "it does not go through transformers' AttentionInterface"


def _interfaces_of(module: Any) -> dict[str, Any]:
    used = globals_of(type(module).forward)
    return {name: value for name, value in used.items() if isinstance(value, AttentionInterface)}


def uses_interface(module: Any) -> bool:
    return bool(_interfaces_of(module))


def may_take_lazy_masks(module: Any) -> bool:
    return uses_interface(module) and not _module_refusal(module)


def looks_like_attention(module: Any) -> bool:
    """Goes by the name. That decides only whether the module is reported, and searched for a rotation."""
    inner = (each for each in module.modules() if each is not module)
    return type(module).__name__.endswith("Attention") and not any(map(uses_interface, inner))


def _module_refusal(module: Any) -> str | None:
    """A reason for which every call would fall back, so that the report can give it before any call."""
    if options := strings_in(type(module).forward) & {"position_bias", "indices", "block_indices"}:
        return option_refusal(min(options))
    sizes = [getattr(module, each, None) for each in ("qk_head_dim", "v_head_dim")]
    sizes = sizes if any(sizes) else [getattr(module, "head_dim", None)]
    return next(filter(None, [head_size_refusal(size) for size in sizes if isinstance(size, int)]), None)


def recognise_attention(module: Any) -> AttentionModule:
    kind = type(module)
    name, interface = next(iter(_interfaces_of(module).items()), (None, None))
    rotations, rotary_refusal = _recognise_rotations(kind.forward)
    if interface is None and not rotations:
        raise Unsuited(_NO_INTERFACE)
    if with_globals(kind.forward, {}) is None:
        raise Unsuited("its forward has a decorator that cannot be copied, or assigns to a global")

    def recognised(implementation: str, function: Any) -> tuple[str, AttentionFunction | str]:
        try:
            if reason := _module_refusal(module):
                raise Unsuited(reason)
            return implementation, recognise_function(module, function, implementation == "eager")
        except Unsuited as why:
            return implementation, str(why)

    own = {} if interface is None else {"sdpa": interface["sdpa"], "eager": interface.get("eager", eager_of(kind))}
    functions = tuple([recognised(*each) for each in own.items()])
    bindings = Bindings.of_attribute(kind, "forward") | Bindings.of_globals(kind.forward)
    return AttentionModule(bindings, name, functions, rotations, rotary_refusal)


def _recognise_rotations(forward: Any) -> tuple[tuple[tuple[str, Rotation], ...], str | None]:
    """The rotations that a forward calls. If there are none, also why a function with such a name was left."""
    rotations, refusal = [], None
    for name, value in globals_of(forward).items():
        try:
            if rotation := recognise_rotation(value):
                rotations.append((name, rotation))
            elif callable(value):
                raise Unsuited("its rotation is not one by each token's cosines and sines")
        except Unsuited as why:
            refusal = str(why) if re.search("rotary|rope", name) else refusal
    return tuple(rotations), None if rotations else refusal


def weights_readers(module: Any, reader: str | None = None) -> Iterator[tuple[Any, str]]:
    """The modules whose attention weights may be used although their attention function is not told so, and by whom."""
    name, forward = type(module).__name__, inspect.unwrap(type(module).forward)
    if isinstance(module, PreTrainedModel):
        reader = name if internals.has_only_eager_attention(module) else None
    # Code from elsewhere may read them. The class of a replaced module has a forward of cuops' on top.
    if not (is_stock(forward) and (is_stock(type(module).forward) or part_of(module))):
        reader = name
    if reader:
        yield module, reader
    if "output_attentions" in variables_in(forward) - strings_in(forward):  # it has the option, and keeps it to itself
        reader = name
    for child in module.children():
        yield from weights_readers(child, reader)
