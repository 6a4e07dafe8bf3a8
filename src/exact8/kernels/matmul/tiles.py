"""The innermost loop of every matrix product: a register tile that runs along K."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from exact8 import jit
from exact8.isa import Dot
from exact8.jit import I64, U8, Pointer, Value, Var, loop, strips, when
from exact8.numerics import ceil_div
from exact8.runtime import CACHE_LINE


class RegisterTile:
    """In a kernel, the accumulators of some rows and vectors of a panel."""

    def __init__(self, dot: Dot, rows: int, starts: Sequence[Value | None]) -> None:
        """`starts` has what each vector's sums start from, or None for zero."""
        self._dot = dot
        zeros = [dot.zero() if start is None else dot.stack([start] * dot.stacked_rows) for start in starts]
        self._stacks = [[Var(zero) for zero in zeros] for _ in range(0, rows, dot.stacked_rows)]

    def row(self, index: int) -> list[Value]:
        stack, within = divmod(index, self._dot.stacked_rows)
        return [self._dot.unstack(accumulator.get())[within] for accumulator in self._stacks[stack]]

    def load(self, sums: Pointer, width: Value | int) -> None:
        for accumulator, places in self._places(sums, width):
            accumulator.set(self._dot.stack([at.load(self._dot.lanes) for at in places]))

    def store(self, sums: Pointer, width: Value | int) -> None:
        for accumulator, places in self._places(sums, width):
            for at, vector in zip(places, self._dot.unstack(accumulator), strict=True):
                at.store(vector)

    def _places(self, sums: Pointer, width: Value | int) -> Iterator[tuple[Var, list[Pointer]]]:
        dot = self._dot
        for index, stack in enumerate(self._stacks):
            rows = [sums + (index * dot.stacked_rows + row) * width for row in range(dot.stacked_rows)]
            for vector, accumulator in enumerate(stack):
                yield accumulator, [row + vector * dot.lanes for row in rows]

    def multiply_add(self, rows: Sequence[Pointer], panel: Pointer, depth: Value, fetch: Fetch | None = None) -> None:
        """Add these rows times the panel to as many of its own. A stack that they do not fill repeats the last."""
        dot, rows = self._dot, [row.opaque().view(self._dot.activations) for row in rows]
        stacks = [
            [rows[min(top + row, len(rows) - 1)] for row in range(dot.stacked_rows)]
            for top in range(0, len(rows), dot.stacked_rows)
        ]
        for k in loop(0, depth, dot.depth):
            if fetch:
                fetch.advance()
            groups = [panel + (k + link * dot.group) * dot.channels for link in range(dot.chain)]
            weights = [
                dot.load_weights([group + vector * dot.lanes * dot.group for group in groups])
                for vector in range(len(self._stacks[0]))
            ]
            for stack, accumulators in zip(stacks, self._stacks, strict=False):
                activations = dot.load_activations([row + k for row in stack])
                for accumulator, weight in zip(accumulators, weights, strict=True):
                    accumulator.set(dot.multiply_add(accumulator, activations, weight))


class Fetch:
    """In a kernel, prefetches weights that come next, evenly over all the passes along the present ones."""

    def __init__(self, ahead: Pointer, step_bytes: int, passes: Value, fewest_passes: int = 2) -> None:
        """Each `advance` goes with `step_bytes` of one pass. With fewer passes than the fewest, it misses lines."""
        self._next = jit.stack(I64)  # One moving pointer takes one register, and the tallest tiles have no more.
        self._next.store_pointer(ahead)
        self._bytes = (passes + (step_bytes - 1)) // passes
        self._lines = ceil_div(step_bytes, fewest_passes * CACHE_LINE)

    @staticmethod
    def for_dot(dot: Dot, ahead: Pointer, passes: Value, fewest_passes: int = 2) -> Fetch:
        return Fetch(ahead, dot.depth * dot.channels * dot.weights.size, passes, fewest_passes)

    def advance(self) -> None:
        line = self._next.load_pointer(U8)
        for index in range(self._lines):
            (line + index * CACHE_LINE).prefetch()
        self._next.store_pointer(line + self._bytes)


def multiply_panel(
    dot: Dot, codes: Pointer, pitch: Value | int, rows: Value, panel: Pointer, depth: Value, sums: Pointer,
    width: Value | int, adds: Value, vectors: int | None = None,
) -> None:  # fmt: skip
    """Set `sums` [rows][width] to the rows at `codes` times a panel, or if `adds`, add the product to them.

    `sums` has room for a whole stack of rows. It computes all of the panel, or its first `vectors`.
    """
    for first, height in strips(0, rows, tile_heights(dot.rows)):
        tile = RegisterTile(dot, height, [None] * (vectors or dot.vectors))
        with when(adds):
            tile.load(sums + first * width, width)
        tile.multiply_add([codes + (first + row) * pitch for row in range(height)], panel, depth)
        tile.store(sums + first * width, width)


def tile_heights(rows: int) -> list[int]:
    """The full tile, then powers of two for what is left over."""
    return [rows, *(1 << power for power in reversed(range((rows - 1).bit_length())))]
