"""The path that a call of any op takes, from its arguments to the NumPy reference or the kernels."""

from cuops._core.arguments import Argument, index, number, read, scales, written
from cuops._core.example import Example, Inputs
from cuops._core.gradient import Backward, Gradient
from cuops._core.job import Job, on_host
from cuops._core.op import OPS, Op
from cuops._core.plannable import Plannable
from cuops._core.torch_gate import is_traced

__all__ = [
    "OPS",
    "Argument",
    "Backward",
    "Example",
    "Gradient",
    "Inputs",
    "Job",
    "Op",
    "Plannable",
    "index",
    "is_traced",
    "number",
    "on_host",
    "read",
    "scales",
    "written",
]
