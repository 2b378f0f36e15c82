"""Launches a kernel that is not cuops' with programmatic dependent launch, as other libraries do."""

import ctypes
import functools


@functools.cache
def _kernel(source, name):
    import cupy

    return cupy.RawKernel(source, name).kernel


def launch_with_pdl(source, name, blocks, threads, stream, *words):
    """Each of the kernel's arguments has 64 bits. Before sm_90, the launch is an ordinary one."""
    import cupy
    from cuda.bindings import driver

    config, attribute = driver.CUlaunchConfig(), driver.CUlaunchAttribute()
    attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.hStream, config.attrs = driver.CUstream(stream), [attribute]
    config.numAttrs = int(int(cupy.cuda.Device().compute_capability) >= 90)
    arguments = words, (ctypes.c_uint64,) * len(words)
    (status,) = driver.cuLaunchKernelEx(config, driver.CUfunction(_kernel(source, name).ptr), arguments, 0)
    assert status == driver.CUresult.CUDA_SUCCESS, status
