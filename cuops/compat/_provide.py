"""Gives a module of `cuops.compat` the name of its upstream, for imports and for package metadata."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from cuops.compat import flash_attn


@dataclass(frozen=True)
class Alias(metadata.Distribution):
    """An entry of `sys.meta_path` that finds `package` and its modules in `target`, and is their distribution too."""

    package: str
    target: str
    project: str
    release: str

    def install(self) -> None:
        module = importlib.import_module(self.target)
        if sys.modules.get(self.package) not in (None, module):
            raise RuntimeError(f"{self.package} is already imported, so call provide before whatever imports it")
        sys.modules[self.package] = module
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        # Some versions of transformers list the distributions once, and then fail on a package that is in none.
        listed = getattr(sys.modules.get("transformers.utils.import_utils"), "PACKAGE_DISTRIBUTION_MAPPING", {})
        listed.setdefault(self.package, [self.project])

    # These find and load modules. Python's own loader would run each file a second time under its other name.

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.package or not (own := importlib.util.find_spec(self._own_name(name))):
            return None
        spec = ModuleSpec(name, self, origin=own.origin)  # type: ignore[arg-type]
        spec.submodule_search_locations = own.submodule_search_locations
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        """Leaves it to Python to make a placeholder."""

    def exec_module(self, placeholder: ModuleType) -> None:
        sys.modules[placeholder.__name__] = importlib.import_module(self._own_name(placeholder.__name__))

    def _own_name(self, name: str) -> str:
        return self.target + name.removeprefix(self.package)

    # These find the distribution, and give its metadata.

    def find_distributions(self, context: Any = None) -> list[metadata.Distribution]:
        """Finds nothing if an installed distribution, such as the stand-in, has this name."""
        context = context or metadata.DistributionFinder.Context()
        asked = (context.name or self.project).lower().replace("_", "-")
        if asked != self.project or context.path is not sys.path:
            return []
        installed = metadata.MetadataPathFinder().find_distributions(metadata.DistributionFinder.Context(name=asked))
        return [] if list(installed) else [self]

    def read_text(self, filename: str) -> str | None:
        fields = f"Name: {self.project}\nVersion: {self.release}+cuops\nSummary: This is {self.target}\n"
        return {"METADATA": f"Metadata-Version: 2.1\n{fields}", "top_level.txt": self.package}.get(filename)

    def locate_file(self, path: Any) -> Path:
        return Path(__file__).parent / str(path)


ALIASES = {
    "flash_attn": Alias("flash_attn", "cuops.compat.flash_attn", "flash-attn", flash_attn.__version__),
    "flash_attn_interface": Alias("flash_attn_interface", "cuops.compat.flash_attn_3", "flash-attn-3", "3.0.0"),
}
