"""The base of every op."""

from __future__ import annotations

import dataclasses
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar

from cuops._arrays import HOST, LIBRARIES, Array, Description
from cuops._arrays.library import NoGradientError
from cuops._core import guests
from cuops._core.arguments import Argument
from cuops._core.call import Call
from cuops._core.example import Example, Inputs
from cuops._core.gradient import Backward, Gradient
from cuops._core.intake import adopt, describe_all, last_value
from cuops._core.job import Job
from cuops._core.plannable import Plannable
from cuops._core.specialise import Specialisations
from cuops._core.torch_gate import concerns_pytorch, is_traced, pytorch
from cuops._integrations.paddle import not_converted, untranslated
from cuops._runtime.plan import MAX_INT

OPS: dict[str, type[Op]] = {}
"""Every op of the package, private ones too, by its name."""

_O = TypeVar("_O", bound="Op")
_DERIVED = ("_specialisations", "_kept_backward_op")
"""What an instance holds besides its settings."""


@functools.lru_cache(maxsize=256)
def _shared_specialisations(*settings: object) -> Specialisations:
    """Ops with equal settings share these, so an op for each layer or for each call costs no more than a single op."""
    return Specialisations()


@dataclasses.dataclass(frozen=True)
class Op(Plannable):
    """An op is a frozen dataclass of the settings that are fixed for a model.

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
    """Whether a call that writes in place may also return a new array. It returns at most one."""
    _own_results: ClassVar[bool] = False
    """Whether a guest gets new arrays of its own library. `cuops.compat` sets it on its instances."""
    _GRADIENT: ClassVar[Gradient | None] = None
    _GRADIENT_SLOTS: ClassVar[tuple[int, ...]]
    """The positions of the arguments that have a gradient. `__init_subclass__` computes this and the next."""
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
    def _op(self) -> Op:
        return self

    @functools.cached_property
    def _specialisations(self) -> Specialisations:
        if OPS.get(type(self).__name__) is not type(self):  # a user's subclass may have fields that cannot be hashed
            return Specialisations()
        settings = [(name, float if type(value) is float else value) for name, value in Op.__getstate__(self).items()]
        return _shared_specialisations(type(self).__name__, *settings)

    def _set(self, **fields: object) -> None:
        """Stores the checked form of fields, in `__post_init__`."""
        for name, value in fields.items():
            object.__setattr__(self, name, value)

    def _written(self, values: Sequence[Any]) -> Sequence[int]:
        """The positions of the arguments that this call writes, if they are given."""
        return self._WRITTEN_SLOTS

    def _for_autograd(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """The call to make while autograd records. It may ask for extra results, which follow the caller's own."""
        return values

    def _saved(self, values: tuple[Any, ...], new: tuple[Array, ...]) -> tuple[tuple[Any, ...], tuple[Array, ...]]:
        """The values and the new arrays, with None for each array that the backward pass does not read."""
        return values, new

    def _backward(self, given: Backward) -> Sequence[Array]:
        """A gradient for each of `_GRADIENT.of`. Those that are not needed may be None, or be left off the end."""
        raise NotImplementedError

    def _new_backward_op(self) -> Op:
        raise NotImplementedError

    @not_converted
    def _backward_op(self) -> Op:
        """The op that computes the gradients. It is kept between calls, except while Dynamo traces."""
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
        """Runs a GPU call if one of its kind has run before, and else returns None. A caller can skip its checks."""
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

        A traced graph checks that the value is from 0 to `most`, so that the compiler can rely on that.
        """
        arguments = self._ARGUMENTS[: len(arrays)]
        if is_traced() or concerns_pytorch(arrays):
            return pytorch().last_offset(arguments, arrays, purpose, most)  # type: ignore[no-any-return]
        return untranslated(last_value, arguments, arrays, purpose)


def all_examples(tokens: int, seed: int = 0) -> Iterator[Example]:
    for op in OPS.values():
        if "_examples" in vars(op):
            yield from op._examples(Inputs(tokens, seed))
