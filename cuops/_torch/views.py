"""Two gaps in PyTorch (2.11 to 2.13) through which a compiled op would write to the wrong elements of a buffer.

To hand a written view to an operator, a graph rebuilds it from its base and its sizes, strides and storage offset.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._higher_order_ops.auto_functionalize import get_base
from torch._inductor import lowering
from torch._inductor.virtualized import V


def supply_storage_offset_rule() -> None:
    """Teaches Inductor a symbolic offset, such as that of `out[n:]`. It has no rule for one, and its fallback says 0."""
    question = torch.ops.aten.sym_storage_offset.default
    if question not in lowering.lowerings or question in lowering.fallbacks:
        lowering.fallbacks.discard(question)
        lowering.register_lowering(question, type_promotion_kind=None)(_traced_offset)


def _traced_offset(tensor: Any) -> Any:
    offset = V.graph.current_node.meta["val"]
    return offset.node.expr if isinstance(offset, torch.SymInt) else offset


def functionalize(written: Sequence[int], mode: Any, operator: Any, types: Any, arguments: Any, options: Any) -> None:
    """PyTorch's own rule for an operator that writes, except that a view which it would misplace goes through a copy."""
    misplaced = [slot for slot in written if _would_be_misplaced(arguments[slot])]
    with mode:
        staged = [argument.clone() if slot in misplaced else argument for slot, argument in enumerate(arguments)]
    mode.__torch_dispatch__(operator, types, tuple(staged), options)
    with mode:
        for slot in misplaced:
            arguments[slot].copy_(staged[slot])


def _would_be_misplaced(view: Any) -> bool:
    """If the base is an input that itself starts inside a buffer, its offset is counted twice."""
    base = get_base(view)
    if base is None or base.storage_offset() == 0:
        return False
    return bool(torch.__version__ < "2.13" or view.ndim == base.ndim)  # from 2.13 on, only for plain slices
