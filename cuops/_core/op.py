"""The base of every op."""

from __future__ import annotations

import copy
import dataclasses
import functools
import inspect
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, ParamSpec, Protocol, TypeVar

from cuops._arrays import HOST, LIBRARIES, Array, Description
from cuops._arrays.library import NoGradientError
from cuops._core import guests
from cuops._core.arguments import Argument
from cuops._core.call import Call
from cuops._core.example import Example, Inputs
from cuops._core.gradient import Backward, Gradient
from cuops._core.intake import adopt, describe_all, last_value
from cuops._core.job import Job
from cuops._core.specialise import Specialisations
from cuops._integrations.paddle import not_converted, untranslated
from cuops._runtime.device import get_device
from cuops._runtime.plan import H100, MAX_INT, Plan

OPS: dict[str, type[Op]] = {}
"""Every op of the package, private ones too, by its name."""

_P = ParamSpec("_P")
_O = TypeVar("_O", bound="Op")
_DERIVED = ("_specialisations", "_kept_backward_op")
"""What an instance holds besides its settings."""


def pytorch() -> Any:
    """The integration with PyTorch. It imports PyTorch, and so is itself imported by the first call that needs it."""
    from cuops._integrations import torch

    return torch


def is_traced() -> bool:
    """Whether Dynamo, the tracer of torch.compile, is tracing the caller. This body is for when it is not."""
    if "torch._dynamo" in sys.modules and "cuops._integrations.torch" not in sys.modules:
        pytorch()  # the caller may be in a part of a compiled function that runs eagerly; see eager.py there
    return False


# Dynamo traces this in the function's place, so the answer needs no import of PyTorch. It must never trace a use of
# `sys.modules`: it would inspect every module, and fail when a lazy one imports another.
vars(is_traced)["_torchdynamo_inline"] = lambda: True


def concerns_pytorch(values: Sequence[Any]) -> bool:
    """Whether PyTorch has to see a call that Dynamo is not tracing: for a mode, a fake tensor or a gradient."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    tensors = []
    for value in values:
        if value is not None and isinstance(value, torch.Tensor):
            if value.requires_grad and torch.is_grad_enabled():
                return True
            tensors.append(value)
    from cuops._arrays.torch_arrays import holds_own_data, is_watched

    return bool(tensors) and (is_watched() or not all([holds_own_data(type(tensor)) for tensor in tensors]))


class _Called(Protocol[_P]):
    def __call__(self, *arguments: _P.args, **options: _P.kwargs) -> Any: ...


class Plannable:
    """Derives `plan` and `warm_up` from a `__call__` that hands its values to `self._run`, once."""

    _op: Op
    """The op whose arguments those values are."""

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
    derived.__wrapped__ = kind.__call__  # in whose module `typing` looks the annotations up
    return derived  # type: ignore[no-any-return]


def _checked(plannable: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Call:
    """Makes the call on a copy whose `_run` only notes the values, and checks those."""
    stand_in, noted = copy.copy(plannable), list[tuple[Any, ...]]()
    vars(stand_in)["_run"] = lambda values: noted.append(values) or (None, None)  # type: ignore[func-returns-value]
    stand_in._call(*arguments, **options)
    op = plannable._op
    place, values = adopt(op._ARGUMENTS, noted[0])
    return Call(op, place, values, describe_all(op._ARGUMENTS, values))


@functools.lru_cache(maxsize=256)
def _shared_by_alikes(*settings: object) -> Specialisations:
    """So that an op for each layer, or a new one with another scale for each call, costs no more than one op does."""
    return Specialisations()


@dataclasses.dataclass(frozen=True)
class Op(Plannable):
    """An op is a frozen dataclass of what a model fixes.

    A subclass declares its `_ARGUMENTS`, and its `__call__` passes one value for each of them to `_run`.

    A private setting is a field with a leading underscore and `init=False, repr=False`. It switches the op to another
    library's convention, for `cuops.compat`.

    An op with a gradient declares its `_GRADIENT`, and has `_new_backward_op` and `_backward`. It may have
    `_for_autograd` and `_saved` too. torch.compile traces all of these.
    """

    _ARGUMENTS: ClassVar[tuple[Argument, ...]]
    _prepare: ClassVar[Callable[..., Job]]
    """Checks a call. It takes a `Layout`, a number or None for each argument, and any size may be a symbol."""
    _WRITES_AND_RETURNS: ClassVar[bool] = False
    """Whether a call that writes may also return a new array, and then just one."""
    _own_results: ClassVar[bool] = False
    """Whether a guest gets new arrays of its own library. `cuops.compat` sets it on its instances."""
    _GRADIENT: ClassVar[Gradient | None] = None
    _GRADIENT_SLOTS: ClassVar[tuple[int, ...]]
    """The places of the arguments that have a gradient. This and the next are derived."""
    _WRITTEN_SLOTS: ClassVar[tuple[int, ...]]

    @staticmethod
    def _examples(inputs: Inputs) -> Iterator[Example]:
        """Calls of the op and its main variants, with `inputs.tokens` tokens."""
        yield from ()

    @classmethod
    def _from_settings(cls: type[_O], settings: dict[str, Any]) -> _O:
        """The constructor, but it takes private settings too."""
        op = cls(**{name: value for name, value in settings.items() if name[0] != "_"})
        op._set(**{name: value for name, value in settings.items() if name[0] == "_"})
        return op

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.__hash__ = Op.__hash__  # type: ignore[method-assign]  # or else `dataclass` would write its own
        if not hasattr(cls, "_ARGUMENTS"):
            return
        slots, names = list(enumerate(cls._ARGUMENTS)), cls._GRADIENT.of if cls._GRADIENT else ()
        cls._GRADIENT_SLOTS = tuple([slot for slot, argument in slots if argument.name in names])
        cls._WRITTEN_SLOTS = tuple([slot for slot, argument in slots if argument.role == "written"])
        if cls.__module__.startswith("cuops."):
            OPS[cls.__name__] = cls

    def __hash__(self) -> int:
        # PyTorch 2.11 hashes a blank instance in place of an op that is constructed in a compiled function.
        return hash(tuple([getattr(self, field.name, None) for field in dataclasses.fields(self)]))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name not in _DERIVED}

    @property
    def _op(self) -> Op:  # type: ignore[override]
        return self

    @functools.cached_property
    def _specialisations(self) -> Specialisations:
        if OPS.get(type(self).__name__) is not type(self):  # a user's subclass may have fields that cannot be hashed
            return Specialisations()
        settings = [(name, float if type(value) is float else value) for name, value in Op.__getstate__(self).items()]
        return _shared_by_alikes(type(self).__name__, *settings)

    def _set(self, **fields: object) -> None:
        """Stores the checked form of fields, in `__post_init__`."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _written(self, values: Sequence[Any]) -> Sequence[int]:
        """The places of the arguments that this call writes, if they are given."""
        return self._WRITTEN_SLOTS

    def _for_autograd(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The call to make while autograd records. It may ask for further new arrays, after those of the caller's."""
        return values

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        """Both, with None for each array that the backward pass does not read."""
        return values, new

    def _backward(self, given: Backward) -> Sequence[Array]:
        """A gradient for each of `_GRADIENT.of`. One that is not needed may be None, or at the end, left out."""
        raise NotImplementedError

    def _new_backward_op(self) -> Op:
        raise NotImplementedError

    @not_converted
    def _backward_op(self) -> Op:
        """Made only once, outside a graph."""
        return self._new_backward_op() if is_traced() else self._kept_backward_op

    @functools.cached_property
    def _kept_backward_op(self) -> Op:
        return untranslated(self._new_backward_op)

    @not_converted
    def _run(self, values: tuple[Any, ...]) -> Sequence[Array]:
        """Runs the op and returns its new arrays."""
        if is_traced():
            return pytorch().run(self, values)  # type: ignore[no-any-return]
        return self._run_eagerly(values)

    def _run_if_known(self, values: tuple[Any, ...]) -> Sequence[Array] | None:
        """Runs a GPU call of a kind that has run before, and no other. It saves a caller the checks of its own."""
        for match in () if is_traced() else self._specialisations.matchers:
            if (new := match(values, self)) is not None:
                return new
        return None

    def _run_eagerly(self, values: tuple[Any, ...], from_pytorch: bool = False) -> Sequence[Array]:
        try:
            for match in self._specialisations.matchers:
                if (new := match(values, self)) is not None:
                    return new
            if not from_pytorch and concerns_pytorch(values):
                return pytorch().run(self, values)  # type: ignore[no-any-return]
            return untranslated(self._run_unmatched, values)
        except struct.error as error:
            raise ValueError(f"an array has a length or stride that no kernel can take: {error}") from error

    def _run_unmatched(self, given: tuple[Any, ...]) -> Sequence[Array]:
        call = self._ARGUMENTS, given, self._own_results
        place, values = guests.adopt_paddle(*call) or adopt(*call)
        if any(value is not original for value, original in zip(values, given, strict=True)):
            new = self._run_eagerly(values, from_pytorch=True)
            guests.depart(place, values, new)
            if not (new and self._own_results):
                return new
            first = next((value for value in given if hasattr(value, "__dlpack__")), None)
            return [guests.in_library_of(first, array) for array in new]

        described = describe_all(self._ARGUMENTS, values)
        for value, each in zip(values, described, strict=True):
            if isinstance(each, Description) and each.requires_grad and LIBRARIES[type(value)].is_recording():
                raise NoGradientError(
                    f"{each.layout.name} requires a gradient, but this call has none: "
                    "detach it, or call under torch.no_grad()"
                )
        if place.device == HOST:
            return Call(self, place, values, described).run_on_host(values)
        return self._specialisations.run(self, place, values, described)

    @not_converted
    def _last_offset(self, arrays: tuple[Array, ...], purpose: str, most: int = MAX_INT) -> int | None:
        """The last element of the last of a call's first `arrays`, or None if that is no vector of indices. Waits.

        A graph checks that it is from 0 to `most`, and may then count on that.
        """
        arguments = self._ARGUMENTS[: len(arrays)]
        if is_traced() or concerns_pytorch(arrays):
            return pytorch().last_offset(arguments, arrays, purpose, most)  # type: ignore[no-any-return]
        return untranslated(last_value, arguments, arrays, purpose)


def all_examples(tokens: int, seed: int = 0) -> Iterator[Example]:
    for op in OPS.values():
        if "_examples" in vars(op):
            yield from op._examples(Inputs(tokens, seed))
