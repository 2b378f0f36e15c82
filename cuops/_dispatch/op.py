"""The base of every op."""

from __future__ import annotations

import dataclasses
import functools
import importlib
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar

from cuops._arrays import HOST, PROBES, Array, Matcher, matcher
from cuops._arrays.dlpack import Guest
from cuops._dispatch.call import Call
from cuops._dispatch.contract import Input, Job, Options
from cuops._dispatch.intake import adopt, describe_all, locate
from cuops._runtime.device import get_device
from cuops._runtime.plan import H100, Plan

_MAX_CALLS = 2048
"""How many prepared calls an op keeps, at a few kilobytes each."""

_STREAK = 3
"""A call gets a matcher when it is made this often in a row. Making one takes as long as a few calls save."""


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


class _Calls(dict[Hashable, Call]):
    """An op's prepared calls by their keys.

    A model calls an op once per layer, with arrays that differ only in their addresses. So a call that keeps coming
    gets a shortcut: comparing arrays with its own is quicker than building and hashing their key.
    """

    __slots__ = ("_last", "_streak", "shortcut")

    def __init__(self) -> None:
        self.shortcut: tuple[Options, Matcher, Call] | None = None  # one value, so that threads never mix two
        self._last: Call | None = None
        self._streak = 0

    def note(self, call: Call, arrays: tuple[Array, ...], options: Options) -> None:
        """Counts a call that did not take the shortcut."""
        if call is not self._last:
            self.shortcut, self._last, self._streak = None, call, 0
        self._streak += 1
        if self._streak >= _STREAK:  # also replaces a matcher that is stricter than the key, and now refuses
            self.shortcut, self._streak = (options, matcher(arrays), call), 0

    def clear(self) -> None:
        super().clear()
        self.shortcut = None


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
    def _calls(self) -> _Calls:
        return _Calls()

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
        addresses = None
        if shortcut := self._calls.shortcut:
            expected, match, call = shortcut
            try:
                addresses = match(arrays) if options == expected else None
            except RuntimeError:  # a tensor without an address, which the long way names
                addresses = None
        if addresses is None:
            if (found := self._look_up(arrays, options)) is None:
                return self._adopt_and_run(arrays, options)
            call, addresses = found

        for name, library in call.gradients:
            if library.is_recording():
                return self._run_recorded(name, arrays, options)
        return call.run(arrays, addresses)

    def _look_up(self, arrays: tuple[Array, ...], options: Options) -> tuple[Call, list[int]] | None:
        """The prepared call and the addresses, or None if an argument has to be adopted first."""
        # Checks and plans depend on the key alone, so they are made once for each.
        signatures: list[Hashable] = [options]
        addresses = []
        try:
            for array in arrays:
                signature, address = PROBES[type(array)](array)
                signatures.append(signature)
                addresses.append(address)
        except (KeyError, RuntimeError):  # a list, a guest, a type not seen before, or no array at all
            return None

        calls, key = self._calls, tuple(signatures)
        call = calls.get(key) or self._remember(key, self._check(arrays, options))
        calls.note(call, arrays, options)
        return call, addresses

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
