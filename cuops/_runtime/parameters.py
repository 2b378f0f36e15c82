"""A plan's arguments as the bytes of the kernel's parameter struct."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Mapping, Sequence

from cuops._arrays import Layout
from cuops._runtime.driver import encode_tensor_map
from cuops._runtime.faults import IndexRule
from cuops._runtime.plan import Argument, TensorMap

_MAP_WORDS = 16


class Parameters:
    """The struct with all but the addresses filled in, since only those change between calls with one plan."""

    __slots__ = ("_maps", "_pointers", "_words")

    def __init__(self, arguments: Sequence[Argument], slots: Mapping[str, int], fault_record: int) -> None:
        """`slots` says where each array's address will be in the list that `pack` gets."""
        words: list[int] = []
        self._pointers: list[tuple[int, int, int]] = []
        self._maps: list[tuple[int, int, TensorMap]] = []
        for argument in arguments:
            if isinstance(argument, int):
                words.append(argument)
            elif isinstance(argument, Layout):
                self._pointers.append((len(words), slots[argument.name], argument.offset))
                words += (0, *argument.strides[:-1])
            elif isinstance(argument, IndexRule):
                words += (fault_record, argument.number)
            elif isinstance(argument, TensorMap):
                self._maps.append((len(words), slots[argument.array.name], argument))
                words += [0] * _MAP_WORDS
            else:
                words.append(int.from_bytes(struct.pack("<f", argument), "little"))
        if self._maps:
            words += [0] * (-len(words) % 8)  # a tensor map aligns the struct, and so its size, to 64 bytes
        self._words = array("q", words)

    def pack(self, addresses: Sequence[int]) -> bytes:
        words = self._words[:]  # a copy, because other threads use this plan too
        for position, slot, offset in self._pointers:
            words[position] = addresses[slot] + offset
        for position, slot, (view, rows) in self._maps:
            encoded = encode_tensor_map(addresses[slot] + view.offset, view.shape, view.strides, rows)
            words[position : position + _MAP_WORDS] = encoded
        return words.tobytes()
