"""The calls that `python -m cuops check` makes. They are small, with token counts that fill no block evenly."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import cuops
from cuops._arrays import Array

_TOKENS = 37
_POSITIONS = 64


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    """Those that are NumPy arrays, or tuples of them, are copied to wherever the case runs."""
    exact: bool = True
    """Whether a GPU has to give NumPy's very bits."""


class _Inputs:
    """Seeded, so that a failure repeats."""

    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)

    def normal(self, *shape: int, dtype: Any = ml_dtypes.bfloat16) -> NDArray[Any]:
        return self.rng.standard_normal(shape).astype(dtype)

    def rope(self, rotary_dim: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Positions and a table."""
        angles = self.rng.uniform(0, 2 * np.pi, (_POSITIONS, rotary_dim // 2))
        table = np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32)
        return self.rng.integers(0, _POSITIONS, _TOKENS), table

    def quantised(self, *shape: int, rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """FP8 values as bytes, which every library has, and scales of (rows, 128) blocks that are no powers of two."""
        scales = self.rng.uniform(0.5, 2, (*shape[:-2], shape[-2] // rows, shape[-1] // 128)).astype(np.float32)
        return self.normal(*shape, dtype=ml_dtypes.float8_e4m3fn).view(np.uint8), scales


def all_cases() -> list[Case]:
    return [case for family in (_masks, _rotations, _merges, _appends, _projections) for case in family(_Inputs())]


def _masks(inputs: _Inputs) -> Iterator[Case]:
    queries, keys = np.array([0, 30, 31, 31, _TOKENS], np.int32), np.array([0, 30, 330, 335, 400], np.int32)
    stops = np.stack([np.zeros(_TOKENS, np.int32), inputs.rng.integers(0, 30, _TOKENS, np.int32)], axis=1)
    yield Case("AttnMaskQ", cuops.AttnMaskQ(), (queries, keys))
    yield Case("AttnMaskQ, window", cuops.AttnMaskQ(columns=2, window=8), (queries, keys))
    yield Case("AttnMaskQ, attn_mask_kv", cuops.AttnMaskQ(), (queries, keys, stops))
    yield Case("mask_to_dense", cuops.mask_to_dense, (cuops.AttnMaskQ()(queries, keys), _TOKENS))


def _rotations(inputs: _Inputs) -> Iterator[Case]:
    query, key = inputs.normal(_TOKENS, 8, 128), inputs.normal(_TOKENS, 2, 128)
    yield Case("FusedRotary", cuops.FusedRotary(128), (query, key, *inputs.rope(128)), exact=False)
    interleaved = partial(cuops.FusedRotary(128, is_neox=False, rotary_offset=64, rounding="eager"), inplace=False)
    yield Case("FusedRotary, partial, interleaved", interleaved, (query, key, *inputs.rope(64)))


def _merges(inputs: _Inputs) -> Iterator[Case]:
    values = inputs.normal(3, _TOKENS, 4, 128)
    # A prefill, a decode, an empty slot and a speculative step.
    lengths = np.array([[30, 0, 0, 0], [0, 99, 0, 17], [30, 1, 0, 6], [0, 30, 31, 31]], np.int32)
    yield Case("MergePrefillDecode", cuops.MergePrefillDecode(4, 128), (values[0], values[1], *lengths))

    lses = inputs.normal(3, _TOKENS, 4, dtype=np.float32)
    merge = cuops.MergeStates(lse_layout="TH", lse_base="e")
    yield Case("MergeStates", merge, (values[0], lses[0], values[1], lses[1]), exact=False)
    yield Case("MergeStates.many", merge.many, (values, lses), exact=False)


def _appends(inputs: _Inputs) -> Iterator[Case]:
    query, (key, value) = inputs.normal(_TOKENS, 8, 128), inputs.normal(2, _TOKENS, 2, 128)
    caches = inputs.normal(2, 4, 16, 2, 128)
    slots = inputs.rng.permutation(4 * 16)[:_TOKENS]
    slots[5] = -1  # padding
    yield Case("CacheAppend", cuops.CacheAppend(), (key, value, *caches, slots))
    scaled = partial(cuops.CacheAppend(), k_scale=0.3, v_scale=0.005)
    yield Case("CacheAppend, FP8", scaled, (key, value, *np.zeros(caches.shape, np.uint8), slots))

    def with_norm(q_weight: Array, k_weight: Array, *arguments: Array) -> Any:
        return cuops.RotaryAppend(cuops.FusedRotary(128))(*arguments, q_norm_weight=q_weight, k_norm_weight=k_weight)

    arguments = (*inputs.normal(2, 128), query, key, value, *inputs.rope(128), *caches, slots)
    yield Case("RotaryAppend, with norm", with_norm, arguments, exact=False)


def _projections(inputs: _Inputs) -> Iterator[Case]:
    groups, columns, depth = 2, 128, 512
    matrix = inputs.normal(150, 300)
    yield Case("BlockQuant", cuops.BlockQuant(), (matrix,))
    yield Case("BlockQuant, (128, 128), exact", cuops.BlockQuant((128, 128), scales="exact"), (matrix,))

    heads = (inputs.normal(_TOKENS, groups, depth), *inputs.rope(64))
    yield Case("InverseRopeQuant", cuops.InverseRopeQuant(groups), heads)

    def operands(tokens: int, groups: int, columns: int, length: int) -> tuple[Any, ...]:
        return inputs.quantised(tokens, groups, length, rows=1), inputs.quantised(groups, columns, length, rows=128)

    # Decode's sums are long enough for every loop of Hopper's kernel, and prefill's tiles are enough to fill a GPU.
    decode, prefill = operands(5, 2, 128, 4224), operands(1100, 8, 512, depth)
    yield Case("Fp8Einsum, decode", cuops.Fp8Einsum(), decode, exact=False)
    yield Case("Fp8Einsum, prefill", cuops.Fp8Einsum(), prefill, exact=False)
    yield Case("Fp8Einsum, decode, portable", cuops.Fp8Einsum(portable=True), decode, exact=False)
    yield Case("Fp8Einsum, prefill, portable", cuops.Fp8Einsum(portable=True), prefill, exact=False)

    def project(weight: Array, scales: Array, *arguments: Array) -> Array:
        return cuops.OutputProjection(weight, scales, groups)(*arguments)

    checkpoint = inputs.quantised(groups * columns, depth, rows=128)
    yield Case("OutputProjection", project, (*checkpoint, *heads), exact=False)
