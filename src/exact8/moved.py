"""Lets `pickle` import the modules that the pickles of release 0.1.0 name, and that have since moved."""

from __future__ import annotations

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    "exact8.graph.explain": "exact8.graph.running.explain",
    "exact8.onnx.options": "exact8.frontend.options",
    "exact8.onnx.source": "exact8.frontend.source",
}
"""From each old module to one that has its classes now."""


class Redirect:
    """A finder and loader for the end of `sys.meta_path`, where it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])
