"""RotaryAppend's kernel on a packed QKV buffer, with nothing to append and one rounding, as in vLLM."""

from __future__ import annotations

from dataclasses import dataclass

from cuops._arrays import Layout
from cuops._core import Job, Op, index, read, written
from cuops._ops import checks
from cuops._ops.cache.caches import Append
from cuops._ops.cache.rotary_append import norm_rotate_append
from cuops._ops.rotary.fused import FusedRotary


@dataclass(frozen=True, kw_only=True)
class NormRotary(Op):
    num_heads_q: int
    num_heads_k: int
    num_heads_v: int
    head_dim: int
    eps: float
    is_neox: bool

    _ARGUMENTS = (written("qkv"), read("q_weight"), read("k_weight"), index("position_ids"), read("cos_sin_cache"))

    def __post_init__(self) -> None:
        self._set(
            num_heads_q=checks.integer("num_heads_q", self.num_heads_q, 1),
            num_heads_k=checks.integer("num_heads_k", self.num_heads_k, 0),
            num_heads_v=checks.integer("num_heads_v", self.num_heads_v, 0),
            head_dim=checks.integer("head_dim", self.head_dim, 1),
            eps=checks.float32("eps", self.eps, 0),
            is_neox=checks.flag("is_neox", self.is_neox),
        )

    def _prepare(self, qkv: Layout, query_weight: Layout, key_weight: Layout, positions: Layout, table: Layout) -> Job:
        checks.dtype(qkv, checks.FLOATS)
        heads = checks.heads(qkv, ("T",), self.head_dim, self.num_heads_q + self.num_heads_k + self.num_heads_v)
        checks.index_vector(positions, heads.shape[0])
        rope, _ = FusedRotary(self.head_dim, is_neox=self.is_neox)._rope(positions, table, None)
        query, key = heads.narrow(1, 0, self.num_heads_q), heads.narrow(1, self.num_heads_q, self.num_heads_k)
        return norm_rotate_append(query, query_weight, key_weight, self.eps, rope, Append.nothing(key), round_once=True)
