"""What one layer does to a head: which elements turn, and how fast."""

from __future__ import annotations

from dataclasses import dataclass, field

from cuops._rope_spec.blocks import Block
from cuops._rope_spec.families import Family
from cuops._rope_spec.frequencies import FORMULAS, Fixed, Frequencies, latent_softmax_factor, proportional
from cuops._rope_spec.keys import first_given


@dataclass(frozen=True)
class Rotation:
    """Equal for layers that rotate alike. The defaults describe a layer that does not rotate."""

    head_size: int
    rotary_dim: int = 0
    rotary_offset: int = 0
    mrope_section: tuple[int, int, int] | None = None
    mrope_interleaved: bool = False
    softmax_scale_factor: float = 1.0
    frequencies: Frequencies = Fixed(())  # noqa: RUF009 (it is frozen)
    theta: float | None = field(default=None, compare=False)


def read_rotation(block: Block, family: Family, head_size: int) -> Rotation:
    rope_type = block.rope_type(family.type_aliases)
    theta = block.theta()
    if rope_type == "proportional":
        dim = head_size
        frequencies = proportional(block, theta, head_size, _given_fraction(block, family) or family.fraction or 1.0)
    elif rope_type in FORMULAS:
        dim = _rotated_elements(block, family, head_size, rope_type)
        frequencies = FORMULAS[rope_type](block, theta, dim)
    else:
        key = block.keys.name("rope_type" if block.keys.gives("rope_type") else "type")
        raise ValueError(f"{key} is the unknown rope type {rope_type!r}; known are {[*FORMULAS, 'proportional']}")

    rotary_dim = dim + dim % 2  # A fraction that ends inside a pair turns the whole pair.
    if not 0 < rotary_dim <= head_size:
        raise ValueError(
            f"{dim} of a head's {head_size} elements cannot rotate in pairs; "
            f"check {family.head_key or family.width_keys[0]} and {family.rotary_dim_key or 'partial_rotary_factor'}"
        )
    mrope_section, mrope_interleaved = _mrope(block, family, rotary_dim // 2)
    return Rotation(
        head_size,
        rotary_dim,
        rotary_offset=head_size - rotary_dim if family.rotates_tail else 0,
        mrope_section=mrope_section,
        mrope_interleaved=mrope_interleaved,
        softmax_scale_factor=latent_softmax_factor(block) if family.latent and rope_type != "default" else 1.0,
        frequencies=frequencies,
        theta=theta,
    )


def _given_fraction(block: Block, family: Family) -> float | None:
    found = first_given((block.keys, "partial_rotary_factor"), *((block.model, key) for key in family.fraction_keys))
    if found is None:
        return None
    keys, key = found
    if keys.number(key) > 1:
        raise keys.invalid(key, "at most 1")
    return keys.number(key)


def _rotated_elements(block: Block, family: Family, head_size: int, rope_type: str) -> int:
    if family.fraction is None:
        # With the default type these models never look at the fraction, which is then reported as ignored.
        if rope_type != "default":
            _require_whole_head(block, family, head_size)
        return head_size
    fraction = _given_fraction(block, family)
    if fraction is None and family.rotary_dim_key is not None and block.model.has(family.rotary_dim_key):
        return block.model.integer(family.rotary_dim_key, high=head_size)
    return int(head_size * (fraction or family.fraction))


def _require_whole_head(block: Block, family: Family, head_size: int) -> None:
    fraction = _given_fraction(block, family)
    if fraction is None or fraction == 1:
        return
    # Mistral 4 describes its rotary slice a second time, as a fraction of the full query head.
    unrotated = block.model.integer("qk_nope_head_dim", default=0, low=0) if family.latent else 0
    if int((head_size + unrotated) * fraction) != head_size:
        raise ValueError(f"partial_rotary_factor is {fraction:g}, but this model can only rotate whole heads")


def _mrope(block: Block, family: Family, pairs: int) -> tuple[tuple[int, int, int] | None, bool]:
    keys = block.keys
    section, interleaved = family.mrope_section, family.mrope_interleaved
    if (section is not None or family.mrope_from_config) and keys.has("mrope_section"):
        counts = keys.numbers("mrope_section", length=3)
        if not all(count.is_integer() for count in counts):
            raise keys.invalid("mrope_section", "three whole numbers")
        section = (int(counts[0]), int(counts[1]), int(counts[2]))
        if family.mrope_from_config:
            interleaved = keys.flag("mrope_interleaved", default=False)
    if section is None or sum(section) == pairs:
        return section, interleaved
    if not interleaved:
        raise ValueError(f"{keys.name('mrope_section')} must sum to the {pairs} rotated pairs, got {list(section)}")
    # Interleaved, the model hands out every third pair until they run out, and time gets all that is left.
    height, width = min(section[1], (pairs + 1) // 3), min(section[2], pairs // 3)
    return (pairs - height - width, height, width), True
