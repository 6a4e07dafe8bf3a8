"""The registry of instruction sets, and the choice among them."""

from __future__ import annotations

import functools
import os
import warnings
from typing import NamedTuple

from exact8 import jit

from .avx2 import Avx2
from .base import BlockDot, Dot, Isa
from .detection import usable_features
from .neon import Neon, NeonDot, NeonI8mm
from .portable import Portable
from .selftest import find_fault
from .vnni import Avx512Vnni, AvxVnni

__all__ = [
    "REGISTRY", "BlockDot", "Choice", "Dot", "Isa", "Portable", "available_isas", "choose_isa", "current_choice",
    "current_isa",
]  # fmt: skip

REGISTRY: dict[str, Isa] = {
    isa.name: isa for isa in (Avx512Vnni(), AvxVnni(), Avx2(), NeonI8mm(), NeonDot(), Neon(), Portable())
}
"""Best first."""


class Choice(NamedTuple):
    isa: Isa
    reason: str
    passed_over: dict[str, str]
    """Why each better back end for this architecture was not taken."""


def available_isas() -> list[str]:
    """The names of the back ends that this CPU can run, best first."""
    return [name for name, isa in REGISTRY.items() if _obstacle(isa) is None]


def current_choice() -> Choice:
    return choose_isa(os.environ.get("EXACT8_ISA", "").strip().lower())


def current_isa() -> Isa:
    return current_choice().isa


@functools.cache
def choose_isa(wanted: str) -> Choice:
    """The back end of this name, or for "" the best. One that fails its self-test gives way to the next."""
    if wanted and (obstacle := _obstacle(REGISTRY[wanted]) if wanted in REGISTRY else "there is no such back end"):
        raise ValueError(f"EXACT8_ISA is {wanted!r}, but {obstacle}; choose from {', '.join(available_isas())}")
    names, passed_over = list(REGISTRY), {}
    for name in names[names.index(wanted) if wanted else 0 :]:
        isa = REGISTRY[name]
        if isa.target.architecture != jit.host_architecture():
            continue
        if obstacle := _obstacle(isa):
            passed_over[name] = obstacle
        elif not isinstance(isa, Portable) and (fault := find_fault(isa)):
            passed_over[name] = f"it failed its self-test on this machine, in {fault}"
            warnings.warn(f"exact8 will not use its {name} back end: {passed_over[name]}", RuntimeWarning, stacklevel=2)
        else:
            reason = "EXACT8_ISA names it" if name == wanted else "it is the best that this machine can run"
            return Choice(
                isa, reason + ("" if isinstance(isa, Portable) else ", and it passed its self-test"), passed_over
            )
    raise AssertionError("portable runs everywhere")


def _obstacle(isa: Isa) -> str | None:
    if isa.target.architecture != jit.host_architecture():
        return f"this CPU cannot run it: it is for {isa.target.architecture}, not {jit.host_architecture()}"
    if missing := [feature for feature in isa.target.features if feature not in usable_features()]:
        return f"this CPU cannot run it: the CPU or the operating system lacks {', '.join(missing)}"
    return None
