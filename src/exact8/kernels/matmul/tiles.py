"""The innermost loop of every matrix product: a register tile that runs along K."""

from __future__ import annotations

import itertools

from exact8 import jit
from exact8.isa import Dot
from exact8.jit import I64, U8, Pointer, Value, Var, loop, strips, when


def multiply_panel(
    dot: Dot, codes: Pointer, pitch: Value | int, rows: Value, panel: Pointer, depth: Value, sums: Pointer,
    width: Value | int, adds: Value, ahead: Pointer | None,
) -> None:  # fmt: skip
    """Set `sums` [rows][width] to the rows at `codes` times a panel, or if `adds`, add the product to them.

    The next panel, `ahead`, comes from far memory, so it is fetched evenly over all the passes along this one.
    """
    next_fetch = jit.stack(I64)  # One moving pointer takes one register, and the tallest tiles have no more.
    next_fetch.store_pointer(ahead or panel)
    passes = jit.maximum(rows // dot.rows, 1)
    fetch_bytes = (passes + (dot.depth * dot.channels * dot.weights.size - 1)) // passes

    for first, height in strips(0, rows, _tile_heights(dot.rows)):
        # A stack that the tile does not fill repeats its last row, into rows of `sums` that nobody reads.
        stacks = [range(top, top + dot.stacked_rows) for top in range(0, height, dot.stacked_rows)]
        inputs = [[(codes + (first + min(row, height - 1)) * pitch).opaque() for row in stack] for stack in stacks]
        outputs = [
            [[sums + ((first + row) * width + vector * dot.lanes) for row in stack] for vector in range(dot.vectors)]
            for stack in stacks
        ]
        accumulators = [[Var(dot.zero()) for _ in row] for row in outputs]
        tile = list(zip(itertools.chain(*accumulators), itertools.chain(*outputs), strict=True))
        with when(adds):
            for accumulator, out in tile:
                accumulator.set(dot.stack([at.load(dot.lanes) for at in out]))

        for k in loop(0, depth, dot.depth):
            if ahead and height == dot.rows:  # With fewer rows, the hardware's own prefetch does better alone.
                line = next_fetch.load_pointer(U8)
                line.prefetch()
                next_fetch.store_pointer(line + fetch_bytes)
            groups = [panel + (k + link * dot.group) * dot.channels for link in range(dot.chain)]
            weights = [
                dot.load_weights([group + vector * dot.lanes * dot.group for group in groups])
                for vector in range(dot.vectors)
            ]
            for stack, row_accumulators in zip(inputs, accumulators, strict=True):
                activations = dot.load_activations([row.view(dot.activations) + k for row in stack])
                for accumulator, weight in zip(row_accumulators, weights, strict=True):
                    accumulator.set(dot.multiply_add(accumulator, activations, weight))

        for accumulator, out in tile:
            for at, vector_sums in zip(out, dot.unstack(accumulator), strict=True):
                at.store(vector_sums)


def _tile_heights(rows: int) -> list[int]:
    """The full tile, then powers of two for what is left over."""
    return [rows, *(1 << power for power in reversed(range((rows - 1).bit_length())))]
