"""PyTorch tensors. Importing this module imports PyTorch."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import torch

from cuops._arrays.layout import Layout
from cuops._arrays.library import HOST, Array, Description, Library, Matcher, picker


def _public_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


class TorchLibrary(Library):
    graphs_own_memory = True
    # The public functions wrap these two. The one for streams takes as long as all the rest of a call.
    stream = staticmethod(getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream))
    mark_written = staticmethod(getattr(torch._C, "_increment_version", torch.autograd.graph.increment_version))
    is_recording = staticmethod(torch.is_grad_enabled)

    @staticmethod
    def probe(array: Array) -> tuple[Hashable, int]:
        address = array.data_ptr()
        alignment = address & 15 if address else None
        key = array.dtype, array.device, array.shape, array.stride(), alignment, array.requires_grad, array.is_neg()
        return key, address

    def address(self, array: Array) -> int:
        return array.data_ptr()  # type: ignore[no-any-return]

    def matcher(self, present: dict[int, Array], absent: Sequence[int]) -> Matcher | None:
        # The guard of torch.compile compares dtype, device, shape, strides and the flags of all tensors in C++,
        # in the time that Python takes to read those of one. It is private, so it may be gone or take other arguments.
        try:
            guard = torch._C._dynamo.guards.TensorGuards
            check = guard(*present.values(), dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        except (AttributeError, TypeError):
            return None
        expected = [(slot, type(tensor), tensor.data_ptr() & 15) for slot, tensor in present.items()]
        tensors, zeros = picker(list(present)), [0] * (len(present) + len(absent))

        def match(arrays: tuple[Array, ...]) -> list[int] | None:
            for slot in absent:
                if arrays[slot] is not None:
                    return None
            addresses = zeros.copy()
            for slot, kind, misalignment in expected:
                tensor = arrays[slot]
                # The guard must not meet a tensor without strides. Those are nested, or else raise in data_ptr().
                if type(tensor) is not kind or tensor.is_nested:
                    return None
                address = addresses[slot] = tensor.data_ptr()
                if address & 15 != misalignment or not address:
                    return None
            return addresses if check(*tensors(arrays)) else None

        return match

    def describe(self, name: str, array: Array) -> Description:
        device = array.device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on the device {device}, but needs to be on a CUDA GPU or the CPU")
        if array.is_neg():
            raise ValueError(f"{name} is a negated view, but needs its values in memory: call resolve_neg() on it")
        layout = tensor_layout(name, array, array.data_ptr())
        if layout.size and not array.data_ptr():
            raise ValueError(f"{name} has had its storage freed, but needs memory for its {layout.size} elements")
        return Description(layout, HOST if device.type == "cpu" else device.index, True, array.requires_grad)

    def empty(self, layout: Layout, device: int) -> Array:
        where = "cpu" if device == HOST else device
        return torch.empty_strided(layout.shape, layout.strides, dtype=getattr(torch, layout.dtype), device=where)


def tensor_layout(name: str, tensor: Array, address: int = 0) -> Layout:
    dtype = tensor.dtype
    return Layout(name, str(dtype)[len("torch.") :], dtype.itemsize, tuple(tensor.shape), tensor.stride(), address & 15)


def holds_own_data(kind: type) -> bool:
    """False for subclasses that only stand for data, such as fake and distributed tensors."""
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # type: ignore[attr-defined]


TORCH = TorchLibrary()
