"""Imports the packages that only an extra brings."""

from __future__ import annotations

import importlib
from typing import Any


def optional_module(module: str, package: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ValueError(f"{purpose} needs exact8's `{extra}` extra: pip install {package}") from None
