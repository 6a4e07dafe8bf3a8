"""Copies of a length that is known only at run time. They never touch a byte outside their range."""

from __future__ import annotations

from collections.abc import Callable

from exact8.isa import Isa
from exact8.jit import Pointer, Value, loop, when


def copy_bytes(isa: Isa, destination: Pointer, size: Value, source: Pointer, flip: bool = False) -> None:
    """`flip` inverts each byte's top bit."""

    def get(offset: Value, lanes: int) -> Value:
        loaded = (source + offset).load(lanes)
        return loaded ^ 0x80 if flip else loaded

    write_bytes(isa, destination, size, get)


def write_bytes(isa: Isa, destination: Pointer, size: Value, get: Callable[[Value, int], Value]) -> None:
    """Store `get(offset, lanes)` with the widest move that fits. The last one overlaps its neighbour."""

    def write(lanes: int) -> None:
        with when(size >= lanes):
            for offset in loop(0, size - lanes, lanes):
                (destination + offset).store(get(offset, lanes))
            (destination + (size - lanes)).store(get(size - lanes, lanes))
        if lanes > 1:
            with when(size < lanes):
                write(lanes // 2 if lanes > 4 else 1)

    write(4 * isa.lanes)
