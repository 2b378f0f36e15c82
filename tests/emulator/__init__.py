"""A GPU that runs the real .cu text on the CPU, under ASan and UBSan.

It plugs in as one more device and array library, so calls reach it through the same checks, plans and parameter packing
as a real GPU. It reports sm_75, so it also runs the conversions that newer GPUs have instructions for.
"""

import os
import subprocess
from array import array
from unittest import mock

from cuops._arrays import register
from cuops._runtime.device import DEVICES
from cuops._runtime.faults import RECORD_BYTES, FaultRecord
from cuops._runtime.plan import Gpu
from emulator.build import build
from emulator.memory import DEVICE, Allocation, EmulatedArray, EmulatedLibrary, bytes_at, views_at


class KernelError(AssertionError):
    """A sanitizer stopped a kernel."""


def _tensor_map(address, shape, strides, rows):
    """The `TensorMap` of hopper.h."""
    return array("q", [address, *shape, *strides, rows] + [0] * 8)


class EmulatedDevice:
    # Few multiprocessors, so that small inputs reach the plans for large ones.
    gpu = Gpu(arch=75, multiprocessors=1)

    def __init__(self):
        self._record = Allocation(RECORD_BYTES)
        self.faults = FaultRecord(self._record.bytes.ctypes.data, self._record.address)
        self.backwards = False
        """Runs blocks and threads last to first. A missing barrier often shows in one order only."""

    def load(self, plan, parameters):
        return build(plan._module), plan, parameters

    def launch(self, launches, addresses, stream):
        record = self._record
        views = [*views_at(addresses), (record.file, record.address, record.size, record.address, record.address + 16)]
        for program, plan, parameters in launches:
            with mock.patch("cuops._runtime.parameters.encode_tensor_map", _tensor_map):
                packed = parameters.pack(addresses)
            constants = dict(plan._module.constants)
            cluster = 2 if constants.get("PAIRED") else constants.get("SPLIT", 1)
            lines = [
                (plan.kernel, *plan.grid[:2], plan.block[0], cluster, int(self.backwards), len(packed), packed.hex()),
                *views,
            ]
            result = subprocess.run(
                [program],
                input="\n".join(" ".join(map(str, line)) for line in lines),
                pass_fds={view[0] for view in views},
                env={**os.environ, "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"},
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise KernelError(f"{plan}\n{result.stderr[:3000]}")

    def is_capturing(self, stream):
        return False

    def upload(self, address, data, stream):
        bytes_at(address, len(data))[:] = memoryview(data)

    def download(self, address, size, stream):
        return bytes_at(address, size).tobytes()

    def synchronize(self):
        pass


register(EmulatedArray, EmulatedLibrary())
EMULATOR = DEVICES[DEVICE] = EmulatedDevice()
