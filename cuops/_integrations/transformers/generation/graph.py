"""A step as a CUDA graph.

`torch.cuda.CUDAGraph` would do, but it makes other threads' random numbers fail while it captures, does not recover
from a capture that fails, and leaves new memory reserved each time.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch

from cuops._integrations.transformers import internals
from cuops._runtime.device import DEVICES
from cuops._runtime.graphs import Graph, new_stream
from cuops._runtime.pdl import releasing_early

_MOST_KEPT_BYTES = 128 * 2**20
_NEVER_COLLECTED: list[object] = []
"""Every owner of a pool. Ctrl-C can orphan one, and collecting it during a later capture would abort the process."""
_LOCK = threading.Lock()
"""PyTorch cannot free a pool while any thread allocates from one."""


class _Workspace:
    """A stream to capture on, and the memory of a graph's own arrays. One graph at a time has it."""

    def __init__(self, device: torch.device) -> None:
        _NEVER_COLLECTED.append(self)
        self.stream = torch.cuda.ExternalStream(new_stream(device.index), device)
        self.pool, self.size = None, 0


_IDLE: dict[torch.device, list[_Workspace]] = defaultdict(list)


@functools.cache
def _let_synchronize_wait_for_captures() -> None:
    """CUDA fails a call that synchronizes a whole device while any thread captures, and fails the capture too."""
    internals.guard_device_synchronize(
        lambda index: DEVICES[index].capture_lock if index in DEVICES else contextlib.nullcontext()
    )


def _reserved(device: torch.device) -> int:
    return int(torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["current"])


@contextlib.contextmanager
def captured(device: torch.device, record: Callable[[Any], None]) -> Iterator[Callable[[], None]]:
    """Gives a function that queues all that `record` has launched. `record` is given the `once` of a `Step`."""
    stream, kept = torch.cuda.current_stream(device), []

    def once(function: Callable[[], Any]) -> Any:
        with torch.cuda.stream(stream):
            kept.append(function())
        return kept[-1]

    with _LOCK:
        _let_synchronize_wait_for_captures()
        place = _IDLE[device].pop() if _IDLE[device] else _Workspace(device)
    graph = Graph(device.index)
    try:
        with _LOCK, torch.cuda.stream(place.stream):
            place.pool, before = place.pool or torch.cuda.MemPool(), _reserved(device)
            try:
                with torch.cuda.use_mem_pool(place.pool), graph.capturing(place.stream.cuda_stream), releasing_early():
                    record(once)
            finally:
                place.size += max(_reserved(device) - before, 0)
        yield lambda: graph.launch(stream.cuda_stream)
    finally:
        stream.synchronize()
        graph.close()
        with _LOCK:
            if place.size > _MOST_KEPT_BYTES:
                place.pool, place.size = None, 0
            _IDLE[device].append(place)
