"""Einsum, as transposes, sums and one matmul for each operand after the first."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from exact8.kernels.rows.reduction import Reduction

from ..model import quoted
from ..registry import operator
from ..tracing import movement
from ..tracing.matmul import matmul
from ..tracing.reductions import reduce
from ..tracing.tensor import FLOAT32, Tensor, broadcast_shapes
from .indexing import counting

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


class _Labelled(NamedTuple):
    tensor: Tensor
    labels: list[str]

    def size(self, label: str) -> int:
        return self.tensor.shape[self.labels.index(label)] if label in self.labels else 1

    def grouped(self, *groups: Sequence[str]) -> Tensor:
        """With an axis for each group of labels. The groups cover all of its own."""
        order = [self.labels.index(label) for group in groups for label in group if label in self.labels]
        return self.tensor.transpose(order).reshape(tuple(math.prod(map(self.size, group)) for group in groups))

    def without_repeats(self) -> _Labelled:
        repeated = next((label for label in self.labels if self.labels.count(label) > 1), None)
        if repeated is None:
            return self
        places = [axis for axis, label in enumerate(self.labels) if label == repeated]
        others, size = [axis for axis in range(self.tensor.rank) if axis not in places], self.size(repeated)
        if any(self.tensor.shape[axis] != size for axis in places):
            raise ValueError(f"the axes labelled {repeated} differ in shape {self.tensor.shape}")
        moved = self.tensor.transpose(places + others)
        flat = moved.reshape((size ** len(places), *moved.shape[len(places) :]))
        diagonal = movement.gather(flat, counting(size, step=sum(size**n for n in range(len(places)))), 0)
        return _Labelled(diagonal, [repeated, *(self.labels[axis] for axis in others)]).without_repeats()

    def summed_to(self, kept: Collection[str]) -> _Labelled:
        """It also loses its axes of size 1, which broadcast."""
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept and self.size(label) != 1]
        total = reduce(self.tensor, axes, Reduction.SUM).to(self.tensor.dtype) if axes else self.tensor
        labels = [label for label in self.labels if label in kept and self.size(label) != 1]
        return _Labelled(total.reshape(tuple(map(self.size, labels))), labels)


def _contract(a: _Labelled, b: _Labelled, kept: set[str]) -> _Labelled:
    a, b = a.summed_to(kept.union(b.labels)), b.summed_to(kept.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in kept]
    depth = [label for label in a.labels if label in b.labels and label not in kept]
    rows, columns = ([label for label in x.labels if label not in batch + depth] for x in (a, b))
    stack = [[label] for label in batch]
    if depth and a.tensor.dtype == FLOAT32:
        product = matmul(a.grouped(*stack, rows, depth), b.grouped(*stack, depth, columns))
    else:
        product = a.grouped(*stack, rows, [], depth) * b.grouped(*stack, [], columns, depth)
        product = reduce(product, [product.rank - 1], Reduction.SUM).to(product.dtype) if depth else product
    shape = (*map(a.size, batch + rows), *map(b.size, columns))
    return _Labelled(product.reshape(shape), batch + rows + columns)


def _labels(term: str, rank: int | None, broadcast_rank: int = 0) -> list[str]:
    """The axes of an ellipsis are numbered from its end."""
    if match := _TERM.fullmatch(term):
        before, ellipsis, after = match.groups()
        count = broadcast_rank if rank is None else rank - len(before + after)
        if count >= 0 and (ellipsis or not count or rank is None):
            return [*before, *map(str, reversed(range(count if ellipsis else 0))), *after]
    raise ValueError(f"the term {quoted(term)} is malformed or does not fit its tensor")


@operator("Einsum")
def einsum(first: Tensor, *others: Tensor, equation: str) -> Tensor:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms, tensors = left.split(","), (first, *others)
    if len(terms) != len(tensors):
        raise ValueError(f"the equation {quoted(equation)} does not fit {len(tensors)} input(s)")
    operands = [_Labelled(x, _labels(term, x.rank)) for x, term in zip(tensors, terms, strict=True)]
    labels = {label for x in operands for label in x.labels}
    if not arrow:
        right = "..." + "".join(sorted(label for label in labels if label.isalpha() and left.count(label) == 1))
    output = _labels(right, None, sum(map(str.isdigit, labels)))
    if len(set(output)) != len(output) or not labels.issuperset(output):
        raise ValueError(f"the output of {quoted(equation)} has a label that is repeated or unknown")
    for label in sorted(labels):
        broadcast_shapes([(x.size(label),) for x in operands])

    result, *rest = [x.without_repeats().summed_to(labels) for x in operands]
    for index, operand in enumerate(rest):
        result = _contract(result, operand, set(output).union(*(x.labels for x in rest[index + 1 :])))
    return result.summed_to(output).grouped(*[[label] for label in output])
