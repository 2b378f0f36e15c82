"""Every private name of transformers, PyTorch and accelerate that this package uses.

The package checks transformers' version before it imports this. A release that has lost one of the names below fails
here too, and so before any model has changed.
"""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from torch.compiler import is_dynamo_compiling
from torch.nn import Linear, Module, functional

from cuops._integrations.patching import SUPPORTED

try:
    from torch._C import (
        DisableTorchFunction,
        _current_autograd_node,
        _EnableTorchFunction,
        _len_torch_dispatch_stack,
        _len_torch_function_stack,
    )
    from torch._C import DisableTorchFunctionSubclass as as_plain_tensors
    from torch._C import _are_functorch_transforms_active as _is_in_torch_func
    from torch._C._autograd import _top_saved_tensors_default_hooks
    from torch._C._nn import linear as _native_linear
    from torch.autograd import _get_sequence_nr, forward_ad
    from torch.nn.modules import module as _every_module
    from torch.overrides import _get_current_function_mode_stack, _pop_mode_temporarily
    from torch.utils._device import DeviceContext
    from torch.utils._python_dispatch import _disable_current_modes
    from torch.utils._pytree import tree_leaves, tree_map_only
    from torch.utils.checkpoint import _CheckpointFrame
    from transformers.loss.loss_utils import LOSS_MAPPING
    from transformers.utils.output_capturing import _active_collector
except ImportError as error:
    raise ImportError(
        f"cuops supports {SUPPORTED}, but transformers {transformers.__version__} or PyTorch {torch.__version__} "
        f"lacks a name that it needs: {error}"
    ) from error

__all__ = ["as_plain_tensors", "tree_leaves", "tree_map_only"]

IMPLEMENTATION = "_attn_implementation"
"""The attribute of a config that names its attention."""
GATE = "_apply_gate"
"""The method that batched and grouped experts call between their two products."""
WRAPPED_FORWARD = "_old_forward"
"""Where accelerate's hooks keep a module's forward."""
SAMPLE, ADVANCE_OPTIONS = "_sample", "_update_model_kwargs_for_generation"
"""The method by which `generate` decodes greedily or samples, and the one that it calls after each pass."""
OTHER_LOOPS = {"_beam_search": "it searches with beams", "_assisted_decoding": "it has an assistant or looks up drafts"}
ASSIGNED_LOSS = "_loss_function"
"""Where a model keeps what is assigned to its `loss_function`."""
CHILDREN = "_modules"
TENSOR_PROPERTIES, TENSOR_METHODS = ["_base"], ["_is_view"]
"""The private attributes that torch.compile reads from an input."""
_MOST_CHANGES = 1024


def implementation_of(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), IMPLEMENTATION, None)


def experts_implementation_of(module: Any) -> str | None:
    return getattr(getattr(module, "config", None), "_experts_implementation", None)


def has_only_eager_attention(model: Any) -> bool:
    return not (supports_sdpa(model) or model._supports_flash_attn or model._supports_flex_attn)


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def supports_static_caches(model: Any) -> bool:
    return bool(model._can_compile_fullgraph)


def has_stock_loss_property(kind: Any) -> bool:
    """Whether a class's `loss_function` gives `ASSIGNED_LOSS`, or without one `default_loss_of`."""
    getter = getattr(getattr(kind, "loss_function", None), "fget", None)
    return getattr(getter, "__module__", None) == "transformers.modeling_utils"


def default_loss_of(model: Any) -> Any:
    kind = getattr(model, "loss_type", None)
    return LOSS_MAPPING[kind if kind in LOSS_MAPPING else "ForCausalLM"]


def prefill(model: Any, input_ids: Any, config: Any, options: dict[str, Any]) -> Any:
    return model._prefill(input_ids, config, options)


def advance_options(model: Any, outputs: Any, options: dict[str, Any], steps: int) -> None:
    """Takes over the cache of a pass, and makes the mask and the positions longer."""
    options.update(getattr(model, ADVANCE_OPTIONS)(outputs, options, num_new_tokens=steps))


def decoding(model: Any) -> Any:
    """The context in which `generate` decodes. In some releases, experts then have another implementation."""
    return getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)()


def pad_token_of(config: Any) -> Any:
    return config._pad_token_tensor


def wrap_recomputations(decorator: Callable[[Any], Any]) -> None:
    """Wraps the function of each non-reentrant checkpoint that awaits its backward pass. PyTorch keeps no list."""
    for frame in gc.get_referrers(_CheckpointFrame):
        if type(frame) is _CheckpointFrame:
            frame.recompute_fn = decorator(frame.recompute_fn)


def guard_device_synchronize(guard: Callable[[int], Any]) -> None:
    """From now on, `torch.cuda.synchronize` and `torch.accelerator.synchronize` run within `guard(device_index)`."""

    def guarded(own: Callable[..., None], *device: int) -> None:
        with guard(device[0] if device else torch.cuda.current_device()):
            own(*device)

    for name in ("_cuda_synchronize", "_accelerator_synchronizeDevice"):
        setattr(torch._C, name, functools.partial(guarded, getattr(torch._C, name)))


def _is_checkpointed() -> bool:
    """Whether PyTorch's checkpoint is noting what is saved, to compare it later. The reentrant one does not."""
    hooks = _top_saved_tensors_default_hooks(True)
    return hooks is not None and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint"


def as_in_the_forward_pass(state: Any, changes: list[tuple[int, Any]]) -> Any:
    """Returns `state`, or while a checkpoint recomputes a layer, the state with which that layer first ran.

    Autograd numbers its nodes in order, and so the node that is running tells which of the `changes` the layer saw.
    """
    if not torch.is_grad_enabled() or is_dynamo_compiling() or not _is_checkpointed():
        return state
    if (node := _current_autograd_node()) is not None:
        return next((then for start, then in changes[::-1] if start <= node._sequence_nr()), state)
    if not changes or state != changes[-1][1]:
        changes[:] = *changes[-_MOST_CHANGES:], (_get_sequence_nr(), state)
    return state


def _as_in_the_forward_pass(ask: Callable[[], bool]) -> Callable[[], bool]:
    changes: list[tuple[int, Any]] = []
    return functools.wraps(ask)(lambda: as_in_the_forward_pass(ask(), changes))


@_as_in_the_forward_pass
def is_collecting_weights() -> bool:
    """Whether transformers' own hooks are taking attention weights, as they do for `output_attentions`."""
    # Dynamo cannot read a context variable, so transformers keeps the same in a plain one while it is traced.
    collected = _active_collector.global_var if is_dynamo_compiling() else _active_collector.get()
    return bool(collected) and any([name.endswith("attentions") for name in collected])


@_as_in_the_forward_pass
def _has_global_hooks() -> bool:
    every = _every_module
    on_forward = every._global_forward_hooks or every._global_forward_pre_hooks
    return bool(on_forward or every._global_backward_hooks or every._global_backward_pre_hooks)


def has_hooks_on_result(module: Any) -> bool:
    """Whether a hook may see its result. transformers' own, which stay after a call for hidden states, do not count."""
    if _has_global_hooks():
        return True
    own = type(_active_collector).__module__
    return any([getattr(hook, "__module__", None) != own for hook in module._forward_hooks.values()])


def has_hooks(module: Any) -> bool:
    """Whether a hook may see its arguments or its result."""
    return bool(module._forward_pre_hooks or _every_module._global_forward_pre_hooks or has_hooks_on_result(module))


def is_compiled(module: Any) -> bool:
    """Whether its `compile` method has been called."""
    return module._compiled_call_impl is not None


def children_of(module: Any) -> dict[str, Any]:
    """Its children by name. Reading each as an attribute would take a microsecond."""
    return module._modules  # type: ignore[no-any-return]


def parameters_of(module: Any) -> dict[str, Any]:
    return module._parameters  # type: ignore[no-any-return]


def tensors_of(module: Any) -> dict[str, Any]:
    """Its own parameters and buffers."""
    return {name: each for name, each in (module._parameters | module._buffers).items() if each is not None}


def members_of(module: Any) -> dict[str, Any]:
    """Its parameters, buffers and children, with those that are None."""
    return module._parameters | module._buffers | module._modules  # type: ignore[no-any-return]


def is_plain(module: Any, kind: Any) -> bool:
    """Whether calling it runs the forward of that class, and nothing else."""
    if type(module) is not kind or "forward" in module.__dict__ or kind.__call__ is not Module._wrapped_call_impl:
        return False
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return not (hooks or _has_global_hooks())


_LINEAR_GLOBALS = vars(torch.nn.modules.linear)


def are_plain_linears(layers: list[Any]) -> bool:
    """Whether each does nothing but multiply by its weight and add its bias, into a new tensor."""
    # `nn.Linear` itself may have been changed, even before cuops was imported.
    is_own_forward = getattr(Linear.forward, "__globals__", None) is _LINEAR_GLOBALS
    return is_own_forward and functional.linear is _native_linear and all([is_plain(each, Linear) for each in layers])


def is_transformed() -> bool:
    """Whether torch.func, forward-mode gradients or torch.jit.trace are active, none of which an op supports."""
    return bool(_is_in_torch_func() or forward_ad._current_level >= 0 or torch.jit.is_tracing())


@_as_in_the_forward_pass
def is_in_a_mode() -> bool:
    """Whether a mode expects to see each of PyTorch's operations. The one that sets a default device does not."""
    if _len_torch_function_stack() and any([type(m) is not DeviceContext for m in _get_current_function_mode_stack()]):
        return True
    return not is_dynamo_compiling() and _len_torch_dispatch_stack() > 0


@contextlib.contextmanager
def outside_all_modes() -> Iterator[None]:
    with DisableTorchFunction(), _disable_current_modes():
        yield


@contextlib.contextmanager
def only_mode(mode: Any) -> Iterator[None]:
    """Enables just this function mode, within `outside_all_modes`."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_EnableTorchFunction())
        while _len_torch_function_stack():
            stack.enter_context(_pop_mode_temporarily())
        with mode:
            yield
