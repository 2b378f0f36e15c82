"""Which of a model's tensors an op can take. For all others, the model's own code runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.autograd import forward_ad

from cuops._core import Op

_PLAIN = (torch.Tensor, torch.nn.Parameter)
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


def is_transformed() -> bool:
    """Whether torch.func, forward-mode gradients or torch.jit.trace are at work, none of which an op supports."""
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing())


def ops_take(first: Any, *others: Any) -> bool:
    """Whether they are ordinary floats with contiguous rows, on a device that cuops has, and need no gradient.

    Any but the first may be None.
    """
    recording = torch.is_grad_enabled()
    for tensor in (first, *[each for each in others if each is not None]):
        if type(tensor) not in _PLAIN or tensor.dtype not in _DTYPES or (recording and tensor.requires_grad):
            return False
        if tensor.is_nested or tensor.stride()[-1:] != (1,):
            return False
    return (_has_kernels(first.get_device(), _OLDEST_ARCH) if first.is_cuda else first.is_cpu) and not is_transformed()


def products_take(tensor: torch.Tensor) -> bool:
    """Of a tensor that other ops take. Tensor cores need 16 bits, and for bfloat16, sm_80."""
    if tensor.is_cpu or tensor.dtype == torch.float16:
        return True
    return bool(tensor.dtype == torch.bfloat16 and _has_kernels(tensor.get_device(), 80))


def attempt(op: Op, values: tuple[Any, ...], suits: Callable[..., bool]) -> Sequence[torch.Tensor] | None:
    """The op's new tensors, or None if it cannot take the values. `suits` says so of all that it is likely to meet.

    Decoding is bound by the host, so it is asked only about a kind of call that has not run before.
    """
    if not torch.compiler.is_dynamo_compiling() and (new := op._run_if_known(values)) is not None:
        return new
    try:
        return op._run(values) if suits(*values) else None
    except ValueError:  # shapes that only broadcast, or rows that do not start on 16 bytes. Nothing has been written
        return None
