"""Compiles source text and loads it as a CuPy module, with a cache on disk."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cuops._runtime.source import Module, assemble

OPTIONS = ("--std=c++17", "-default-device")  # the latter for generic lambdas, which NVRTC takes for host code
_DIGEST_BYTES = hashlib.sha256().digest_size


def cache_folder() -> Path:
    """CuPy's kernel cache, which cuops shares."""
    return Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))


def load(module: Module, arch: int) -> Any:
    """Loads a module into the current context, whose GPU is `arch`. Its kernels live as long as the result does."""
    import cupy

    source, known = assemble(module), cupy.cuda.nvrtc.getSupportedArchs()
    # RawModule chooses the target itself. It never picks sm_90a, and fails on a GPU that is newer than NVRTC.
    if arch in known and not module.hopper_only:
        with contextlib.suppress(OSError):  # it also fails if it cannot write to its cache
            # Not the RawModule itself, which only borrows this from a cache that `cupy.clear_memo()` empties.
            return cupy.RawModule(code=source, options=OPTIONS).module
    loaded = cupy.cuda.Module()
    loaded.load(cached_cubin(source, "sm_90a" if module.hopper_only else nearest_target(arch, known)))
    return loaded


def nearest_target(arch: int, known: Collection[int]) -> str:
    """A GPU runs the binaries of its major version's first member, and the PTX of any earlier GPU."""
    for target in (arch, arch // 10 * 10):
        if target in known:
            return f"sm_{target}"
    return f"compute_{max(target for target in known if target < arch and target % 10 == 0)}"


def compile_cubin(source: str, target: str, *options: str) -> tuple[bytes, str]:
    """The binary, or PTX for a compute_ target, and the compiler's log, with RawModule's options. Needs no GPU."""
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(source, "kernel.cu", (), ())
    try:
        nvrtc.compileProgram(program, (*OPTIONS, "-ftz=true", f"-arch={target}", *options))
        # CuPy drops the last byte as if it ended a string. It is a zero, and the file is not valid ELF without it.
        code = nvrtc.getPTX(program) if target.startswith("compute_") else nvrtc.getCUBIN(program)
        return code + b"\0", nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"NVRTC could not compile for {target}:\n{nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)


def cached_cubin(source: str, target: str) -> bytes:
    """A cache entry is a checksum and a binary. It is written atomically, since processes may race or be killed."""
    from cupy.cuda import nvrtc

    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return compile_cubin(source, target)[0]
    key = hashlib.sha256(repr((source, target, OPTIONS, nvrtc.getVersion())).encode()).hexdigest()
    path = cache_folder() / f"cuops-{key}.cubin"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_DIGEST_BYTES] == hashlib.sha256(entry[_DIGEST_BYTES:]).digest():
            return entry[_DIGEST_BYTES:]

    cubin, _ = compile_cubin(source, target)
    with contextlib.suppress(OSError):  # a cache that cannot be written only costs time
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
    return cubin
