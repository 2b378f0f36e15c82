"""An op's cache of GPU calls, which launches a known kind of call without checking or planning it again.

Calls share a `Specialisation` if their arguments are of the same kinds: library, dtype, device and number of axes. It
treats each length, stride and number as a constant until a call brings another value. From then on, the value is read
from the arguments, as addresses always are, and the checks and plans see it as a symbol. Each path through their
branches gets a launcher. So a server's token count costs one trace when it first changes, and one whenever it first
selects another kernel. Nothing is stored for each count.

An op's float settings, such as a scale, count as numbers of the call. Ops that differ only in those share all of this.
"""

from __future__ import annotations

import copy
import dataclasses
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from cuops._arrays import LIBRARIES, Array, Description, Expected, Library
from cuops._arrays.library import Place, tuple_source
from cuops._core.call import Call
from cuops._core.launcher import Launcher, write_launcher
from cuops._core.symbols import Source, Trace

if TYPE_CHECKING:
    from cuops._core.op import Op

MAX_SPECIALISATIONS, MAX_LAUNCHERS = 32, 64
"""The most specialisations of an op, and launchers of a specialisation. The oldest are dropped first."""

Numbers: TypeAlias = dict[str, Any]
"""A call's addresses, lengths, strides and numbers, by their names in generated source."""


def _float_settings(op: Op) -> dict[str, str]:
    """Maps the name of each float setting in generated source to the name of its field."""
    return {f"{name}_setting": name for name, value in vars(op).items() if type(value) is float}


def _numbers(op: Op, described: Sequence[Any]) -> Numbers:
    numbers = {name: getattr(op, field) for name, field in _float_settings(op).items()}
    for argument, each in zip(op._ARGUMENTS, described, strict=True):
        name = argument.identifier
        if isinstance(each, Description):
            numbers[f"{name}_address"] = each.layout.address
            numbers |= {f"{name}_length_{axis}": length for axis, length in enumerate(each.layout.shape)}
            numbers |= {f"{name}_stride_{axis}": stride for axis, stride in enumerate(each.layout.strides)}
        elif type(each) in (int, float):
            numbers[f"{name}_number"] = each
    return numbers


def _with_numbers(op: Op, described: Sequence[Any], numbers: Numbers) -> list[Any]:
    """The inverse of `_numbers`."""

    def replaced(name: str, each: Any) -> Any:
        if not isinstance(each, Description):
            return numbers.get(f"{name}_number", each)
        shape, strides = (
            tuple([numbers[f"{name}_{kind}_{axis}"] for axis in range(each.layout.ndim)])
            for kind in ("length", "stride")
        )
        layout = dataclasses.replace(each.layout, shape=shape, strides=strides, address=numbers[f"{name}_address"])
        return each._replace(layout=layout)

    return [replaced(argument.identifier, each) for argument, each in zip(op._ARGUMENTS, described, strict=True)]


def _key(values: Sequence[Any], described: Sequence[Any]) -> tuple[Any, ...]:
    def kind(value: Any, each: Any) -> Hashable:
        if not isinstance(each, Description):
            return each if isinstance(each, bool) else None
        first_use = next(slot for slot, other in enumerate(values) if other is value)
        return LIBRARIES[type(value)].kind(value), each.layout.ndim, first_use

    return tuple([(type(value), kind(value, each)) for value, each in zip(values, described, strict=True)])


class Specialisation:
    def __init__(self, op: Op, values: Sequence[Any], described: Sequence[Any], fixed: Numbers) -> None:
        self.fixed = fixed
        self.varying = [name for name in _numbers(op, described) if name not in fixed]
        self.launchers: tuple[Launcher, ...] = ()
        self.match: Launcher = self._write_matcher(op, values, described)
        """Takes a call's values and its op. Runs it if they are of this kind and one of the launchers takes them."""

    def _write_matcher(self, op: Op, values: Sequence[Any], described: Sequence[Any]) -> Any:
        source = Source()
        names = [argument.identifier for argument in op._ARGUMENTS]
        types, conditions, reads = [], [], {}
        arrays: dict[Library, list[Expected]] = {}
        patterns = _with_numbers(op, described, {name: name for name in self.varying} | self.fixed)
        for name, value, each, pattern in zip(names, values, described, patterns, strict=True):
            is_constant = value is None or type(value) is bool
            types.append(f"{name} is {value}" if is_constant else f"type({name}) is {source.bind(type(value))}")
            if isinstance(each, Description):
                library, layout = LIBRARIES[type(value)], pattern.layout
                arrays.setdefault(library, []).append(Expected(name, value, layout.shape, layout.strides))
                reads[layout.address] = library.address_source.format(name)
                for axis in range(layout.ndim):
                    reads[f"{name}_length_{axis}"] = f"{name}.shape[{axis}]"
                    reads[f"{name}_stride_{axis}"] = library.stride_source.format(name, axis)
            elif isinstance(pattern, str):
                reads[pattern] = name if type(value) is type(each) else f"{type(each).__name__}({name})"
            elif not is_constant:
                conditions.append(f"{name} == {source.bind(each)}")
        for name, field in _float_settings(op).items():
            reads[name] = f"_op.{field}"
            conditions += [f"_op.{field} == {source.bind(self.fixed[name])}"] if name in self.fixed else []
        for library, expected in arrays.items():
            conditions += library.conditions(expected, source.bind)

        body = [
            f"{tuple_source(names)} = _values",
            f"if not ({' and '.join(types)}): return None",
            "try:",
            *[f"    {name} = {reads[name]}" for name in self.varying],
            f"    if not ({' and '.join(conditions)}): return None",
            "except (RuntimeError, IndexError, OverflowError): return None",  # no address, too few axes, no float
            f"for _launch in {source.bind(self)}.launchers:",
            f"    if (_new := _launch({', '.join(['_values', *self.varying])})) is not None: return _new",
        ]
        return source.define("match", ["_values", "_op"], body)

    def run(self, op: Op, place: Place, values: Sequence[Any], described: Sequence[Any]) -> Sequence[Array]:
        """Runs a call of this kind, for which there may be no launcher yet."""
        numbers = _numbers(op, described)
        varying = [numbers[name] for name in self.varying]
        for launch in self.launchers:
            if (new := launch(values, *varying)) is not None:
                return new
        trace = Trace()
        symbols = {name: trace.input(name, numbers[name]) for name in self.varying}
        if settings := {field: symbols[name] for name, field in _float_settings(op).items() if name in symbols}:
            op = copy.copy(op)
            op._set(**settings)
        call = Call(op, place, values, _with_numbers(op, described, numbers | symbols))
        launch = write_launcher(trace, call, self.varying)
        self.launchers = (launch, *self.launchers[: MAX_LAUNCHERS - 1])
        new = launch(values, *varying)
        assert new is not None, "a trace holds for the numbers that it was made from"
        return new


class Specialisations:
    """The specialisations of one op. Threads may race here, which at worst traces a call twice."""

    def __init__(self) -> None:
        self._by_key: dict[Hashable, Specialisation] = {}
        self.matchers: tuple[Launcher, ...] = ()
        """The newest first."""
        _ALL.add(self)

    def run(self, op: Op, place: Place, values: Sequence[Any], described: Sequence[Any]) -> Sequence[Array]:
        """Runs a call that no matcher took."""
        key, numbers = _key(values, described), _numbers(op, described)
        known = self._by_key.get(key)
        earlier = known.fixed if known else {name: n for name, n in numbers.items() if not name.endswith("_address")}
        fixed = {name: number for name, number in earlier.items() if numbers[name] == number}
        if known and fixed == earlier:
            return known.run(op, place, values, described)

        wider = Specialisation(op, values, described, fixed)
        new = wider.run(op, place, values, described)  # first, so that a refused call leaves nothing behind
        others = [(other, each) for other, each in self._by_key.items() if other != key]
        self._by_key = dict([(key, wider), *others[: MAX_SPECIALISATIONS - 1]])
        self.matchers = tuple([each.match for each in self._by_key.values()])
        return new


_ALL: weakref.WeakSet[Specialisations] = weakref.WeakSet()


def forget_calls() -> None:
    """Empties every op's cache. Tests and tuning scripts need this after they change the GPU or a planner."""
    for each in list(_ALL):
        each._by_key, each.matchers = {}, ()
