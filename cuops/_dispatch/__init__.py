"""The way of a call from its arguments to the reference or the kernels, the same for every op."""

from cuops._dispatch.contract import Input, Job, Options, on_host
from cuops._dispatch.intake import describe_one, last_value
from cuops._dispatch.op import Op, is_traced

__all__ = ["Input", "Job", "Op", "Options", "describe_one", "is_traced", "last_value", "on_host"]
