"""`cuops.patch` and `cuops.unpatch`, which import transformers only when they are given one of its models."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

# The ops of a patched model have to exist by the time that PyTorch's operators are registered.
from cuops._ops.layer import decode_mlp, head_major  # noqa: F401
from cuops._ops.rotary import by_token  # noqa: F401

if TYPE_CHECKING:
    from cuops._integrations.transformers.report import Report


def _check_model(model: object) -> None:
    modeling = sys.modules.get("transformers.modeling_utils")
    if modeling is None or not isinstance(model, modeling.PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}, but needs to be a transformers PreTrainedModel; "
            "of a wrapper, pass the model inside: a pipeline's .model, PEFT's .get_base_model(), "
            "or the model that was given to torch.compile"
        )


def patch(model: Any) -> Report:
    """Makes one transformers model use cuops for its attention, rotary embedding, norms and gated activations.

    A module is replaced only if its own forward gives the same result, up to rounding. The weights, the `state_dict`
    and other instances do not change. While autograd records, and for a mask or an option that cuops lacks, the model's
    own code runs.

    Returns:
        A report. `report.replaced` counts the modules under "attention", "rotary", "norm" and "activation", and
        `print(report)` also says what was left, and why.
    """
    _check_model(model)
    from cuops._integrations.transformers.patch import apply

    return apply(model)


def unpatch(model: Any) -> None:
    """Undoes `patch`. A model that is not patched stays as it is."""
    _check_model(model)
    from cuops._integrations.transformers.patch import restore

    restore(model)
