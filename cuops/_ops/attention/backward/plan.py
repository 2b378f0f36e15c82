"""The launches of a backward pass."""

from __future__ import annotations

from cuops._ops.attention.problem import Gradients, Problem
from cuops._runtime.plan import Gpu, Plan


def plan_backward(gpu: Gpu, problem: Problem, gradients: Gradients, deterministic: bool, portable: bool) -> list[Plan]:
    raise NotImplementedError("attention's backward pass runs only on arrays in host memory")
