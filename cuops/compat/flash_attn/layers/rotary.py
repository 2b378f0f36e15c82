"""FlashAttention's rotary embedding. PyTorch is imported only for `RotaryEmbedding`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from cuops._arrays import Array
from cuops._ops import checks
from cuops.compat._arrays import module_of
from cuops.compat.flash_attn._rotation import Turn, positions_of, turn_in_place
from cuops.compat.flash_attn.ops.triton.rotary import apply_rotary

if TYPE_CHECKING:
    from cuops.compat.flash_attn.layers._rotary_embedding import RotaryEmbedding

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]


def _paired(first: Array, second: Array, interleaved: bool) -> Array:
    """The last axis that holds these first and second members of the pairs."""
    both = module_of(first).stack([first, second], -1 if interleaved else -2)
    return both.reshape((*first.shape[:-1], 2 * first.shape[-1]))


def rotate_half(x: Array, interleaved: bool = False) -> Array:
    """A quarter turn of each pair on the last axis."""
    half = x.shape[-1] // 2
    first, second = (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :half], x[..., half:])
    return _paired(-second, first, interleaved)


def apply_rotary_emb_torch(x: Array, cos: Array, sin: Array, interleaved: bool = False) -> Array:
    """Rotates `[B, S, H, D]` by tables `[S, rotary_dim / 2]` or `[B, S, rotary_dim / 2]`, in the array's library."""
    width = 2 * cos.shape[-1]
    if width > x.shape[-1]:
        raise ValueError(f"cos has shape {list(cos.shape)}, but needs at most {x.shape[-1] // 2} columns")
    cos, sin = (_paired(half, half, interleaved)[..., None, :] for half in (cos, sin))
    rotated = x[..., :width] * cos + rotate_half(x[..., :width], interleaved) * sin
    return module_of(x).concatenate([rotated, x[..., width:]], -1)


def apply_rotary_emb(
    x: Array,
    cos: Array,
    sin: Array,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: Array | int = 0,
    cu_seqlens: Array | None = None,
    max_seqlen: int | None = None,
) -> Array:
    """`apply_rotary`, with another order of arguments."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _queries_and_keys(qkv: Array, num_heads_q: int | None) -> tuple[int | slice, int | slice]:
    """Where they are on the third axis."""
    if len(qkv.shape) == 5 and qkv.shape[2] == 3:
        return 0, 1
    if len(qkv.shape) != 4 or num_heads_q is None:
        needed = "[B, S, 3, H, D], or with num_heads_q [B, S, H + 2 * Hk, D]"
        raise ValueError(f"qkv has shape {list(qkv.shape)}, but needs {needed}")
    heads = qkv.shape[2]
    queries = checks.within("num_heads_q", int(num_heads_q), 1, heads)
    if (heads - queries) % 2:
        raise ValueError(f"num_heads_q is {queries}, but needs to leave an even number of qkv's {heads} heads")
    return slice(queries), slice(queries, (heads + queries) // 2)


def apply_rotary_emb_qkv_(
    qkv: Array,
    cos: Array,
    sin: Array,
    cos_k: Array | None = None,
    sin_k: Array | None = None,
    interleaved: bool = False,
    seqlen_offsets: Array | int = 0,
    num_heads_q: int | None = None,
) -> Array:
    """Rotates in place the queries and keys of `[B, S, 3, H, D]`, or with `num_heads_q`, of `[B, S, H + 2 * Hk, D]`.

    `cos_k` and `sin_k` are tables for the keys alone, as in xPos.
    """
    queries, keys = _queries_and_keys(qkv, num_heads_q)
    turn = Turn(cos, sin, positions_of(qkv, seqlen_offsets), interleaved, parts=(queries, keys))
    if cos_k is None and sin_k is None:
        return turn_in_place(qkv, [turn])
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    for name, table in (("cos_k", cos_k), ("sin_k", sin_k)):  # so the keys cannot fail once the queries are written
        if (table.shape, table.dtype) != (cos.shape, cos.dtype):
            raise ValueError(f"{name} is {table.dtype} {list(table.shape)}, but needs the dtype and the shape of cos")
    return turn_in_place(qkv, [turn._replace(parts=(queries,)), turn._replace(cos=cos_k, sin=sin_k, parts=(keys,))])


def apply_rotary_emb_kv_(
    kv: Array, cos: Array, sin: Array, interleaved: bool = False, seqlen_offsets: Array | int = 0
) -> Array:
    """Rotates in place the keys of `[B, S, 2, H, D]`."""
    if len(kv.shape) != 5 or kv.shape[2] != 2:
        raise ValueError(f"kv has shape {list(kv.shape)}, but needs [B, S, 2, H, D]")
    return turn_in_place(kv, [Turn(cos, sin, positions_of(kv, seqlen_offsets), interleaved, parts=(0,))])


# The functions record their gradients themselves, so of upstream's autograd functions only `apply` is left.


class ApplyRotaryEmb:
    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    apply = staticmethod(apply_rotary_emb_kv_)


def __getattr__(name: str) -> Any:
    if name != "RotaryEmbedding":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from cuops.compat.flash_attn.layers._rotary_embedding import RotaryEmbedding

    return RotaryEmbedding
