"""What the loop on wgmma needs beyond the portable one: its tensor maps, and a division of the registers."""

from __future__ import annotations

import math

from cuops._arrays import Layout
from cuops._ops.attention.problem import Problem
from cuops._ops.attention.shapes import Shape, Sizes
from cuops._runtime.fields import Fields, TensorMap
from cuops._runtime.plan import Constants

_LEAST_BOX = 8
"""The fewest keys of a TMA copy, which has to lie in one page and to start a group of 8 rows in shared memory."""


def mappable(array: Layout) -> Layout | None:
    """Returns the array with positive strides on all axes, as a tensor map needs, or None if it cannot have a map."""
    strides = [stride if length > 1 else 8 for length, stride in zip(array.shape, array.strides, strict=True)][:-1]
    fits = array.itemsize == 2 and array.size and all(0 < stride < 2**39 for stride in strides)
    return array.view(array.shape, (*strides, 1)) if fits else None


def _mapped_query(problem: Problem) -> Layout | None:
    return mappable(problem.query.split(2, problem.key_heads, problem.group))


def on_hopper(problem: Problem, sizes: Sizes) -> Sizes:
    """Returns `sizes` with `wgmma` and `by_tma` set, as far as the Hopper loop supports the problem."""
    # FP8 is widened in the producer's registers. Wider heads overflow those, and take twice the portable loop's time.
    is_narrow = max(sizes.head_size, sizes.value_size) <= (128 if sizes.has_fp8 else 256)
    if not (is_narrow and problem.group <= 128 and _mapped_query(problem)):
        return sizes
    by_tma = bool(mappable(problem.key) and mappable(problem.value)) and problem.batch.page_size % _LEAST_BOX == 0
    return sizes._replace(wgmma=True, by_tma=by_tma)


def hopper_parts(problem: Problem, sizes: Sizes, shape: Shape) -> tuple[Constants, Fields]:
    box_keys, query = math.gcd(problem.batch.page_size, shape.keys) * sizes.by_tma, _mapped_query(problem)
    assert query is not None
    query_map = TensorMap(query, (1, shape.rows // problem.group, 1, problem.group, 64))
    maps = {
        name: TensorMap(mapped, (1, box_keys, 1, 64)) if box_keys and (mapped := mappable(array)) else query_map
        for name, array in (("key_map", problem.key), ("value_map", problem.value))
    }
    constants = {
        "QUERY_STAGES": shape.query_stages,
        "BOX_KEYS": box_keys,
        "PRODUCER_REGISTERS": _producer_registers(sizes, shape),
        "PRODUCER_WARPS": 1 if box_keys == shape.keys else 3 if box_keys else 4,
    }
    return constants, {"query_map": query_map, **maps}


def _producer_registers(sizes: Sizes, shape: Shape) -> int:
    """The registers of a producer thread, which are those that the consumers can spare."""
    if shape.rows > 128:
        return 32  # which leaves 160 for each of three consumers
    if sizes.width > 128:
        return 40 if sizes.by_tma else 56  # their output alone takes up to 128
    # Threads that copy hold addresses, and for FP8 the tiles too. The consumers keep at least 200.
    return 56 if sizes.by_tma else 104 if sizes.has_fp8 else 88
