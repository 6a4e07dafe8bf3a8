"""The registry of instruction sets, and the choice among them."""

from __future__ import annotations

import functools
import os

from .avx2 import Avx2
from .base import Dot, Isa
from .portable import Portable

__all__ = ["REGISTRY", "Dot", "Isa", "Portable", "available_isas", "current_isa"]

REGISTRY: dict[str, Isa] = {isa.name: isa for isa in (Avx2(), Portable())}
"""Best first."""


def available_isas() -> list[str]:
    """The names of the back ends that this CPU can run, best first."""
    return list(_available())


def current_isa() -> Isa:
    """The back end that `EXACT8_ISA` names, or else the best one."""
    name = os.environ.get("EXACT8_ISA", "").strip().lower() or _available()[0]
    if name not in _available():
        problem = "this CPU cannot run it" if name in REGISTRY else "there is no such back end"
        raise ValueError(f"EXACT8_ISA is {name!r}, but {problem}; choose from {', '.join(_available())}")
    return REGISTRY[name]


@functools.cache
def _available() -> tuple[str, ...]:
    return tuple(name for name, isa in REGISTRY.items() if isa.is_supported())
