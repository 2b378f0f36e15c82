"""Small valid calls, which each op lists. `python -m cuops check`, the tests of the rules and benchmarks run them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Example:
    name: str
    op: Any
    """The op or function. With `held`, it is the constructor."""
    arguments: dict[str, Any]
    """NumPy arrays and numbers, in the op's order and by its names. A size equal to `tokens` is a token count."""
    _: KW_ONLY
    call: Callable[..., Any] | None = None
    """Takes the op and the arguments by name, where those are not the op's own keywords."""
    held: tuple[str, ...] = ()
    """The arguments that go to the constructor."""
    written: tuple[str, ...] = ()
    aligned: tuple[str, ...] = ()
    """The arrays whose rows have to start on 16 bytes."""
    bad: tuple[str, int, int] | None = None
    """An index argument, a flat index into it, and a value that is out of bounds there, from 3 tokens on."""
    tolerance: float = 0
    """The relative L2 distance allowed between a kernel and NumPy. With 0 they agree bit for bit."""

    def build(self, arguments: dict[str, Any]) -> Any:
        return self.op(*[arguments[name] for name in self.held]) if self.held else self.op

    def run(self, op: Any, arguments: dict[str, Any]) -> Any:
        """Calls `op`, which may also be its `plan` or `warm_up`."""
        passed = {name: value for name, value in arguments.items() if name not in self.held}
        return self.call(op, **passed) if self.call else op(**passed)


class Inputs:
    """Seeded arrays for examples."""

    POSITIONS = 64

    def __init__(self, tokens: int, seed: int = 0) -> None:
        self.tokens, self.rng = tokens, np.random.default_rng(seed)

    def normal(self, *shape: int, dtype: str = "bfloat16") -> NDArray[Any]:
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def heads(self, dtype: str = "bfloat16", **counts: int) -> dict[str, NDArray[Any]]:
        """An array `[tokens, count, 128]` for each name."""
        return {name: self.normal(self.tokens, count, 128, dtype=dtype) for name, count in counts.items()}

    def rope(self, rotary_dim: int, *axes: int) -> dict[str, NDArray[Any]]:
        angles = np.outer(np.arange(self.POSITIONS), 1e4 ** -(np.arange(0, rotary_dim, 2) / rotary_dim))
        return {
            "position_ids": self.rng.integers(1, self.POSITIONS, (*axes, self.tokens)),
            "cos_sin_cache": np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32),
        }

    def quantised(self, *shape: int, block_rows: int = 1) -> tuple[NDArray[Any], NDArray[Any]]:
        """Small integers and scales that are powers of two, so that sums of products are exact in any order."""
        values = self.rng.integers(-2, 3, shape, np.int8).astype(np.float32).astype("float8_e4m3fn")
        exponents = self.rng.integers(-2, 2, (*shape[:-2], -(-shape[-2] // block_rows), shape[-1] // 128))
        return values, np.exp2(exponents).astype(np.float32)
