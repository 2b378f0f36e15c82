"""A GPU that runs the real .cu text on the CPU, under ASan and UBSan.

It plugs in as one more device and array library, so calls reach it through the same checks, plans and parameter packing
as a real GPU. It reports sm_75, so it also runs the conversions that newer GPUs have instructions for.
"""

import os
import struct
import subprocess

import numpy as np

from cuops._arrays import LIBRARIES
from cuops._runtime.device import DEVICES
from cuops._runtime.faults import RECORD_BYTES, FaultRecord
from cuops._runtime.fields import lay_out
from cuops._runtime.pdl import AFTER_WAIT, BEFORE_WAIT, NEVER, OFF
from cuops._runtime.plan import Gpu
from emulator.build import build
from emulator.memory import DEVICE, Allocation, EmulatedArray, EmulatedLibrary, bytes_at, views_at

# Kernels have no heap, and without the records of it the machine's queues run faster.
ASAN_OPTIONS = "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=0:quarantine_size_mb=0"
ALLOWED_RELEASES = {
    OFF: ["never"],
    NEVER: ["never"],
    AFTER_WAIT: ["never", "after its wait"],
    BEFORE_WAIT: ["never", "after its wait", "before its wait"],
}


class KernelError(AssertionError):
    """A sanitizer or the machine stopped a kernel."""


class EmulatedDevice:
    # Few multiprocessors, so that small inputs reach the plans for large ones.
    gpu = Gpu(arch=75, multiprocessors=1, shared_bytes=64 * 1024)

    def __init__(self):
        self._record = EmulatedArray(memory := Allocation(RECORD_BYTES), memory.bytes)
        self.faults = FaultRecord(memory.bytes.ctypes.data, memory.address)
        self.backwards = False
        """Runs blocks and threads last to first. A missing barrier often shows in one order only."""
        self.runs_ahead = False
        """Runs each warp until it has to wait for another. Else warps keep step, which can hide a missing barrier."""
        self.side_by_side = ()
        """The kernels whose blocks, at most 8, all run at once. Those of others run one after another."""
        self.releases = []
        """For each launch, when it let the next kernel start."""

    @staticmethod
    def tensor_map_encoder(itemsize, rank):
        """For the `TensorMap` of sm90.h."""

        def encode(address, *sizes):
            shape, strides, box = sizes[:rank], (itemsize, *sizes[rank:-rank]), sizes[-rank:]
            return struct.pack(
                "Q5q5q5i20x", address, *[n for axes in (shape, strides, box) for n in (*axes, 0, 0, 0)[:5]]
            )

        return encode

    def compile(self, plans):
        for plan in plans:
            build(plan._module)

    def load(self, plan):
        program, kernel = build(plan._module), plan.kernel
        assert plan._shared_bytes <= self.gpu.shared_bytes
        # What the plan says that the kernel may read before its wait.
        members, _ = lay_out(plan._fields)
        early = [m.offset // 8 for m in members if m.format == "Q" and m.path.partition(".")[0] in plan._read_early]

        def launch(columns, rows, stream, pdl, parameters):
            words = np.frombuffer(parameters, np.uint64).tolist()
            settled = {view[0] for view in views_at([words[place] for place in early])}
            views = [(*view, int(view[0] in settled)) for view in views_at(words)]
            sizes = plan.block[0], columns if kernel in self.side_by_side else plan._cluster, plan._shared_bytes
            order = int(self.backwards), int(self.runs_ahead)
            lines = [(kernel, columns, rows, *sizes, *order, len(parameters), parameters.hex()), *views]
            result = subprocess.run(
                [program],
                input="\n".join(" ".join(map(str, line)) for line in lines),
                pass_fds={view[0] for view in views},
                env={**os.environ, "ASAN_OPTIONS": ASAN_OPTIONS},
                capture_output=True,
                text=True,
            )
            if result.returncode:
                raise KernelError(f"{kernel} on {columns} x {rows} blocks\n{result.stderr[:3000]}")
            self.releases.append(released := result.stdout.strip())
            if released not in ALLOWED_RELEASES[words[members[-1].offset // 8]]:
                raise KernelError(f"{kernel} releases the next kernel too early, {released}")

        return launch

    def is_capturing(self, stream):
        return False

    def upload(self, address, data, stream):
        bytes_at(address, len(data))[:] = memoryview(data)

    def download(self, address, size, stream):
        return bytes_at(address, size).tobytes()

    def synchronize(self):
        pass


LIBRARIES[EmulatedArray] = EmulatedLibrary()
EMULATOR = DEVICES[DEVICE] = EmulatedDevice()
