"""The `LatentAppend` op, which writes a latent cache."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array, Layout
from cuops._core import Example, Inputs, Job, Op, index, on_host, read, written
from cuops._ops import checks
from cuops._ops.attention.latent.cache import V4_BYTES, V32_BYTES, LatentCache, halves_of, joined_size
from cuops._ops.cache.caches import check_skip_slot, slot_fields
from cuops._ops.cache.reference import BAD_SCALES, check_append
from cuops._ops.fp8.formats import FP8
from cuops._ops.fp8.quant_reference import LEAST_AMAX
from cuops._ops.fp8.static_scale import static_scale_fields
from cuops._ops.pieces import pieces
from cuops._runtime.fields import Fields
from cuops._runtime.plan import Gpu, Plan, ceil_div, plan_launch

_THREADS = 128
_LEAST_AMAX_OF_VLLM = 448 * 2.0**-13
"""vLLM raises a scale of V3.2's format to at least 1e-4, and then to a power of two."""


@dataclass(frozen=True, kw_only=True)
class LatentAppend(Op):
    """Writes each token's row to its slot of a latent cache, in the format that the cache's shape names.

    Args:
        skip_slot: A slot that stands for padding, as negative ones always do.

    Example:
        >>> import numpy as np
        >>> cache = np.zeros((2, 2, 584), np.uint8)  # two pages in DeepSeek-V4's format
        >>> LatentAppend()(np.full((1, 512), 448, "bfloat16"), cache, [0])
        >>> int(cache[0, 0, 0]), cache[0].ravel()[2 * 576 :][:8].tolist()  # the code of 448, and scales of 1
        (126, [127, 127, 127, 127, 127, 127, 127, 0])
    """

    skip_slot: int | None = None
    _kv_cache_dtype: str | None = field(default=None, init=False, repr=False)
    """vLLM's name for the format. If it is set, the cache has to have that format, and gets the bytes vLLM writes."""

    _ARGUMENTS = (
        read("rows"),
        read("rows[1]", optional=True),
        written("cache"),
        index("slot_mapping"),
        read("k_scale", optional=True, or_number=True),
    )

    def __post_init__(self) -> None:
        self._set(skip_slot=check_skip_slot(self.skip_slot))

    def __call__(
        self,
        rows: Array | tuple[Array, Array],
        cache: Array,
        slot_mapping: Array,
        *,
        k_scale: Array | float | None = None,
    ) -> None:
        """Token t goes to row `slot % page_size` of page `slot // page_size`, for the slot `slot_mapping[t]`.

        Args:
            rows: `[T, D]`, or a pair (latent part, rotary part). Rows past `slot_mapping` are ignored.
            cache: `[pages, page_size, D]` of the rows' dtype or of FP8; or FP8 with rows of 656 bytes (DeepSeek-V3.2,
                for D = 576) or 584 (V4, for D = 512), which take bfloat16.
            slot_mapping: `[T]`.
            k_scale: Plain FP8 stores `rows / k_scale`, saturated. A float, or float32 with one element.
        """
        self._run((*halves_of("rows", rows), cache, slot_mapping, k_scale))

    def _prepare(
        self, latent: Layout, rotary: Layout | None, stored: Layout, slots: Layout, k_scale: Layout | float | None
    ) -> Job:
        checks.dtype(latent, checks.FLOATS)
        checks.shape(latent, "T", "D")
        if self._kv_cache_dtype is None:
            cache = LatentCache.checked(stored, latent, joined_size(latent, rotary))
        else:
            cache = _vllm_cache(self._kv_cache_dtype, stored, latent, rotary)
        checks.index_vector(slots, "T")
        if latent.shape[0] < slots.size:
            raise checks.wrong_shape(latent, f"at least {slots.size} rows, one for each entry of slot_mapping")
        parts = [
            checks.contiguous_rows(part).narrow(0, 0, slots.size) for part in (latent, rotary) if part and part.shape[1]
        ]
        scale, skipped = cache.checked_scale(k_scale), -1 if self.skip_slot is None else self.skip_slot
        vllm_scales = self._kv_cache_dtype is not None and cache.scale_block == 128

        def plans(gpu: Gpu) -> list[Plan]:
            widths = {"VEC": math.gcd(8, *[part.width for part in parts]), "OUT_VEC": math.gcd(8, cache.first.width)}
            fields: Fields = {
                "rows": {"latent": parts[0], "rotary": parts[-1]},
                **cache.fields(),
                "slots": slot_fields(slots, cache.capacity, skipped),
                "scale": static_scale_fields(scale, BAD_SCALES[0]),
            }
            given = {"GIVEN_SIZE": sum(part.shape[1] for part in parts), "VLLM_SCALES": vllm_scales}
            file, constants = "attention/latent/append.cu", {**cache.constants(latent), **widths, **given}
            count = ceil_div(slots.size * 8 * ceil_div(cache.head_size, 128), _THREADS)
            return [plan_launch(gpu, file, "latent_append", constants, fields, thread_blocks=count, threads=_THREADS)]

        least_amax = _LEAST_AMAX_OF_VLLM if vllm_scales else LEAST_AMAX
        return Job(on_host(_append, cache, slots, scale, least_amax, skipped, *parts), plans)

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        pages = inputs.tokens // 4 + 2
        slots = {"slot_mapping": inputs.rng.permutation(4 * pages)[: inputs.tokens]}
        options: dict[str, Any] = {"written": ("cache",), "bad": ("slot_mapping", 1, 4 * pages)}
        rows = inputs.normal(inputs.tokens, 96, dtype="float16")
        arguments = {"rows": rows, "cache": np.ones((pages, 4, 96), FP8), **slots, "k_scale": 0.01}
        yield Example("latent_append_fp8", LatentAppend(), arguments, **options)
        arguments = {
            "rows": inputs.normal(inputs.tokens, 512),
            "cache": np.ones((pages, 4, V4_BYTES), np.uint8),
            **slots,
        }
        yield Example("latent_append_v4", LatentAppend(), arguments, aligned=("cache",), **options)


def _vllm_cache(name: str, stored: Layout, latent: Layout, rotary: Layout | None) -> LatentCache:
    """The checked cache, which has to have the format that vLLM calls `name`."""
    has_scales = name == "fp8_ds_mla"
    if has_scales and latent.dtype == "float16":
        raise NotImplementedError(f"kv_c is float16, but cuops has {name!r} only for bfloat16")
    if rotary:
        checks.shape(rotary, latent.shape[0], "rotary elements")
    with checks.as_not_implemented():
        size = joined_size(latent, rotary)
    # A model without a rotary part has V3.2's format too, with zeros for the tail or without one.
    is_unrotated = has_scales and size == latent.shape[1] == 512
    size = 576 if is_unrotated and stored.shape[-1:] == (V32_BYTES,) else size
    cache = LatentCache.checked(stored, latent, size, may_lack_tail=is_unrotated)
    if (name.startswith("fp8"), has_scales) != (cache.codes > 0, cache.scale_block > 0):
        raise ValueError(f"kv_cache_dtype is {name!r}, but kv_cache has rows of {stored.shape[2]} {stored.dtype}")
    return cache


def _append(
    cache: LatentCache, slots: NDArray[Any], scale: Any, least_amax: float, skipped: int, *parts: NDArray[Any]
) -> None:
    if len(slots):
        check_append(slots, cache, (scale,), skipped)
    for piece in pieces(slots.shape, cache.head_size):
        if (stored := (slots[piece] >= 0) & (slots[piece] != skipped)).any():
            rows = np.concatenate([part[piece][stored] for part in parts], axis=1)
            rows = np.pad(rows, ((0, 0), (0, cache.head_size - rows.shape[1])))
            cache.write(np.divmod(slots[piece][stored].astype(np.int64), cache.shape[1]), rows, scale, least_amax)
