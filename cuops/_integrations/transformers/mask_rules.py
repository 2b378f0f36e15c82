"""Learns the rule of a transformers mask function, by calling it on symbols in place of indices.

Such a function takes `(batch, head, query, key)` and says whether the query sees the key, as in `key <= query`. Each
comparison of symbols gives a `Rule`, and `&` joins two. Any other operation fails, and the rule is then unknown.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

UNLIMITED = 2**30


class _Unknown(TypeError):
    pass


@dataclass
class Chunks:
    size: int
    origins: torch.Tensor
    """`[B]`: a position at which a chunk starts."""


@dataclass
class Rule:
    """A query at position p sees the keys from p - left to p + right, within its own document and chunk."""

    left: int = UNLIMITED
    right: int = UNLIMITED
    documents: torch.Tensor | None = None
    """`[B, S]`: the number of each token's document. transformers counts them up along a row."""
    by_position_ids: bool = False
    """Whether distances are those of the position ids. Within a document, they are the same."""
    chunks: Chunks | None = None

    def __and__(self, other: Rule) -> Rule:
        if not isinstance(other, Rule) or (self.documents is not None and other.documents is not None):
            raise _Unknown
        if self.chunks is not None and other.chunks is not None:
            raise _Unknown
        return Rule(
            min(self.left, other.left),
            min(self.right, other.right),
            other.documents if self.documents is None else self.documents,
            self.by_position_ids or other.by_position_ids,
            other.chunks if self.chunks is None else self.chunks,
        )

    # `and_masks` moves each of its terms to the device of the first.
    device = None

    def to(self, device: None) -> Rule:
        return self


class _Index:
    """One of the four arguments, minus `shift`. With a table, it stands for `table[batch, argument]`."""

    def __init__(self, axis: str, shift: int = 0, table: torch.Tensor | None = None) -> None:
        self.axis, self.shift, self.table = axis, shift, table

    def _is_plain(self, axis: str) -> bool:
        return self.axis == axis and self.shift == 0 and self.table is None

    def _pairs_with(self, other: Any, axes: tuple[str, str]) -> None:
        if not isinstance(other, _Index) or (self.axis, other.axis) != axes or self.table is not other.table:
            raise _Unknown

    def _reach(self, query: Any) -> int:
        """How far this key's comparison with a query is shifted."""
        self._pairs_with(query, ("key", "query"))
        return int(query.shift - self.shift)

    def __le__(self, query: Any) -> Rule:
        return Rule(right=-self._reach(query), by_position_ids=self.table is not None)

    def __gt__(self, query: Any) -> Rule:
        return Rule(left=self._reach(query) - 1, by_position_ids=self.table is not None)

    def __ge__(self, other: Any) -> Rule:
        if not (isinstance(other, int) and other == 0 and self._is_plain("query")):
            raise _Unknown
        return Rule()

    def __eq__(self, key: Any) -> Rule:  # type: ignore[override]
        self._pairs_with(key, ("query", "key"))
        if self.table is None or self.shift or key.shift:
            raise _Unknown
        return Rule(documents=self.table)

    def __sub__(self, other: Any) -> _Index | _FromOrigin:
        if isinstance(other, _Origins) and self._is_plain(self.axis):
            return _FromOrigin(self.axis, other.table)
        if isinstance(other, int):
            return _Index(self.axis, self.shift + other, self.table)
        self._pairs_with(other, ("query", "key"))
        return _Distance("difference", self.shift - other.shift, self.table)

    def new_ones(self, shape: Any, dtype: torch.dtype) -> Rule:
        return Rule()


class _Distance(_Index):
    def __abs__(self) -> _Distance:
        return _Distance("distance", self.shift, self.table)

    def __le__(self, limit: Any) -> Rule:
        if self.axis != "distance" or self.shift or not isinstance(limit, int):
            raise _Unknown
        return Rule(limit, limit, by_position_ids=self.table is not None)


class _Origins:
    """Stands for `table[batch]`."""

    def __init__(self, table: torch.Tensor) -> None:
        self.table = table


class _FromOrigin:
    """A query's or a key's distance from its sequence's origin, in whole chunks."""

    def __init__(self, axis: str, origins: torch.Tensor, size: int = 1) -> None:
        self.axis, self.origins, self.size = axis, origins, size

    def __floordiv__(self, size: Any) -> _FromOrigin:
        if not isinstance(size, int) or size < 1:
            raise _Unknown
        return _FromOrigin(self.axis, self.origins, self.size * size)

    def __eq__(self, other: Any) -> Rule:  # type: ignore[override]
        if not isinstance(other, _FromOrigin) or {self.axis, other.axis} != {"query", "key"}:
            raise _Unknown
        if self.origins is not other.origins or self.size != other.size:
            raise _Unknown
        return Rule(chunks=Chunks(self.size, self.origins))


class _Lookups(TorchFunctionMode):  # type: ignore[misc]
    """Lets symbols index a tensor. Dynamo follows a mode, but not the `__torch_function__` of an index in a tuple."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> _Index | _Origins:
        if function is torch.Tensor.__getitem__ or function is operator.getitem:  # the second under torch.export
            table, place = args
            if isinstance(place, _Index) and place._is_plain("batch"):
                return _Origins(table)
            if isinstance(place, tuple) and len(place) == 2:
                batch, index = place
                if isinstance(batch, _Index) and batch._is_plain("batch") and index._is_plain(index.axis):
                    return _Index(index.axis, 0, table)
        raise _Unknown


def read_rule(function: Callable[..., Any]) -> Rule | None:
    """The rule of a mask function, or None if cuops cannot express it."""
    try:
        with _Lookups():
            rule = function(_Index("batch"), _Index("head"), _Index("query"), _Index("key"))
    except (TypeError, AttributeError):
        return None
    if not isinstance(rule, Rule) or (rule.by_position_ids and rule.documents is None):
        return None
    return rule if 0 <= rule.left <= UNLIMITED and 0 <= rule.right <= UNLIMITED else None
