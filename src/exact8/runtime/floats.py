"""The float control register. Other libraries change it for their thread, most often to flush subnormals."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from exact8 import jit
from exact8.jit import I32, I64, Kernel, Pointer, Target

_X86_DEFAULT_MXCSR = 0x1F80


def _save_and_reset(architecture: str, saved: Pointer) -> None:
    if architecture == "x86_64":
        default = jit.stack(I32)
        default.store(_X86_DEFAULT_MXCSR)
        jit.effect("x86.sse.stmxcsr", saved)
        jit.effect("x86.sse.ldmxcsr", default)
    elif architecture == "aarch64":
        saved.view(I64).store(jit.intrinsic("aarch64.get.fpcr", I64))
        jit.effect("aarch64.set.fpcr", jit.constant(I64, 0))


def _restore(architecture: str, saved: Pointer) -> None:
    if architecture == "x86_64":
        jit.effect("x86.sse.ldmxcsr", saved)
    elif architecture == "aarch64":
        jit.effect("aarch64.set.fpcr", saved.view(I64).load())


@contextlib.contextmanager
def default_float_control(architecture: str) -> Iterator[None]:
    """In a kernel: round to nearest and keep subnormals."""
    saved = jit.stack(I64)
    _save_and_reset(architecture, saved)
    yield
    _restore(architecture, saved)


@dataclass(frozen=True)
class _SwitchControl(Kernel):
    architecture: str
    restores: bool

    @property
    def target(self) -> Target:
        return Target(self.architecture)

    def emit(self, saved: Pointer) -> None:
        (_restore if self.restores else _save_and_reset)(self.architecture, saved)


@functools.cache
def _switches() -> list[Callable[..., None]]:
    return [jit.function(_SwitchControl(jit.host_architecture(), restores)) for restores in (False, True)]


@contextlib.contextmanager
def default_floats() -> Iterator[None]:
    """The same for Python and NumPy, which compute the kernels' constants."""
    reset, restore = _switches()
    saved = ctypes.byref(ctypes.c_int64())
    reset(saved)
    try:
        yield
    finally:
        restore(saved)
