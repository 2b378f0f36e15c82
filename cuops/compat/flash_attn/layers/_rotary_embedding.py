"""RotaryEmbedding. Importing this module imports PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from cuops.compat.flash_attn.layers import rotary


class RotaryEmbedding(torch.nn.Module):  # type: ignore[misc]
    """Keeps tables for the first `dim` elements of a head, and rotates queries and keys in place.

    With `scale_base` it is xPos, in which queries shrink and keys grow with their position. Models subclass it and read
    its tables, so the private names are upstream's too.
    """

    __module__ = rotary.__name__  # for pickles

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved, self.scale_base = dim, float(base), interleaved, scale_base
        decay = None if scale_base is None else (self._even_elements(device) + 0.4 * dim) / (1.4 * dim)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Tensor = None
        self._sin_cached: Tensor = None
        self._cos_k_cached: Tensor = None
        self._sin_k_cached: Tensor = None

    def _even_elements(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.reciprocal(self.base ** (self._even_elements(device) / self.dim))

    def _has_tables(self, seqlen: int, device: Any, dtype: Any) -> bool:
        table = self._cos_cached
        if table is None or seqlen > self._seq_len_cached or (table.device, table.dtype) != (device, dtype):
            return False
        # Autograd cannot save a table from inference mode. torch.compile cannot ask.
        return not self.training or torch.compiler.is_compiling() or not table.is_inference()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        if self._has_tables(seqlen, device, dtype):
            return
        # Converting a model to 16 bits rounds this buffer too, and with it every angle.
        frequencies = self.inv_freq if self.inv_freq.dtype == torch.float32 else self._compute_inv_freq(device)
        positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
        angles = positions * frequencies
        cos, sin = angles.cos(), angles.sin()
        if self.scale is not None:
            gain = self.scale ** ((positions - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (cos / gain).to(dtype), (sin / gain).to(dtype)
            cos, sin = cos * gain, sin * gain
        self._seq_len_cached, self._cos_cached, self._sin_cached = seqlen, cos.to(dtype), sin.to(dtype)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: Tensor | int = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        """Rotates `qkv` as `apply_rotary_emb_qkv_` does, or else queries `[B, S, H, D]` and `kv` `[B, S, 2, Hk, D]`.

        The tables grow to `max_seqlen`. Without it, they grow to fit an offset that is a number.
        """
        if max_seqlen is None and not isinstance(seqlen_offset, Tensor):
            max_seqlen = qkv.shape[1] + seqlen_offset
        if max_seqlen is not None:
            self._update_cos_sin_cache(max_seqlen, device=qkv.device, dtype=qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, but then the first call needs max_seqlen as well")

        cos, sin, interleaved = self._cos_cached, self._sin_cached, self.interleaved
        cos_k, sin_k = (None, None) if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return rotary.apply_rotary_emb_qkv_(qkv, cos, sin, cos_k, sin_k, interleaved, seqlen_offset, num_heads_q)
        cos_k, sin_k = (cos, sin) if self.scale is None else (cos_k, sin_k)
        kv = rotary.apply_rotary_emb_kv_(kv, cos_k, sin_k, interleaved, seqlen_offset)
        return rotary.apply_rotary_emb(qkv, cos, sin, interleaved, True, seqlen_offset), kv
