"""Joins the kernels of a decode step. A layer of Llama's kind becomes these, around its attention:

norm with query, key and value | their norms, the rotation and the append | output with residual
norm with gate and up | down with residual

A fused kernel writes to new memory only. What it stands in for stays pending, in case something else needs that too.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from cuops._core import Op
from cuops._integrations.transformers import tensors
from cuops._integrations.transformers.deferred import Deferred, Pending, Value
from cuops._ops.cache.rotary_append import RotaryAppend
from cuops._ops.layer.decode_linear import Weights, beats_matrix_library, linear_for
from cuops._ops.layer.gated_activation import GatedActivation
from cuops._ops.layer.rms_norm import RmsNorm
from cuops._ops.rotary.by_token import RotaryByToken
from cuops._ops.rotary.fused import FusedRotary

_P = TypeVar("_P", bound=Pending)


@dataclass(eq=False)
class Norm(Pending):
    op: RmsNorm
    x: Value
    weight: Parameter

    def launch(self) -> None:
        self.op(self.x.ready(), self.weight, out=self.out)


@dataclass(eq=False)
class Product(Pending):
    x: Value
    weights: Weights

    def launch(self) -> None:
        _multiply(self.x, [self.weights], self.out)


@dataclass(eq=False)
class Angles(Pending):
    """Each sequence's row of a table of cosines and sines, `[2, rows, columns]`."""

    table: Tensor
    rows: Tensor
    has_equal_halves: bool

    def launch(self) -> None:
        torch.index_select(self.table, 1, self.rows, out=self.out)


@dataclass(eq=False)
class Rotation(Pending):
    """Its `out` is `[B, heads, D]`: the query's heads, the key's, and room for the value's."""

    op: RotaryByToken
    query: Value
    key: Value
    angles: Angles

    def parts(self) -> tuple[Tensor, ...]:
        return self.out.split([self.query.plain.shape[1], *[self.key.plain.shape[1]] * 2], 1)  # type: ignore[no-any-return]

    def launch(self) -> None:
        cos, sin = Value(self.angles.out, self.angles).ready()[:, :, None]
        for part, rotated in zip(self.parts(), self.op(self.query.ready(), self.key.ready(), cos, sin), strict=False):
            part.copy_(rotated[:, :, 0])


def _pending(value: Value, kind: type[_P]) -> _P | None:
    return value.pending if type(value.pending) is kind and not value.pending.is_done else None


def _whole(value: Value, kind: type[_P]) -> _P | None:
    """The pending launch whose whole result this is, in the same order."""
    pending, plain = _pending(value, kind), value.plain
    is_whole = pending and plain.numel() == pending.out.numel() and plain.dtype == pending.out.dtype
    return pending if is_whole and plain.is_contiguous() else None


def _columns(value: Value) -> tuple[Value, Weights] | None:
    """The input and the weights of a pending product, if this is a run of its columns for each token."""
    product, plain = _pending(value, Product), value.plain
    if product is None or plain.dtype != product.out.dtype or plain.shape[:1] != product.out.shape[:1]:
        return None
    tokens, width = plain.shape[0], product.out.shape[-1]
    if not (plain.is_contiguous() or plain[0].is_contiguous()) or (tokens > 1 and plain.stride(0) != width):
        return None
    return product.x, product.weights.rows(plain.storage_offset(), plain.numel() // tokens)


def _of_one_input(values: Sequence[Value]) -> tuple[Value, list[Weights]] | None:
    found = [each for each in map(_columns, values) if each]
    is_shared = len(found) == len(values) and all(x.plain is found[0][0].plain for x, _ in found)
    return (found[0][0], [weights for _, weights in found]) if is_shared else None


def _in_one_kernel(
    x: Value, parts: Sequence[Weights], out: Tensor, residual: Any = None, activation: GatedActivation | None = None
) -> bool:
    """Runs `DecodeLinear` if it suits, and says whether it did. The CPU takes only float32, which needs no widening."""
    tokens, width = x.plain.shape[0], x.plain.shape[-1]
    has_kernel = width % 8 == 0 and x.plain.is_cuda != (out.dtype == torch.float32)
    if not (has_kernel and beats_matrix_library(tokens, width, out.shape[-1])):
        return False
    norm = _whole(x, Norm)
    op = linear_for(tokens, norm.op if norm else None, activation)
    if norm and not (norm.out.shape == x.plain.shape and norm.weight.dtype == out.dtype and width <= op.widest_norm):
        norm = None
    values = op.values((norm.x if norm else x).ready(), parts, norm and norm.weight, residual, out)
    return not isinstance(tensors.attempt(op, values, tensors.linear_refusal), str)


def _multiply(x: Value, parts: Sequence[Weights], out: Tensor) -> None:
    if not _in_one_kernel(x, parts, out):
        rows, widths = x.ready().flatten(0, -2), [part.weight.shape[0] for part in parts]
        for (weight, bias), columns in zip(parts, out.flatten(0, -2).split(widths, 1), strict=True):
            torch.mm(rows, weight.T, out=columns) if bias is None else torch.addmm(bias, rows, weight.T, out=columns)


def _without_norm(heads: Value) -> tuple[Value, Norm | None]:
    """The input of a pending norm of each head, or of all of a token's heads together."""
    (_, count, _, size), norm = heads.plain.shape, _whole(heads, Norm)
    is_of_heads = norm and norm.out.shape[0] == heads.plain.shape[0] and norm.out.shape[-1] in (size, count * size)
    return (norm.x, norm) if norm and is_of_heads else (heads, None)


class Step:
    """Makes the `Deferred` tensors of one pass, and does what they ask for.

    Args:
        tokens: One for each sequence.
        mask: Stands in for a mask function.
        once: Runs a function now, and not in every replay, and keeps its result.
    """

    def __init__(self, tokens: int, mask: Callable[..., Any], once: Callable[[Callable[[], Any]], Any]) -> None:
        self.tokens, self.mask, self.once = tokens, mask, once
        self._outstanding: list[weakref.ref[Deferred]] = []

    def wrap(self, plain: Tensor, pending: Pending | None = None) -> Deferred:
        tensor: Deferred = Tensor._make_subclass(Deferred, plain)
        tensor.value, tensor.step = Value(plain, pending), self
        if pending and not isinstance(pending, Angles):  # whose inputs the model cannot reach
            self._outstanding.append(weakref.ref(tensor))
        return tensor

    def flush(self) -> None:
        """Launches what the model can still ask for. The rest has been fused, or is not needed."""
        outstanding, self._outstanding = self._outstanding, []
        for tensor in [reference() for reference in outstanding]:
            if tensor is not None:
                tensor.value.ready()

    def _has_token_rows(self, x: Tensor) -> bool:
        return bool(x.ndim > 1 and x.shape[0] == self.tokens and x.numel() == self.tokens * x.shape[-1])

    def linear(self, x: Deferred, weight: Any, bias: Any = None) -> Deferred | None:
        """Puts a product off if its weights are parameters, which no kernel of the step writes."""
        are_plain = all(each is None or (type(each) is Parameter and each.dtype == x.dtype) for each in (weight, bias))
        if not (are_plain and self._has_token_rows(x) and weight.shape[1:] == x.shape[-1:]):
            return None
        out = x.value.plain.new_empty((*x.shape[:-1], weight.shape[0]))
        return self.wrap(out, Product(out, x.value, Weights(weight, bias)))

    def add(self, first: Deferred, second: Any) -> Deferred | None:
        if type(second) is Deferred and (first.shape, first.dtype) == (second.shape, second.dtype):
            for term, residual in ((second, first), (first, second)):
                if (product := _whole(term.value, Product)) and product.out.shape == term.shape:
                    out = torch.empty_like(product.out)
                    if _in_one_kernel(product.x, [product.weights], out, residual.value.ready()):
                        return self.wrap(out)
        return None

    def activate(self, op: GatedActivation, *inputs: Any) -> Deferred:
        """Takes the gate and up projections, as two tensors or as the halves of one."""
        values = [_value_of(each) for each in inputs]
        if self._has_token_rows(inputs[0]) and (found := _of_one_input(values)):
            (x, parts), width = found, inputs[0].shape[-1] * len(inputs) // 2
            parts = parts if len(parts) == 2 else [parts[0].rows(start, width) for start in (0, width)]
            out = x.plain.new_empty((*inputs[0].shape[:-1], width))
            if _in_one_kernel(x, parts, out, activation=op):
                return self.wrap(out)
        return self.wrap(op(*[value.ready() for value in values]))

    def attempt(self, op: Op, values: tuple[Any, ...], refuse: Callable[..., str | None]) -> Sequence[Tensor] | str:
        """As `tensors.attempt`, for an op that writes to none of its values."""
        if reason := refuse(*values):
            return reason
        if isinstance(op, RmsNorm) and type(values[1]) is Parameter:
            out = values[0].value.plain.new_empty(values[0].shape)
            return [self.wrap(out, Norm(out, op, values[0].value, values[1]))]
        if isinstance(op, RotaryByToken) and (rotated := self._rotate(op, *values)):
            return rotated
        plain = tuple([each.value.ready() if type(each) is Deferred else each for each in values])
        new = tensors.attempt(op, plain, refuse)
        return new if isinstance(new, str) else [self.wrap(each) for each in new]

    def _rotate(self, op: RotaryByToken, *arrays: Any) -> list[Tensor] | None:
        """Puts a rotation off if `RotaryAppend` can do it."""
        query, key, cos, sin = map(_value_of, arrays)
        angles = cos.pending
        if key.plain is None or not isinstance(angles, Angles) or angles.is_done or sin.pending is not angles:
            return None
        has_pairs = op.angles == "shared" or (op.angles == "halves" and angles.has_equal_halves)
        if op.token_major or not (has_pairs and op.source == op.target == "halves"):
            return None
        if not all(map(Tensor.is_set_to, (cos.plain, sin.plain), angles.out[:, :, None])):
            return None
        tokens, heads, length, size = query.plain.shape
        if (tokens, length, size) != (self.tokens, 1, key.plain.shape[3]):
            return None
        if not _of_one_input([_without_norm(each)[0] for each in (query, key)]):
            return None
        rotation = Rotation(
            query.plain.new_empty((tokens, heads + 2 * key.plain.shape[1], size)), op, query, key, angles
        )
        return [self.wrap(part.unsqueeze(2), rotation) for part in rotation.parts()[:2]]

    def append(self, key: Any, value: Any, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
        """Writes `[B, H, 1, D]` to caches of `[slots, H, D]`."""
        key, value = _value_of(key), _value_of(value)
        rotation = _pending(key, Rotation)
        if not (rotation and self._rotate_and_append(rotation, key, value, key_cache, value_cache, slots)):
            key_cache.index_copy_(0, slots, key.ready()[:, :, 0])
            value_cache.index_copy_(0, slots, value.ready()[:, :, 0])

    def _rotate_and_append(self, rotation: Rotation, key: Value, value: Value, *caches: Tensor) -> bool:
        heads, size, key_cache, value_cache, slots = rotation.parts(), rotation.out.shape[2], *caches
        (query_input, query_norm), (key_input, key_norm) = map(_without_norm, (rotation.query, rotation.key))
        is_whole_key = key.plain.is_set_to(heads[1].unsqueeze(2)) and value.plain.shape == key.plain.shape
        found = _of_one_input([query_input, key_input, value])
        if not (found and is_whole_key) or (query_norm and key_norm and query_norm.op != key_norm.op):
            return False
        rotation.is_done = True
        _multiply(*found, rotation.out.view(*found[0].plain.shape[:-1], -1))
        weights, eps = {}, 0.0
        for name, norm, part in (("q_norm_weight", query_norm, heads[0]), ("k_norm_weight", key_norm, heads[1])):
            if norm and norm.out.shape[-1] == size:
                weights[name], eps = self._with_offset(norm), norm.op.eps
            elif norm:
                norm.op(rows := part.flatten(1), norm.weight, out=rows)
        angles = rotation.angles
        table = angles.table[:, :, : angles.table.shape[2] // rotation.op.columns_per_pair].unbind()
        append = RotaryAppend(FusedRotary(size), norm_eps=eps)
        append(
            heads[0],
            heads[1],
            heads[2],
            angles.rows,
            table,
            key_cache.unsqueeze(1),
            value_cache.unsqueeze(1),
            slots,
            **weights,
        )
        return True

    def _with_offset(self, norm: Norm) -> Any:
        offset = norm.op.weight_offset
        return self.once(lambda: norm.weight.float() + offset) if offset else norm.weight


def _value_of(tensor: Any) -> Value:
    return tensor.value if type(tensor) is Deferred else Value(tensor, None)
