"""The `Attention` op, over packed or batched sequences, and the op behind its backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, index, read, written
from cuops._ops import checks
from cuops._ops.attention.arguments import check_heads, check_rows, checked_slopes
from cuops._ops.attention.backward.base import AttentionBackwardBase, Differentiable, backward_arguments, example_arrays
from cuops._ops.attention.backward.declaration import WithGradient
from cuops._ops.attention.base import RESULT_ARGUMENTS, SLOPES
from cuops._ops.attention.dropout import SEED, checked_seed
from cuops._ops.attention.flash import refuse_unsupported
from cuops._ops.attention.problem import BAD_KEY_OFFSET, BAD_SHARED_OFFSET, LIMIT, Batch, Scoring

OFFSETS = index("cu_seqlens_q", optional=True), index("cu_seqlens_k", optional=True)


def equal_sequences(query: Layout, key: Layout, value: Layout) -> tuple[Batch, Layout, Layout]:
    """Checks arrays `[T, H, D]` or `[B, S, H, D]`. Keys and values come back with a batch axis."""
    for array in (key, value):
        checks.same_dtype(array, query)
        checks.shape(array, *query.shape[:-3], "Tk", "Hk", "D")
    key, value = check_rows(key), check_rows(value)
    check_heads(query, key, value)
    if query.ndim == 3:
        key, value = key.broadcast(0), value.broadcast(0)
    queries, keys = query.shape[-3], checks.within("the number of key's tokens", key.shape[1], 0, LIMIT)
    return Batch(key.shape[0], key.shape[0], queries, keys), key, value


def _checked_batch(
    query: Layout, key: Layout, value: Layout, cu_q: Layout | None, cu_k: Layout | None
) -> tuple[Batch, Layout, Layout]:
    checks.dtype(query, checks.FLOATS)
    if cu_k and not cu_q:
        raise ValueError("cu_seqlens_k is given, but needs cu_seqlens_q as well")
    if query.ndim != 3 and (cu_q or query.ndim != 4):
        raise checks.wrong_shape(query, "[T, H, D]" if cu_q else "[T, H, D] or [B, S, H, D]")
    batch, key, value = equal_sequences(query, key, value)
    if cu_q is None:
        return batch, key, value

    checks.index_vector(cu_q, "B + 1")
    if cu_q.size == 0:
        raise checks.wrong_shape(cu_q, "[B + 1], with a first entry of 0")
    batch = Batch(cu_q.size - 1, cu_q.size, batch.queries, batch.keys, cu_q, cu_q, bad_key_offset=BAD_SHARED_OFFSET)
    if cu_k:
        checks.index_vector(cu_k, cu_q.size)
        batch = batch._replace(key_offsets=cu_k, bad_key_offset=BAD_KEY_OFFSET)
    return batch, key, value


@dataclass(frozen=True, kw_only=True)
class Packed(Differentiable):
    """What `Attention` shares with the private ops that repeat its scores."""

    dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set(dropout=checks.float32("dropout", self.dropout, 0))
        if self.dropout > 0.99999:
            raise ValueError(f"dropout is {self.dropout}, but needs to be at most 0.99999")

    def _scoring(self, head_size: int) -> Scoring:
        return super()._scoring(head_size)._replace(dropout=self.dropout)

    def _checked(self, query: Layout, key: Layout, value: Layout, *rest: Any) -> tuple[Batch, Layout, Layout, Any]:
        """Checks the arrays, and `rest`: both offsets, the slopes and the seed.

        Returns the batch, the keys, the values, and the `Problem`'s fields for the slopes and the seed.
        """
        cu_q, cu_k, slopes, seed = rest
        if self._flash_version:
            refuse_unsupported(query, key, value)
        batch, key, value = _checked_batch(query, key, value, cu_q, cu_k)
        extras = {"slopes": checked_slopes(slopes, batch, query), "seed": checked_seed(seed, self.dropout)}
        return batch.with_any_start() if self._flash_version else batch, key, value, extras


@dataclass(frozen=True, kw_only=True)
class Attention(Packed, WithGradient):
    """Attention over packed sequences, one sequence, or a batch of equal ones.

    Query i of a sequence with nq queries and nk keys stands at position p = nk - nq + i.

    Args:
        causal: A query sees the keys j <= p. It has no default, since encoders and decoders need different ones.
        scale: The factor of the scores. By default, it is the head size to the power of -1/2.
        window: W limits a query to the keys with |p - j| < W, and (left, right) to p - left <= j <= p + right, where
            -1 is no limit.
        softcap: c turns each score s into `c * tanh(s / c)`.
        batch_invariant: Makes a sequence's result bitwise independent of the other sequences. This slows a batch of a
            few long sequences.
        portable: Runs the portable kernel, which all other GPUs use, on Hopper too.
        deterministic: Makes `backward` give the same bits on every run. If False, blocks add their parts in any order,
            which is faster.
        dropout: The chance that a probability becomes 0, after the softmax. The rest are divided by 1 - dropout.

    Example:
        >>> import numpy as np
        >>> query, value = np.zeros((2, 1, 8)), np.arange(2.0).repeat(8).reshape(2, 1, 8)
        >>> Attention(causal=True)(query, query, value)[:, 0, 0].tolist()
        [0.0, 0.5]
    """

    causal: bool = field()

    _ARGUMENTS = (read("query"), read("key"), read("value"), *OFFSETS, *RESULT_ARGUMENTS, SLOPES, SEED)
    _RETURN_LSE_AT = -3

    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        cu_seqlens_q: Array | None = None,
        cu_seqlens_k: Array | None = None,
        *,
        sinks: Array | None = None,
        alibi_slopes: Array | None = None,
        seed: Array | int | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """Returns `[T, H, Dv]` or `[B, S, H, Dv]`, or with `return_lse`, that and float32 `[T, H]` or `[B, S, H]`.

        Args:
            query: `[T, H, D]`, or without offsets `[B, S, H, D]`. float16 or bfloat16; on the host, any float.
            key: `[Tk, Hk, D]` or `[B, Sk, Hk, D]`, where H is a multiple of Hk.
            value: Like key, with a head size Dv of its own. Head sizes are multiples of 8 up to 512.
            cu_seqlens_q: `[B + 1]`, from 0: where each sequence's queries start. Rows past the last offset are padding.
            cu_seqlens_k: The same for keys, by default `cu_seqlens_q`.
            sinks: `[H]`, one more logit for each head, whose value is zero.
            alibi_slopes: float32 `[H]` or `[B, H]`. A score gets `-slope * abs(p - j)` added, after the softcap.
            seed: An int, or an int64 array of one element. Dropout needs it, and derives its mask from it.
            out: The array to fill and return.
            return_lse: Also returns each row's log-sum-exp, to base e.
        """
        return self._attend(query, key, value, cu_seqlens_q, cu_seqlens_k, sinks, out, return_lse, alibi_slopes, seed)

    def backward(
        self,
        d_out: Array,
        query: Array,
        key: Array,
        value: Array,
        out: Array,
        lse: Array,
        cu_seqlens_q: Array | None = None,
        cu_seqlens_k: Array | None = None,
        *,
        sinks: Array | None = None,
        d_lse: Array | None = None,
        alibi_slopes: Array | None = None,
        seed: Array | int | None = None,
    ) -> tuple[Array, ...]:
        """Returns the gradients of query, key and value, and with sinks of those too, each like its array.

        Padding rows, queries that see no key and keys that no query sees get 0. Arguments that are not listed here
        are those of the forward call.

        Args:
            d_out: The gradient of `out`, with any strides.
            out: What the call returned, or the merged result over more keys of which these are a part.
            lse: The log-sum-exp that goes with `out`.
            d_lse: The gradient of `lse`, if that was used.

        Example:
            >>> import numpy as np
            >>> attention, query, value = Attention(causal=True), np.zeros((2, 1, 8)), np.ones((2, 1, 8))
            >>> out, lse = attention(query, query, value, return_lse=True)
            >>> d_query, d_key, d_value = attention.backward(np.ones_like(out), query, query, value, out, lse)
            >>> d_value[:, 0, 0].round(6).tolist()
            [1.5, 0.5]
        """
        arrays = d_out, query, key, value, out, lse, cu_seqlens_q, cu_seqlens_k
        return self._differentiate(*arrays, sinks, d_lse, alibi_slopes, seed)

    @staticmethod
    def _backward_kind() -> type[AttentionBackwardBase]:
        return AttentionBackward

    def _prepare(self, query: Layout, key: Layout, value: Layout, *rest: Any) -> Job:
        cu_q, cu_k, sinks, out, return_lse, slopes, seed = rest
        batch, key, value, extras = self._checked(query, key, value, cu_q, cu_k, slopes, seed)
        return self._job(batch, query, key, value, sinks, out, return_lse, **extras)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens = inputs.tokens
        heads = {
            name: inputs.normal(tokens, count, 64, dtype="float16")
            for name, count in (("query", 2), ("key", 1), ("value", 1))
        }
        offsets = np.array([0, tokens // 4, tokens // 2, tokens], np.int32)
        arguments = {**heads, "cu_seqlens_q": offsets, "return_lse": True}
        bad = ("cu_seqlens_q", 1, -7)
        yield Example(
            "attention", Attention(causal=True, window=300), arguments, aligned=tuple(heads), bad=bad, tolerance=2e-3
        )
        arguments = {**heads, "alibi_slopes": np.array([0.5, 0.01], np.float32), "seed": 7}
        op = Attention(causal=False, dropout=0.25)
        yield Example("attention_alibi_dropout", op, arguments, aligned=tuple(heads), tolerance=2e-3)


@dataclass(frozen=True, kw_only=True)
class AttentionBackward(Packed, AttentionBackwardBase):
    """The op behind `Attention.backward`. FlashAttention's callers pass `dq`, `dk` and `dv`, and have no sinks."""

    _ARGUMENTS = (
        *(*backward_arguments(*OFFSETS), SLOPES, SEED),
        *[written(name, optional=True) for name in ("dq", "dk", "dv")],
    )
    _SETTINGS = (*AttentionBackwardBase._SETTINGS, "dropout")

    def __call__(
        self,
        d_out: Array,
        query: Array,
        key: Array,
        value: Array,
        out: Array,
        lse: Array,
        cu_seqlens_q: Array | None = None,
        cu_seqlens_k: Array | None = None,
        *,
        sinks: Array | None = None,
        d_lse: Array | None = None,
        alibi_slopes: Array | None = None,
        seed: Array | int | None = None,
    ) -> tuple[Array, ...]:
        arrays = d_out, query, key, value, out, lse, cu_seqlens_q, cu_seqlens_k
        return tuple(self._run((*arrays, sinks, d_lse, alibi_slopes, seed, None, None, None)))

    def _prepare(
        self, d_out: Layout, query: Layout, key: Layout, value: Layout, out: Layout, lse: Layout, *rest: Any
    ) -> Job:
        cu_q, cu_k, sinks, d_lse, slopes, seed, *into = rest
        batch, key, value, extras = self._checked(query, key, value, cu_q, cu_k, slopes, seed)
        if self._flash_version:
            refuse_unsupported(out, *filter(None, into))
        return self._backward_job(batch, (query, key, value), d_out, out, lse, sinks, d_lse, into, **extras)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens, (arrays, aligned) = inputs.tokens, example_arrays(inputs)
        arguments = {
            **arrays,
            "cu_seqlens_q": np.array([0, tokens // 4, tokens // 2, tokens], np.int32),
            "sinks": inputs.normal(2, dtype="float32"),
            "d_lse": inputs.normal(tokens, 2, dtype="float32"),
        }
        op, bad = AttentionBackward(window=300), ("cu_seqlens_q", 1, -7)
        yield Example("attention_backward", op, arguments, aligned=aligned, bad=bad, tolerance=2e-3)
