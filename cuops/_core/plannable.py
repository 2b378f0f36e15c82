"""`plan` and `warm_up`, which take the arguments of a call and do not run it."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, Protocol

from cuops._arrays import HOST
from cuops._core.call import Call
from cuops._core.intake import adopt, describe_all
from cuops._runtime.device import get_device
from cuops._runtime.plan import H100, Plan

_P = ParamSpec("_P")


class _Called(Protocol[_P]):
    def __call__(self, *arguments: _P.args, **options: _P.kwargs) -> Any: ...


class Plannable:
    """Derives `plan` and `warm_up` from a `__call__` that hands its values to `self._run`, once."""

    _op: Any
    """The `Op` whose arguments those values are."""

    def __init_subclass__(cls) -> None:
        if "__call__" in vars(cls) and cls.plan is Plannable.plan:
            cls._call = cls.__call__  # type: ignore[attr-defined]  # a subclass may wrap it
            for method, returns in ((Plannable.plan, "Plan"), (Plannable.warm_up, "None")):
                setattr(cls, method.__name__, _with_signature_of(cls, method, returns))

    def plan(self: _Called[_P], /, *arguments: _P.args, **options: _P.kwargs) -> Plan:
        """The launch of the main kernel that this call would make. For host arrays, it plans for an H100."""
        call = _checked(self, arguments, options)
        plans = call.job.plans(H100 if call.place.device == HOST else get_device(call.place.device).gpu)
        main = call.job.main
        return plans[main] if isinstance(main, int) else next(plan for plan in plans if plan.kernel == main)

    def warm_up(self: _Called[_P], /, *arguments: _P.args, **options: _P.kwargs) -> None:
        """Compiles, in parallel, every kernel that this call could need at any token count. Nothing is written."""
        call = _checked(self, arguments, options)
        if call.place.device != HOST:
            device = get_device(call.place.device)
            device.compile([*call.job.plans(device.gpu), *call.job.alternatives(device.gpu)])


def _with_signature_of(kind: type, method: Callable[..., Any], returns: str) -> Callable[..., Any]:
    derived: Any = functools.wraps(method)(lambda self, /, *arguments, **options: method(self, *arguments, **options))
    derived.__signature__ = inspect.signature(kind.__call__).replace(return_annotation=returns)
    derived.__annotations__ = {**kind.__call__.__annotations__, "return": Plan if returns == "Plan" else None}
    derived.__wrapped__ = kind.__call__  # `typing` resolves the annotations in this function's module
    return derived  # type: ignore[no-any-return]


def _checked(plannable: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Call:
    """Checks a call without running it, by making it on a copy whose `_run` only records the values."""
    stand_in, noted = copy.copy(plannable), list[tuple[Any, ...]]()
    vars(stand_in)["_run"] = lambda values: noted.append(values) or (None, None)  # type: ignore[func-returns-value]
    stand_in._call(*arguments, **options)
    op = plannable._op
    place, values = adopt(op._ARGUMENTS, noted[0])
    return Call(op, place, values, describe_all(op._ARGUMENTS, values))
