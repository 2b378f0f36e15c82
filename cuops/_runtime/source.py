"""The text that the compiler sees: a .cu file with its constants declared and its headers inlined."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import NamedTuple

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel has the kernels inside the package; a checkout has them beside it.
KERNEL_FOLDER = _PACKAGE / "kernels_cu" if (_PACKAGE / "kernels_cu").is_dir() else _PACKAGE.parent / "kernels_cu"

_C_TYPES = {
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "float",
    "float64": "double",
    "float8_e4m3fn": "Fp8",
    "uint8": "u8",
    "int32": "int",
    "int64": "i64",
}
_INCLUDE = re.compile(r'#include "(.+)"')


class Module(NamedTuple):
    """One compilation. A constant is an int, a bool, or the name of a dtype, which declares a type."""

    file: str
    arch: int
    constants: tuple[tuple[str, int | str], ...]
    field_checks: str
    """Assertions that the kernel's `Params` are what the plan packs."""
    hopper_only: bool = False
    """Uses instructions that exist on sm_90a and on no later GPU."""


@functools.cache
def _read(name: str) -> str:
    return (KERNEL_FOLDER / name).read_text(encoding="utf-8")


def _inline(text: str, name: str, seen: set[str]) -> str:
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(text.splitlines(), 1):
        if (include := _INCLUDE.match(line)) and include[1] not in seen:
            seen.add(include[1])
            lines += [_inline(_read(include[1]), include[1], seen), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if include or line == "#pragma once" else line)
    return "\n".join(lines)


def _declare(name: str, value: int | str) -> str:
    if isinstance(value, str):
        return f"using {name} = {_C_TYPES[value]};"
    return f"constexpr {'bool' if isinstance(value, bool) else 'int'} {name} = {str(value).lower()};"


def assemble(module: Module, *, without: tuple[str, ...] = ()) -> str:
    """The whole text, except for the headers in `without`.

    Caches are keyed by this text. They would not notice an edit to a header that the compiler found by itself.
    """
    declarations = [_declare(name, value) for name, value in module.constants]
    head = [f"#define ARCH {module.arch}", '#include "include/numbers.cuh"', *declarations]
    lines = [*head, f'#include "{module.file}"', module.field_checks]
    return _inline("\n".join(lines), "constants", set(without)) + "\n"
