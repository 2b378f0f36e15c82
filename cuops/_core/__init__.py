"""The way of a call from its arguments to the reference or the kernels, the same for every op."""

from cuops._core.arguments import Argument, index, number, read, scales, written
from cuops._core.example import Example, Inputs
from cuops._core.gradient import Backward, Gradient
from cuops._core.job import Job, on_host
from cuops._core.op import OPS, Op, Plannable, is_traced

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
