"""What the ops that read a latent cache share."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

from cuops._arrays import Layout
from cuops._core import Job, read
from cuops._ops import checks
from cuops._ops.attention.arguments import aligned_rows, check_rows
from cuops._ops.attention.base import AttentionOp, attention_job
from cuops._ops.attention.latent.cache import MAX_HEAD_SIZE, LatentCache, joined_size
from cuops._ops.attention.problem import LIMIT, Problem, Scoring

QUERY_ARGUMENTS = (read("query"), read("query[1]", optional=True))


@dataclass(frozen=True)
class LatentBase(AttentionOp):
    scale: float
    _: KW_ONLY
    value_size: int = 512
    batch_invariant: bool = False
    portable: bool = False

    def __post_init__(self) -> None:
        self._set(**{name: checks.flag(name, getattr(self, name)) for name in ("batch_invariant", "portable")})
        self._set(scale=checks.float32("scale", self.scale, -3.4e38))
        self._set(value_size=checks.integer("value_size", self.value_size, 64, 512))
        if self.value_size % 64:
            raise ValueError(f"value_size is {self.value_size}, but needs to be a multiple of 64")

    def _scoring(self, causal: bool) -> Scoring:
        return Scoring(self.scale, None, LIMIT, 0 if causal else LIMIT, LIMIT)

    def _queries(self, latent: Layout, rotary: Layout | None) -> tuple[Layout, Layout | None, int]:
        """Checks queries `[..., H, D]`, and returns their two parts and their total size D."""
        checks.dtype(latent, checks.FLOATS)
        if (size := joined_size(latent, rotary)) < self.value_size:
            raise checks.wrong_shape(latent, f"rows of at least value_size, {self.value_size} elements")
        checks.within(f"the number of {latent.name}'s rows", latent.size // latent.shape[-1], 0, LIMIT)
        if rotary is None or size == latent.shape[-1]:  # an empty rotary part counts as absent
            return check_rows(latent, MAX_HEAD_SIZE), None, size
        return check_rows(latent, MAX_HEAD_SIZE), check_rows(rotary, size), size

    @staticmethod
    def _cache(stored: Layout, query: Layout, head_size: int) -> LatentCache:
        cache = LatentCache.checked(stored, query, head_size)
        return cache if cache.scale_block else cache._replace(first=aligned_rows(cache.first, 8 if cache.codes else 16))

    def _job(self, problem: Problem, new: Any, most_queries: int | None = None) -> Job:
        return attention_job(problem, new, most_queries, self.batch_invariant, self.portable)
