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
"""Of lengths, and so of windows that limit anything. Sums of two fit an int."""

_SORTED = "offsets need to start at 0, never decrease, and stay within the rows of"
BAD_QUERY_OFFSET = IndexRule("cu_seqlens_q", "entry", f"{_SORTED} the queries")
BAD_KEY_OFFSET = IndexRule("cu_seqlens_k", "entry", f"{_SORTED} key and value")
BAD_SHARED_OFFSET = IndexRule("cu_seqlens_q", "entry", f"{_SORTED} key and value, which have no cu_seqlens_k")
BAD_LENGTH = IndexRule("seq_lens", "sequence", "a length needs to be from 0 to what a row of block_table holds")
BAD_LEFT_PAD = IndexRule("cache_leftpad", "sequence", "padding needs to be from 0 to the sequence's length")
BAD_PAGE = IndexRule("block_table", "element", "a page that a query needs has to be one of the cache's")


class Batch(NamedTuple):
    """The sequences of a call. Any of its arrays is a `Layout`, or for the reference a NumPy array."""

    sequences: int
    entries: int
    """The length of the queries' first axis. Without offsets, entries past `sequences` are padding."""
    queries: int
    """The length of their second axis: each sequence's queries, or with offsets, all of them."""
    keys: int
    """The same for keys. With pages, the most that a row of the table holds."""
    query_offsets: Any = None
    key_offsets: Any = None
    lengths: Any = None
    table: Any = None
    page_size: int = 0
    added: int = 0
    """The keys that each sequence has beyond its entry of `lengths`."""
    left_pads: Any = None
    """The entries at the start of each sequence that count for its length, but are no keys."""
    extra_keys: int | None = None
    """With a second list of keys, the most that it gives a sequence."""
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
        """Offsets may then start above 0, as in FlashAttention. The rows before are one more entry of padding."""
        return self._replace(entries=self.entries + 1, any_start=True) if self.query_offsets else self

    @property
    def most_keys(self) -> int:
        return self.keys if self.extra_keys is None else self.keys + self.extra_keys

    @property
    def has_one_query_each(self) -> bool:
        """In every call of this kind, and not just by its sizes."""
        return bool(self.table) and not self.query_offsets and self.queries == 1

    @property
    def may_have_long_past(self) -> bool:
        """Whether a sequence of few queries may have many keys. In a packed prefill, it has few of those too."""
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
        """The `Batch` struct."""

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
        """The `PageTable` struct, for a cache of so many pages."""
        table = self.table or Layout.null("int32", 2)
        return {
            "entries": table.elements(),
            "width": Int(table.shape[1]),
            "pages": Int(pages),
            "bad_page": self.bad_page,
        }


class Scoring(NamedTuple):
    """What an op fixes about scores: their scale, their cap, and how far before and after a query they count."""

    scale: float
    softcap: float | None
    left: int
    right: int
    tree_right: int
    """`right` without the causal rule."""
    dropout: float = 0.0


class KeyList(NamedTuple):
    """Keys that each query names for itself."""

    cache: Any
    """A `LatentCache`."""
    slots: Any
    """`[sequence, query, entry]`."""
    bad_slot: IndexRule | None
    """None if a slot past the cache is just no key."""


class Problem(NamedTuple):
    """Arrays of rows have the axes `[sequence, token, head]`. Packed ones have one entry, of stride 0."""

    batch: Batch
    scoring: Scoring
    query: Any
    key: Any
    """With pages, `[page, slot, head]`. A `LatentCache` is the values too, and `value` is then None."""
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
    """Like `lse`."""
    rotary_query: Any = None
    """The rest of each query, if that comes as a pair."""
    listed: KeyList | None = None
    extra: KeyList | None = None
    head_groups: int = 1
    """Into how many key heads a plan has cut the one of a latent cache."""
    slopes: Any = None
    """ALiBi's, `[sequence, head]`."""
    seed: Any = 0
    """Dropout's: a number, or an array of one."""

    def scoring_constants(self) -> Constants:
        scoring = self.scoring
        return {"SOFTCAP": scoring.softcap is not None, "ALIBI": bool(self.slopes), "DROPOUT": bool(scoring.dropout)}

    def scoring_fields(self) -> Fields:
        """The `Scoring` struct."""
        return {
            "scale": self.scoring.scale,
            "cap": self.scoring.softcap or 0.0,
            "alibi": {"slopes": (self.slopes or Layout.null("float32", 2)).elements()},
            "dropout": dropout_fields(self.scoring.dropout, self.seed),
        }

    @property
    def key_heads(self) -> int:
        """As the kernels count them: heads with masks of their own share no rows, and so no key head."""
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
    """Of a `Problem`'s arrays, with their axes. A backward pass reads the first two, and writes the others."""

    out: Any
    """With any strides."""
    lse: Any
    query: Any
    key: Any
    value: Any
    sinks: Any
    delta: Any = None
    """Like `lse`, for a caller who wants that too."""
