"""Where, in the graph that is being traced, Inductor would lose the storage offset of a tensor that an op writes.

Only the nodes of a cuops operator are changed, so other code compiles as it does without cuops.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.fx.immutable_collections import immutable_dict
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

aten = torch.ops.aten

_CAST = torch.ops.prims.convert_element_type.default
_ARITHMETIC = (aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.div.Tensor)
"""Inductor drops these if an operand is filled with 0 or 1, and then does not even compare the strides."""
_SCATTERS = (aten.index_put.default, aten.select_scatter.default, aten.as_strided_scatter.default)
"""Inductor may run these in place."""


def may_move(base: Any) -> bool:
    """Whether Inductor may replace this functional tensor by one at another offset, and then use the old offset.

    It drops an operation that changes nothing, such as the clone of `x[1:].clone()`, without comparing the offsets.
    """
    pending, seen = _nodes_of(base), set()
    while pending:
        if (node := _viewed(pending.pop())) in seen:
            continue
        seen.add(node)
        if node.target in _ARITHMETIC and any(_viewed(x).target is aten.full.default for x in node.all_input_nodes):
            return True
        for source in _replacements(node):
            if not statically_known_true(source.meta["val"].storage_offset() == node.meta["val"].storage_offset()):
                return True
            pending.append(source)
    return False


def is_part_of_another(base: Any) -> bool:
    """Whether this functional tensor passes for a base, but is a slice in the graph, as `x[1].detach()` is.

    Inductor clones it by its strides and offset, from a buffer that may hold only the slice.
    """
    for node in _nodes_of(base):
        while _is_view(node):
            node = node.args[0]
            whole = node.meta.get("val")
            if isinstance(whole, torch.Tensor) and not statically_known_true(whole.numel() == base.numel()):
                return True
    return False


def _nodes_of(tensor: Any) -> list[Any]:
    """The node of a functional tensor, or none if no graph is being traced."""
    mode = get_proxy_mode()
    traced = mode and get_proxy_slot(tensor.from_functional(), mode.tracer, None)
    return [traced.proxy.node] if traced else []


def _is_view(node: Any) -> bool:
    return node.target is operator.getitem or getattr(node.target, "is_view", False)


def _viewed(node: Any) -> Any:
    """The node whose memory this one is a view of, or else itself."""
    while _is_view(node):
        node = node.args[0]
    return node


def _replacements(node: Any) -> list[Any]:
    """The earlier nodes that Inductor may use in this one's place."""
    from torch._inductor.fx_passes.post_grad import noop_registry, same_meta  # only now, since it takes a second

    if node.target is aten.copy.default:
        sources = node.all_input_nodes[-1:]
    elif node.target is _CAST:  # casts that follow each other are joined
        sources = [node.args[0]]
        while sources[-1].target is _CAST:
            sources.append(sources[-1].args[0])
    elif node.target in _SCATTERS:  # on an input of the graph, the result keeps that input's offset
        sources = [] if node.args[0].op == "placeholder" else [node.args[0]]
    else:
        sources = node.all_input_nodes if node.target in noop_registry else []
    return [source for source in sources if same_meta(node, source)]


def latest_call(writing_operator: Any) -> Any:
    """The latest node of the operator's functional form, or None if no graph is being traced."""
    mode = get_proxy_mode()
    nodes = reversed(mode.tracer.graph.nodes) if mode else ()
    return next((node for node in nodes if node.args and node.args[0] is writing_operator), None)


def count_from_bases(call: Any) -> None:
    """If Inductor clones a written base, this makes the clone count offsets from the base, and not from its buffer."""
    arguments, examples = call.meta.get("eager_input_vals", ((), {}))
    if "_all_bases" in examples:
        with _disable_current_modes():
            bases = map_aggregate(examples["_all_bases"], lambda base: base.as_strided(base.shape, base.stride(), 0))
        call.meta["eager_input_vals"] = arguments, immutable_dict(examples, _all_bases=bases)


def spell_out_offsets(call: Any) -> None:
    """Makes a call compute a view's symbolic offset, as in `out[n:]`, from the sizes.

    As traced, the call asks the view for its offset, and Inductor takes the answer to be 0. It gets sums right.
    """
    tracer = get_proxy_mode().tracer
    for question in [node for node in call.all_input_nodes if node.target is aten.sym_storage_offset.default]:
        with call.graph.inserting_before(call):
            as_sum = _from_symbols(question.meta["val"], tracer) + 0
            call.replace_input_with(question, get_proxy_slot(as_sum, tracer).force().node)


def _from_symbols(number: torch.SymInt, tracer: Any) -> Any:
    """The same number, traced anew. torch.export does not trace the symbol behind a derived size such as `2 * dim`."""
    expression, traced = number.node.expr, tracer.sympy_expr_tracker
    if not expression.free_symbols or not all(symbol in traced for symbol in expression.free_symbols):
        return number
    symbols = {symbol: traced[symbol].value for symbol in expression.free_symbols}
    return sympy_interp(PythonReferenceAnalysis, symbols, expression)
