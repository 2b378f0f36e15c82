"""Modules that make attention masks. They run copies of their own methods, which give a `LazyMask` for a dense one.

A model calls a helper such as `create_causal_mask`, and that looks up the function for its config's attention in an
`AttentionMaskInterface`. So the helpers on the way are copied as well, down to that name.
"""

from __future__ import annotations

import functools
import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import AttentionMaskInterface, GenerationMixin, masking_utils
from transformers.generation import utils as generation

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.bindings import Bindings
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.functions import globals_of, own_classes, with_globals
from cuops._integrations.transformers.masks import copy_to_host, lazy_mask
from cuops._integrations.transformers.probing import Unsuited, outcome
from cuops._integrations.transformers.records import record_of

_FOR_GENERATE = "create_masks_for_generate"
"""With a static cache, `generate` makes the masks: by this method if the model has it, and else by its own global."""


class _NeedsElements(Exception):
    pass


def _refuse_elements(*indices: Any) -> Any:
    raise _NeedsElements


@dataclass(frozen=True)
class _MaskFunction:
    """Stands in for the mask function of SDPA or of eager attention."""

    function: Any
    bindings: Bindings
    is_additive: bool

    def __call__(self, **arguments: Any) -> Any:
        if self.bindings.change() or internals.is_in_a_mode() or internals.is_transformed():
            return self.function(**arguments)
        if type(offset := arguments.get("q_offset")) is Deferred:
            return offset.step.mask(**arguments if self.is_additive else {**arguments, "dtype": torch.bool})
        padding_on_host = copy_to_host(arguments.get("attention_mask"))
        if padding_on_host is not None:
            arguments["q_offset"] = int(arguments.get("q_offset", 0))  # a static cache has it on the GPU
        if self._gives_none(arguments, padding_on_host):
            return None
        mask = self.lazy(arguments, padding_on_host)
        return self.function(**arguments) if mask is None else mask

    def lazy(self, arguments: dict[str, Any], padding_on_host: Any) -> Any:
        mask = lazy_mask(padding_on_host, **arguments if self.is_additive else {**arguments, "dtype": torch.bool})
        if mask is not None and self.is_additive:
            mask.contents.blind_queries = mask.contents.pattern.blind_queries()
        return mask

    def _gives_none(self, arguments: dict[str, Any], padding_on_host: Any) -> bool:
        """Without a mask, SDPA goes by each layer's `is_causal`, which need not say what the mask would have said.

        So the function itself decides, on the host if it can, and is stopped before it computes an element.
        """
        if not (arguments.get("allow_is_causal_skip", True) or arguments.get("allow_is_bidirectional_skip")):
            return False
        changes: dict[str, Any] = {"mask_function": _refuse_elements, "use_vmap": False}
        if padding_on_host is not None:
            changes |= {"attention_mask": padding_on_host, "device": "cpu"}
        try:
            return self.function(**{**arguments, **changes}) is None
        except _NeedsElements:
            return False

    def agrees(self) -> bool:
        """Whether the lazy mask equals the function's own, for a sliding window over a cache with padding."""
        kept = torch.arange(7) >= torch.tensor([[0], [5]])
        sizes = {"batch_size": 2, "q_length": 3, "kv_length": 6, "q_offset": 4, "kv_offset": 1}
        rule = masking_utils.sliding_window_causal_mask_function(3)
        arguments = {**sizes, "mask_function": rule, "attention_mask": kept, "dtype": torch.float32, "device": "cpu"}
        own, ours = outcome(self.function, **arguments), self.lazy(arguments, kept)
        if ours is None or not torch.is_tensor(own):
            return False
        return bool(own.dtype == ours.contents.dtype and torch.equal(own, ours.contents.expose()))


class _Interface(AttentionMaskInterface):  # type: ignore[misc]
    """Stands in for an `AttentionMaskInterface`."""

    def __init__(self, interface: Any, functions: dict[str, _MaskFunction]) -> None:
        super().__init__()
        self.interface, self.functions = interface, functions

    def __getitem__(self, name: str) -> Any:
        own, found = self.interface[name], self.functions.get(name)
        return found if found is not None and found.function is own else own


@functools.lru_cache(maxsize=16)
def _mask_function(function: Any, bindings: Bindings, is_additive: bool) -> _MaskFunction | None:
    stand_in = _MaskFunction(function, bindings, is_additive)
    return stand_in if stand_in.agrees() else None


def _is_shared_code(thing: Any) -> bool:
    """Whether a class or a function is of the kind that every model uses. They are many, and make no masks."""
    parts = ("modeling_utils", "generation", "integrations", "utils")
    return (thing.__module__ or "").startswith(("torch.", *[f"transformers.{part}" for part in parts]))


def _leads_to_masks(value: Any, seen: set[int]) -> bool:
    if isinstance(value, AttentionMaskInterface):
        return True
    if id(value) in seen:
        return False
    seen.add(id(value))
    if inspect.isfunction(value) and not _is_shared_code(value):
        value = globals_of(value)
    return type(value) is dict and any(_leads_to_masks(each, seen) for each in value.values())


@dataclass
class _Copier:
    """Copies all that lies between a method and the mask functions, and notes what the copies have frozen."""

    bindings: Bindings = field(default_factory=Bindings)
    tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = field(default_factory=list)
    """Each dict of helpers, with what it held."""
    functions: set[_MaskFunction] = field(default_factory=set)
    _copies: dict[int, Any] = field(default_factory=dict)

    def copy(self, value: Any) -> Any:
        if id(value) not in self._copies:
            self._copies[id(value)] = value  # for a helper that calls itself
            if _leads_to_masks(value, set()):
                self._copies[id(value)] = self._new_copy(value)
        return self._copies[id(value)]

    def _new_copy(self, value: Any) -> Any:
        if isinstance(value, AttentionMaskInterface):
            own = {name: value[name] for name in ("sdpa", "eager")}
            found = {
                name: _mask_function(each, Bindings.of_stock_code(each), name == "eager") for name, each in own.items()
            }
            self.functions |= set(filter(None, found.values()))
            return _Interface(value, {name: each for name, each in found.items() if each})
        if isinstance(value, dict):
            self.tables.append((value, dict(value)))
            return {key: self.copy(each) for key, each in value.items()}
        self.bindings |= Bindings.of_globals(value)
        return with_globals(value, {name: self.copy(each) for name, each in globals_of(value).items()}) or value


@dataclass(frozen=True)
class _Method:
    owner: Any
    """The class, or the module of `generate`'s global."""
    name: str
    is_static: bool
    bindings: Bindings
    functions: frozenset[_MaskFunction]
    tables: list[tuple[dict[Any, Any], dict[Any, Any]]] = field(hash=False)
    copy: Any = field(compare=False)

    def member(self, base: Any) -> Any:
        owner = generation if self.owner is generation else base
        name, is_static, copy = self.name, self.is_static, self.copy
        change, tables = self.bindings.change, self.tables

        @functools.wraps(getattr(owner, name))
        def method(*arguments: Any, **options: Any) -> Any:
            is_patched = is_static or record_of(arguments[0])
            holds = is_patched and not change() and all([table == held for table, held in tables])
            return (copy if holds else getattr(owner, name))(*arguments, **options)

        return staticmethod(method) if is_static else method


@dataclass(frozen=True)
class MaskMaker:
    methods: tuple[_Method, ...]

    def members(self, base: Any) -> dict[str, Any]:
        return {method.name: method.member(base) for method in self.methods}

    def standing(self, module: Any) -> dict[str, str | None]:
        return {}  # an attention module reports a dense mask when it gets one


def recognise_mask_maker(module: Any) -> MaskMaker | None:
    kind = type(module)
    bases = [base for base in own_classes(kind) if not _is_shared_code(base)]
    places = [(kind, name) for name in sorted({name for base in bases for name in vars(base)}) if name != "__init__"]
    if isinstance(module, GenerationMixin) and not hasattr(kind, _FOR_GENERATE):
        places.append((generation, _FOR_GENERATE))
    methods = []
    for owner, name in places:
        member = inspect.getattr_static(owner, name)
        is_static = owner is generation or isinstance(member, staticmethod)
        if (is_static or inspect.isfunction(member)) and _leads_to_masks(function := getattr(owner, name), set()):
            copier = _Copier(Bindings.of_attribute(owner, name))
            try:
                copy = copier.copy(function)
            except Unsuited:
                continue
            functions = frozenset(copier.functions)
            methods.append(_Method(owner, name, is_static, copier.bindings, functions, copier.tables, copy))
    return MaskMaker(tuple(methods)) if methods else None
