"""Finds the rope parameters in a config.

They are written in three ways: ``rope_theta`` beside a ``rope_scaling`` block, one ``rope_parameters`` block, or a
``rope_parameters`` with a block for each kind of layer. Each comes out as one ``Block`` per rope of the model.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cuops._rope_spec.family import ALL, Family, Rope
from cuops._rope_spec.keys import Keys, first_given, short

_ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class Block:
    """The parameters of one rope: its own ``keys``, with the ``model``'s top-level keys to fall back on."""

    keys: Keys
    model: Keys
    rope: Rope
    is_only: bool  # transformers reads a few keys only where the model has a single rope.
    needs_theta: bool  # transformers wrote the block, and so gave it a theta, unless it was replaced since.

    def rope_type(self, formulas: Mapping[str, str]) -> str:
        """The name of the formula that the block asks for."""
        given = [key for key in ("rope_type", "type") if self.keys.has(key)]
        names = [self.keys.text(key) for key in given] or ["default"]
        if names[0] not in formulas:
            known = list(formulas)
            raise ValueError(
                f"{self.keys.name(given[0])} is the unknown rope type {short(names[0])}; known are {known}"
            )
        if formulas.get(names[-1]) != formulas[names[0]]:
            self.keys.note_ignored("type", f"{self.keys.name('rope_type')} = {names[0]!r} takes precedence")
        return formulas[names[0]]

    def theta(self, *, default_is_sure: bool) -> float:
        # The top-level keys stay unread if the block has a theta, as they may be meant for another block.
        found = None if self.rope.theta_keys_win else first_given((self.keys, "rope_theta"))
        found = found or first_given(*((self.model, key) for key in self.rope.theta_keys))
        theta = found[0].number(found[1]) if found else self.rope.theta or self.keys.number("rope_theta")
        if found and self._is_written(*found):
            return theta

        name = next(iter(self.rope.theta_keys), "rope_theta")
        is_null = self.keys.is_null("rope_theta") or any(map(self.model.is_null, self.rope.theta_keys))
        if self.needs_theta:
            self.model.notes.append(
                f"config has no value for rope_theta; {theta:g} is assumed. Assigning rope_scaling or rope_parameters "
                "to a config object drops the model's own, so put rope_theta into the assigned dict"
            )
        elif not found and (is_null or not default_is_sure):
            self.model.notes.append(f"config has no value for {name}; {theta:g} is assumed")
        if not (found or self.rope.theta_keys) and self.model.values.get("rope_theta") not in (None, theta):
            layers = "" if self.is_only else " in some layers"
            self.model.note_ignored("rope_theta", f"the model uses {theta:g}{layers}")
        return theta

    def _is_written(self, keys: Keys, key: str) -> bool:
        """Whether a value is the config's own, and neither a default nor part of a default block."""
        has_block = self.model.gives("rope_parameters") or self.model.gives("rope_scaling")
        return keys.gives(keys.spelling(key)) and (keys is self.model or has_block)

    def max_length(self) -> int:
        return self.model.integer("max_position_embeddings")

    def original_length(self) -> int:
        """The context length before it was extended."""
        places = [(self.model, _ORIGINAL_LENGTH)] if self.is_only else []
        found = first_given(*places, (self.keys, _ORIGINAL_LENGTH))
        length = found[0].integer(found[1], low=2) if found else self.model.integer("max_position_embeddings", low=2)
        if self.model.values.get(_ORIGINAL_LENGTH) not in (None, length):
            self.model.note_ignored(_ORIGINAL_LENGTH, "this model reads it only inside its rope parameters")
        return length

    def truncates(self) -> bool:
        """Whether YaRN's ramp starts and ends on whole pairs."""
        return self.keys.flag("truncate", default=True) if self.is_only else True


def read_blocks(
    config: Keys, model: Keys, family: Family, used: Collection[str | None]
) -> tuple[dict[str, Block], Keys]:
    """Return the block of each rope that is not switched off, and the object that held them."""
    ropes = family.ropes
    # Either rope_scaling adds to some blocks of rope_parameters, or it replaces the whole.
    scaling_updates = bool(family.scaled) and family.flat_ropes is None
    given = _given_block(model, scaling_updates)
    sections: dict[str, Keys | None]
    if ALL in ropes:
        if given.is_nested():
            raise ValueError(f"{given.path[:-1]} has a block per layer type, but this model takes one for all layers")
        sections = {ALL: given}
    elif family.flat_ropes is not None and not any(name in given.values for name in ropes):
        ropes = family.flat_ropes
        sections = {name: given if name in family.scaled else given.child(name, {}) for name in ropes}
    elif scaling_updates:
        sections = {name: _updated_section(model, given, name, family) for name in ropes}
    else:
        if missing := [name for name in ropes if name in used and name not in given.values]:
            raise ValueError(f"{given.path[:-1]} must have a block for each layer type, and lacks {short(missing)}")
        sections = {name: given.section(name) for name in ropes}

    blocks, is_saved = {}, config.gives("transformers_version") and "rope_parameters" in model.values
    for name, keys in sections.items():
        if keys is not None:
            keys.defaults = ropes[name].defaults
            blocks[name] = Block(keys, model, ropes[name], is_only=name == ALL, needs_theta=is_saved and name in used)
    return blocks, given


def _given_block(model: Keys, scaling_updates: bool) -> Keys:
    scaling = model.section("rope_scaling")
    parameters = model.section("rope_parameters") or model.child("rope_parameters", {})
    if scaling is None or not scaling.values or scaling_updates:
        return parameters
    if model.gives("rope_parameters"):
        # Easy to trip over: rope_scaling added to a newer file takes the file's rope_theta away.
        for key in parameters.unread():
            if parameters.values[key] != scaling.values.get(key):
                parameters.note_ignored(key, f"{model.name('rope_scaling')} replaces all of rope_parameters")
    return scaling


def _updated_section(model: Keys, parameters: Keys, name: str, family: Family) -> Keys:
    section = parameters.section(name) or parameters.child(name, {})
    scaling = model.section("rope_scaling")
    if name not in family.scaled or scaling is None or not scaling.values:
        return section
    update = {key: value for key, value in scaling.values.items() if value is not None}
    if "type" in update and "rope_type" not in update:
        # The file's meaning is plain, so it is followed, but a comparison with transformers will fail.
        update["rope_type"] = update["type"]
        model.notes.append(
            f"{scaling.name('type')} is taken as rope_type, but transformers 5.27 overlooks that spelling "
            "for this model; rename the key to make the two agree"
        )
    for key in update:
        first_given((scaling, key), (section, key))
    return model.child("rope_scaling", {**section.values, **update})
