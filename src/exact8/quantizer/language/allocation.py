"""Chooses the matrices of a 4-bit model that get 8 bits."""

from __future__ import annotations

from collections.abc import Mapping

from exact8.numerics import round_up

from .blocks import BLOCK, stored_bytes

_MAX_MEAN_BITS = 5.85
"""For each code, with the scales and zero points. With no 8-bit matrix it is 4.625."""
_ENOUGH = 0.02
"""An estimated divergence that is not worth more bytes."""


def allocate(costs: Mapping[str, float], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, int]:
    """The bits of each of `shapes`. Those whose cost at 4 bits is highest for their size come first."""
    sizes = {name: [stored_bytes(rows, depth, bits) for bits in (4, 8)] for name, (rows, depth) in shapes.items()}
    extra = {name: wide - narrow for name, (narrow, wide) in sizes.items()}
    count = sum(rows * round_up(depth, BLOCK) for rows, depth in shapes.values())
    room = count * _MAX_MEAN_BITS / 8 - sum(narrow for narrow, _ in sizes.values())
    bits, total = dict.fromkeys(shapes, 4), sum(costs[name] for name in shapes)
    for name in sorted(shapes, key=lambda name: -costs[name] / extra[name]):
        if total > _ENOUGH and extra[name] <= room:
            bits[name], room, total = 8, room - extra[name], total - costs[name]
    return bits
