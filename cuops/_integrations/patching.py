"""`cuops.patch`, `unpatch` and `report`, which import transformers only when they are given one of its models."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any

from cuops._arrays import derives_from
from cuops._ops import checks

# The ops of a patched model have to exist by the time that PyTorch's operators are registered.
from cuops._ops.layer import cross_entropy, decode_linear, head_major  # noqa: F401
from cuops._ops.rotary import by_token  # noqa: F401

if TYPE_CHECKING:
    from cuops._integrations.transformers.report import Report

_MAJOR, _OLDEST_MINOR = 5, 4
"""Of transformers. Earlier releases call their mask functions with other arguments."""
SUPPORTED = f"transformers>={_MAJOR}.{_OLDEST_MINOR},<{_MAJOR + 1}"


def check_version(version: str) -> None:
    major, minor = map(int, re.findall(r"\d+", version)[:2])
    if major != _MAJOR or minor < _OLDEST_MINOR:
        raise ImportError(f"transformers has version {version}, but cuops needs {SUPPORTED}: pip install '{SUPPORTED}'")


def _outermost_models(thing: Any) -> list[Any]:
    if derives_from(thing.__class__, "transformers.modeling_utils.PreTrainedModel"):
        return [thing]
    if derives_from(thing.__class__, "transformers.pipelines.base.Pipeline"):
        return _outermost_models(thing.model)
    if derives_from(thing.__class__, "torch.nn.modules.module.Module"):
        return [model for child in thing.children() for model in _outermost_models(child)]
    return []


def _models_in(model: object) -> list[Any]:
    if not (models := _outermost_models(model)):
        raise TypeError(
            f"model is a {type(model).__name__}, but needs to be a transformers PreTrainedModel, "
            "a pipeline, or a module that holds such a model, as a PEFT model does"
        )
    check_version(sys.modules["transformers"].__version__)
    return models


def patch(model: Any, *, generate: bool = True) -> Report:
    """Makes one transformers model use cuops for its attention, rotary embedding, norms and gated activations.

    Its loss and its LoRA adapters then make no float32 copies of large tensors, and its `generate` decodes greedily or
    samples with one replay of a CUDA graph for each token.

    A module is replaced only if its own forward gives the same result, up to rounding. The weights, the config and
    other instances do not change. The model trains in cuops too. Wherever cuops cannot be sure of giving that result,
    or its gradient, the model's own code runs.

    Args:
        model: A `PreTrainedModel`, a pipeline, or a module that holds a model, such as a PEFT model or a compiled one.
        generate: With False, `generate` keeps transformers' own loop.

    Returns:
        A report. `report.replaced` counts the modules under "attention", "rotary", "norm" and "activation", and
        `print(report)` also counts the loss and the adapters, and says what was left, and why.
    """
    models = _models_in(model)
    from cuops._integrations.transformers.patch import apply

    apply(models, checks.flag("generate", generate))
    return report(model)


def unpatch(model: Any) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    models = _models_in(model)
    from cuops._integrations.transformers.patch import restore

    restore(models)


def report(model: Any) -> Report:
    """What a patched model has run since the patch.

    Returns:
        A report like that of `patch`. `report.ran` and `report.fell_back` count the eager calls of each kind that ran
        in cuops and in the model's own code, and `print(report)` gives the reason for each fallback.
    """
    models = _models_in(model)
    from cuops._integrations.transformers.report import report_on

    return report_on(models)
