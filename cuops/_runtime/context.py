"""Which CUDA context a call into the driver is made in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from cuops._runtime import driver

_FIRST_WITH_GREEN_CONTEXTS = 12040


class Context:
    """A GPU's primary context, which CuPy, PyTorch and the others share, and in which kernels are loaded."""

    def __init__(self, index: int) -> None:
        import cupy

        self.index, self.handle = index, int(driver.call("cuDevicePrimaryCtxRetain", index))
        self.current, self._default_index = cupy.cuda.driver.ctxGetCurrent, cupy.cuda.runtime.getDevice

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this context current, since a new thread has none, and any thread may be on another GPU."""
        if not self.current() and self._default_index() == self.index:
            # It stays current, as after a call of the CUDA runtime. CuPy looks for a context only once in a thread.
            driver.call("cuCtxSetCurrent", self.handle)
        driver.call("cuCtxPushCurrent", self.handle)
        try:
            yield
        finally:
            driver.call("cuCtxPopCurrent")

    @contextlib.contextmanager
    def in_callers_order(self) -> Iterator[None]:
        """For queueing work on a stream. Each context has its own default stream, so the caller's context matters."""
        if self.current() == self.handle:
            yield
        elif not self._is_on_this_gpu():
            with self.entered():
                yield
        elif self._is_green():  # a green context shares the primary context's kernels
            yield
        else:
            driver.call("cuCtxSynchronize")
            with self.entered():
                yield
                driver.call("cuCtxSynchronize")

    def _is_on_this_gpu(self) -> bool:
        status, device = driver.bindings().cuCtxGetDevice()
        return not status and int(device) == self.index

    def _is_green(self) -> bool:
        if driver.call("cuDriverGetVersion") < _FIRST_WITH_GREEN_CONTEXTS:
            return False
        status, green = driver.bindings().cuStreamGetGreenCtx(0)
        return not status and int(green) != 0
