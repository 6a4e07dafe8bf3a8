"""Copies of a length that is known only at run time. They never touch a byte outside their range."""

from __future__ import annotations

from collections.abc import Callable

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import U8, Pointer, Value, loop, repeat, when

from ..formula.places import Place


def copy_bytes(
    isa: Isa, destination: Pointer, size: Value, source: Pointer, flip: bool = False, *,
    rows: Value | int = 1, pitches: tuple[Value | int, Value | int] = (0, 0),
) -> None:  # fmt: skip
    """`flip` inverts each byte's top bit. The `pitches` of the rows are the destination's and the source's."""

    def move(row: Value, offset: Value | int, lanes: int, mask: Value | None) -> None:
        loaded = Place(source + (row * pitches[1] + offset), mask=mask).load(U8, lanes)
        Place(destination + (row * pitches[0] + offset), mask=mask).store(loaded ^ 0x80 if flip else loaded)

    _cover(isa, size, rows, move)


def fill_bytes(
    isa: Isa, destination: Pointer, size: Value, byte: Value, *, rows: Value | int = 1, pitch: Value | int = 0
) -> None:
    def move(row: Value, offset: Value | int, lanes: int, mask: Value | None) -> None:
        Place(destination + (row * pitch + offset), mask=mask).store(byte.splat(lanes))

    _cover(isa, size, rows, move)


def copy_into_filling(
    isa: Isa, destination: Pointer, size: Value, source: Pointer, part: tuple[Value, Value], byte: Value
) -> None:
    """Copies the bytes whose offsets lie in `part`, which may be empty, and fills the others."""
    start, end = part
    if not isa.has_masks:
        fill_bytes(isa, destination, size, byte)
        with when(start < end):
            copy_bytes(isa, destination + start, end - start, source + start)
        return
    lanes = 4 * isa.lanes
    for offset in repeat(0, size, lanes):
        is_copied = jit.first_lanes(end - offset, lanes) & ~jit.first_lanes(start - offset, lanes)
        values = jit.select(is_copied, (source + offset).load_where(is_copied), byte)
        (destination + offset).store_where(jit.first_lanes(size - offset, lanes), values)


def _cover(
    isa: Isa, size: Value, rows: Value | int, move: Callable[[Value, Value | int, int, Value | None], None]
) -> None:
    """With the widest move that fits, or a masked one. The last one overlaps its neighbour."""
    widest = 4 * isa.lanes

    def cover(lanes: int) -> None:
        with when(size >= lanes):
            for row in loop(0, rows):
                for offset in loop(0, size - lanes, lanes) if lanes == widest else [0] * (lanes > 1):
                    move(row, offset, lanes, None)
                move(row, size - lanes, lanes, None)
        if isa.has_masks:
            with when(size < lanes):
                mask = jit.first_lanes(size, lanes)
                for row in loop(0, rows):
                    move(row, 0, lanes, mask)
        elif lanes > 1:
            with when(size < lanes):
                cover(lanes // 2)

    cover(widest)
