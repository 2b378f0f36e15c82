"""DeepGEMM's einsum."""

from __future__ import annotations

from cuops._arrays import Array
from cuops._ops.fp8.einsum import Fp8Einsum
from cuops.compat._shared import _op, _refuse, _require

__all__ = ["fp8_einsum"]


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
