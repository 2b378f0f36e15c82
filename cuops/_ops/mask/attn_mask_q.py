"""AttnMaskQ."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host, written
from cuops._ops import checks
from cuops._ops.mask.reference import BAD_KEY_OFFSET, BAD_QUERY_OFFSET, MAX_OFFSET, attn_mask_q
from cuops._runtime.fields import Fields, Int, ints
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch, power_of_two_above

_THREADS = 256
_KEYS = 2
"""Keys per thread, which share the search for their sequence."""
_STOPS = 2
"""Stops per thread in each step of their scan."""
_STEP = _THREADS * _STOPS


@dataclass(frozen=True, kw_only=True)
class AttnMaskQ(Op):
    """The FlashMask `startend_row_indices` of a packed batch, for use with `causal=False`.

    Each key is visible to the query rows [first, end) of its own sequence. The mask is causal and aligned at the
    bottom right, so the last query of a sequence sees all of its keys.

    Args:
        columns: A key's row is `[end, cu_seqlens_q[-1], 0, first]` with 4, and `[end, first]` with 2.
        window: The most keys that a query sees, including its own.

    Example:
        >>> AttnMaskQ(columns=2)([0, 2, 3], [0, 3, 5])[0, 0].tolist()
        [[2, 0], [2, 0], [2, 1], [3, 2], [3, 2]]
    """

    columns: int = 4
    window: int | None = None
    _spare_entries: bool = field(default=False, init=False, repr=False)
    """`cu_seqlens_q` may have room for more sequences than `cu_seqlens_k` has, as in FastDeploy."""

    _ARGUMENTS = (
        index("cu_seqlens_q"),
        index("cu_seqlens_k"),
        index("attn_mask_kv", optional=True),
        number("kv_token_num", int, optional=True),
        written("out", optional=True),
    )

    def __post_init__(self) -> None:
        self._set(columns=checks.one_of("columns", self.columns, (2, 4)))
        if self.window is not None:
            self._set(window=checks.integer("window", self.window, 1, 2**63 - 1))

    def __call__(
        self,
        cu_seqlens_q: Array,
        cu_seqlens_k: Array,
        attn_mask_kv: Array | None = None,
        kv_token_num: int | None = None,
        *,
        out: Array | None = None,
    ) -> Array:
        """Returns int32 `[1, 1, kv_token_num, columns]`.

        Args:
            cu_seqlens_q: `[B + 1]`: where each sequence's queries start, and where the last ones end. The first is 0.
            cu_seqlens_k: The same for keys. Keys past its last entry are padding, which no query sees.
            attn_mask_kv: A (start, stop) pair for each query, flat or `[Tq, 2]`, in place of the causal rule. A key is
                visible from the first query of its sequence whose stop lies past it. Starts are ignored.
            kv_token_num: How many keys to build. By default `out.shape[2]`, or else `cu_seqlens_k[-1]`, for which
                the call waits for the GPU.
            out: The array to fill and return.
        """
        if kv_token_num is None and out is None:
            kv_token_num = self._last_offset((cu_seqlens_q, cu_seqlens_k), "kv_token_num or out")
            if kv_token_num is not None and not 0 <= kv_token_num <= MAX_OFFSET:
                raise BAD_KEY_OFFSET.error(-1, kv_token_num)
        new = self._run((cu_seqlens_q, cu_seqlens_k, attn_mask_kv, kv_token_num, out))
        return new[0] if out is None else out

    def _prepare(self, cu_q: Layout, cu_k: Layout, pairs: Layout | None, keys: int | None, out: Layout | None) -> Job:
        if keys is not None:
            checks.within("kv_token_num", keys, 0)
        offsets = cu_k if self._spare_entries else cu_q  # those that give B
        checks.index_vector(offsets, "B + 1")
        if offsets.size == 0:
            raise checks.wrong_shape(offsets, "[B + 1], with a first entry of 0")
        if self._spare_entries:
            cu_q = checks.first_entries(cu_q, cu_k.size, "like cu_seqlens_k")
        checks.index_vector(cu_k, cu_q.size)
        stops = _stops(pairs) if pairs else None

        mask = out or Layout.new("mask", "int32", (1, 1, 0 if keys is None else keys, self.columns))
        checks.dtype(mask, ("int32",))
        checks.shape(mask, 1, 1, "kv_token_num", self.columns)
        checks.token_count(mask, mask.shape[2])
        if keys is not None and keys > mask.shape[2]:
            raise checks.wrong_shape(mask, f"[1, 1, {keys}, {self.columns}] for this kv_token_num")
        rows = checks.contiguous_rows(mask).select(0).select(0)
        rows = rows if keys is None else rows.narrow(0, 0, keys)

        window = min(self.window or MAX_OFFSET, MAX_OFFSET)
        return Job(
            on_host(attn_mask_q, rows, cu_q, cu_k, stops, window),
            lambda gpu: _launches(gpu, rows, cu_q, cu_k, stops, window),
            () if out else (mask,),
        )

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens, bad = inputs.tokens, ("cu_seqlens_k", 1, -7)
        offsets, keys = example_offsets(tokens), {"kv_token_num": tokens}
        yield Example("mask", AttnMaskQ(), {**offsets, **keys}, bad=bad)
        arguments = {**offsets, **keys, "out": np.full((1, 1, tokens, 2), -1, np.int32)}
        yield Example("mask_window_out", AttnMaskQ(columns=2, window=2), arguments, written=("out",), bad=bad)
        for name, spare in (("mask_few_stops", 0), ("mask_stops", _STEP)):  # so many stops take two launches
            pairs = inputs.rng.integers(0, tokens // 2 + 2, ((tokens + 1) // 2 + spare, 2), np.int32)
            yield Example(name, AttnMaskQ(), {**offsets, "attn_mask_kv": pairs, **keys}, bad=bad)


def example_offsets(tokens: int) -> dict[str, Array]:
    """Three sequences of `tokens` keys in all, each with half as many queries."""
    cu_seqlens_k = np.array([0, tokens // 4, tokens // 2, tokens], np.int32)
    return {"cu_seqlens_q": (cu_seqlens_k + 1) // 2, "cu_seqlens_k": cu_seqlens_k}


def _stops(pairs: Layout) -> Layout:
    checks.dtype(pairs, checks.INTEGERS)
    view = pairs.split(0, pairs.size // 2, 2) if pairs.ndim == 1 and pairs.size % 2 == 0 else pairs
    if view.ndim != 2 or view.shape[1] != 2:
        raise checks.wrong_shape(pairs, "[Tq, 2] or [2*Tq]")
    checks.token_count(pairs, view.shape[0])
    return view.select(1, 1)


def _launches(gpu: Gpu, rows: Layout, cu_q: Layout, cu_k: Layout, stops: Layout | None, window: int) -> list[Plan]:
    keys, columns = rows.shape
    types = {"QueryOffset": cu_q.dtype, "KeyOffset": cu_k.dtype}
    constants: Constants = {**types, "COLUMNS": columns, "WIDTH": math.gcd(rows.width, columns), "KEYS": _KEYS}
    key_blocks = ceil_div(keys, _THREADS * _KEYS)
    count = key_blocks + ceil_div(cu_q.size, _THREADS)  # the last ones check the offsets
    query_limit = stops.size if stops else MAX_OFFSET
    batch: Fields = {
        "query_offsets": {"values": cu_q.elements(), "limit": query_limit, "bad_offset": BAD_QUERY_OFFSET},
        "key_offsets": {"values": cu_k.elements(), "limit": MAX_OFFSET, "bad_offset": BAD_KEY_OFFSET},
        "sequences": Int(cu_q.size - 1),
    }
    fields: Fields = {"batch": batch, "mask": {"rows": rows, **ints({"keys": keys, "key_blocks": key_blocks})}}
    launch = functools.partial(plan_launch, gpu, threads=_THREADS)
    if stops is None:
        return [launch("mask/causal.cu", "mask_causal", constants, {**fields, "window": window}, thread_blocks=count)]

    # Every block of the last kernel scans the maxima of all tiles in one step, so there is at most one for each thread.
    queries = stops.size
    tile_size = _STEP * power_of_two_above(ceil_div(queries, _THREADS * _STEP))
    tiles = ceil_div(queries, tile_size)
    one_launch = queries <= _STEP
    maxima = Layout.null("int32") if one_launch else Layout.new("running maxima", "int32", (queries + tiles,))
    fields = {
        **fields,
        "stops": stops.elements(),
        "running_max": maxima,
        "tile_max": maxima if one_launch else maxima.narrow(0, queries, tiles),
        **ints({"stop_count": queries, "tiles": tiles, "tile_shift": tile_size.bit_length() - 1}),
        "window": window,
    }
    constants = {**constants, "Stop": stops.dtype, "STOPS": _STOPS, "WINDOWED": window < MAX_OFFSET}
    launch = functools.partial(launch, "mask/stops.cu", constants=constants, fields=fields)
    if one_launch:
        return [launch("mask_from_few_stops", thread_blocks=count)]
    return [
        launch("mask_scan_stops", thread_blocks=tiles, scratch=(maxima,)),
        launch("mask_from_scan", thread_blocks=count, scratch=(maxima,), read_early=("batch",)),
    ]
