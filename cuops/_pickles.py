"""Where pickles find the ops. A new one names `cuops` itself, but a pickled class names its own module."""

from __future__ import annotations

import copyreg
import sys
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

from cuops._core.op import OPS, Plannable

_MODULES_OF_0_1 = {
    "block_quant": ["BlockQuant"],
    "cache_append": ["CacheAppend"],
    "einsum": ["Fp8Einsum"],
    "inverse_rope_quant": ["InverseRopeQuant"],
    "mask": ["AttnMaskQ"],
    "mask_dense": ["mask_to_dense"],
    "mask_flex": ["mask_to_flex"],
    "merge": ["MergePrefillDecode"],
    "merge_states": ["MergeStates"],
    "projection": ["OutputProjection", "Project"],
    "rotary": ["FusedRotary"],
    "rotary_append": ["RotaryAppend"],
}
"""The names in `cuops._ops` that pickles of release 0.1.0 hold. A field that was added since needs a default."""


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
        path = f"cuops._ops.{module}"
        vars(sys.modules.setdefault(path, ModuleType(path))).update({n: public.get(n) or OPS[n] for n in names})
