"""Finds the variant of a segment's plan that serves a run, and binds it. A miss makes a new one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, MutableMapping

from exact8.numerics import Array, Shape
from exact8.plan.binding import BoundPlan
from exact8.runtime import default_floats

from ..calls import INPUT_ERRORS, blame
from ..model import ModelError
from ..tracing.trace import ModelResources
from .planner import CertainError, Variant, plan_variant
from .segments import Segment
from .signature import Declaration, Example

KEPT_VARIANTS = 96
KEPT_FOLDED_BYTES = 256 << 20
"""What a segment's variants may hold of constants that follow from pinned sizes, besides the newest's."""
KEPT_BINDING_BYTES = 2 << 20
"""For recent shapes, which then need no binding."""

_BINDING_OVERHEAD = 8 << 10
_MAX_NEIGHBOURS, _MAX_EXPLORED_SYMBOLS = 6, 4


class Variants:
    """It takes no lock, which a fork could inherit. A race between threads only repeats some work."""

    def __init__(
        self, segment: Segment, resources: ModelResources, constants: Mapping[str, Array],
        declarations: MutableMapping[str, Declaration],
    ) -> None:  # fmt: skip
        """All segments of a model share `declarations`, and add what they learn of their inputs and outputs."""
        self.segment, self._resources, self._constants, self._declarations = segment, resources, constants, declarations
        self._variants: list[Variant] = []
        """The most recently bound first. It is replaced, never changed."""
        self._bindings: dict[Example, tuple[Variant, BoundPlan]] = {}
        self._binding_bytes = 0
        self._has_run = False
        self._value_shapes: dict[int, Shape | None] = {}

    def __len__(self) -> int:
        return len(self._variants)

    def recent(self, example: Example) -> tuple[Variant, BoundPlan] | None:
        return self._bindings.get(example)

    def bind(self, example: Example) -> tuple[Variant, BoundPlan]:
        with default_floats():
            try:
                variant, bound = found = self._find(example) or self._plan(example)
            except CertainError as error:  # Callers, and their pickles, see only the public type.
                raise ModelError(str(error)) from error.__cause__
            if not self._has_run:
                self._has_run = True
                self._plan_neighbours(variant, example)
        nbytes = _BINDING_OVERHEAD + bound.nbytes + sum(map(len, example.values))
        self._binding_bytes += nbytes
        if self._binding_bytes > KEPT_BINDING_BYTES + 8 * nbytes:
            self._bindings, self._binding_bytes = {}, nbytes
        self._bindings[example] = found
        return found

    def prepare(self, example: Example) -> ModelError | None:
        """Plan for inputs that no run has had. Returns a fault that is certain. Any other is left to the run."""
        try:
            with default_floats():
                if not self._find(example):
                    self._plan(example)
        except ModelError as error:
            return ModelError(str(error)) if isinstance(error, CertainError) else None
        return None

    def _find(self, example: Example) -> tuple[Variant, BoundPlan] | None:
        variants = self._variants
        for variant in variants:
            symbols = variant.signature.symbols(example)
            if symbols is None or any(example.values[at] != data for at, data in variant.pinned_values.items()):
                continue
            if bound := _bound(variant, symbols):
                if variant is not variants[0]:
                    self._variants = [variant, *(other for other in self._variants if other is not variant)]
                return variant, bound
        return None

    def _plan(self, example: Example) -> tuple[Variant, BoundPlan]:
        names = [*self.segment.inputs, *self.segment.value_inputs]
        declarations = [self._declare(name, shape) for name, (_, shape) in zip(names, example.inputs, strict=True)]
        size_values = [index for index in range(len(example.values)) if self._holds_sizes(example, index)]
        variant = plan_variant(self.segment, self._resources, self._constants, example, declarations, size_values)
        for name, declaration in variant.computed.items():
            self._declarations.setdefault(name, declaration)
        bound = _bound(variant, variant.signature.symbols(example) or [])
        assert bound, "a plan's guards hold for its own example"
        older = self._variants[: KEPT_VARIANTS - 1]
        totals = itertools.accumulate(each.folded_bytes for each in older)
        older = older[: sum(total <= KEPT_FOLDED_BYTES for total in totals)]
        if len(older) < len(self._variants):
            self._bindings = {}
        self._variants = [variant, *older]
        return variant, bound

    def _declare(self, name: str, shape: tuple[int, ...]) -> Declaration:
        """An axis that was thought fixed is open from the first run in which it differs, or the rank does."""
        declared = self._declarations.get(name, shape)
        pairs = zip(declared if len(declared) == len(shape) else [None] * len(shape), shape, strict=True)
        declared = tuple(None if isinstance(old, int) and old != size else old for old, size in pairs)
        self._declarations[name] = declared
        return declared

    def _holds_sizes(self, example: Example, index: int) -> bool:
        """A shape has the same length in every run. Integers that turn out not to, such as positions, are a tensor."""
        shape = example.value(index).shape
        if self._value_shapes.setdefault(index, shape) != shape:
            self._value_shapes[index] = None
        return self._value_shapes[index] is not None and example.may_hold_sizes(index)

    def _plan_neighbours(self, variant: Variant, example: Example) -> None:
        """So that a warm service meets no new variant. Where a size is pinned, every shape would be one."""
        if variant.plan.pinned_by or example.values:
            return
        missing = (each for each in _neighbours(variant, example) if not self._serves(each))
        for neighbour in itertools.islice(missing, _MAX_NEIGHBOURS):
            self.prepare(neighbour)

    def _serves(self, example: Example) -> bool:
        fitting = ((variant.plan, variant.signature.symbols(example)) for variant in self._variants)
        return any(symbols is not None and plan.serves(symbols) for plan, symbols in fitting)


def _bound(variant: Variant, symbols: list[int]) -> BoundPlan | None:
    try:
        return variant.plan.bind(symbols)
    except INPUT_ERRORS as error:
        raise blame(None, error) from error


def _neighbours(variant: Variant, example: Example) -> Iterator[Example]:
    """Like the example, but with one and with many along each open batch or length: the first two axes."""
    signature, numbers = variant.signature, example.numbers()
    axes = [axis for _, shape in example.inputs for axis in range(len(shape))]
    related = {symbol for terms in variant.relations.values() if len(terms) > 1 for each in terms for symbol in each}
    options, explored = [], 0
    for symbol, at in enumerate(signature.firsts):
        size, more = numbers[at], max(numbers[at], 1) + 1 + symbol
        is_explored = axes[at] < 2 and symbol not in variant.relations and explored < _MAX_EXPLORED_SYMBOLS
        explored += is_explored
        many = more if size < 2 or symbol in related else size
        options.append([many, 1] if is_explored else [many])
    for choice in itertools.product(*options):
        symbols = list(choice)
        for symbol, terms in variant.relations.items():
            symbols[symbol] = sum(c * math.prod(choice[each] for each in monomial) for monomial, c in terms.items())
        if min(symbols, default=0) >= 0:
            sizes = iter(signature.numbers(symbols))
            yield Example(tuple((dtype, tuple(itertools.islice(sizes, len(shape)))) for dtype, shape in example.inputs))
