"""Prints the seconds of each example's first call, as JSON. Run in a new process with an empty kernel cache."""

import functools
import json
import time

import numpy as np
import samples
from backends import BFLOAT16, CuPy

import cuops
from cuops._core.specialise import forget_calls
from cuops._runtime import compiler
from cuops._runtime.device import get_device

NAMES = (*samples.NAMES, "DeepSeek-V4, 16 heads", "DeepSeek-V4, 128 heads")


def placed(name):
    if name in samples.NAMES:
        return samples.make(name, 8).on(CuPy())
    shapes = {(8, int(name.split()[1]), 512): BFLOAT16, (2, 64, 584): np.uint8, (8, 512): np.int32}
    query, *keys = (CuPy().put(np.zeros(*array)) for array in shapes.items())
    return functools.partial(cuops.SparseAttention(0.1), query, *keys, extra=keys)


def main():
    seconds, options = {}, compiler.OPTIONS
    for number, name in enumerate(NAMES):
        call = placed(name)
        # Examples share kernels, which each has to compile anew.
        compiler.OPTIONS = (*options, f"-DEXAMPLE_{number}")
        forget_calls()
        get_device(0)._modules.clear()
        start = time.perf_counter()
        call()
        cuops.synchronize()
        seconds[name] = time.perf_counter() - start
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
