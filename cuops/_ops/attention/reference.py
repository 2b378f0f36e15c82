"""The NumPy path of attention, which takes one block of queries and keys at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._ops.attention.dropout import gains
from cuops._ops.attention.problem import BAD_LEFT_PAD, BAD_QUERY_OFFSET, Batch, KeyList, Problem, Scoring
from cuops._ops.cache.reference import BAD_SCALES
from cuops._ops.fp8.quant_reference import decode_fp8
from cuops._ops.fp8.static_scale import check_scale_values
from cuops._ops.offsets import checked_offsets
from cuops._ops.pieces import PIECE, pieces

_KEYS = 256
"""The keys of a block."""


class Extent(NamedTuple):
    """Where a sequence lies."""

    number: int
    entry: int
    """The index on the first axis of the queries."""
    first_query: int
    queries: int
    first_key: int
    keys: int


class Block(NamedTuple):
    """A block of keys for a block of queries. The arrays broadcast to `[key head, head of its group, query, key]`."""

    place: Any
    """Indices into the keys."""
    visible: Any = True
    bias: Any = 0
    """ALiBi's bias."""
    gain: Any = 1
    """Dropout's factors."""


def extents_of(batch: Batch) -> tuple[NDArray[np.int64], ...]:
    """Checks the indices, and returns each sequence's first query, query count, first key and key count."""

    def extent(offsets: NDArray[Any] | None, size: int, rule: Any) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        if offsets is None:
            return np.zeros(batch.sequences, np.int64), np.full(batch.sequences, size, np.int64)
        offsets = checked_offsets(offsets, size, rule, batch.any_start)
        return offsets[:-1], np.diff(offsets)

    first_query, queries = extent(batch.query_offsets, batch.queries, BAD_QUERY_OFFSET)
    first_key, keys = extent(batch.key_offsets, batch.keys, batch.bad_key_offset)
    if batch.lengths is not None:
        keys = batch.lengths.astype(np.int64)
        batch.bad_length.enforce(keys, (keys < 0) | (keys > batch.keys - batch.added))
        keys += batch.added
    if batch.left_pads is not None:
        first_key = batch.left_pads.astype(np.int64)
        BAD_LEFT_PAD.enforce(first_key, (first_key < 0) | (first_key > keys - batch.added))
        keys -= first_key
    return first_query, queries, first_key, keys


def check_pages(batch: Batch, first: NDArray[np.int64], end: NDArray[np.int64], pages: int) -> None:
    """Checks the table's entries for the pages that hold each sequence's keys [first, end)."""
    starts = np.arange(batch.table.shape[1]) * batch.page_size
    for (rows,) in pieces([batch.sequences], len(starts)):
        table, low, high = batch.table[rows], first[rows, None], end[rows, None]
        bad = ((table < 0) | (table >= pages)) & (low < high) & (low < starts + batch.page_size) & (starts < high)
        if bad.any():
            raise batch.bad_page.error(rows.start * len(starts) + int(bad.argmax()), int(table.flat[bad.argmax()]))


def attention(problem: Problem) -> None:
    batch = problem.batch
    if problem.out.size == 0:
        return
    extents = _, queries, first_key, keys = extents_of(batch)
    if batch.table is not None:
        first = first_key + np.maximum(keys - queries - problem.scoring.left, 0)
        check_pages(batch, first, (first_key + keys) * (queries > 0), problem.key.shape[0])
    if batch.extra_lengths is not None:
        extra_keys = batch.extra_lengths
        batch.bad_extra_length.enforce(extra_keys, (extra_keys < 0) | (extra_keys > batch.extra_keys))
    for listed, lengths in _lists(problem):
        _check_slots(listed, lengths)
    for rule, scale in zip(BAD_SCALES, (problem.key_scale, problem.value_scale), strict=True):
        if isinstance(scale, np.ndarray):
            check_scale_values(rule, scale)

    for sequence in sequences_of(batch, extents):
        for top, bottom in query_blocks(problem, sequence):
            _attend(problem, sequence, top, bottom)


def query_blocks(problem: Problem, sequence: Extent) -> Iterator[tuple[int, int]]:
    elements = PIECE if problem.listed else problem.query.shape[2] * _KEYS // 2  # with lists, a query at a time
    return ((rows.start, rows.stop) for (rows,) in pieces([sequence.queries], elements))


def _lists(problem: Problem) -> Iterator[tuple[KeyList, NDArray[Any]]]:
    """Yields each key list with its length for each sequence."""
    for listed, lengths in ((problem.listed, problem.batch.lengths), (problem.extra, problem.batch.extra_lengths)):
        if listed:
            yield listed, np.broadcast_to(listed.slots.shape[2], len(listed.slots)) if lengths is None else lengths


def _check_slots(listed: KeyList, lengths: NDArray[Any]) -> None:
    _, queries, width = listed.slots.shape
    for (rows,) in pieces(lengths.shape, queries * width) if listed.bad_slot else ():
        slots = listed.slots[rows]
        bad = (slots >= listed.cache.capacity) & (np.arange(width) < lengths[rows, None, None])
        if bad.any() and listed.bad_slot:
            raise listed.bad_slot.error(rows.start * queries * width + int(bad.argmax()), int(slots.flat[bad.argmax()]))


def sequences_of(batch: Batch, extents: tuple[NDArray[np.int64], ...]) -> Iterator[Extent]:
    """Padding rows come last, as sequences without keys."""
    packed = batch.query_offsets is not None
    for number, sizes in enumerate(zip(*extents, strict=True)):
        yield Extent(number, 0 if packed else number, *map(int, sizes))
    start, end = map(int, batch.query_offsets[[0, -1]]) if packed else (0, 0)
    for entry in range(batch.sequences, batch.entries):
        rows = (0, start) if packed and entry > batch.sequences else (end, batch.queries - end)
        yield Extent(entry, 0 if packed else entry, *rows, 0, 0)


def _blocks(problem: Problem, sequence: Extent, top: int, bottom: int) -> Iterator[tuple[Any, Any, Block]]:
    """For each block of keys that these queries may see: the keys, the values, and the block."""
    if problem.listed:
        places = _listed_places(problem, sequence.entry, top)
    else:
        places = ((problem.key, block) for block in key_blocks(problem, sequence, top, bottom))
    for source, block in places:
        place = block.place
        if problem.value is None:
            keys = _scaled(source.read(place), problem.key_scale)
            yield keys, keys[..., : problem.out.shape[3]], block
        else:
            yield _scaled(source[place], problem.key_scale), _scaled(problem.value[place], problem.value_scale), block


def _scaled(array: NDArray[Any], scale: Any) -> NDArray[Any]:
    return decode_fp8(array) * np.reshape(scale, (-1, 1)) if array.itemsize == 1 else array


def _listed_places(problem: Problem, entry: int, query: int) -> Iterator[tuple[Any, Block]]:
    for listed, lengths in _lists(problem):
        for start in range(0, lengths[entry], _KEYS):
            slots = listed.slots[entry, query, start : min(start + _KEYS, lengths[entry])].astype(np.int64)
            if len(slots := slots[(slots >= 0) & (slots < listed.cache.capacity)]):
                yield listed.cache, Block(np.divmod(slots, listed.cache.shape[1]))


def key_blocks(problem: Problem, sequence: Extent, top: int, bottom: int) -> Iterator[Block]:
    batch, scoring, past = problem.batch, problem.scoring, sequence.keys - sequence.queries
    has_tree = problem.tree is not None and sequence.queries <= problem.tree.shape[2]
    if has_tree:
        tree = problem.tree[sequence.entry, sequence.first_query :][: sequence.queries]
        depths = np.array([np.count_nonzero(row[:i]) for i, row in enumerate(tree)])
        right, position, first, end = scoring.tree_right, past + depths[top:bottom, None], past, sequence.keys
    else:
        right, position, first = scoring.right, past + np.arange(top, bottom)[:, None], past + top
        end = min(past + bottom + right, sequence.keys)
    for start in range(max(first - scoring.left, 0), end, _KEYS):
        key = key_position = np.arange(start, min(start + _KEYS, end))
        if problem.flashmask is not None and _hidden(problem, sequence.entry, top, bottom - 1, key).all():
            continue
        visible: Any = True
        if has_tree:
            branch = np.maximum(key - past, 0)
            visible = (key < past) | (tree[top:bottom, branch] != 0)
            key_position = np.where(key < past, key, past + depths[branch])
        visible &= (position - scoring.left <= key_position) & (key_position <= position + right)
        if problem.flashmask is not None:
            visible = visible & ~_hidden(problem, sequence.entry, position - past, position - past, key)
            if not visible.any():
                continue
        place: Any = sequence.entry, sequence.first_key + key
        if batch.table is not None:
            page, slot = np.divmod(place[1], batch.page_size)
            place = batch.table[sequence.number, page], slot
        yield _with_options(Block(place, visible), problem, sequence, np.arange(top, bottom), key)


def _with_options(block: Block, problem: Problem, sequence: Extent, query: NDArray[Any], key: NDArray[Any]) -> Block:
    shape, real = (problem.key.shape[2], -1, len(query), len(key)), real_type(problem)
    if problem.slopes is not None:
        distance = abs(sequence.keys - sequence.queries + query[:, None] - key)
        bias = -problem.slopes[sequence.number, :, None, None] * distance
        block = block._replace(bias=bias.astype(real).reshape(shape))
    if chance := problem.scoring.dropout:
        gain = gains(chance, problem.seed, sequence.number, problem.query.shape[2], query, key)
        block = block._replace(gain=gain.astype(real).reshape(shape))
    return block


def real_type(problem: Problem) -> type[np.floating[Any]]:
    """The dtype to compute in."""
    return np.float64 if problem.query.dtype == np.float64 else np.float32


def _hidden(problem: Problem, entry: int, first: Any, last: Any, key: NDArray[Any]) -> NDArray[np.bool_]:
    """Whether one range of the FlashMask hides a key from all queries from `first` to `last`.

    The result is `[key head or 1, head of its group or 1, query or 1, key]`.
    """
    rows = problem.flashmask[entry % len(problem.flashmask), :, key[0] : key[-1] + 1]
    columns = np.moveaxis(rows, 2, 0).reshape(rows.shape[2], min(len(rows), problem.key.shape[2]), -1, 1, len(key))
    if problem.mask_has_ends:
        return ((columns[0::2] <= first) & (last < columns[1::2])).any(axis=0)  # type: ignore[no-any-return]
    return (columns[0] <= first) | (last < columns[1:]).any(axis=0)  # type: ignore[no-any-return]


def _attend(problem: Problem, sequence: Extent, top: int, bottom: int) -> None:
    """Computes the queries [top, bottom) of a sequence. Arrays are `[key head, head of its group, query, ...]` here."""
    real = real_type(problem)
    rows = sequence.entry, slice(sequence.first_query + top, sequence.first_query + bottom)
    key_heads = problem.key.shape[2]

    def by_key_head(array: NDArray[Any]) -> NDArray[Any]:
        return array.astype(real).swapaxes(0, 1)[:, None]

    query = np.concatenate([part[rows] for part in (problem.query, problem.rotary_query) if part is not None], axis=2)
    query = query.astype(real).swapaxes(0, 1).reshape(key_heads, -1, bottom - top, query.shape[2])
    row_max, row_sum = np.full((*query.shape[:3], 1), -np.inf, real), np.zeros((*query.shape[:3], 1), real)
    sums = np.zeros((*query.shape[:3], problem.out.shape[3]), real)
    for keys, values, (_, visible, bias, gain) in _blocks(problem, sequence, top, bottom):
        scores = np.where(visible, scores_of(problem.scoring, query, by_key_head(keys)) + bias, -np.inf)
        old_max, row_max = row_max, np.fmax(row_max, np.fmax.reduce(scores, axis=3, keepdims=True))
        kept, weights = _relative(old_max, row_max), np.exp(scores - np.where(row_max == -np.inf, 0, row_max))
        row_sum = row_sum * kept + weights.sum(axis=3, keepdims=True)
        sums = sums * kept + weighted(weights * gain, by_key_head(values), visible)

    sink = (
        np.full(1, -np.inf, real) if problem.sinks is None else problem.sinks.astype(real).reshape(key_heads, -1, 1, 1)
    )
    highest = np.fmax(row_max, sink)
    total = row_sum * _relative(row_max, highest) + _relative(sink, highest)
    out = np.where(row_sum == 0, 0, sums * (_relative(row_max, highest) / total))
    problem.out[rows] = out.reshape(-1, *out.shape[2:]).swapaxes(0, 1)
    if problem.lse is not None:
        lse = (
            (highest + np.log(total) if problem.sink_in_lse else row_max + np.log(row_sum)).reshape(-1, bottom - top).T
        )
        problem.lse[rows] = np.where(lse == -np.inf, problem.empty_lse, lse)
    if problem.max_logits is not None:
        problem.max_logits[rows] = row_max.reshape(-1, bottom - top).T


def scores_of(scoring: Scoring, query: NDArray[Any], keys: NDArray[Any]) -> NDArray[Any]:
    """The scaled and capped scores `[..., query, key]` of arrays `[..., token, D]`, in their dtype."""
    real, cap = query.dtype.type, scoring.softcap
    scores: NDArray[Any] = query @ keys.swapaxes(-1, -2) * real(scoring.scale)
    return scores if cap is None else real(cap) * np.tanh(scores / real(cap))


def weighted(weights: NDArray[Any], values: NDArray[Any], visible: Any) -> NDArray[Any]:
    """`weights @ values`, in which a value that is not finite reaches only the rows that see it."""
    finite = np.isfinite(values)
    sums = weights @ np.where(finite, values, 0)
    for special in () if finite.all() else (np.nan, np.inf, -np.inf):
        holds = np.isnan(values) if np.isnan(special) else values == special
        sums[np.broadcast_to(visible, weights.shape).astype(weights.dtype) @ holds > 0] += special
    return sums  # type: ignore[no-any-return]


def _relative(logit: NDArray[Any], row_max: NDArray[Any]) -> NDArray[Any]:
    """The weight of a logit, which is 1 at the row max even if that is infinite."""
    return np.where(logit == row_max, 1, np.exp(logit - row_max))
