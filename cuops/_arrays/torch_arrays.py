"""PyTorch tensors. Importing this module imports PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _detect_infra_mode

from cuops._arrays.layout import Layout
from cuops._arrays.library import (
    HOST,
    Allocator,
    Array,
    Bind,
    Description,
    Expected,
    Library,
    NoGradientError,
    tuple_source,
)


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The allocator that Inductor's generated code uses. It bypasses the dispatcher, and only works on the current GPU.
_EMPTY_ON_CURRENT_GPU = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)


def _empty_on_gpu(dtype: torch.dtype, device: int, shape: Sequence[int], strides: Sequence[int]) -> Array:
    if _EMPTY_ON_CURRENT_GPU and torch._C._cuda_getDevice() == device:
        return _EMPTY_ON_CURRENT_GPU(tuple(shape), tuple(strides), dtype)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def is_watched() -> bool:
    """Whether a mode, a tracer or a transform of torch.func expects to see every operation on a tensor."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
        or torch._C._is_tracing()
        or torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.FuncTorchDynamicLayerFrontMode)
    )


def is_recording_a_graph() -> bool:
    keys = torch._C._TorchDispatchModeKey
    return _detect_infra_mode(keys.PROXY) is not None or torch._C._get_dispatch_mode(keys.FAKE) is not None


def _refuse_unusual(name: str, tensor: Array) -> None:
    """Refuses tensors whose values are not simply the bytes at their address."""
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on the device {tensor.device}, but needs to be on a CUDA GPU or the CPU")
    for is_unusual, what, method in (
        (tensor.is_neg(), "a negated view", "resolve_neg"),
        (tensor.is_conj(), "a conjugated view", "resolve_conj"),
        (tensor.is_quantized, "a quantised tensor", "dequantize"),
    ):
        if is_unusual:
            raise ValueError(f"{name} is {what}, but needs its values in memory: call {method}() on it")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise NoGradientError(f"{name} has a tangent, but cuops has no forward-mode gradient: pass its primal")


class TorchLibrary(Library):
    # The public functions wrap these two. The one for streams takes as long as all the rest of a call.
    stream = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream))
    mark_written = staticmethod(getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version))
    is_recording = staticmethod(torch.is_grad_enabled)
    address_source = "{}.data_ptr()"
    stride_source = "{}.stride()[{}]"

    def describe(self, name: str, array: Array) -> Description:
        _refuse_unusual(name, array)
        layout = tensor_layout(name, array, array.data_ptr())
        last = array.storage_offset() + sum((n - 1) * step for n, step in zip(array.shape, array.stride(), strict=True))
        needed, size = (last + 1) * layout.itemsize, array.untyped_storage().nbytes()
        if layout.size and (needed > size or not layout.address):
            raise ValueError(f"{name} has had its storage freed or shrunk to {size} bytes, but needs {needed}")
        device = array.device
        return Description(layout, HOST if device.type == "cpu" else device.index, True, array.requires_grad)

    def kind(self, array: Array) -> Hashable:
        # The tensor's dispatch keys identify every unusual kind of tensor, and the thread's keys every mode.
        state = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
        keys = [each.raw_repr() for each in (torch._C._dispatch_keys(array), *state)]
        return array.dtype, array.device, array.requires_grad, *keys

    def is_tracing(self) -> bool:
        return is_watched() and (torch._C._is_tracing() or is_recording_a_graph())

    def allocator(self, dtype: str, device: int) -> Allocator:
        if device == HOST:
            return functools.partial(torch.empty_strided, dtype=getattr(torch, dtype), device="cpu")
        return functools.partial(_empty_on_gpu, getattr(torch, dtype), device)

    def scratch(self, size: int, device: int) -> tuple[object, int]:
        memory = _empty_on_gpu(torch.uint8, device, (size,), (1,))
        return memory, memory.data_ptr()

    def conditions(self, arrays: Sequence[Expected], bind: Bind) -> list[str]:
        if is_watched():
            return ["False"]  # or else the calls that this mode has to see would match as well
        first: dict[int, Expected] = {}
        # PyTorch's guard notices tracers and transforms, but not a dispatch mode or a tangent.
        conditions = [f"not {bind(torch._C._len_torch_dispatch_stack)}()", f"{bind(forward_ad)}._current_level < 0"]
        if any(array.example.requires_grad for array in arrays):
            conditions.append(f"not {bind(torch.is_grad_enabled)}()")
        for array in arrays:
            if first.setdefault(id(array.example), array) is array:
                conditions.append(_storage_condition(array))
            else:
                conditions.append(f"{array.variable} is {first[id(array.example)].variable}")
        return conditions + self._guard_conditions(list(first.values()), bind)

    def _guard_conditions(self, arrays: Sequence[Expected], bind: Bind) -> list[str]:
        # The guard of torch.compile compares all of `kind`, the shapes and the strides of distinct tensors in C++, in
        # the time that Python takes to read two shapes. It is private, so it may be gone or take other arguments.
        try:
            guard = torch._C._dynamo.guards.TensorGuards(
                *[array.example for array in arrays],
                dynamic_dims_sizes=[_fixed(array.shape) for array in arrays],
                dynamic_dims_strides=[_fixed(array.strides) for array in arrays],
            )
        except (AttributeError, TypeError):
            return super().conditions(arrays, bind)
        # The guard would abort the process on a nested tensor. That has no shape, so one that was read rules it out.
        dense = [f"not {array.variable}.is_nested" for array in arrays if None not in _fixed(array.shape)]
        return [*dense, f"{bind(guard.check)}({', '.join(array.variable for array in arrays)})"]

    def _sizes_condition(self, array: Expected) -> str:
        name = array.variable
        return f"{name}.shape == {tuple_source(array.shape)} and {name}.stride() == {tuple_source(array.strides)}"


def _fixed(sizes: Sequence[int | str]) -> list[int | None]:
    return [None if isinstance(size, str) else size for size in sizes]


def _storage_condition(array: Expected) -> str:
    """Source that checks that the last element lies within the storage, which may have been resized under a view."""
    name, terms, fixed = array.variable, "", 1
    for length, stride in zip(array.shape, array.strides, strict=True):
        if isinstance(stride, str):
            terms += f" + ({length} - 1) * {stride}"
        elif isinstance(length, str):
            terms, fixed = f"{terms} + {length} * {stride}", fixed - stride
        else:
            fixed += (length - 1) * stride
    end = f"({name}.storage_offset(){terms}{f' + {fixed}' * bool(fixed)}) * {array.example.itemsize}"
    return "True" if 0 in array.shape else f"{end} <= {name}.untyped_storage().nbytes()"


def tensor_layout(name: str, tensor: Array, address: int = 0) -> Layout:
    dtype = tensor.dtype
    return Layout(name, str(dtype)[len("torch.") :], dtype.itemsize, tuple(tensor.shape), tensor.stride(), address)


def holds_own_data(kind: type) -> bool:
    """False for subclasses that only stand for data, such as fake and distributed tensors."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


TORCH = TorchLibrary()
