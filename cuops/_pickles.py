"""Keeps pickles loading when files move. A pickled op names only `cuops`, but a pickled class names its module."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from cuops._core import OPS, Plannable

_MODULES_OF_0_1 = {
    "_ops.block_quant": ["BlockQuant"],
    "_ops.cache_append": ["CacheAppend"],
    "_ops.einsum": ["Fp8Einsum"],
    "_ops.inverse_rope_quant": ["InverseRopeQuant"],
    "_ops.mask": ["AttnMaskQ"],
    "_ops.mask_dense": ["mask_to_dense"],
    "_ops.mask_flex": ["mask_to_flex"],
    "_ops.merge": ["MergePrefillDecode"],
    "_ops.merge_states": ["MergeStates"],
    "_ops.projection": ["OutputProjection", "Project"],
    "_ops.rotary": ["FusedRotary"],
    "_ops.rotary_append": ["RotaryAppend"],
    "_runtime.device": ["set_pdl"],
}
"""The private places that pickles of release 0.1.0 name. A field that was added since needs a default."""


def _new(name: str) -> Any:
    """Pickles call this as `cuops._new`."""
    import cuops

    return object.__new__(getattr(cuops, name))


def _reduce(op: Any) -> tuple[Any, ...]:
    return _new, (type(op).__name__,), op.__getstate__()


def settle_names(public: Mapping[str, Any]) -> None:
    # A class keeps its own module, in which `inspect` and `typing` look for its source and its annotations.
    for thing in (_new, *public.values()):
        if isinstance(thing, FunctionType):
            thing.__module__ = "cuops"
        elif isinstance(thing, type) and issubclass(thing, Plannable):
            copyreg.pickle(thing, _reduce)
    for module, names in _MODULES_OF_0_1.items():
        path = f"cuops.{module}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update({n: public.get(n) or OPS[n] for n in names})
