"""Makes Python's import system, and its list of installed packages, answer for `onnxruntime` with exact8."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from exact8.pickling import public

from . import modules
from .modules import PACKAGE

INTERFACE_VERSION = "1.32.0"
"""The release of ONNX Runtime that the tests compare with. It is the version reported when none is installed."""

_lock = threading.Lock()


@public
def patch_onnxruntime() -> None:
    """From here on, `import onnxruntime` gives exact8's session and options, whether or not it is installed.

    Call it before importing the libraries that are to use exact8. Calling it again does nothing.
    """
    with _lock:
        if any(isinstance(finder, _StandIn) for finder in sys.meta_path):
            return
        imported = [sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == PACKAGE]
        sys.meta_path.insert(0, _StandIn())
    if any(imported):
        warnings.warn(
            "onnxruntime was imported before exact8.patch_onnxruntime(), so whatever imported it goes on using ONNX"
            " Runtime. Make the call first",
            RuntimeWarning,
            stacklevel=2,
        )


class _StandIn:
    """A finder and loader for the start of `sys.meta_path`.

    The folder of an installed ONNX Runtime stays on the package's path, so its tools in Python, such as
    `onnxruntime.quantization`, are found as usual and run their sessions on exact8. Its native code is never loaded.
    """

    def __init__(self) -> None:
        spec = importlib.util.find_spec(PACKAGE)
        # A folder of that name without an `__init__.py`, such as an uninstall can leave, has no origin.
        self._installed_folders = list(spec.submodule_search_locations or ()) if spec and spec.origin else []
        try:
            self._version, self._is_listed = importlib.metadata.version(PACKAGE), True
        except importlib.metadata.PackageNotFoundError:
            self._version, self._is_listed = INTERFACE_VERSION, False
        self._contents = modules.engine(self._version) | ({} if self._installed_folders else modules.tools())

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._contents:
            return None
        spec = ModuleSpec(name, self, origin=modules.__file__)  # type: ignore[arg-type]
        spec.has_location = True
        if any(other.startswith(f"{name}.") for other in self._contents):
            spec.submodule_search_locations = list(self._installed_folders) if name == PACKAGE else []
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def missing(name: str) -> Any:
            raise AttributeError(f"module {module.__name__!r}, for which exact8 stands in, has no attribute {name!r}")

        vars(module).update(self._contents[module.__name__], __getattr__=missing)
        for name in self._contents:
            if name.rpartition(".")[0] == module.__name__ and name.startswith(modules.CAPI):
                importlib.import_module(name)  # Callers reach these as attributes, without importing them.

    def find_distributions(self, context: Any = None) -> Iterator[importlib.metadata.Distribution]:
        """Not for a search of other folders than Python's own."""
        name, folders = getattr(context, "name", None), getattr(context, "path", sys.path)
        if not self._is_listed and (name or PACKAGE).lower() == PACKAGE and folders == sys.path:
            yield _Distribution(self._version)

    def invalidate_caches(self) -> None:
        """It has none."""


class _Distribution(importlib.metadata.Distribution):
    def __init__(self, version: str) -> None:
        metadata = f"Metadata-Version: 2.1\nName: {PACKAGE}\nVersion: {version}\nSummary: A stand-in, from exact8\n"
        self._texts = {"METADATA": metadata, "top_level.txt": f"{PACKAGE}\n"}

    def read_text(self, filename: str) -> str | None:
        return self._texts.get(filename)

    def locate_file(self, path: str | os.PathLike[str]) -> Path:
        return Path(__file__).parent / path
