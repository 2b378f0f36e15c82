"""The forward and the backward pass as functions of their own, which ring attention and its relatives call."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cuops._arrays import Array, is_tensor
from cuops._ops.attention.packed import Attention
from cuops._ops.attention.probabilities import SignedProbabilities
from cuops._ops.attention.used_rows import PARTS
from cuops.compat._arrays import count, detached, lengths_of, module_of
from cuops.compat._attention import Rules, _chance, _flash_op, _number, _rules
from cuops.compat._shared import _refuse_with
from cuops.compat.flash_attn._calls import _attend, _forward_only, _over_pages, _with_gaps
from cuops.compat.flash_attn._leniency import _leniently

Heads: TypeAlias = tuple[Array, Array, Array]
Pair: TypeAlias = tuple[Any, Any]
"""A value for the queries, and one for the keys."""
_MOST_SEEDS = 2**63 - 1


def _new_rng_state(like: Array) -> Array:
    """Two int64, of which the first is the seed.

    PyTorch's are drawn on the device. So they follow `torch.manual_seed`, repeat under gradient checkpointing, and
    differ between the replays of a CUDA graph.
    """
    if is_tensor(like):
        return module_of(like).randint(_MOST_SEEDS, (2,), device=like.device)
    return np.random.randint(_MOST_SEEDS, size=2, dtype=np.int64)


def _seed_in(rng_state: Array | None) -> Array | int | None:
    return None if rng_state is None else rng_state[:1] if is_tensor(rng_state) else int(rng_state[0])


class Options(NamedTuple):
    """The options of a forward pass that are not `Rules`."""

    dropout_p: float
    slopes: Array | None
    deterministic: bool
    with_lse: bool
    with_probabilities: bool


def _forward(
    rules: Rules, options: Options, heads: Heads, offsets: Pair = (None, None), longest: Pair | None = None
) -> tuple[Array, Any, Any, Any]:
    """The result, the LSE, the probabilities and the random state. The last two are None without dropout."""
    (q, k, v), chance, slopes = heads, _chance(options.dropout_p), detached(options.slopes)
    op = _flash_op(Attention, *rules, dropout=chance, deterministic=bool(options.deterministic))
    rng_state = _new_rng_state(q) if chance else None
    seed, matrix = _seed_in(rng_state), None
    out, lse = _attend(op, q, k, v, *offsets, None, None, bool(options.with_lse), slopes, seed)
    if chance and options.with_probabilities:
        signed = _flash_op(SignedProbabilities, *rules, dropout=chance)
        rest = detached(lse), *offsets, slopes, seed, *map(_number, longest or (q.shape[1], k.shape[1]))
        (matrix,) = _leniently(lambda *own: signed._run((*own, *rest)), q=detached(q), k=detached(k))
    return out, lse, matrix, rng_state


def _varlen_forward(
    rules: Rules,
    options: Options,
    heads: Heads,
    offsets: Pair,
    longest: Pair,
    table: Array | None,
    used: Array | None = None,
    pads: Array | None = None,
) -> tuple[Array, Any, Any, Any]:
    slopes = options.slopes
    if table is not None:
        _refuse_with("block_table", dropout_p=_chance(options.dropout_p) or None, leftpad_k=pads)
        pages = table, lengths_of("cu_seqlens_k", offsets[1]) if used is None else used, offsets[0]
        rest = *pages, longest[0], bool(options.with_lse)
        return *_forward_only(lambda q, k, v: _over_pages(rules, q, k, v, *rest, slopes=slopes), *heads), None, None
    if used is not None or pads is not None:
        _refuse_with("seqused_k or leftpad_k", dropout_p=_chance(options.dropout_p) or None)
        if slopes is not None and len(slopes.shape) == 2:
            if len(slopes) != len(offsets[0]) - 1:
                raise ValueError(f"alibi_slopes has shape {list(slopes.shape)}, but needs a row for each sequence")
            options = options._replace(slopes=slopes[count(slopes, PARTS * len(slopes)) // PARTS])
        offsets = _with_gaps(heads[0], heads[1], offsets, None, used, pads)
    return _forward(rules, options, heads, offsets, longest)


def _or_empty(matrix: Array | None, out: Array) -> Array:
    """Without dropout, FlashAttention gives an empty array for the probabilities."""
    return out[:0].reshape((0,)) if matrix is None else matrix


def _all_four(out: Array, lse: Array, matrix: Array | None, rng_state: Array | None) -> tuple[Array, ...]:
    if rng_state is None:  # nothing reads it, and filling it would take a launch
        rng_state = out.new_empty(2, dtype=module_of(out).int64) if is_tensor(out) else np.zeros(2, np.int64)
    return out, lse, _or_empty(matrix, out), rng_state


def _backward(
    rules: Rules,
    arrays: tuple[Array, ...],
    gradients: tuple[Array | None, ...],
    offsets: Pair,
    dropout_p: float,
    slopes: Array | None,
    deterministic: bool,
    rng_state: Array | None,
) -> Array:
    """`arrays` are dout, q, k, v, out and the LSE. Returns the sum of `dout * out` for each row, like the LSE."""
    chance, (dout, q, k, v, out, lse) = _chance(dropout_p), [detached(array) for array in arrays]
    if chance and rng_state is None:
        raise ValueError(f"dropout_p is {chance}, so rng_state needs to be that of the forward pass")
    op = _flash_op(Attention, *rules, dropout=chance, deterministic=bool(deterministic))
    slopes, seed = detached(slopes), _seed_in(rng_state)
    results = {
        name: module_of(own).empty_like(own) if given is None else detached(given)
        for name, given, own in zip(("dq", "dk", "dv"), gradients, (q, k, v), strict=True)
    }

    def differentiate(*own: Array) -> Array:
        return op._differentiate(*own[:5], lse, *offsets, None, None, slopes, seed, *own[5:])[0]

    return _leniently(differentiate, tuple(results), dout=dout, q=q, k=k, v=v, out=out, **results)


def _flash_attn_forward(
    q: Array,
    k: Array,
    v: Array,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Array | None,
    return_softmax: bool,
) -> tuple[Array, ...]:
    """Returns the result, the LSE `[B, H, S]`, the probabilities, and the random state for the backward pass."""
    rules = _rules(2, q, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    options = Options(dropout_p, alibi_slopes, False, True, return_softmax)
    return _all_four(*_forward(rules, options, (q, k, v)))


def _flash_attn_varlen_forward(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Array | None = None,
    return_softmax: bool = False,
    block_table: Array | None = None,
    leftpad_k: Array | None = None,
    seqused_k: Array | None = None,
    zero_tensors: bool = False,
) -> tuple[Array, ...]:
    """The same for packed sequences, with the LSE `[H, T]`. Rows outside any sequence are always zeroed."""
    rules = _rules(2, q, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    batch = (q, k, v), (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    options = Options(dropout_p, alibi_slopes, False, True, return_softmax)
    return _all_four(*_varlen_forward(rules, options, *batch, block_table, seqused_k, leftpad_k))


def _flash_attn_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    softmax_lse: Array,
    dq: Array | None,
    dk: Array | None,
    dv: Array | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Array | None,
    deterministic: bool,
    rng_state: Array | None = None,
) -> Array:
    """Fills `dq`, `dk` and `dv`. `out` and `softmax_lse` may be merged over more keys than `k` has."""
    rules = _rules(2, q, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    arrays = (dout, q, k, v, out, softmax_lse), (dq, dk, dv), (None, None)
    return _backward(rules, *arrays, dropout_p, alibi_slopes, deterministic, rng_state)


def _flash_attn_varlen_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    softmax_lse: Array,
    dq: Array | None,
    dk: Array | None,
    dv: Array | None,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Array | None,
    deterministic: bool,
    rng_state: Array | None = None,
    zero_tensors: bool = False,
) -> Array:
    """The same for packed sequences."""
    rules = _rules(2, q, softmax_scale, causal, (window_size_left, window_size_right), softcap)
    arrays = (dout, q, k, v, out, softmax_lse), (dq, dk, dv), (cu_seqlens_q, cu_seqlens_k)
    return _backward(rules, *arrays, dropout_p, alibi_slopes, deterministic, rng_state)
