"""AttnMaskQ."""

from __future__ import annotations

import math
from dataclasses import dataclass

from cuops._arrays import Array, Layout
from cuops._dispatch import Input, Job, Op, Options, is_traced, last_value, on_host
from cuops._ops import checks
from cuops._reference.mask import BAD_KEY_OFFSET, BAD_QUERY_OFFSET, MAX_OFFSET, attn_mask_q
from cuops._runtime.plan import Gpu, Plan, ceil_div, indices, plan_launch

_THREADS = 256
_CAUSAL_KEYS = 2
"""Keys per thread, which share the search for their sequence."""
_ALL_OF_OUT = -1
"""In place of `kv_token_num`: as many keys as `out` has rows."""


@dataclass(frozen=True, kw_only=True)
class AttnMaskQ(Op):
    """The FlashMask `startend_row_indices` of a packed batch, for use with `causal=False`.

    Each key is visible to the query rows [first, end) of its own sequence. The mask is causal and aligned at the
    bottom right, so the last query of a sequence sees all of its keys.

    Args:
        columns: A key's row is `[end, cu_seqlens_q[-1], 0, first]` with 4, and `[end, first]` with 2.
        window: The most keys that a query sees, its own included.

    Example:
        >>> AttnMaskQ(columns=2)([0, 2, 3], [0, 3, 5])[0, 0].tolist()
        [[2, 0], [2, 0], [2, 1], [3, 2], [3, 2]]
    """

    columns: int = 4
    window: int | None = None

    _INPUTS = (
        Input("cu_seqlens_q", integers=True),
        Input("cu_seqlens_k", integers=True),
        Input("attn_mask_kv", optional=True, integers=True),
        Input("out", optional=True),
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
            cu_seqlens_q: `[B + 1]`, from 0: where each sequence's queries start, and where the last ones end.
            cu_seqlens_k: The same for keys. Keys past its last entry are padding, which no query sees.
            attn_mask_kv: A (start, stop) pair for each query, flat or `[Tq, 2]`, in place of the causal rule. A key is
                visible from the first query of its sequence whose stop lies past it. Starts are ignored.
            kv_token_num: How many keys to build. By default `out.shape[2]`, or else `cu_seqlens_k[-1]`, for which
                the call waits for the GPU.
            out: The array to fill and return.
        """
        new = self._run(
            (cu_seqlens_q, cu_seqlens_k, attn_mask_kv, out), _options(cu_seqlens_q, cu_seqlens_k, kv_token_num, out)
        )
        return new[0] if out is None else out

    def plan(
        self,
        cu_seqlens_q: Array,
        cu_seqlens_k: Array,
        attn_mask_kv: Array | None = None,
        kv_token_num: int | None = None,
        *,
        out: Array | None = None,
    ) -> Plan:
        """The launch that writes the mask in this call."""
        return self._plan(
            (cu_seqlens_q, cu_seqlens_k, attn_mask_kv, out), _options(cu_seqlens_q, cu_seqlens_k, kv_token_num, out)
        )

    def _prepare(self, cu_q: Layout, cu_k: Layout, pairs: Layout | None, out: Layout | None, keys: int) -> Job:
        checks.index_vector(cu_q, "B + 1")
        if cu_q.size == 0:
            raise checks.wrong_shape(cu_q, "[B + 1], with a first entry of 0")
        checks.index_vector(cu_k, cu_q.size)
        if pairs and self.window is not None:
            raise ValueError(f"attn_mask_kv is given, but needs an op without a window; this one has {self.window}")
        stops = _stops(pairs) if pairs else None

        mask = out or Layout.new("mask", "int32", (1, 1, keys, self.columns))
        checks.dtype(mask, ("int32",))
        checks.shape(mask, 1, 1, "kv_token_num", self.columns)
        checks.token_count(mask, mask.shape[2])
        if keys > mask.shape[2]:
            raise checks.wrong_shape(mask, f"[1, 1, {keys}, {self.columns}] for this kv_token_num")
        rows = checks.contiguous_rows(mask).select(0).select(0)
        rows = rows if keys == _ALL_OF_OUT else rows.narrow(0, 0, keys)

        window = min(self.window or MAX_OFFSET, MAX_OFFSET)
        return Job(
            on_host(attn_mask_q, rows, cu_q, cu_k, stops, window),
            lambda gpu: _plans(gpu, rows, cu_q, cu_k, stops, window),
            () if out else (mask,),
        )


def _options(cu_seqlens_q: Array, cu_seqlens_k: Array, kv_token_num: int | None, out: Array | None) -> Options:
    if kv_token_num is not None:
        return (checks.integer("kv_token_num", kv_token_num, 0),)
    if out is not None:
        return (_ALL_OF_OUT,)
    offsets = AttnMaskQ._INPUTS[:2], (cu_seqlens_q, cu_seqlens_k), "kv_token_num or out"
    if is_traced():
        from cuops._torch.tracing import last_offset

        keys = last_offset(*offsets, MAX_OFFSET)
    else:
        keys = last_value(*offsets)
    if keys is None:
        return (0,)  # _prepare refuses a wrong array
    if not 0 <= keys <= MAX_OFFSET:
        raise BAD_KEY_OFFSET.error(-1, keys)
    return (keys,)


def _stops(pairs: Layout) -> Layout:
    checks.dtype(pairs, checks.INTEGERS)
    view = pairs.split(0, pairs.size // 2, 2) if pairs.ndim == 1 and pairs.size % 2 == 0 else pairs
    if view.ndim != 2 or view.shape[1] != 2:
        raise checks.wrong_shape(pairs, "[Tq, 2] or [2*Tq]")
    checks.token_count(pairs, view.shape[0])
    return view.select(1, 1)


def _plans(gpu: Gpu, rows: Layout, cu_q: Layout, cu_k: Layout, stops: Layout | None, window: int) -> list[Plan]:
    keys, columns = rows.shape
    constants = {"COLUMNS": columns, "WIDTH": math.gcd(rows.width, columns), "CAUSAL_KEYS": _CAUSAL_KEYS}
    query_offsets = (*indices(cu_q), stops.size if stops else MAX_OFFSET, BAD_QUERY_OFFSET)
    key_blocks = ceil_div(keys, _THREADS if stops else _THREADS * _CAUSAL_KEYS)
    blocks = key_blocks + ceil_div(cu_q.size, _THREADS) if keys else 0  # the last ones check the offsets
    shared = (*query_offsets, *indices(cu_k), MAX_OFFSET, BAD_KEY_OFFSET, cu_q.size - 1, rows, keys, key_blocks)
    if stops is None:
        return [
            plan_launch(gpu, "mask.cu", "mask_causal", constants, (*shared, window), blocks=blocks, threads=_THREADS)
        ]

    # At most one tile for each thread of a block, so that every block of the second kernel scans them in one step.
    queries = stops.size
    tile_size = _THREADS * max(ceil_div(queries, _THREADS**2), 1)
    tiles = ceil_div(queries, tile_size)
    maxima = Layout.new("running maxima", "int32", (queries + max(tiles, 1),))
    arguments = (*shared, *indices(stops), maxima, maxima.narrow(0, queries, tiles), queries, tiles, tile_size)
    return [
        plan_launch(gpu, "mask.cu", kernel, constants, arguments, blocks=count, threads=_THREADS, scratch=(maxima,))
        for kernel, count in (("mask_scan_stops", tiles if keys else 0), ("mask_from_stops", blocks))
    ]
