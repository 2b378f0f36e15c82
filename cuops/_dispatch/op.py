"""The base of every op."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

from cuops._arrays import HOST, PROBES, Array
from cuops._arrays.dlpack import Guest
from cuops._dispatch.call import Call
from cuops._dispatch.contract import Input, Job, Options
from cuops._dispatch.intake import adopt, describe_all, locate
from cuops._runtime.device import get_device
from cuops._runtime.plan import H100, Plan

_MAX_CALLS = 2048
"""How many prepared calls an op keeps, at a few kilobytes each."""


def is_traced() -> bool:
    """Whether torch.compile is tracing the caller. It has to be quick, and cannot import PyTorch to ask."""
    if "torch._dynamo" not in sys.modules:
        return False
    if sys.modules["torch"].compiler.is_dynamo_compiling():
        return True
    if "cuops._torch.eager" not in sys.modules:
        # The caller may be in a part of a compiled function that runs eagerly. This keeps the tracer out of the op.
        importlib.import_module("cuops._torch.eager")
    return False


@dataclasses.dataclass(frozen=True)
class Op:
    """An op is a frozen dataclass of what a model fixes.

    A subclass lists its array arguments in `_INPUTS`, names those it writes in `_written`, and checks a call in
    `_prepare`. Its `__call__` passes the arguments to `_run`, and its `plan` to `_plan`.
    """

    _INPUTS: ClassVar[tuple[Input, ...]]
    _prepare: ClassVar[Callable[..., Job]]
    """Takes a `Layout` or None for each input, then the options."""

    def __init_subclass__(cls) -> None:
        cls.__hash__ = Op.__hash__  # type: ignore[method-assign]  # or else `dataclass` would write its own

    def __hash__(self) -> int:
        # PyTorch 2.11 hashes a blank instance in place of an op that is constructed in a compiled function.
        return hash(tuple([getattr(self, field.name, None) for field in dataclasses.fields(self)]))

    def _written(self, options: Options) -> tuple[str, ...]:
        return ("out",)

    @functools.cached_property
    def _calls(self) -> dict[Hashable, Call]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_calls"}

    def _set(self, **fields: object) -> None:
        """Stores the checked form of fields, in `__post_init__`."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _run(self, arrays: tuple[Array, ...], options: Options = ()) -> Sequence[Array]:
        """Runs the op and returns its new arrays."""
        if is_traced():
            from cuops._torch import tracing

            return tracing.run(self, arrays, options)
        return self._run_eagerly(arrays, options)

    def _run_eagerly(self, arrays: tuple[Array, ...], options: Options) -> Sequence[Array]:
        # Checks and plans depend on the key alone, so a repeated call goes straight to its launch.
        signatures: list[Hashable] = [options]
        addresses = []
        try:
            for array in arrays:
                signature, address = PROBES[type(array)](array)
                signatures.append(signature)
                addresses.append(address)
        except (KeyError, RuntimeError):  # a list, a guest, a type not seen before, or no array at all
            addresses = []
        if not addresses:
            return self._adopt_and_run(arrays, options)

        key = tuple(signatures)
        call = self._calls.get(key) or self._remember(key, self._check(arrays, options))
        for name, library in call.gradients:
            if library.is_recording():
                return self._run_recorded(name, arrays, options)
        return call.run(arrays, addresses)

    def _run_recorded(self, name: str, arrays: tuple[Array, ...], options: Options) -> Sequence[Array]:
        """A call in which autograd is recording the argument `name`."""
        raise ValueError(
            f"{name} requires a gradient, but this call has none: detach it, or call under torch.no_grad()"
        )

    def _adopt_and_run(self, arrays: tuple[Array, ...], options: Options) -> Sequence[Array]:
        adopted = adopt(self._INPUTS, arrays)
        new = self._run_eagerly(adopted, options)
        if guests := [array for array in adopted if isinstance(array, Guest) and array.device != HOST]:
            library, device = locate(self._INPUTS, adopted)
            get_device(device).hold(guests, library.stream(device))
        return new

    def _check(self, arrays: tuple[Array, ...], options: Options) -> Call:
        place, descriptions = describe_all(self._INPUTS, arrays)
        job = self._prepare(*[description and description.layout for description in descriptions], *options)
        return Call(self._INPUTS, arrays, descriptions, place, self._written(options), job)

    def _remember(self, key: Hashable, call: Call) -> Call:
        call.load()
        if len(self._calls) >= _MAX_CALLS:
            self._calls.clear()  # atomic, unlike an eviction order, and a miss is cheap
        self._calls[key] = call
        return call

    def _plan(self, arrays: tuple[Array, ...], options: Options = ()) -> Plan:
        call = self._check(adopt(self._INPUTS, arrays), options)
        gpu = H100 if call.place.device == HOST else get_device(call.place.device).gpu
        return call.job.plans(gpu)[call.job.main]
