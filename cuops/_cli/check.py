"""`python -m cuops check`: every op on the GPU against the same call in NumPy."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import cuops
from cuops._arrays import Array
from cuops._cli.info import examine
from cuops._core import Example
from cuops._core.op import all_examples

Upload: TypeAlias = Callable[[NDArray[Any]], Array]
Download: TypeAlias = Callable[[Array], NDArray[Any]]

TOKEN_COUNTS = (37, 6000)
"""Neither fills whole blocks. One selects the kernels for few tokens, and the other those for many."""
_TOLERANCES = {"bfloat16": 2**-6, "float16": 2**-9, "float32": 2**-14}
"""As a share of the largest value: two roundings for the 16-bit types, and fast exponentials for float32."""


def check() -> int:
    found = examine()
    for problem in found.problems:
        print(problem)
    if found.gpu is None:
        print("Nothing was checked: there is no usable GPU.")
        return 1

    import cupy

    print(f"GPU {found.gpu}: {found.facts[f'GPU {found.gpu}']}")
    with cupy.cuda.Device(found.gpu):
        return run_examples(examples(), _to_cupy, _from_cupy)


def examples() -> Iterator[Example]:
    for tokens in TOKEN_COUNTS:
        for example in all_examples(tokens):
            yield dataclasses.replace(example, name=f"{example.name}, {tokens} tokens")


def _to_cupy(array: NDArray[Any]) -> Array:
    import cupy

    # Both ways as integers, since CuPy has no FP8, and its own kernels need toolkit headers for bfloat16.
    dtype = np.uint8 if array.dtype.name == "float8_e4m3fn" else array.dtype
    return cupy.ndarray(array.shape, dtype, cupy.asarray(_bits(array), order="C").data)


def _from_cupy(array: Array) -> NDArray[Any]:
    import cupy

    bits = cupy.ndarray(array.shape, f"u{array.itemsize}", array.data, array.strides).get()
    return np.asarray(bits.view(array.dtype))


def run_examples(examples: Iterable[Example], upload: Upload, download: Download) -> int:
    """Prints a line for each example, and returns the exit status."""
    verdicts = []
    for example in examples:
        try:
            passed, remark = _run(example, upload, download)
        except Exception as error:  # the other ops may still work
            passed, remark = False, f"{type(error).__name__}: {error}"
        print(f"{'ok' if passed else 'FAILED':<8}{example.name:<40}{remark}", flush=True)
        verdicts.append(passed)
    print(f"{sum(verdicts)} of {len(verdicts)} checks passed.")
    return 0 if all(verdicts) else 1


def _run(example: Example, upload: Upload, download: Download) -> tuple[bool, str]:
    expected, actual = _call(example, np.copy), _call(example, upload)
    cuops.synchronize()
    largest = 0.0
    for (name, wanted), (_, on_device) in zip(expected, actual, strict=True):
        got = download(on_device)
        if (got.shape, got.itemsize) != (wanted.shape, wanted.itemsize):
            return False, f"{name} is {got.dtype} {list(got.shape)}, and {wanted.dtype} {list(wanted.shape)} in NumPy"
        if not example.tolerance or wanted.dtype.name not in _TOLERANCES:
            wrong = _bits(got) != _bits(wanted)
        else:
            exact = wanted.astype(np.float64)
            errors = abs(got.astype(np.float64) - exact) / abs(exact).max()
            wrong = ~(errors <= _TOLERANCES[wanted.dtype.name])  # this way round, NaN is wrong
            largest = max(largest, errors.max())
        if wrong.any():
            first = np.argwhere(wrong)[0].tolist()
            return False, f"{name} differs from NumPy in {wrong.sum()} of {wrong.size} elements, first at {first}"
    return True, f"within {largest:.1e}" if largest else "identical"


def _call(example: Example, place: Upload) -> list[tuple[str, Array]]:
    """Every array that a call touches: its results, and its arguments, whether it should write to them or not."""
    arguments = {
        name: place(value) if isinstance(value, np.ndarray) else value for name, value in example.arguments.items()
    }
    result = example.run(example.build(arguments), arguments)
    return [*_arrays("result", result), *[pair for item in arguments.items() for pair in _arrays(*item)]]


def _arrays(name: str, value: Any) -> Iterator[tuple[str, Array]]:
    if isinstance(value, tuple):
        for index, item in enumerate(value):
            yield from _arrays(f"{name}[{index}]", item)
    elif hasattr(value, "shape"):
        yield name, value


def _bits(array: NDArray[Any]) -> NDArray[Any]:
    return array.view(f"u{array.itemsize}")
