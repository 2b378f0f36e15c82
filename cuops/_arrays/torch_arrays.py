"""PyTorch tensors. Importing this module imports PyTorch."""

from __future__ import annotations

from collections.abc import Hashable

import torch

from cuops._arrays.layout import Layout
from cuops._arrays.library import HOST, Array, Description, Library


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
        return (array.dtype, array.device, array.shape, array.stride(), alignment, array.requires_grad), address

    def describe(self, name: str, array: Array) -> Description:
        device = array.device
        if device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on the device {device}, but needs to be on a CUDA GPU or the CPU")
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
