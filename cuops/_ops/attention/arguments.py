"""The checks of queries, keys, values and slopes that the attention ops share."""

from __future__ import annotations

import operator

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.attention.problem import LIMIT, Batch
from cuops._ops.fp8.formats import FP8_DTYPES
from cuops._runtime.plan import Gpu

MAX_HEAD_SIZE = 512


def check_gpu_dtype(gpu: Gpu, query: Layout) -> None:
    if query.dtype not in ("float16", "bfloat16") or (query.dtype == "bfloat16" and gpu.arch < 80):
        needed = "float16 or bfloat16 on a GPU" if gpu.arch >= 80 else f"float16 on sm_{gpu.arch}"
        raise TypeError(f"{query.name} has dtype {query.dtype}, but needs {needed}")


def check_rows(array: Layout, most_elements: int = MAX_HEAD_SIZE) -> Layout:
    """Checks that a kernel can copy the rows of an array `[..., H, D]` in whole vectors."""
    head_size = array.shape[-1]
    if array.shape[-2] == 0 or not 0 < head_size <= most_elements or head_size % 8:
        raise checks.wrong_shape(array, f"at least one head, of a multiple of 8 elements up to {most_elements}")
    return aligned_rows(array, 8 if array.dtype in FP8_DTYPES else 16)


def aligned_rows(array: Layout, alignment: int, unit: str = "row") -> Layout:
    array = checks.contiguous_rows(array)
    # The stride of an axis of one entry is never used, and libraries choose it freely.
    strides = [stride if length > 1 else 0 for length, stride in zip(array.shape, array.strides, strict=True)]
    if array.size and (
        array.address % alignment or any(stride * array.itemsize % alignment for stride in strides[:-1])
    ):
        start = f"starts {array.address % alignment} bytes past a multiple of {alignment}"
        problem = start if array.address % alignment else f"has strides {array.strides}"
        advice = ", as a contiguous copy has" if unit == "row" else ""
        raise ValueError(f"{array.name} {problem}, but needs each {unit} aligned to {alignment} bytes{advice}")
    return array.view(array.shape, (*strides[:-1], 1))


def checked_page_size(cache: Layout) -> int:
    """Checks the first two axes of a cache `[pages, page_size, ...]`."""
    checks.token_count(cache, cache.shape[0])
    return checks.within(f"the page size of {cache.name}", cache.shape[1], 1, LIMIT)


def checked_slopes(slopes: Layout | None, batch: Batch, query: Layout) -> Layout | None:
    """Checks ALiBi's slopes, and returns them as `[B, H]`."""
    if slopes is None:
        return None
    checks.dtype(slopes, ("float32",))
    heads = query.shape[-2]
    if slopes.shape != ((heads,) if slopes.ndim == 1 else (batch.sequences, heads)):
        raise checks.wrong_shape(slopes, f"[{heads}] or [{batch.sequences}, {heads}]")
    return slopes if slopes.ndim == 2 else slopes.broadcast(0, batch.sequences)


def check_heads(query: Layout, key: Layout, value: Layout) -> None:
    """Checks that the head counts and head sizes of arrays `[..., H, D]` agree."""
    *rows, key_heads, head_size = key.shape
    checks.shape(value, *rows, key_heads, "Dv")
    if query.shape[-1] != head_size or query.shape[-2] % key_heads:
        raise checks.wrong_shape(query, f"a multiple of {key.name}'s {key_heads} heads, of its {head_size} elements")
    checks.within(f"the number of {query.name}'s rows", query.size // operator.index(head_size), 0, LIMIT)
