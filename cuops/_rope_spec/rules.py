"""Helpers for the entries in ``families`` that depend on the layer or on a key's value."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cuops._rope_spec.family import Case, LayerRule, TypeRule
from cuops._rope_spec.keys import Keys

FULL = "full_attention"
SLIDING = "sliding_attention"
CHUNKED = "chunked_attention"
INDEXED = "indexed_attention"
SPARSE = "compressed_sparse_attention"
HEAVY = "heavily_compressed_attention"
HYBRID = "hybrid"
LINEAR = "linear_attention"
CONV = "conv"
CROSS = "cross_attention"
MLP = "mlp"

# Layers of these types never reach a rotary op.
WITHOUT_SELF_ATTENTION = (LINEAR, CONV, CROSS, MLP, "moe")


def every(period: int, rare: str, usual: str, key: str | None = None, *, first: bool = False) -> TypeRule:
    """The last, or else the ``first``, of every ``period`` layers is ``rare``. ``key`` may give another period."""

    def types(keys: Keys, count: int) -> list[str]:
        length = keys.integer(key, default=period) if key else period
        return [usual if (index + (not first)) % length else rare for index in range(count)]

    return types


def cycle(*repeated: str, start: Sequence[str] = ()) -> TypeRule:
    return lambda keys, count: [*start, *(repeated[i % len(repeated)] for i in range(count))][:count]


def ending_in(last: str, rule: TypeRule) -> TypeRule:
    return lambda keys, count: [*rule(keys, count)[:-1], last]


def at_indices(key: str, listed: str, others: str, *, default: str) -> TypeRule:
    """``key`` has the indices of the layers that are ``listed``. Without it, all are ``default``."""

    def types(keys: Keys, count: int) -> list[str]:
        indices = set(keys.numbers(key)) if keys.has(key) else None
        return [default if indices is None else listed if i in indices else others for i in range(count)]

    return types


def coded(key: str, codes: Mapping[Any, str], otherwise: TypeRule) -> TypeRule:
    """``key`` has a code for each layer."""

    def types(keys: Keys, count: int) -> Sequence[str]:
        if not keys.get(key):
            return otherwise(keys, count)
        if not set(keys.numbers(key)) <= set(codes):
            raise keys.invalid(key, f"a list of the numbers {list(codes)}")
        return [codes[code] for code in keys.numbers(key, at_least=count if keys.gives("num_hidden_layers") else 0)]

    return types


def only(*rotating: str) -> LayerRule:
    return lambda keys, types: [each in rotating for each in types]


def of_type(layer_type: str, key: str) -> LayerRule:
    """The size under ``key``, for the layers of one type."""
    return lambda keys, types: [keys.size(key) if each == layer_type else None for each in types]


def listed(key: str, otherwise: LayerRule = lambda keys, types: [None] * len(types)) -> LayerRule:
    """The numbers under ``key``, if it has one for each layer."""

    def values(keys: Keys, types: Sequence[str]) -> Sequence[Any]:
        is_list = keys.get(key) and (key != "rope_theta" or isinstance(keys.get(key), list | tuple))
        return keys.numbers(key, at_least=len(types)) if is_list else otherwise(keys, types)

    return values


def when(key: str, value: Any, /, **columns: Any) -> Case:
    if isinstance(value, bool):
        return lambda keys: keys.flag(key, default=False) == value, columns
    return lambda keys: keys.get(key) == value, columns


def unless(key: str, /, **columns: Any) -> Case:
    """For a flag that is true by default."""
    return lambda keys: not keys.flag(key, default=True), columns


def given(key: str, /, **columns: Any) -> Case:
    return lambda keys: keys.gives(key), columns
