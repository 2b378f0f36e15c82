"""The tile shapes of the backward pass. kernels_cu/attention/backward/problem.cuh explains the terms."""

from __future__ import annotations

import functools
from typing import NamedTuple

from cuops._runtime.plan import Gpu, ceil_div

_BOOKKEEPING = 1024
"""Bytes of shared memory, for steps and barriers."""
_ROUND = 2 * 64 * 64
"""The elements of dQ that Hopper's two consumers compute at once."""


class Shape(NamedTuple):
    on_wgmma: bool
    keys: int
    queries: int
    stages: int
    key_width: int
    """The head size as the products see it."""
    value_width: int
    values_in_shared: bool = True
    cluster: int = 1
    """The blocks that share a task, each with a part of its keys."""

    @property
    def block_keys(self) -> int:
        return self.keys // self.cluster

    @property
    def file(self) -> str:
        return f"attention/backward/{'hopper/differentiate' if self.on_wgmma else 'portable'}.cu"

    @property
    def threads(self) -> int:
        return 384 if self.on_wgmma else 256

    @property
    def rounds(self) -> int:
        return ceil_div(self.queries * self.key_width, _ROUND) if self.on_wgmma else 1

    @property
    def shared_bytes(self) -> int:
        key, value = (128 * ceil_div(width, 64) for width in (self.key_width, self.value_width))
        keys = self.block_keys * key + (self.block_keys * value if self.values_in_shared else 1024)
        queries = self.stages * self.queries * (key + value + 8)
        weights = self.block_keys * max(4 * self.queries, 128)
        if self.on_wgmma:
            weights = weights * (2 if self.block_keys == 64 else 1) * self.cluster + 2 * 4 * _ROUND // self.cluster
        return 1024 * ceil_div(keys + queries + weights, 1024) + _BOOKKEEPING


def _widths(choices: tuple[int, ...], head_size: int, value_size: int) -> tuple[int, int]:
    return min(n for n in choices if n >= head_size), min(n for n in choices if n >= value_size)


def _on_hopper(head_size: int, value_size: int, long: bool) -> Shape:
    widest = max(head_size, value_size)
    if widest <= 64:
        return Shape(True, 128, 128, 2, 64, 64)
    if widest <= 128:  # each consumer takes a panel of the keys for dQ, so there have to be two
        return Shape(True, 128, 64, 2, *_widths((80, 96, 128), head_size, value_size))
    cluster = 2 if long and head_size > 128 else 1
    return Shape(True, 64 * cluster, 64, 1, *_widths((128, 256), head_size, value_size), cluster=cluster)


_PORTABLE = (
    *[(keys, queries, stages) for keys, queries in ((128, 128), (128, 64), (64, 64), (64, 32)) for stages in (2, 1)],
    *((32, 32, 2), (32, 32, 1), (32, 16, 1), (16, 16, 1)),
)
"""The portable kernel's choices of keys, queries and stages, the fastest first."""


def _suits_registers(shape: Shape) -> bool:
    """A thread holds its part of dK and dV throughout. Beside that it holds either the scores and dP, or dQ."""
    lasting = shape.keys * (shape.key_width + shape.value_width)
    return lasting + shape.queries * max(2 * shape.keys, shape.key_width) <= 192 * shape.threads and lasting <= 2**15


@functools.cache
def shape_for(gpu: Gpu, head_size: int, value_size: int, wgmma: bool, long: bool) -> Shape:
    """`long` is whether the sequences fill tiles of 128 keys."""
    if wgmma and max(head_size, value_size) <= 256:
        return _on_hopper(head_size, value_size, long)
    widths = _widths((32, 64, 128, 256, 512), head_size, value_size)
    shapes = [Shape(False, *tiles, *widths) for tiles in _PORTABLE]
    fitting = (shape for shape in shapes if _suits_registers(shape) and shape.shared_bytes <= gpu.shared_bytes)
    return next(fitting, shapes[-1]._replace(values_in_shared=False))
