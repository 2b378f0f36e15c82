"""RopeSpec: how a model rotates its queries and keys."""

from __future__ import annotations

import operator
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuops._arrays import Array
from cuops._core.intake import copy_like
from cuops._ops.rotary.fused import FusedRotary
from cuops._rope_spec.frequencies import Frequencies
from cuops._rope_spec.keys import Keys
from cuops._rope_spec.resolve import resolve
from cuops._rope_spec.source import ConfigSource, load

_MAX_WARNINGS = 10
_MAX_TABLE_ELEMENTS = 1 << 31
_MAX_POSITIONS = 1 << 53  # Past this, float64 cannot tell neighbouring positions apart.
_CHUNK_ROWS = 256  # Keeps a chunk's complex128 values in the L2 cache, even for heads of 512.


@dataclass(frozen=True, repr=False)
class RopeSpec:
    """The rotary embedding of a Hugging Face model: its table, and the op that applies it.

    Make one with :meth:`from_config`. Specs are immutable, and equal if they rotate alike.

    >>> spec = RopeSpec.from_config({"model_type": "llama", "head_dim": 64, "rope_theta": 500000})
    >>> spec
    RopeSpec(head_size=64, rotary_dim=64, is_neox=True)
    >>> rotary, table = spec.op(), spec.table(4096)
    >>> query, key = np.ones((3, 8, 64), np.float32), np.ones((3, 2, 64), np.float32)
    >>> query, key = rotary(query, key, [0, 1, 2], table)

    Attributes:
        head_size: Elements in a head. For latent attention, in its rotary slice (``qk_rope_head_dim``).
        rotary_dim: How many of them rotate; 0 in a layer without rotation.
        rotary_offset: The first element that rotates.
        is_neox: Whether pair i is elements (i, i + rotary_dim/2), as opposed to (2i, 2i + 1).
        mrope_section: How many pairs follow the time, height and width positions; None without mrope.
        mrope_interleaved: Whether those three take turns, as opposed to coming in runs.
        softmax_scale_factor: What the model multiplies its softmax scale by. The table does not include it.
    """

    head_size: int
    rotary_dim: int
    rotary_offset: int
    is_neox: bool
    mrope_section: tuple[int, int, int] | None
    mrope_interleaved: bool
    softmax_scale_factor: float
    _frequencies: Frequencies
    _inverse: bool = False

    @classmethod
    def from_config(
        cls, config: ConfigSource, *, layer: int | str | None = None, is_neox: bool | None = None
    ) -> RopeSpec:
        """Read a model's config as transformers does, without needing transformers.

        Args:
            config: The path of a ``config.json`` or of its folder, its dict, or a transformers config object.
            layer: A layer's index, or a layer type such as ``"sliding_attention"``. Required where layers differ.
            is_neox: The pairing. Required for an unknown model; for a known one it overrides the model's own, for
                weights that are not in Hugging Face's layout.

        Raises:
            ValueError: The config is broken or incomplete, no spec can describe the model, or ``layer`` or ``is_neox``
                is needed.

        Warns:
            UserWarning: The config has a key that may affect positions, and that had no effect.
        """
        if layer is not None and not isinstance(layer, str):
            layer = _as_int("layer", layer, "an index or the name of a layer type")
        if is_neox is not None and not isinstance(is_neox, bool | np.bool_):
            raise TypeError(f"is_neox must be True, False or None, got {is_neox!r}")

        notes: list[str] = []
        rotation, family = resolve(Keys(load(config, notes), notes), layer, is_neox)
        notes = list(dict.fromkeys(notes))
        if len(notes) > _MAX_WARNINGS:
            notes[_MAX_WARNINGS:] = [f"config has {len(notes) - _MAX_WARNINGS} more keys to warn of"]
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return cls(
            rotation.head_size,
            rotation.rotary_dim,
            rotation.rotary_offset,
            bool(family.is_neox),
            rotation.mrope_section,
            rotation.mrope_interleaved,
            rotation.softmax_scale_factor,
            rotation.frequencies,
            family.inverse,
        )

    def table(self, length: int, *, seq_len: int | None = None, like: Array | None = None) -> Array:
        """Return the ``cos_sin_cache`` of positions 0 to ``length - 1``.

        Args:
            length: The number of rows.
            seq_len: The length of the sequence that the table is for. The dynamic and longrope types change their
                frequencies once a sequence outgrows the trained context, so they need it for any longer table.
            like: An array in whose library and on whose device the table is made. By default it is NumPy's.

        Returns:
            A new float32 array ``[length, rotary_dim]``, cosines then sines, computed in float64 and with the rope
            type's gain included.
        """
        length = _as_count("length", length)
        if length * self.rotary_dim > _MAX_TABLE_ELEMENTS:
            raise ValueError(
                f"length must be at most {_MAX_TABLE_ELEMENTS // self.rotary_dim} with rotary_dim {self.rotary_dim} "
                f"(a table has at most 2^31 elements), got {length}"
            )
        frequencies, gain = self._frequencies.at(length if seq_len is None else _as_count("seq_len", seq_len))
        short, short_gain = self._frequencies.at(0)
        if seq_len is None and not (np.array_equal(frequencies, short) and gain == short_gain):
            raise ValueError(
                f"seq_len is needed for a table of {length} positions, since this model rotates short and long "
                f"sequences differently: pass the length of the sequence, such as seq_len={length}"
            )
        table = _cos_sin(length, frequencies, gain)
        return table if like is None else copy_like("like", like, table)

    def op(self, **options: Any) -> FusedRotary:
        """Return the matching :class:`FusedRotary`. ``options``, such as ``rounding="eager"``, are passed on to it."""
        layout: dict[str, Any] = {
            "is_neox": self.is_neox,
            "rotary_offset": self.rotary_offset,
            "inverse": self._inverse,
            "mrope_section": self.mrope_section,
            "mrope_interleaved": self.mrope_interleaved,
        }
        return FusedRotary(self.head_size, **layout | options)

    def __repr__(self) -> str:
        usual = {"rotary_offset": 0, "mrope_section": None, "mrope_interleaved": False, "softmax_scale_factor": 1}
        shown = ["head_size", "rotary_dim", "is_neox", *(key for key in usual if getattr(self, key) != usual[key])]
        return f"RopeSpec({', '.join(f'{name}={getattr(self, name)!r}' for name in shown)})"


def _cos_sin(length: int, frequencies: NDArray[np.float64], gain: float) -> NDArray[np.float32]:
    pairs = len(frequencies)
    table = np.empty((length, 2 * pairs), np.float32)
    if table.size == 0:
        return table
    # A chunk is the first chunk turned by the angle of its first row. One complex product costs a fraction of a
    # cosine and a sine, and as every chunk starts from the first, no error builds up.
    first_chunk = gain * np.exp(1j * np.outer(np.arange(min(length, _CHUNK_ROWS)), frequencies))
    for start in range(0, length, _CHUNK_ROWS):
        rows = table[start : start + _CHUNK_ROWS]
        turned = first_chunk[: len(rows)] * np.exp(1j * start * frequencies)
        rows[:, :pairs], rows[:, pairs:] = turned.real, turned.imag
    return table


def _as_int(name: str, value: Any, needed: str) -> int:
    if not isinstance(value, bool):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} must be {needed}, got {value!r}")


def _as_count(name: str, value: Any) -> int:
    count = _as_int(name, value, "an integer")
    if not 0 <= count <= _MAX_POSITIONS:
        raise ValueError(f"{name} must be from 0 to 2^53, got {count}")
    return count
