"""Gaps in PyTorch (2.11 to 2.13) through which a compiled op would reach the wrong elements of a buffer.

To hand a written view to an operator, a graph rebuilds it from its base and its sizes, strides and storage offset.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from cuops._arrays import Layout
from cuops._arrays.numpy_arrays import host_view
from cuops._core import Op
from cuops._integrations.torch import graph

_KNOWS_INPUT_OFFSETS = torch.__version__ >= "2.13"
"""Whether Inductor allows for the offset of an input of the graph that starts inside its buffer."""


def functionalize(written: Sequence[int], mode: Any, operator: Any, types: Any, arguments: Any, options: Any) -> Any:
    """PyTorch's own rule for an operator that writes, but a tensor that it would misplace goes through a copy."""
    written = [slot for slot in written if slot < len(arguments) and arguments[slot] is not None]
    for base in [_base(arguments[slot]) for slot in written]:
        if base.storage_offset() == 0 and graph.may_move(base):
            with mode:
                base.copy_(_copy(base))  # Inductor drops the outer copy, and so the base is in a buffer of its own
    misplaced = [slot for slot in written if _would_be_misplaced(arguments[slot])]
    with mode:
        staged = [_copy(argument) if slot in misplaced else argument for slot, argument in enumerate(arguments)]

    # If a base's old values are still needed, Inductor clones it, and finds a symbolic offset for that only among the
    # call's own arguments. The operator ignores integers that it has no use for.
    offsets = [_base(staged[slot]).storage_offset() for slot in written]
    staged[1] = [*staged[1], *(offset for offset in offsets if isinstance(offset, torch.SymInt))]
    result = mode.__torch_dispatch__(operator, types, tuple(staged), options)
    if call := graph.latest_call(operator):
        graph.spell_out_offsets(call)
        if not _KNOWS_INPUT_OFFSETS:
            graph.count_from_bases(call)

    with mode:
        for slot in misplaced:
            arguments[slot].copy_(staged[slot])
    return result


def _would_be_misplaced(tensor: Any) -> bool:
    if free_unbacked_symbols(tensor.storage_offset()):  # it depends on data, so it does not follow from the sizes
        return True
    base = _base(tensor)
    if graph.is_part_of_another(base):
        return True
    if base.storage_offset() == 0:
        return False
    # An input that starts inside its buffer. Its offset is counted twice in a plain slice of it, or else in any view.
    is_counted_twice = base is not tensor and (tensor.ndim == base.ndim or not _KNOWS_INPUT_OFFSETS)
    return is_counted_twice or graph.may_move(base)


def _base(tensor: Any) -> Any:
    """What the graph knows `tensor` to be a view of, or else itself."""
    base = torch._higher_order_ops.auto_functionalize.get_base(tensor)
    return tensor if base is None else base


def _contiguous_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


# An operator, because Inductor would optimise a plain clone away.
_copy = torch.library.custom_op("cuops::copy", _contiguous_copy, mutates_args=())
_copy.register_fake(_contiguous_copy)


def with_reads_apart(op: Op, values: list[Any]) -> tuple[Any, ...]:
    """The values, with a copy of each tensor that is only read and shares elements with a written one.

    Inductor removes a clone, such as `value = key.clone()`, without seeing that the one call reads it and writes `key`.
    """
    written = [slot for slot in op._written(values) if values[slot] is not None]
    buffers = [value.untyped_storage() if isinstance(value, torch.Tensor) else None for value in values]
    for target in written:
        for slot, buffer in enumerate(buffers):
            if buffer is not buffers[target] or slot in written:
                continue
            a, b = (_geometry(values[each]) for each in (target, slot))
            if _overlap(a, b) and not (a == b and op._ARGUMENTS[slot].name in op._ARGUMENTS[target].may_be):
                values[slot], buffers[slot] = values[slot].clone(), None
    return tuple(values)


def _geometry(tensor: Any) -> tuple[Any, ...]:
    return tensor.itemsize, tuple(tensor.shape), tensor.stride(), tensor.storage_offset()


@functools.lru_cache(maxsize=256)  # each layer of a step asks the same
def _overlap(*geometries: tuple[Any, ...]) -> bool:
    anywhere = 2**32  # NumPy only compares the addresses
    a, b = (host_view(Layout("", "", size, *axes), anywhere + offset * size) for size, *axes, offset in geometries)
    return np.may_share_memory(a, b, max_work=1000)  # type: ignore[arg-type]
