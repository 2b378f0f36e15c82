"""Whether a model's step may be recorded once and then replayed, which runs none of its Python again.

The code of transformers and of a few other packages keeps no state on the host but the cache's. Any other code might.
Code that waits for the GPU needs no test here, since its capture fails.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any, NamedTuple

from transformers import GenerationMixin

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.attention_modules import AttentionModule
from cuops._integrations.transformers.bindings import Bindings, is_stock, package_of
from cuops._integrations.transformers.classes import own_class, part_of
from cuops._integrations.transformers.probing import Unsuited
from cuops._integrations.transformers.records import record_of
from cuops._integrations.transformers.settings import attributes_reached, methods_reached

_TRUSTED = {"peft", "bitsandbytes", "cuops"}
_PREPARE = "prepare_inputs_for_generation"
_SKIPPED = frozenset({"forward", _PREPARE, internals.ADVANCE_OPTIONS})
"""The methods that a replay stands in for."""


class _Vetted(NamedTuple):
    bindings: Bindings
    attributes: frozenset[str]
    """The attributes that the class's code may read from a module."""


def _is_known(function: Any) -> bool:
    function = function.func if isinstance(function, functools.partial) else getattr(function, "__func__", function)
    return inspect.isbuiltin(function) or is_stock(function) or package_of(function) in _TRUSTED


@functools.lru_cache(maxsize=256)
def _vet(kind: Any) -> _Vetted:
    if not _is_known(kind.__call__):
        raise Unsuited(f"{kind.__name__} has a __call__ of its own")
    if package_of(inspect.unwrap(kind.forward)) in _TRUSTED:
        return _Vetted(Bindings.of_attribute(kind, "forward"), _SKIPPED)
    try:
        methods, bindings = methods_reached(kind, "forward")
        for method in methods:
            bindings |= Bindings.of_stock_code(method)
    except Unsuited as reason:
        raise Unsuited(f"{kind.__name__} has code that may keep state, since {reason}") from None
    return _Vetted(bindings, _SKIPPED | attributes_reached(methods))


def _vet_as_it_is(kind: type) -> _Vetted:
    if _vet(kind).bindings.change():
        _vet.cache_clear()
    return _vet(kind)


def vet(model: Any, modules: list[Any]) -> None:
    """Raises `Unsuited` if the model's step may not be replayed."""
    if model.config.is_encoder_decoder or not internals.supports_static_caches(model):
        raise Unsuited("it is not a decoder that takes a static cache")
    kind, advance = type(model), internals.ADVANCE_OPTIONS
    if not _is_known(getattr(kind, _PREPARE)) or getattr(kind, advance) is not getattr(GenerationMixin, advance):
        raise Unsuited("it has its own code to prepare a step")
    vetted = {kind: _vet_as_it_is(own_class(kind)) for kind in dict.fromkeys(map(type, modules))}
    for module in modules:
        name, held = type(module).__name__, vars(module)
        if internals.has_hooks(module) or internals.is_compiled(module):
            raise Unsuited(f"a {name} has a hook, or is compiled")
        for attribute in vetted[type(module)].attributes.intersection(held):
            if callable(held[attribute]) and not _is_known(held[attribute]):
                raise Unsuited(f"the {attribute} of a {name} has been replaced")
        if record := record_of(module):
            part = part_of(module)
            standing = part.standing(module) if isinstance(part, AttentionModule) else record.left
            if reason := standing.get("attention"):
                raise Unsuited(f"the attention of {name} was left: {reason}")
