"""DeepGEMM's einsum, and its scores for DeepSeek's indexer."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops import checks
from cuops._ops.fp8.einsum import Fp8Einsum
from cuops._ops.indexer.logits import MqaLogits, PagedMqaLogits
from cuops.compat._arrays import zeros
from cuops.compat._shared import _op, _refuse, _require

__all__ = ["fp8_einsum", "fp8_mqa_logits", "fp8_paged_mqa_logits", "get_paged_mqa_logits_metadata"]


def fp8_einsum(
    expr: str,
    a: tuple[Array, Array],
    b: tuple[Array, Array],
    d: Array,
    c: Array | None = None,
    recipe: tuple[int, int, int] = (1, 128, 128),
    epilogue: object = None,
    use_128x4_sfd_layout: bool = False,
) -> None:
    """`Fp8Einsum` into `d`. `a` and `b` are (values, scales).

    With the recipe (1, 1, 128), each row of `b` has scales of its own: they are `[G, N, R/128]`.
    """
    if expr != "bhr,hdr->bhd":
        raise NotImplementedError(f"expr is {expr!r}, but cuops has only 'bhr,hdr->bhd'")
    if not isinstance(recipe, (tuple, list)):
        raise TypeError(f"recipe is {recipe!r}, but needs to be three block sizes, such as (1, 128, 128)")
    if tuple(recipe) not in ((1, 128, 128), (1, 1, 128)):
        raise NotImplementedError(f"recipe is {recipe}, but cuops has only (1, 128, 128) and (1, 1, 128)")
    if isinstance(d, (tuple, list)):
        raise NotImplementedError("d is a pair, but this function has no FP8 result: use Fp8Einsum's out_dtype")
    if use_128x4_sfd_layout:
        raise NotImplementedError("use_128x4_sfd_layout is True, but cuops does not have this layout of scales")
    _refuse(c=c, epilogue=epilogue)
    _require(d=d)
    _op(Fp8Einsum, _like_deep_gemm=True, _w_block_rows=recipe[1])(a, b, out=d)


def fp8_mqa_logits(
    q: Array,
    kv: tuple[Array, Array],
    weights: Array,
    cu_seq_len_k_start: Array,
    cu_seq_len_k_end: Array,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Array:
    """`IndexScores` over packed keys `kv`: FP8 `[N, D]` and float32 scales `[N]`. Returns float32 `[T, N]`.

    Query t sees the keys from `cu_seq_len_k_start[t]` up to `cu_seq_len_k_end[t]`. The others get -inf with
    `clean_logits`, and are unspecified without. With `max_seqlen_k`, the result has that many columns, and a row starts
    at its first key.
    """
    keys, ranges = checks.pair("kv", kv, "keys, scales"), (cu_seq_len_k_start, cu_seq_len_k_end)
    return _op(MqaLogits, fill=bool(clean_logits))._run((q, *keys, weights, *ranges, max_seqlen_k))[0]


def get_paged_mqa_logits_metadata(
    context_lens: Array, block_kv: int, num_sms: int, indices: Array | None = None
) -> Array:
    """Zeros `[num_sms + 1, 2]`, for callers that keep such a buffer. The kernels divide the work themselves."""
    return zeros(context_lens, (checks.integer("num_sms", num_sms, 0) + 1, 2))


def fp8_paged_mqa_logits(
    q: Array,
    kv_cache: Array,
    weights: Array,
    context_lens: Array,
    block_table: Array,
    schedule_meta: Array | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Array | None = None,
) -> Array:
    """`IndexScores` of `q` `[B, next_n, H, D]` over `kv_cache` `[pages, page_size, 1, D + 4]`.

    Returns float32 `[B * next_n, max_context_len]`. `context_lens` `[B, next_n]` has the keys that each query sees, and
    `[B]` those of each sequence's last query. `schedule_meta` and `indices` only serve upstream's schedule, and are
    ignored.
    """
    arguments = q, kv_cache, weights, context_lens, block_table, max_context_len
    return _op(PagedMqaLogits, fill=bool(clean_logits))._run(arguments)[0]
