"""Compressor."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, number, on_host, read
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.attention.slots import checked_token_num, default_token_num
from cuops._ops.indexer.compression import Compression, compress
from cuops._ops.indexer.compressor_plan import plan_compression
from cuops._ops.rotary.reference import RotarySettings
from cuops._ops.rotary.rope import Rope, check_table, table_arrays

_MAX_RATIO, _MAX_KEY_SIZE = 2**16, 1024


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
        eps: The norm adds it to the mean of the squares.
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
        size = operator.index(weight.size)
        if _without_head(kv).ndim != 3 or kv.shape[-1] not in (size, 2 * size):
            needed = f"[pages, page_size, {size} or {2 * size}], for the {size} elements of {weight.name}"
            raise checks.wrong_shape(kv, needed)
        if _without_head(gates).shape != _without_head(kv).shape:
            raise checks.wrong_shape(gates, f"{list(kv.shape)}, like {kv.name}")
        kv, gates = _without_head(kv), _without_head(gates)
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
        return Job(on_host(compress, call), lambda gpu: [plan_compression(gpu, call)], (out,))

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
