"""One description of an attention call, which every attention op builds and the reference and the kernels take."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.dropout import dropout_fields
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields, Int
from cuops._runtime.plan import Constants

LIMIT = 2**30
"""The greatest length, and so also the window size that means no limit. The sum of two lengths fits an int32."""

_SORTED = "offsets need to start at 0, never decrease, and stay within the rows of"
BAD_QUERY_OFFSET = IndexRule("cu_seqlens_q", "entry", f"{_SORTED} the queries")
BAD_KEY_OFFSET = IndexRule("cu_seqlens_k", "entry", f"{_SORTED} key and value")
BAD_SHARED_OFFSET = IndexRule("cu_seqlens_q", "entry", f"{_SORTED} key and value, which have no cu_seqlens_k")
BAD_LENGTH = IndexRule("seq_lens", "sequence", "a length needs to be from 0 to what a row of block_table holds")
BAD_LEFT_PAD = IndexRule("cache_leftpad", "sequence", "padding needs to be from 0 to the sequence's length")
BAD_PAGE = IndexRule("block_table", "element", "a page that a query needs has to be one of the cache's")


class Batch(NamedTuple):
    """The sequences of a call. Its arrays are `Layout`s, or NumPy arrays when the reference runs."""

    sequences: int
    entries: int
    """The length of the queries' first axis. Without offsets, entries past `sequences` are padding."""
    queries: int
    """The length of the queries' second axis: the queries of each sequence, or with offsets, those of all sequences."""
    keys: int
    """The length of the keys' second axis. With pages, the most keys that a row of the block table holds."""
    query_offsets: Any = None
    key_offsets: Any = None
    lengths: Any = None
    table: Any = None
    page_size: int = 0
    added: int = 0
    """The keys that each sequence has beyond its entry of `lengths`."""
    left_pads: Any = None
    """The left padding of each sequence: leading positions that count towards its length, but are not keys."""
    extra_keys: int | None = None
    """The most keys that a second key list adds to a sequence, or None without such a list."""
    extra_lengths: Any = None
    any_start: bool = False
    bad_key_offset: IndexRule = BAD_KEY_OFFSET
    bad_length: IndexRule = BAD_LENGTH
    bad_extra_length: IndexRule = BAD_LENGTH
    bad_page: IndexRule = BAD_PAGE

    @staticmethod
    def paged(table: Layout, lengths: Layout, offsets: Layout | None, page_size: int, tokens: int) -> Batch:
        checks.block_table(table)
        sequences, width = table.shape
        checks.index_vector(lengths, sequences)
        keys = min(width * page_size, LIMIT)
        if offsets is None:
            if sequences > tokens:
                raise checks.wrong_shape(
                    table, f"at most {tokens} sequences, which without cu_seqlens_q have a token each"
                )
            return Batch(sequences, tokens, 1, keys, None, None, lengths, table, page_size)
        checks.index_vector(offsets, sequences + 1)
        return Batch(sequences, sequences + 1, tokens, keys, offsets, None, lengths, table, page_size)

    def with_any_start(self) -> Batch:
        """Lets offsets start above 0, as in FlashAttention. The rows before the first are one more entry of padding."""
        return self._replace(entries=self.entries + 1, any_start=True) if self.query_offsets else self

    @property
    def most_keys(self) -> int:
        return self.keys if self.extra_keys is None else self.keys + self.extra_keys

    @property
    def has_one_query_each(self) -> bool:
        """Whether each sequence has one query in every call of this kind, and not only at this call's sizes."""
        return bool(self.table) and not self.query_offsets and self.queries == 1

    @property
    def may_have_long_past(self) -> bool:
        """Whether a sequence with few queries may have many keys. In a packed prefill, it has few keys as well."""
        return bool(self.lengths or self.left_pads or (self.key_offsets and self.keys > 2 * self.queries))

    def constants(self) -> Constants:
        arrays = {
            ("QUERY_OFFSETS", "QueryOffset"): self.query_offsets,
            ("KEY_OFFSETS", "KeyOffset"): self.key_offsets,
            ("LENGTHS", "Length"): self.lengths,
            ("LEFT_PADS", "LeftPad"): self.left_pads,
            ("EXTRA_LENGTHS", "ExtraLength"): self.extra_lengths,
        }
        return {
            **{flag: array is not None for (flag, _), array in arrays.items()},
            **{kind: array.dtype if array else "int32" for (_, kind), array in arrays.items()},
            "Page": self.table.dtype if self.table else "int32",
            "PAGE_SIZE": self.page_size,
            "ANY_START": self.any_start,
            "EXTRA": self.extra_keys is not None,
        }

    def fields(self) -> Fields:
        """The fields of the `Batch` struct."""

        def offsets(array: Layout | None, limit: int, rule: IndexRule) -> Fields:
            return {"values": (array or Layout.null("int32")).elements(), "limit": limit, "bad_offset": rule}

        return {
            "sequences": Int(self.sequences),
            "count": Int(self.entries),
            "queries": Int(self.queries),
            "keys": Int(self.keys),
            "query_offsets": offsets(self.query_offsets, self.queries, BAD_QUERY_OFFSET),
            "key_offsets": offsets(self.key_offsets, self.keys, self.bad_key_offset),
            "lengths": (self.lengths or Layout.null("int32")).elements(),
            "left_pads": (self.left_pads or Layout.null("int32")).elements(),
            "extra_lengths": (self.extra_lengths or Layout.null("int32")).elements(),
            "added": self.added,
            "extra_keys": 0 if self.extra_keys is None else self.extra_keys,
            "bad_length": self.bad_length,
            "bad_left_pad": BAD_LEFT_PAD,
            "bad_extra_length": self.bad_extra_length,
        }

    def table_fields(self, pages: int) -> Fields:
        """The fields of the `PageTable` struct, for a cache of `pages` pages."""
        table = self.table or Layout.null("int32", 2)
        return {
            "entries": table.elements(),
            "width": Int(table.shape[1]),
            "pages": Int(pages),
            "bad_page": self.bad_page,
        }


class Scoring(NamedTuple):
    """An op's settings for scores: their scale, their cap, and how many keys before and after a query it sees."""

    scale: float
    softcap: float | None
    left: int
    right: int
    tree_right: int
    """`right` without the causal rule."""
    dropout: float = 0.0


class KeyList(NamedTuple):
    """The keys of sparse attention, in which each query has its own list of slots."""

    cache: Any
    """A `LatentCache`."""
    slots: Any
    """`[sequence, query, entry]`."""
    bad_slot: IndexRule | None
    """None if a slot past the end of the cache is skipped, and not reported."""


class Problem(NamedTuple):
    """An attention call.

    Its arrays of rows are `[sequence, token, head]`. If packed, they have one sequence, of stride 0.
    """

    batch: Batch
    scoring: Scoring
    query: Any
    key: Any
    """With pages, it is `[page, slot, head]`. A `LatentCache` holds the values too, and `value` is then None."""
    value: Any
    out: Any
    lse: Any = None
    sinks: Any = None
    key_scale: Any = 1.0
    """A number, or `[Hk]`."""
    value_scale: Any = 1.0
    tree: Any = None
    """`[sequence, token, key]`."""
    flashmask: Any = None
    """`[sequence, head, key, column]`. The first axis may have one entry, and the second 1, Hk or H."""
    empty_lse: float = float("-inf")
    sink_in_lse: bool = True
    max_logits: Any = None
    """Receives each row's largest logit. It has the axes of `lse`."""
    rotary_query: Any = None
    """The rotary part of each query, if queries come as a pair of arrays."""
    listed: KeyList | None = None
    extra: KeyList | None = None
    head_groups: int = 1
    """The number of groups into which a plan has cut the heads of latent attention. Each acts as a key head."""
    slopes: Any = None
    """ALiBi's slopes, `[sequence, head]`."""
    seed: Any = 0
    """Dropout's seed: a number, or an array of one element."""

    def scoring_constants(self) -> Constants:
        scoring = self.scoring
        return {"SOFTCAP": scoring.softcap is not None, "ALIBI": bool(self.slopes), "DROPOUT": bool(scoring.dropout)}

    def scoring_fields(self) -> Fields:
        """The fields of the `Scoring` struct."""
        return {
            "scale": self.scoring.scale,
            "cap": self.scoring.softcap or 0.0,
            "alibi": {"slopes": (self.slopes or Layout.null("float32", 2)).elements()},
            "dropout": dropout_fields(self.scoring.dropout, self.seed),
        }

    @property
    def key_heads(self) -> int:
        """The key heads as the kernels count them.

        Heads with different masks cannot share a work tile, so each counts as a key head.
        """
        return operator.index(max(self.key.shape[2], self.flashmask.shape[1] if self.flashmask else self.head_groups))

    @property
    def group(self) -> int:
        return operator.index(self.query.shape[2]) // self.key_heads

    @property
    def hides_keys(self) -> bool:
        """Whether a work tile can have keys that some or all of its queries do not see."""
        by_position = min(self.scoring.left, self.scoring.right) < LIMIT and not self.batch.has_one_query_each
        return by_position or self.tree is not None or self.flashmask is not None

    @property
    def mask_has_ends(self) -> bool:
        """Whether the FlashMask's columns are ranges [first, end), and not "from here on" and "before here"."""
        return self.flashmask is not None and bool(self.flashmask.shape[3] == (2 if self.scoring.right == 0 else 4))


class Gradients(NamedTuple):
    """The gradients of a `Problem`'s arrays, with the same axes.

    The backward pass reads those of `out` and `lse`, and writes the others.
    """

    out: Any
    """It may have any strides."""
    lse: Any
    query: Any
    key: Any
    value: Any
    sinks: Any
    delta: Any = None
    """Receives the backward pass's `delta`, with the axes of `lse`, if the caller wants it."""
