"""The ops' examples as calls that a test can place and vary, for the tests that hold all ops to one rule.

sample = make("rotary", tokens=5)      NumPy arguments, the same each time
placed = sample.on(backend)            copies of them on a backend
placed.check(placed(), backend.get)    calls it, and compares with the NumPy path
"""

import dataclasses
import functools
from unittest import mock

import numpy as np
import pytest
from backends import CuPy, assert_same_bits

from cuops._core import OPS, Example, Inputs
from cuops._core.call import Call
from cuops._runtime.plan import Gpu

X = [1, 2, 3, 4]
NEOX = [-1.984111, 1.959901, 2.462378, 4.019800]
INTERLEAVED = [-1.142640, 1.922076, 2.959851, 4.029800]
"""X at position 1 of `rope_table(2, 4)`, in either pairing."""


@dataclasses.dataclass
class Sample:
    example: Example
    arrays: dict
    """By the names that the op gives them, in the order of its arguments."""
    tokens: int
    origin: "Sample | None" = None
    """The NumPy sample that this one is a copy of."""

    def __getattr__(self, name):
        """`written`, `held`, `aligned`, `bad` and `tolerance` are the example's."""
        return getattr(self.example, name)

    @property
    def indices(self):
        """The arrays that may be lists."""
        declared = {argument.name for argument in _OWNERS[self.name]._ARGUMENTS if argument.role == "index"}
        return tuple(name for name in self.arrays if name in declared)

    @property
    def token_axes(self):
        """The arrays that `first` shortens, each with its axis."""
        arrays = {name: value for name, value in _PROBES[self.name].arguments.items() if np.ndim(value)}
        return {
            name: array.shape.index(_PROBE_TOKENS) for name, array in arrays.items() if _PROBE_TOKENS in array.shape
        }

    @property
    def has_plan(self):
        return hasattr(self.op, "plan") and self.name in NAMES and self.name not in ("dequantize", "merge_states_many")

    @functools.cached_property
    def arguments(self):
        probed = _PROBES[self.name].arguments
        counts = {name: self.tokens for name, value in probed.items() if type(value) is int and value == _PROBE_TOKENS}
        return {**self.example.arguments, **counts, **self.arrays}

    @functools.cached_property
    def op(self):
        return self.example.build(self.arrays)

    def __call__(self, op=None):
        return self.example.run(op or self.op, self.arguments)

    def plan(self):
        return self(self.op.plan)

    def job(self):
        """The op's `Job` for this NumPy sample. Nothing is run."""
        jobs = []
        with mock.patch.object(Call, "run_on_host", lambda call, values: jobs.append(call.job) or call.job.new):
            self()
        return jobs[-1]

    def plans(self, gpu):
        """All the launches, and not only the main one, that this would make on a GPU."""
        return self.job().plans(gpu)

    def map(self, convert):
        """The same call on `convert(array)` of each array."""
        arrays = {name: convert(array) for name, array in self.arrays.items()}
        return dataclasses.replace(self, arrays=arrays, origin=self.origin or self)

    def on(self, backend, *, gaps=0, shift=0):
        """The same call on a backend. `gaps` and `shift` are those of `put`, for each array that allows them."""
        placed = self.map(lambda array: array)
        for name, array in self.arrays.items():
            placed.arrays[name] = backend.put(array, **({} if name in self.aligned else {"gaps": gaps, "shift": shift}))
        return placed

    def replace(self, **arrays):
        """The same op on some other arguments."""
        other = dataclasses.replace(self, arrays={**self.arrays, **arrays})
        if not set(arrays) & set(self.held):
            other.op = self.op
        return other

    def first(self, tokens):
        """The same op on views of the first tokens."""
        other = self.replace(
            **{
                name: self.arrays[name][(slice(None),) * axis + (slice(tokens),)]
                for name, axis in self.token_axes.items()
            }
        )
        if {"query", "cu_seqlens_q"} <= self.arrays.keys():
            other.arrays["cu_seqlens_q"] = self.arrays["cu_seqlens_q"].clip(0, tokens)
        other.tokens = tokens
        return other

    def spoiled(self):
        """This NumPy sample with the index value of `bad`."""
        name, index, value = self.bad
        array = self.arrays[name].copy()
        array.flat[index] = value
        return self.replace(**{name: array})

    def new_arrays(self, result):
        returned = result if isinstance(result, tuple) else (result,)
        return [array for array in returned if array is not None and all(array is not a for a in self.arrays.values())]

    def outputs(self, result):
        """The written arrays, then the new ones of what the call returned."""
        return [self.arrays[name] for name in self.written] + self.new_arrays(result)

    def expected(self, calls=1):
        """The `outputs` of the NumPy path after so many calls in a row."""
        host = (self.origin or self).map(np.copy)
        return host.outputs([host() for _ in range(calls if self.written else 1)][-1])

    def check(self, result, get, *, calls=1):
        """Fails unless the outputs, read with `get`, are those of the NumPy path."""
        outputs = self.outputs(result)
        assert outputs
        for actual, expected in zip(map(get, outputs), self.expected(calls), strict=True):
            if not self.tolerance:
                assert_same_bits(actual, expected)
                continue
            assert (actual.shape, actual.itemsize) == (expected.shape, expected.itemsize)
            actual, expected = actual.view(expected.dtype).astype(np.float64), expected.astype(np.float64)
            assert np.linalg.norm(actual - expected) <= self.tolerance * np.linalg.norm(expected)


def gpu(arch, multiprocessors=132):
    return Gpu(arch, multiprocessors, 1024 * {75: 64, 80: 163, 90: 227, 100: 227}.get(arch, 99))


def rope_table(positions, rotary_dim, dtype=np.float32, theta=10000.0):
    angles = np.arange(positions)[:, None] * theta ** (-np.arange(0, rotary_dim, 2) / max(rotary_dim, 1))
    return np.concatenate([np.cos(angles), np.sin(angles)], axis=1).astype(dtype)


_PROBE_TOKENS = 37
"""No other length or number of an example is this."""
_LISTED = [
    (op, example) for op in OPS.values() if "_examples" in vars(op) for example in op._examples(Inputs(_PROBE_TOKENS))
]
_OWNERS, _PROBES = {example.name: op for op, example in _LISTED}, {example.name: example for _, example in _LISTED}

KERNEL_NAMES = tuple(_PROBES)
"""Calls that between them reach every .cu file."""
_PRIVATE = ("flex_blocks", "kvcache_append", "attention_probabilities", "index_gather", "rotary_by_token", "used_rows")
NAMES = tuple(name for name in KERNEL_NAMES if name not in _PRIVATE)
"""The same without the private ops behind mask_to_flex, compat functions and patch, which follow other rules."""


def one_for_each_op(names=NAMES):
    """As the parameters of a slow test, with an op's further samples marked as variants."""
    firsts = {_OWNERS[name]: name for name in reversed(names)}.values()
    return [pytest.param(name, marks=[pytest.mark.variant] * (name not in firsts)) for name in names]


def make(name, tokens=5, seed=0):
    example = next(example for example in _OWNERS[name]._examples(Inputs(tokens, seed)) if example.name == name)
    return Sample(example, {key: value for key, value in example.arguments.items() if np.ndim(value)}, tokens)


@functools.cache
def small(name):
    """A shared sample, for tests that do not change it."""
    return make(name)


def names_with(field):
    """The samples whose `field`, such as "written" or "bad", is not empty."""
    return [name for name in NAMES if getattr(make(name), field)]


def check_on_cupy(*names):
    """Runs and checks some samples. Tests call this in a new process."""
    backend = CuPy()
    for name in names:
        placed = make(name).on(backend)
        placed.check(backend.run(placed), backend.get)
