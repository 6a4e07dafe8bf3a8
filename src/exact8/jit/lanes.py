"""Moves between the lanes of vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from .types import I8, I32, I64
from .values import Value, clamp, constant, shuffle


def first_lanes(count: Value, lanes: int) -> Value:
    """A mask of so many lanes. The count may be negative, or more than there are, but must fit in int32."""
    if lanes > 16:  # One comparison of bytes, where int32 would take several vectors.
        return constant(I8.x(lanes), range(lanes)) < clamp(count, 0, lanes).to(I8)
    return constant(I32.x(lanes), range(lanes)) < count.to(I32)


def interleave(a: Value, b: Value) -> tuple[Value, Value]:
    """Alternate the lanes of `a` and `b`: the low halves of every 16 bytes, then the high halves.

    Staying inside 16-byte segments makes each result one instruction on x86 and on Arm.
    """
    lanes = a.type.lanes
    segment = min(lanes, 128 // a.type.bits)

    def half(start: int) -> Value:
        picked = [lane for lane in range(lanes) if start <= lane % segment < start + segment // 2]
        return shuffle(a, b, [index for lane in picked for index in (lane, lane + lanes)])

    return half(0), half(segment // 2)


def transpose(rows: Sequence[Value]) -> list[Value]:
    """A square of 32-bit lanes, of side 4, 8 or 16. Or 16 vectors of bytes, as one square in each 16 lanes."""
    side, element = len(rows), rows[0].type.element
    if element.bits == 8:
        for _ in range(4):
            rows = [half for a, b in zip(rows[:8], rows[8:], strict=True) for half in interleave(a, b)]
        return list(rows)
    vectors: list[Value] = []
    for a, b, c, d in (rows[start : start + 4] for start in range(0, side, 4)):
        for upper, lower in zip(interleave(a, b), interleave(c, d), strict=True):
            vectors += [half.view(element) for half in interleave(upper.view(I64), lower.view(I64))]
    # Each 4 x 4 block is now transposed in place. It remains to swap blocks across the diagonal.
    for block in (size for size in (4, 8) if size < side):
        low = [lane + side - block if lane & block else lane for lane in range(side)]
        high = [index + block for index in low]
        for index in (index for index in range(side) if not index & block):
            a, b = vectors[index], vectors[index + block]
            vectors[index], vectors[index + block] = shuffle(a, b, low), shuffle(a, b, high)
    return vectors


def fold(vector: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Combine the low half of the lanes with the high half, until one lane is left."""
    while vector.type.lanes > 1:
        vector = combine(*vector.split(vector.type.lanes // 2))
    return vector


def fold_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value]) -> Value:
    """Lane `i` combines all lanes of vector `i`, in no promised order. There are as many vectors as lanes."""
    count = 2 * vectors[0].type.lanes
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [combine(shuffle(a, b, range(0, count, 2)), shuffle(a, b, range(1, count, 2))) for a, b in pairs]
    return vectors[0]
