"""Which of a model's tensors an op can take. For all others, the model's own code runs."""

from __future__ import annotations

import torch
from torch.autograd import forward_ad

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


def ops_take(*tensors: torch.Tensor) -> bool:
    """Whether they are ordinary floats with contiguous rows, on a device that cuops has, and need no gradient."""
    recording = torch.is_grad_enabled()
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.dtype not in _DTYPES or (recording and tensor.requires_grad):
            return False
        if tensor.is_nested or tensor.stride()[-1:] != (1,):
            return False
    first = tensors[0]
    return (_has_kernels(first.get_device(), _OLDEST_ARCH) if first.is_cuda else first.is_cpu) and not is_transformed()


def attention_takes(query: torch.Tensor) -> bool:
    """Of a tensor that other ops take. Tensor cores need 16 bits, and for bfloat16, sm_80."""
    if query.is_cpu or query.dtype == torch.float16:
        return True
    return bool(query.dtype == torch.bfloat16 and _has_kernels(query.get_device(), 80))
