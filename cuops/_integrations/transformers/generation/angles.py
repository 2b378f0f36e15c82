"""The cosines and sines of a round's steps, which the model's own rotary embedding computes ahead and all at once.

That takes a dozen small kernels out of each step, and with them the wait for the GPU that some rope types have.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from cuops._integrations.transformers import internals
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.generation.fusion import Angles
from cuops._integrations.transformers.probing import Unsuited


def is_rotary_embedding(module: Any) -> bool:
    return "rope_type" in vars(module)


def steps_with_one_table(module: Any, position: int) -> float:
    """The number of steps before the frequencies change. `position` is the highest one of the first step."""
    steps, kinds = float("inf"), module.rope_type if isinstance(module.rope_type, dict) else {None: module.rope_type}
    for layer_type, kind in kinds.items():
        if "dynamic" in kind:
            steps = min(steps, module.original_max_seq_len - 1 - position)
            if steps <= 0:
                raise Unsuited("its rotary frequencies change with every token at this length")
        elif kind == "longrope":
            parameters = module.config.rope_parameters
            end = parameters.get(layer_type, parameters)["original_max_position_embeddings"]
            steps = min(steps, end - position) if position < end else steps
    return steps


def _table(module: Any, x: Any, positions: torch.Tensor, steps: int, *arguments: Any, **options: Any) -> Any:
    ahead = positions + torch.arange(steps, device=positions.device)
    found = module(x, ahead, *arguments, **options)
    if not (isinstance(found, tuple) and len(found) == 2 and found[0].shape[:-1] == ahead.shape):
        raise Unsuited("its rotary embedding gives something other than cosines and sines")
    table = torch.stack(found).flatten(1, 2)
    return table, torch.equal(*table.chunk(2, -1))


def with_tables(model: Any, embeddings: dict[str, Any], positions: torch.Tensor, rows: torch.Tensor, steps: int) -> Any:
    """A shallow copy of the model, whose rotary embeddings look their results up.

    Args:
        embeddings: By their names in the model.
        positions: `[B, 1]`: the step's positions.
        rows: `[B]`: `steps` times the sequence, plus the step.
    """
    tables: dict[Any, Any] = {}

    def look_up(module: Any, x: Any, position_ids: Any, *arguments: Any, **options: Any) -> Any:
        if type(position_ids) is not Deferred or position_ids.value.plain is not positions:
            return module(x, position_ids, *arguments, **options)
        step, key = position_ids.step, (module, x.dtype, *arguments, *options.items())
        if key not in tables:
            like = positions.new_empty(0, dtype=x.dtype)  # all that counts of x
            tables[key] = step.once(lambda: _table(module, like, positions, steps, *arguments, **options))
        table, has_equal_halves = tables[key]
        angles = Angles(table.new_empty((2, step.tokens, table.shape[2])), table, rows, has_equal_halves)
        return tuple([step.wrap(each, angles) for each in angles.out[:, :, None]])

    for name, module in embeddings.items():
        model = _replaced(model, name.split("."), functools.partial(look_up, module))
    return model


def _replaced(module: Any, path: list[str], forward: Any) -> Any:
    """A copy in which the module at the end of the path has another forward."""
    other, children = object.__new__(type(module)), internals.children_of(module)
    vars(other).update(vars(module))
    if path:
        vars(other)[internals.CHILDREN] = {**children, path[0]: _replaced(children[path[0]], path[1:], forward)}
    else:
        vars(other)["forward"] = forward
    return other
