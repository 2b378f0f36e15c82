"""Which of a model's tensors and options an op can take. For all others, the model's own code runs.

A refusal is the reason for that, in words for the report, or None if there is no reason.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from cuops._arrays.library import NoGradientError
from cuops._core import Op
from cuops._integrations.torch import autograd
from cuops._integrations.transformers.deferred import Deferred
from cuops._integrations.transformers.internals import is_in_a_mode, is_transformed

IN_A_MODE = "a mode of PyTorch's is on, which has to see each operation"
OTHER_ARGUMENTS = "it was called with other arguments than it was probed with"
OTHER_LAYOUT = "its tensors have shapes or strides that the op does not take"
MIXED_DTYPES = "its tensors differ in dtype"
NEEDS_GRADIENT = "autograd asks for a gradient that the op lacks"
_EXPORTED = "autograd records it for torch.export, whose programs cannot take the gradient of an op"

_PLAIN = (torch.Tensor, torch.nn.Parameter, Deferred)
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ARCHS: dict[int, int] = {}
_OLDEST_ARCH = 75


def _arch(gpu: int) -> int:
    if gpu not in _ARCHS:
        major, minor = torch.cuda.get_device_capability(gpu)
        _ARCHS[gpu] = 0 if torch.version.hip else 10 * major + minor
    return _ARCHS[gpu]


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_kernels(gpu: int, least_arch: int) -> bool:
    return _arch(gpu) >= least_arch


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Runs outside the trace, in which PyTorch 2.11's function is also true under torch.compile."""
    return bool(torch.compiler.is_exporting())


def has_ops(tensor: Any) -> bool:
    """Whether cuops runs on the tensor's device."""
    return bool(_has_kernels(tensor.get_device(), _OLDEST_ARCH) if tensor.is_cuda else tensor.is_cpu)


def refusal(first: Any, *others: Any) -> str | None:
    """Refuses all but plain float tensors with contiguous rows, on a device that cuops supports.

    Any tensor but the first may be None.
    """
    for tensor in (first, *[each for each in others if each is not None]):
        if type(tensor) not in _PLAIN:
            return "it is given something other than a plain tensor"
        if tensor.dtype not in _DTYPES:
            return "its dtype is not float16, bfloat16 or float32"
        if tensor.is_nested or tensor.stride()[-1:] != (1,):
            return OTHER_LAYOUT
    if not has_ops(first):
        return "cuops has no kernels for its device"
    return "torch.func, forward-mode autograd or torch.jit.trace is active" if is_transformed() else None


def widens(tensor: Any, other: Any) -> bool:
    """Whether PyTorch would compute with a tensor of 16 bits in the float32 of another, as it does under autocast."""
    return bool(other.dtype == torch.float32 and getattr(tensor, "dtype", None) in _DTYPES[:2])


def products_take(tensor: torch.Tensor) -> bool:
    """Whether the ops with matrix products take its dtype. Tensor cores need 16 bits, and sm_80 for bfloat16."""
    if tensor.is_cpu or tensor.dtype == torch.float16:
        return True
    return bool(tensor.dtype == torch.bfloat16 and _has_kernels(tensor.get_device(), 80))


def linear_refusal(x: Any, *others: Any) -> str | None:
    """Why `DecodeLinear` cannot take these arguments, if it cannot."""
    if reason := refusal(x, *others):
        return reason
    if any([each is not None and each.dtype != x.dtype for each in others]):
        return MIXED_DTYPES
    return None if products_take(x) else "tensor cores do not take its dtype"


def option_refusal(name: str) -> str:
    return f"it has the option {name}, which cuops lacks"


def in_use(options: dict[str, Any], names: Collection[str]) -> list[str]:
    """The options with those names that a call has turned on."""
    return [name for name, value in options.items() if name in names and value is not None and value is not False]


def attempt(
    op: Op,
    values: tuple[Any, ...],
    refuse: Callable[..., str | None],
    formula: autograd.Formula | None = None,
    run_recorded: Callable[..., Sequence[torch.Tensor]] = autograd.run,
) -> Sequence[torch.Tensor] | str:
    """Runs the op and returns its new tensors, or a string that says why it cannot take the values.

    `refuse` gives the usual reasons. To save host time, it sees only a kind of call that has not run. `formula` gives
    a second derivative, and `run_recorded` makes a call that autograd records.
    """
    if is_in_a_mode():
        return IN_A_MODE
    if not is_dynamo_compiling() and (new := op._run_if_known(values)) is not None:
        return new
    if deferred := [value for value in values if type(value) is Deferred]:
        return deferred[0].step.attempt(op, values, refuse)  # type: ignore[no-any-return]
    try:
        if reason := refuse(*values):
            return reason
        if not autograd.is_recording(values):
            return op._run(values)
        if _is_exporting():
            return _EXPORTED
        return run_recorded(op, values, None if is_dynamo_compiling() else formula)
    except NoGradientError:
        return NEEDS_GRADIENT
    except ValueError:  # shapes that only broadcast, or rows that do not start on 16 bytes. Nothing has been written
        return OTHER_LAYOUT
