"""MergePrefillDecode."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from cuops._arrays import Array, Layout
from cuops._arrays.layout import dense_strides
from cuops._core import Example, Inputs, Job, Op, index, number, on_host, read, written
from cuops._ops import checks
from cuops._ops.merge.prefill_decode_reference import BAD_LENGTH, BAD_START, merge_prefill_decode
from cuops._runtime.fields import Fields, indices
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_IN_FLIGHT = 2
"""Loads that a thread issues before its first store."""
_BLOCKS_PER_MULTIPROCESSOR = 128
"""Enough to balance the load. Beyond it, a generous `max_token` would only launch blocks that have nothing to copy."""


@dataclass(frozen=True)
class MergePrefillDecode(Op):
    """Copies the rows of decoding sequences into the prefill output of a mixed batch, bit for bit.

    Example:
        >>> import numpy as np
        >>> prefill, decode = np.zeros((3, 1)), np.ones((3, 1))  # two prompt tokens, then one decoded token
        >>> MergePrefillDecode(1, 1)(prefill, decode, [2, 0], [0, 7], [2, 1], [0, 2]).ravel().tolist()
        [0.0, 0.0, 1.0]
    """

    head_num: int
    head_dim: int
    _spare_entries: bool = field(default=False, init=False, repr=False)
    """As in FastDeploy: only `seq_lens_this_time` gives B, and a row may have any shape."""

    _ARGUMENTS = (
        written("encoder_res"),
        read("decoder_res"),
        index("seq_lens_encoder"),
        index("seq_lens_decoder"),
        index("seq_lens_this_time"),
        index("cu_seq_q"),
        number("max_token", int),
    )

    def __post_init__(self) -> None:
        self._set(
            head_num=checks.integer("head_num", self.head_num, 1), head_dim=checks.integer("head_dim", self.head_dim, 1)
        )

    def __call__(
        self,
        encoder_res: Array,
        decoder_res: Array,
        seq_lens_encoder: Array,
        seq_lens_decoder: Array,
        seq_lens_this_time: Array,
        cu_seq_q: Array,
        max_token: int = 1,
    ) -> Array:
        """Returns `encoder_res`. Sequence b is copied if `seq_lens_encoder[b] <= 0` and `seq_lens_decoder[b] != 0`.

        Args:
            encoder_res: `[T, H, D]` or `[T, H*D]`, of any dtype. Written in place.
            decoder_res: The same, with its own row count and strides.
            seq_lens_encoder: `[B]` or `[B, 1]`, like the next two.
            seq_lens_this_time: The number of rows of each sequence.
            cu_seq_q: The first row of each sequence, at least B entries.
            max_token: The rows that a decoding sequence is expected to have. It sizes the grid, and is no limit.
        """
        self._run(
            (encoder_res, decoder_res, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, cu_seq_q, max_token)
        )
        return encoder_res

    def _prepare(
        self,
        encoder_res: Layout,
        decoder_res: Layout,
        encoder_lengths: Layout,
        decoder_lengths: Layout,
        lengths: Layout,
        starts: Layout,
        max_token: int,
    ) -> Job:
        if self._spare_entries:
            encoder_res, decoder_res = self._rows(encoder_res), self._rows(decoder_res)
            encoder_lengths, decoder_lengths = (
                checks.first_entries(array, _per_sequence(lengths, "B").size, "like seq_lens_this_time")
                for array in (encoder_lengths, decoder_lengths)
            )
        checks.within("max_token", max_token, 0)
        checks.same_dtype(decoder_res, encoder_res)
        target, source = (
            checks.heads(array, ("T",), self.head_dim, self.head_num).as_bytes() for array in (encoder_res, decoder_res)
        )
        encoder_lengths = _per_sequence(encoder_lengths, "B")
        sequences = encoder_lengths.size
        vectors = (
            encoder_lengths,
            _per_sequence(decoder_lengths, sequences),
            _per_sequence(lengths, sequences),
            checks.first_entries(starts, sequences, "one for each sequence"),
        )
        threads = 32 * min(ceil_div(self.head_dim, 32), 32)
        return Job(
            on_host(merge_prefill_decode, target, source, *vectors),
            lambda gpu: [_launch(gpu, target, source, vectors, threads, max_token)],
        )

    def _rows(self, array: Layout) -> Layout:
        """`[T, H*D]`, if the array cuts its rows into other axes than those of the op."""
        row, size = array.shape[1:], self.head_num * self.head_dim
        if len(row) < 2 or row == (self.head_num, self.head_dim):
            return array
        if math.prod(row) != size:
            raise checks.wrong_shape(array, f"rows of head_num * head_dim = {size} elements")
        strides = zip(row, array.strides[1:], dense_strides(row), strict=True)
        if array.size and any(length > 1 and stride != dense for length, stride, dense in strides):
            raise ValueError(f"{array.name} has strides {array.strides}, but needs each row contiguous")
        return array.view((array.shape[0], size), (array.strides[0], 1))

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        decodes = np.arange(inputs.tokens, dtype=np.int32) % 2  # sequences of one token, of which the odd ones decode
        arguments = {
            **inputs.heads(encoder_res=4, decoder_res=4),
            "seq_lens_encoder": 1 - decodes,
            "seq_lens_decoder": 9 * decodes,
            "seq_lens_this_time": np.ones_like(decodes),
            "cu_seq_q": np.arange(inputs.tokens + 1, dtype=np.int32),
        }
        bad = ("cu_seq_q", 1, inputs.tokens)
        yield Example("merge", MergePrefillDecode(4, 128), arguments, written=("encoder_res",), bad=bad)


def _per_sequence(array: Layout, length: int | str) -> Layout:
    vector = checks.column(array)
    checks.index_vector(vector, length)
    return vector


def _launch(
    gpu: Gpu, target: Layout, source: Layout, vectors: tuple[Layout, ...], threads: int, max_token: int
) -> Plan:
    _, heads, head_bytes = target.shape
    checks.row_size(target, heads, head_bytes)
    sequences, rows = vectors[0].size, min(target.shape[0], source.shape[0])
    piece = math.gcd(target.width, source.width, head_bytes)
    wanted = ceil_div(min(max_token, rows) * heads * head_bytes // piece, threads * _IN_FLIGHT)
    per_sequence = max(min(wanted, _BLOCKS_PER_MULTIPROCESSOR * gpu.multiprocessors // max(sequences, 1)), 1)
    constants = {"HEADS": heads, "HEAD_BYTES": head_bytes, "PIECE": piece, "IN_FLIGHT": _IN_FLIGHT}
    fields: Fields = {
        "to": target,
        "from": source,
        **dict(zip(("encoder_lengths", "decoder_lengths", "lengths", "starts"), map(indices, vectors), strict=True)),
        "sequences": sequences,
        "rows": rows,
        "blocks_per_sequence": per_sequence,
        "bad_length": BAD_LENGTH,
        "bad_start": BAD_START,
    }
    file, kernel = "merge/prefill_decode.cu", "merge_prefill_decode"
    return plan_launch(gpu, file, kernel, constants, fields, thread_blocks=sequences * per_sequence, threads=threads)
