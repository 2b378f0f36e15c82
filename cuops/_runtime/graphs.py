"""CUDA graphs, for the loop of a patched model's `generate`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from cuops._runtime import driver
from cuops._runtime.device import get_device


def new_stream(index: int) -> int:
    """A stream that does not wait for the default stream, which other threads may use during a capture."""
    with get_device(index).context.entered():
        return int(driver.call("cuStreamCreate", driver.bindings().CUstream_flags.CU_STREAM_NON_BLOCKING))


class Graph:
    def __init__(self, index: int) -> None:
        self._device, self._executable = get_device(index), None

    @contextlib.contextmanager
    def capturing(self, stream: int) -> Iterator[None]:
        """Captures the work that is queued on `stream`. Any thread may compile kernels and allocate meanwhile."""
        cuda, context = driver.bindings(), self._device.context
        with self._device.capture_lock:
            try:
                with context.entered():
                    driver.call("cuStreamBeginCapture", stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
                yield
                with self._ended(stream) as graph:
                    self._executable = driver.call("cuGraphInstantiate", graph, 0)
            except BaseException:  # Ctrl-C can come at any point above, and must not leave the capture open.
                with contextlib.suppress(RuntimeError), self._ended(stream):
                    pass
                raise

    @contextlib.contextmanager
    def _ended(self, stream: int) -> Iterator[Any]:
        with self._device.context.entered():
            graph = driver.call("cuStreamEndCapture", stream)
            try:
                yield graph
            finally:
                driver.call("cuGraphDestroy", graph)

    def launch(self, stream: int) -> None:
        self._device.on_stream(stream, "cuGraphLaunch", self._executable)

    def close(self) -> None:
        if self._executable is not None:
            with self._device.context.entered():
                driver.call("cuGraphExecDestroy", self._executable)
