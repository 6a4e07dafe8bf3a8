"""Loops and branches that run in the kernel. Python's own `for` and `if` run in the generator."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from .function import Function
from .values import Value, Var


def while_(condition: Callable[[], Value]) -> Iterator[None]:
    """`for _ in while_(lambda: left > 0):` emits its body once, as a loop. Do not `break` from it."""
    function = Function.current()
    test, body, after = (function.new_label(purpose) for purpose in ("test", "body", "after"))
    function.jump(test, then=test)
    function.branch(condition().name, then=body, otherwise=after)
    yield
    function.jump(test, then=after)


def loop(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """Like `range`, with a positive step."""
    index = Var(start)
    for _ in while_(lambda: index < stop):
        yield index.get()
        index += step


def repeat(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """A `loop` over a range that is not empty, which saves the test before it."""
    function, index = Function.current(), Var(start)
    body, after = (function.new_label(purpose) for purpose in ("body", "after"))
    function.jump(body, then=body)
    yield index.get()
    index += step
    function.branch((index >= stop).name, then=after, otherwise=body)


def strips(start: Value | int, stop: Value | int, widths: Sequence[int]) -> Iterator[tuple[Value, int]]:
    """Cover a range with as many strips of each width as fit, in turn. Yields (start, width).

    The body is emitted once for each width. Nothing is left over if the last width divides the length.
    """
    index = Var(start)
    for width in widths:
        for _ in while_(lambda: index + width <= stop):
            yield index.get(), width
            index += width


@contextmanager
def when(condition: Value) -> Iterator[None]:
    function = Function.current()
    body, after = function.new_label("then"), function.new_label("after")
    function.branch(condition.name, then=body, otherwise=after)
    yield
    function.jump(after, then=after)
