"""Runs a module's own code on small random inputs, to learn what it computes.

That happens on the CPU and on a stand-in, so the model's weights, device and hooks play no part.
"""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cuops._integrations.transformers.internals import members_of, outside_all_modes


class Unsuited(Exception):
    """Says why a module is left as it is."""


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Within this context, probes draw the same inputs every time, and leave the caller's random state alone."""
    with outside_all_modes(), torch.random.fork_rng([]), torch.inference_mode(False), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            yield


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.float32, device="cpu")


def stand_in(module: Any, *, training: bool = False, **members: Any) -> Any:
    """A module of the same class and settings, without hooks, and with only these parameters and children.

    The other members are placeholders, so that code which uses one of them only if it exists fails too.
    """
    other = object.__new__(type(module))
    vars(other).update({name: value for name, value in vars(module).items() if name != "forward"})
    torch.nn.Module.__init__(other)
    withheld = {name: None if value is None else object() for name, value in members_of(module).items()}
    vars(other).update(withheld, training=training, **members)
    return other


def numbers_of(module: Any) -> list[float]:
    """The settings that might be an epsilon or a limit."""
    return [value for value in vars(module).values() if type(value) in (int, float) and 0 <= value < 1e30]


def takes_one_input(method: Callable[..., Any]) -> bool:
    parameters = list(inspect.signature(method).parameters.values())
    return len(parameters) == 2 and parameters[1].kind is inspect.Parameter.POSITIONAL_OR_KEYWORD


def outcome(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The result of a call on copies of the tensors. None if it raises, as code that expects other inputs may."""
    try:
        return function(*[each.clone() if torch.is_tensor(each) else each for each in arguments], **options)
    except Exception:
        return None


def agree(own: Any, ours: torch.Tensor, tolerance: float = 1e-5) -> bool:
    """Whether they are equal up to a few roundings of float32, relative to the largest element of each row."""
    if not isinstance(own, torch.Tensor) or (own.shape, own.dtype) != (ours.shape, ours.dtype):
        return False
    return bool(((own - ours).abs() <= tolerance * ours.abs().amax(-1, keepdim=True)).all())
