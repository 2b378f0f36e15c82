"""The `MaskedAttention` op, and the op behind its backward pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, index, read
from cuops._ops import checks
from cuops._ops.attention.backward.base import AttentionBackwardBase, backward_arguments, example_arrays
from cuops._ops.attention.backward.declaration import WithGradient
from cuops._ops.attention.base import RESULT_ARGUMENTS, AttentionBase
from cuops._ops.attention.flash import refuse_unsupported
from cuops._ops.attention.packed import equal_sequences
from cuops._ops.attention.problem import Batch


def _example_mask(tokens: int) -> NDArray[np.int32]:
    """A mask of causal documents of 200 tokens each."""
    key = np.arange(tokens, dtype=np.int32)
    return np.stack([key // 200 * 200 + 200, key], 1)[None, None]


def _checked_batch(
    op: AttentionBase, query: Layout, key: Layout, value: Layout, mask: Layout
) -> tuple[Batch, Layout, Layout]:
    if op._flash_version:
        refuse_unsupported(query, key, value)
    checks.dtype(query, checks.FLOATS)
    if query.ndim not in (3, 4):
        raise checks.wrong_shape(query, "[T, H, D] or [B, S, H, D]")
    batch, key, value = equal_sequences(query, key, value)
    checks.dtype(mask, checks.INTEGERS)
    sizes = (1, batch.sequences), (1, key.shape[2], query.shape[-2]), (batch.keys,), (2, 1 if op.causal else 4)
    if mask.ndim != 4 or any(size not in allowed for size, allowed in zip(mask.shape, sizes, strict=True)):
        needed = ", ".join(" or ".join(dict.fromkeys(map(str, sorted(allowed)))) for allowed in sizes)
        raise checks.wrong_shape(mask, f"[{needed}]: sequences, heads, keys, and columns for causal={op.causal}")
    return batch, key, value


@dataclass(frozen=True, kw_only=True)
class MaskedAttention(WithGradient):
    """Attention under a FlashMask, such as `AttnMaskQ`'s. Tiles that the mask hides are skipped.

    The mask has a row for each key, which names the queries that do not see it:

        causal   row          hidden from
        True     a            a and later, and by the causal rule
        True     a, b         [a, b), and by the causal rule
        False    a, b         a and later, and those before b
        False    a, b, c, d   [a, b) and [c, d)

    The settings are `Attention`'s, without dropout.

    Example:
        >>> import numpy as np
        >>> query, value = np.zeros((3, 1, 8)), np.arange(3.0).repeat(8).reshape(3, 1, 8)
        >>> two_documents = np.int32([2, 2, 3]).reshape(1, 1, 3, 1)
        >>> MaskedAttention(causal=True)(query, query, value, two_documents)[:, 0, 0].tolist()
        [0.0, 0.5, 2.0]
    """

    causal: bool = False
    window: ClassVar[None] = None  # type: ignore[misc]
    batch_invariant: ClassVar[bool] = False  # type: ignore[misc]

    _ARGUMENTS = (read("query"), read("key"), read("value"), index("startend_row_indices"), *RESULT_ARGUMENTS)

    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        startend_row_indices: Array,
        *,
        sinks: Array | None = None,
        out: Array | None = None,
        return_lse: bool = False,
    ) -> Any:
        """The arguments and results are those of `Attention` without offsets.

        Args:
            startend_row_indices: `[B or 1, H or Hk or 1, keys, C]`, integers of any value, which count queries from 0.
        """
        return self._attend(query, key, value, startend_row_indices, sinks, out, return_lse)

    def backward(
        self,
        d_out: Array,
        query: Array,
        key: Array,
        value: Array,
        out: Array,
        lse: Array,
        startend_row_indices: Array,
        *,
        sinks: Array | None = None,
        d_lse: Array | None = None,
    ) -> tuple[Array, ...]:
        """Returns the gradients of query, key and value, and with sinks of those too, as `Attention.backward` does."""
        return self._differentiate(d_out, query, key, value, out, lse, startend_row_indices, sinks, d_lse)

    @staticmethod
    def _backward_kind() -> type[AttentionBackwardBase]:
        return MaskedAttentionBackward

    def _prepare(self, query: Layout, key: Layout, value: Layout, mask: Layout, *results: Any) -> Job:
        batch, key, value = _checked_batch(self, query, key, value, mask)
        return self._job(batch, query, key, value, *results, flashmask=mask)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        tokens, counts = inputs.tokens, (("query", 2), ("key", 1), ("value", 1))
        heads = {name: inputs.normal(tokens, count, 64, dtype="float16") for name, count in counts}
        arguments = {**heads, "startend_row_indices": _example_mask(tokens)}
        yield Example("masked_attention", MaskedAttention(), arguments, aligned=tuple(heads), tolerance=2e-3)


@dataclass(frozen=True, kw_only=True)
class MaskedAttentionBackward(AttentionBackwardBase):
    """The op behind `MaskedAttention.backward`."""

    _ARGUMENTS = backward_arguments(index("startend_row_indices"))

    def __call__(
        self,
        d_out: Array,
        query: Array,
        key: Array,
        value: Array,
        out: Array,
        lse: Array,
        startend_row_indices: Array,
        *,
        sinks: Array | None = None,
        d_lse: Array | None = None,
    ) -> tuple[Array, ...]:
        return tuple(self._run((d_out, query, key, value, out, lse, startend_row_indices, sinks, d_lse)))

    def _prepare(
        self, d_out: Layout, query: Layout, key: Layout, value: Layout, out: Layout, lse: Layout, *rest: Any
    ) -> Job:
        mask, sinks, d_lse = rest
        batch, key, value = _checked_batch(self, query, key, value, mask)
        return self._backward_job(batch, (query, key, value), d_out, out, lse, sinks, d_lse, flashmask=mask)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        arrays, aligned = example_arrays(inputs)
        op, arguments = (
            MaskedAttentionBackward(causal=False),
            {**arrays, "startend_row_indices": _example_mask(inputs.tokens)},
        )
        yield Example("masked_attention_backward", op, arguments, aligned=aligned, tolerance=2e-3)
