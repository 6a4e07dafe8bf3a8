"""What identifies a kernel, and how it becomes LLVM IR."""

from __future__ import annotations

import functools
import hashlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .function import Function
from .memory import Pointer
from .types import I64, U8
from .values import Value


@dataclass(frozen=True)
class Target:
    """The CPU to compile for, in LLVM's names."""

    architecture: str
    cpu: str = "generic"
    features: tuple[str, ...] = ()


class Kernel(ABC):
    """A native function. Subclasses are frozen dataclasses whose fields decide all of its code.

    `emit` takes the function's parameters: one annotated `Pointer` points to bytes, and one annotated
    `Value` is a 64-bit integer. The function returns nothing.
    """

    emit: Callable[..., None]

    @property
    @abstractmethod
    def target(self) -> Target: ...

    @functools.cached_property
    def symbol(self) -> str:
        digest = hashlib.sha256(f"{type(self).__module__} {self!r} {self.target!r}".encode()).hexdigest()
        return f"{type(self).__name__}_{digest[:32]}"

    def parameter_is_pointer(self) -> list[bool]:
        parameters = inspect.signature(self.emit).parameters.values()
        return [parameter.annotation in (Pointer, "Pointer") for parameter in parameters]

    def ir(self) -> str:
        parameters: list[Any] = [
            Pointer(U8, f"%p{index}") if is_pointer else Value(I64, f"%p{index}")
            for index, is_pointer in enumerate(self.parameter_is_pointer())
        ]
        function = Function()
        with function.emitting():
            self.emit(*parameters)
        return function.module(self.symbol, [parameter.typed for parameter in parameters])
