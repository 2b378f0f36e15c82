"""Importing this module keeps Dynamo, the tracer of torch.compile, out of calls that run eagerly.

After a graph break, Dynamo tries to compile each function that is called, and would swap the NumPy of the references
for its own imitation. Unlike `torch.compiler.disable`, a mark on the code costs an eager call nothing.
"""

import contextlib

from cuops._core import Op, Plannable
from cuops._core.intake import last_value, layout_of
from cuops._core.torch_gate import concerns_pytorch
from cuops._integrations.paddle import untranslated

# The mark is private to PyTorch, and eager calls have to work with a release that lacks it.
with contextlib.suppress(ImportError):
    from torch._dynamo.eval_frame import set_code_exec_strategy
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    _methods = Op._run_eagerly, Op._run_if_known, Plannable.plan, Plannable.warm_up
    for _function in (*_methods, concerns_pytorch, layout_of, last_value, untranslated):
        set_code_exec_strategy(_function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
