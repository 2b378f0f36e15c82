"""Keeps a guest's memory alive until the kernels that use it have run, since its allocator knows nothing of them."""

from __future__ import annotations

import threading
import time
from typing import Any

from cuops._runtime import driver
from cuops._runtime.context import Context

_POLL_SECONDS = 0.01


class Held:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._owners: list[tuple[Any, object]] = []
        self._lock = threading.RLock()  # dropping an owner may run any code
        self._watcher: threading.Thread | None = None
        self.for_graphs: list[object] = []
        """These are never released, since a graph may be replayed at any time."""

    def add(self, owner: object, stream: int) -> None:
        with self._lock, self._context.in_callers_order():
            self.release_finished(at_most=2)  # more than are added, so that a fast loop piles nothing up
            self._owners.append((driver.record_event(stream), owner))
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, name="cuops guests", daemon=True)
                self._watcher.start()

    def release_finished(self, at_most: int | None = None) -> None:
        cuda = driver.bindings()
        with self._lock:
            for entry in self._owners[:at_most]:
                if cuda.cuEventQuery(entry[0])[0] != cuda.CUresult.CUDA_ERROR_NOT_READY:
                    self._owners.remove(entry)
                    cuda.cuEventDestroy(entry[0])

    def _watch(self) -> None:
        """Releases arrays without waiting for another call, since JAX cannot donate an array while it is held."""
        with self._context.entered():
            # In the default mode, querying an event would break a capture in another thread.
            relaxed = driver.bindings().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            driver.call("cuThreadExchangeStreamCaptureMode", relaxed)
            while True:
                time.sleep(_POLL_SECONDS)
                with self._lock:
                    self.release_finished()
                    if not self._owners:
                        self._watcher = None
                        return
