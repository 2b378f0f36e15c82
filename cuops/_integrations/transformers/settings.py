"""What a module's result depended on when it was probed. Once that has changed, its own code runs."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from typing import Any

from cuops._integrations.transformers.functions import reached_from


@dataclass(frozen=True)
class Settings:
    """The numbers, strings, functions and Nones that a method reads from its module, by their attribute."""

    values: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, module: Any, method: str = "forward") -> Settings:
        names = reached_from(type(module), method) - {"training"}  # both modes are probed
        held = vars(module) | module._parameters | module._buffers | module._modules
        return cls(tuple([(name, held[name]) for name in sorted(names & held.keys()) if _is_setting(held[name])]))

    def hold(self, module: Any) -> bool:
        for name, value in self.values:
            now = getattr(module, name)
            if not (now is value if callable(value) else type(now) is type(value) and now == value):
                return False
        return True


def _is_setting(value: Any) -> bool:
    is_function = inspect.isfunction(value) or inspect.isbuiltin(value)
    return is_function or value is None or isinstance(value, (int, float, str))
