"""Compressor."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host, read
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.attention.reference import check_pages, extents_of
from cuops._ops.attention.slots import checked_token_num, default_token_num, query_positions
from cuops._ops.layer.reference import rms_norm
from cuops._ops.layer.row_team import RowTeam
from cuops._ops.rotary.reference import RotarySettings, rotate
from cuops._ops.rotary.rope import Rope, check_table, table_arrays
from cuops._runtime.faults import IndexRule
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Constants, Gpu, Plan, ceil_div, plan_launch

_MAX_RATIO, _MAX_KEY_SIZE = 2**16, 1024
_MOST_THREADS = 512
_BAD_POSITION = IndexRule("seq_lens", "sequence", "each new key's position needs to be a row of cos_sin_cache")


class _Tiling(NamedTuple):
    """The most of each that a launch has. See compressor.cu."""

    vec: int
    piece: int
    splits: int
    resident: int


_SHORT = _Tiling(vec=2, piece=8, splits=1, resident=768)
"""For a window of one piece. With few columns each, more threads are there to wait for memory."""
_LONG = _Tiling(vec=4, piece=4, splits=4, resident=512)
"""Long windows are few, so each gets more threads."""


class Compression(NamedTuple):
    """A checked call. Its arrays are `Layout`s, or for the reference NumPy arrays."""

    batch: Batch
    kv: Any
    """`[pages, page_size, c * D]`, like the gates."""
    gates: Any
    bias: Any
    weight: Any
    rope: Any
    eps: float
    out: Any

    @property
    def ratio(self) -> int:
        return operator.index(self.bias.shape[0])

    @property
    def key_size(self) -> int:
        return operator.index(self.weight.shape[0])

    @property
    def groups(self) -> int:
        """Those of a window."""
        return operator.index(self.bias.shape[1]) // self.key_size


@dataclass(frozen=True)
class Compressor(Op):
    """Makes DeepSeek-V4's compressed keys: one for every `ratio` tokens, from the projections of those tokens.

    The token at position p gets a key if `(p + 1) % ratio == 0`:

    1. Its group is the `ratio` tokens up to p. If the caches have rows of `2 * D`, windows overlap: the group gives its
       last D columns, and the group before it, if any, its first D.
    2. `bias[position % ratio]` is added to each gate. For each column, the softmax of the gates over those tokens
       weights the sum of their kv.
    3. The sum is RMS-normalised, and its last `rotary_dim` elements are rotated, interleaved, to `p + 1 - ratio`.

    Args:
        ratio: The tokens of a group: 4 or 128 in V4.
        eps: That of the norm.
        out_dtype: "bfloat16", "float16" or "float32".

    Example:
        >>> import numpy as np
        >>> kv = np.float32([[[1, 7], [5, -1], [9, 9]]])  # one page of three tokens
        >>> gates, weights = np.zeros_like(kv), {"bias": np.zeros((2, 2)), "norm_weight": np.ones(2)}
        >>> Compressor(2)(kv, gates, [[0]], [3], [0, 3], **weights, cos_sin_cache=np.eye(2)).tolist()
        [[0.0, 0.0], [1.0, 1.0], [0.0, 0.0]]
    """

    ratio: int
    _: KW_ONLY
    eps: float = 1e-6
    out_dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"

    _ARGUMENTS = (
        read("kv_cache"),
        read("gate_cache"),
        index("block_table"),
        index("seq_lens"),
        index("cu_seqlens_q", optional=True),
        read("bias"),
        read("norm_weight"),
        read("cos_sin_cache"),
        read("cos_sin_cache[1]", optional=True),
        number("token_num", int, optional=True),
    )

    def __post_init__(self) -> None:
        self._set(
            ratio=checks.integer("ratio", self.ratio, 1, _MAX_RATIO),
            eps=checks.float32("eps", self.eps, 0),
            out_dtype=checks.dtype_name("out_dtype", self.out_dtype, ("bfloat16", "float16", "float32")),
        )

    def __call__(
        self,
        kv_cache: Array,
        gate_cache: Array,
        block_table: Array,
        seq_lens: Array,
        cu_seqlens_q: Array | None = None,
        *,
        bias: Array,
        norm_weight: Array,
        cos_sin_cache: Array,
        token_num: int | None = None,
    ) -> Array:
        """Returns `[token_num, D]`, with zeros for the tokens that complete no group.

        Args:
            kv_cache: `[pages, page_size, c * D]` of any float dtype, for a c of 1 or 2. It may also have the one head
                that `CacheAppend` takes, as `[pages, page_size, 1, c * D]`.
            gate_cache: The same for the gates.
            block_table: `[B, max_pages]`. Only the `c * ratio` tokens up to a query are read, so pages may be reused.
            seq_lens: `[B]`, the tokens of each sequence with its queries.
            cu_seqlens_q: `[B + 1]`. Without it, each sequence has one query.
            bias: `[ratio, c * D]`.
            norm_weight: `[D]`, for an even D up to 1024.
            cos_sin_cache: As for `FusedRotary`.
            token_num: Defaults to B without offsets, and else to `cu_seqlens_q[-1]`, for which the call waits.
        """
        tokens = kv_cache, gate_cache, block_table, seq_lens, cu_seqlens_q
        if token_num is None:
            token_num = default_token_num(self, *tokens)
        return self._run((*tokens, bias, norm_weight, *table_arrays(cos_sin_cache), token_num))[0]

    def _prepare(
        self,
        kv: Layout,
        gates: Layout,
        table: Layout,
        lengths: Layout,
        offsets: Layout | None,
        bias: Layout,
        weight: Layout,
        cos: Layout,
        sin: Layout | None,
        token_num: int | None,
    ) -> Job:
        for array in (kv, gates, bias, weight):
            checks.dtype(array, checks.FLOATS)
        if weight.ndim != 1 or weight.size % 2 or not 0 < weight.size <= _MAX_KEY_SIZE:
            raise checks.wrong_shape(weight, f"[D], for an even D from 2 to {_MAX_KEY_SIZE}")
        size, kv, gates = operator.index(weight.size), _without_head(kv), _without_head(gates)
        if kv.ndim != 3 or kv.shape[2] not in (size, 2 * size):
            needed = f"[pages, page_size, {size} or {2 * size}], for the {size} elements of {weight.name}"
            raise checks.wrong_shape(kv, needed)
        checks.shape(gates, *kv.shape)
        checks.shape(bias, self.ratio, kv.shape[2])
        checks.token_count(kv, kv.shape[0])
        page_size = checks.within(f"the page size of {kv.name}", kv.shape[1], 1, LIMIT)
        tokens = checked_token_num(table, offsets, token_num)
        batch = Batch.paged(table, lengths, offsets, page_size, tokens)
        cos, sin = check_table(cos, sin, size)
        rope = Rope(Layout.null("int32", 3), cos, sin, RotarySettings(False, size - 2 * cos.shape[1], inverse=False))
        out = Layout.new("keys", self.out_dtype, (tokens, size))
        kv, gates, bias, weight = map(checks.contiguous_rows, (kv, gates, bias, weight))
        call = Compression(batch, kv, gates, bias, weight, rope, self.eps, out)
        return Job(on_host(_compress, call), lambda gpu: [_launch(gpu, call)], (out,))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        for name, ratio, size, groups in (("compressor", 4, 128, 2), ("compressor_long", 32, 256, 1)):
            arguments = {
                "kv_cache": inputs.normal(9, 16, groups * size),
                "gate_cache": inputs.normal(9, 16, groups * size),
                "block_table": inputs.rng.integers(0, 9, (inputs.tokens, 4), np.int32),
                "seq_lens": np.resize(np.array([32, 64, 7], np.int32), inputs.tokens),
                "bias": inputs.normal(ratio, groups * size, dtype="float32"),
                "norm_weight": inputs.normal(size, dtype="float32"),
                "cos_sin_cache": inputs.rope(64)["cos_sin_cache"],
            }
            yield Example(name, Compressor(ratio), arguments, bad=("seq_lens", 1, 65), tolerance=2e-3)


def _without_head(cache: Layout) -> Layout:
    return cache.select(2) if cache.ndim == 4 and cache.shape[2] == 1 else cache


def _check_indices(call: Compression) -> None:
    ratio, (_, queries, _, lengths) = call.ratio, extents_of(call.batch)
    first, end = np.maximum(lengths - queries, 0) // ratio, lengths // ratio  # of the new keys
    check_pages(call.batch, np.maximum(first + 1 - call.groups, 0) * ratio, end * ratio * (first < end), len(call.kv))
    if call.rope.pairs:
        _BAD_POSITION.enforce(lengths, (first < end) & ((end - 1) * ratio >= call.rope.cos.shape[0]))


def _pooled(call: Compression, sequences: NDArray[np.int64], starts: NDArray[np.int64]) -> NDArray[np.float32]:
    """`[keys, D]`, for the groups that start at these positions."""
    ratio, size, steps = call.ratio, call.key_size, np.arange(call.groups * call.ratio)
    positions = starts[:, None] + ratio - len(steps) + steps
    entries, rows = np.divmod(np.maximum(positions, 0), call.batch.page_size)
    pages, missing = call.batch.table[sequences[:, None], entries], (positions < 0)[..., None]

    def window(array: NDArray[Any], *place: NDArray[Any]) -> NDArray[np.float32]:
        halves = array.reshape(*array.shape[:-1], call.groups, size)
        return np.asarray(halves[(*place, steps // ratio)], np.float32)

    gates = np.where(missing, -np.inf, window(call.gates, pages, rows) + window(call.bias, steps % ratio))
    weights = np.exp(gates - gates.max(axis=1, keepdims=True))
    return np.asarray((weights * np.where(missing, 0, window(call.kv, pages, rows))).sum(axis=1) / weights.sum(axis=1))


def _compress(call: Compression) -> None:
    if len(call.out) == 0:
        return
    _check_indices(call)
    call.out[...] = 0
    ratio, rope = call.ratio, call.rope
    for token, sequence, position in query_positions(call.batch, call.groups * ratio * call.key_size):
        if (completes := (position + 1) % ratio == 0).any():
            starts = position[completes] + 1 - ratio
            keys = _pooled(call, sequence[completes], starts)
            rms_norm(keys, None, keys, call.weight, None, call.eps, 0)
            rotate(keys[None, :, None], starts[None, None], rope.cos, rope.sin, rope.settings)
            call.out[token[completes]] = keys


def _launch(gpu: Gpu, call: Compression) -> Plan:
    batch, window = call.batch, call.groups * call.ratio
    most = _SHORT if window <= _SHORT.piece else _LONG
    vec, piece = math.gcd(most.vec, call.key_size, 2 * call.rope.pairs), min(most.piece, window)
    lanes = 32 * ceil_div(call.key_size, 32 * vec)
    splits = min(most.splits, ceil_div(window, piece), _MOST_THREADS // lanes)
    team = RowTeam(call.key_size, vec, lanes * splits, held=1)
    arrays = {"Kv": call.kv, "Gate": call.gates, "Bias": call.bias, "Weight": call.weight}
    constants: Constants = {
        **batch.constants(),
        **team.constants(call.out, call.weight),
        **call.rope.constants("float32"),
        **{name: array.dtype for name, array in arrays.items()},
        **{f"{name.upper()}_VEC": min(array.width, vec) for name, array in arrays.items()},
        "Out": call.out.dtype,
        "RATIO": call.ratio,
        "GROUPS": call.groups,
        "PIECE": piece,
        "SPLITS": splits,
        "RESIDENT": most.resident,
    }
    fields: Fields = {
        "batch": batch.fields(),
        "table": batch.table_fields(call.kv.shape[0]),
        "kv": call.kv,
        "gates": call.gates,
        "bias": call.bias,
        "weight": call.weight,
        "rope": {**call.rope.fields(), "bad_position": _BAD_POSITION},
        "out": call.out.view((call.out.size,), (1,)),
        "eps": call.eps,
    }
    tokens = call.out.shape[0]
    spans = tokens // call.ratio + batch.entries if batch.query_offsets and tokens else tokens
    file, count = "indexer/compressor.cu", ceil_div(spans, team.block // team.threads)
    return plan_launch(gpu, file, "compress", constants, fields, thread_blocks=count, threads=team.block)
