"""Numbers that record what is done with them, so that checks and plans can be plain Python and still run only once.

A `Symbol` acts like its value. Arithmetic on it adds a line to its `Trace`, and a comparison adds a guard: a line that
gives up unless the comparison comes out the same again. Most comparisons only narrow the range of one input, and those
share a guard. If a check wants `0 < tokens` and a plan asks whether `blocks = tokens * 5` is over 65535, this is left:

    if not 1 <= tokens <= 13107: return None
    _0 = tokens * 5
"""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

_TEMPORARY = re.compile(r"\b_\d+\b")


class Source:
    """A function that is being written."""

    def __init__(self) -> None:
        self._namespace: dict[str, object] = {}

    def bind(self, value: object) -> str:
        """The name under which the function can use `value`. Its capitals keep it apart from every variable."""
        label = re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
        name = f"{label.upper()}_{len(self._namespace)}"
        self._namespace[name] = value
        return name

    def define(self, name: str, parameters: Sequence[str], body: Sequence[str]) -> Any:
        text = "\n    ".join([f"def {name}({', '.join(parameters)}):", *body])
        exec(compile(text, f"<cuops {name}>", "exec"), self._namespace)
        function: Any = self._namespace.pop(name)
        function.source = text  # for reading and debugging
        return function


class Rising(NamedTuple):
    """Says that an int is a non-decreasing function of one input."""

    input: str
    least_input: Callable[[int], int]
    """Gives the least input for which the int reaches a given value."""

    def after(self, sign: str, number: Any) -> Rising | None:
        if type(number) is not int or sign not in _UNDO or (sign in "*//" and number <= 0):
            return None
        return Rising(self.input, lambda bound: self.least_input(_UNDO[sign](bound, number)))


_UNDO = {"+": operator.sub, "-": operator.add, "*": lambda bound, factor: -(-bound // factor), "//": operator.mul}


class Trace(Source):
    def __init__(self) -> None:
        super().__init__()
        self._lines: dict[str, str | None] = {}
        """In order: each expression with the name of its result, and each guard with None."""
        self._ranges: dict[str, list[float]] = {}

    def input(self, name: str, value: int | float) -> Symbol:
        return Symbol(self, name, value, Rising(name, int) if isinstance(value, int) else None)

    def compute(self, expression: str, value: int | float, rising: Rising | None = None) -> Symbol:
        return Symbol(self, self._lines.setdefault(expression, f"_{len(self._lines)}") or "", value, rising)

    def guard(self, condition: str, holds: bool) -> bool:
        self._lines[f"if {'not ' * holds}{condition}: return None"] = None
        return holds

    def keep_side(self, symbol: Symbol, bound: int) -> None:
        """Guards that a rising symbol stays below `bound`, or else that it stays at or above it."""
        assert symbol.rising is not None
        limits = self._ranges.setdefault(symbol.rising.input, [-math.inf, math.inf])
        turn = symbol.rising.least_input(bound)
        if symbol.value < bound:
            limits[1] = min(limits[1], turn - 1)
        else:
            limits[0] = max(limits[0], turn)

    def define(self, name: str, parameters: Sequence[str], body: Sequence[str]) -> Any:
        """`body` comes after all of the guards, and after the arithmetic that it or they need."""
        lines = list(body)
        needed = set(_TEMPORARY.findall(" ".join(body)))
        for line, result in reversed(self._lines.items()):
            if result is None or result in needed:
                lines.insert(0, f"{result} = {line}" if result else line)
                needed.update(_TEMPORARY.findall(line))
        for number, (low, high) in self._ranges.items():
            within = f"{f'{low} <= ' * (low > -math.inf)}{number}{f' <= {high}' * (high < math.inf)}"
            lines.insert(0, f"if not {within}: return None")
        return super().define(name, parameters, lines)


def text_of(value: object) -> str:
    """The source for a number or a symbol."""
    return value.name if isinstance(value, Symbol) else repr(value)


def _value_of(number: Any) -> Any:
    return number.value if isinstance(number, Symbol) else number


def _arithmetic(function: Callable[[Any, Any], Any], sign: str, neutral: int | None, *, swapped: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, (int, float, Symbol)):
            return NotImplemented
        if type(other) is int and other == neutral:
            return self
        a, b = (other, self) if swapped else (self, other)
        rising = self.rising.after(sign, other) if self.rising and not swapped else None
        return self.trace.compute(f"{text_of(a)} {sign} {text_of(b)}", function(_value_of(a), _value_of(b)), rising)

    return method


def _comparison(function: Callable[[Any, Any], bool], sign: str, *turns: int) -> Any:
    """Against a number n, the outcome changes where the symbol reaches n plus one of `turns`."""

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, (int, float, Symbol)):
            return NotImplemented
        holds = function(self.value, _value_of(other))
        if self.rising and type(other) is int:
            for turn in turns:
                self.trace.keep_side(self, other + turn)
            return holds
        return holds if text_of(other) == self.name else self.trace.guard(f"{self.name} {sign} {text_of(other)}", holds)

    return method


class Symbol:
    """An int or a float that differs between calls."""

    __slots__ = ("name", "rising", "trace", "value")

    def __init__(self, trace: Trace, name: str, value: int | float, rising: Rising | None = None) -> None:
        self.trace, self.name, self.value, self.rising = trace, name, value, rising

    __add__ = __radd__ = _arithmetic(operator.add, "+", 0)
    __mul__ = __rmul__ = _arithmetic(operator.mul, "*", 1)
    __sub__, __rsub__ = _arithmetic(operator.sub, "-", 0), _arithmetic(operator.sub, "-", None, swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod, "%", None), _arithmetic(operator.mod, "%", None, swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv, "//", 1)
    __rfloordiv__ = _arithmetic(operator.floordiv, "//", None, swapped=True)
    __rtruediv__ = _arithmetic(operator.truediv, "/", None, swapped=True)
    __eq__, __ne__ = _comparison(operator.eq, "==", 0, 1), _comparison(operator.ne, "!=", 0, 1)
    __lt__, __le__ = _comparison(operator.lt, "<", 0), _comparison(operator.le, "<=", 1)
    __gt__, __ge__ = _comparison(operator.gt, ">", 1), _comparison(operator.ge, ">=", 0)

    def __abs__(self) -> Symbol:
        return self.trace.compute(f"abs({self.name})", abs(self.value))

    def __bool__(self) -> bool:
        return bool(self != 0) if self.rising else self.trace.guard(self.name, bool(self.value))

    def __index__(self) -> int:
        """Where Python needs a real int, as for `range` or a compiled-in constant, the trace holds for it alone."""
        self.trace.guard(f"{self.name} == {self.value}", True)
        return operator.index(self.value)  # type: ignore[arg-type]

    def __hash__(self) -> int:
        return hash(self.__index__())

    def __repr__(self) -> str:
        return repr(self.value)


def are_distinct(values: Sequence[Any]) -> bool:
    """Whether all values differ. It adds a single guard, where comparing each pair would add many."""
    distinct = len({_value_of(value) for value in values}) == len(values)
    if symbols := [value for value in values if isinstance(value, Symbol)]:
        symbols[0].trace.guard(f"len({{{', '.join(map(text_of, values))}}}) == {len(values)}", distinct)
    return distinct
