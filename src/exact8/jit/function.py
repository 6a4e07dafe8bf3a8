"""The text of the LLVM function that is being emitted.

Operations of the language append to the current function, so that kernels need not pass it around.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_current: ContextVar[Function] = ContextVar("function")


class Function:
    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self.aligns_stack = False
        self._allocations: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    @staticmethod
    def current() -> Function:
        return _current.get()

    @contextmanager
    def emitting(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def do(self, instruction: str) -> None:
        self._lines.append(f"  {instruction}")

    def compute(self, instruction: str) -> str:
        """Append an instruction, and return the name of its result."""
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return name

    def allocate(self, type_ir: str) -> str:
        """Reserve stack space. It goes in the entry block, where LLVM can promote it to registers."""
        name = f"%s{next(self._numbers)}"
        self._allocations.append(f"  {name} = alloca {type_ir}")
        return name

    def new_label(self, purpose: str) -> str:
        return f"{purpose}{next(self._numbers)}"

    def jump(self, label: str, *, then: str) -> None:
        """End this block with a jump to `label`, and go on in the block `then`."""
        self.do(f"br label %{label}")
        self._lines.append(f"{then}:")

    def branch(self, condition: str, *, then: str, otherwise: str) -> None:
        """End this block with a branch, and go on in the block `then`."""
        self.do(f"br i1 {condition}, label %{then}, label %{otherwise}")
        self._lines.append(f"{then}:")

    def module(self, symbol: str, parameters: Sequence[str]) -> str:
        """A whole module that defines this function."""
        aligned = " alignstack(64)" * self.aligns_stack
        header = f'define void @{symbol}({", ".join(parameters)}) nounwind "no-builtins"{aligned} {{'
        body = [*self._allocations, *self._lines, "  ret void"]
        return "\n".join([header, *body, "}", *self.declarations.values(), ""])
