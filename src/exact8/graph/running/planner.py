"""Traces a segment, and has the result fused and lowered."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from exact8.numerics import Array, Shape
from exact8.plan.binding import Plan
from exact8.plan.layout import CHANNELS_LAST, NARROW
from exact8.sizes import OpenSize, SizeScope
from exact8.sizes.polynomials import Polynomial

from ..calls import INPUT_ERRORS, Call, blame
from ..model import ModelError
from ..tracing.quantized import Dequantized, on_codes
from ..tracing.tensor import Tensor
from ..tracing.trace import LayoutMattersError, ModelResources, Trace
from .folding import Folder
from .segments import Segment
from .signature import Declaration, Example, Signature


class CertainError(ModelError):
    """All inputs of these types and declared shapes would meet it: no open size had a say."""


@dataclass(frozen=True, eq=False)
class Variant:
    """A plan, with the inputs that it serves."""

    plan: Plan
    signature: Signature
    pinned_values: dict[int, bytes]
    """Of the inputs needed by value, those whose elements it has built in."""
    relations: dict[int, Polynomial]
    """The symbols that must be a polynomial of the others."""
    computed: dict[str, Declaration]
    """The plan's outputs."""
    known: dict[str, Array]
    """The segment's other outputs."""
    folded_bytes: int


def plan_variant(
    segment: Segment, resources: ModelResources, constants: Mapping[str, Array], example: Example,
    declarations: Sequence[Declaration], size_values: Sequence[int],
) -> Variant:  # fmt: skip
    try:
        return _Planner(segment, Trace(resources), constants).plan(example, declarations, size_values)
    except LayoutMattersError:
        return _Planner(segment, Trace(resources, guards_layouts=True), constants).plan(
            example, declarations, size_values
        )


class _Planner:
    def __init__(self, segment: Segment, trace: Trace, constants: Mapping[str, Array]) -> None:
        self._segment, self._trace, self._constants = segment, trace, constants
        self._folder = Folder(trace.resources)
        self._tensors: dict[str, Tensor] = {}
        self._retraceable: dict[str, Call] = {}
        self._retraced: dict[str, Tensor] = {}
        self._computed: dict[str, Declaration] = {}
        self._known: dict[str, Array] = {}

    def plan(self, example: Example, declarations: Sequence[Declaration], size_values: Sequence[int]) -> Variant:
        trace, pinned_values = self._trace, dict[int, bytes]()
        try:
            with trace.recording():
                signature, numbers = Signature.of(example, declarations, size_values, trace.scope)
                self._add_inputs(example, numbers, size_values, pinned_values)
                for call in self._segment.calls:
                    trace.scope.subject = call.node
                    self._add_call(call)
                relations = _relations(trace.scope)
                plan = Plan(trace, trace.isa, trace.resources.threads)
        except INPUT_ERRORS as error:
            fault = blame(trace.origin, error)
            is_certain = isinstance(error, TypeError) or not (trace.scope.guards or trace.scope.was_shown)
            if is_certain and not isinstance(error, MemoryError):
                fault = CertainError(str(fault))
            raise fault from error
        finally:
            self._folder.close()
            self._tensors.clear()  # Those that can be retraced refer to this planner.
        return Variant(plan, signature, pinned_values, relations, self._computed, self._known, self._folder.nbytes)

    def _add_inputs(
        self, example: Example, numbers: list[int], size_values: Sequence[int], pinned_values: dict[int, bytes]
    ) -> None:
        segment, remaining = self._segment, iter(numbers)
        shapes = [tuple(itertools.islice(remaining, len(shape))) for _, shape in example.inputs]
        for position, name in enumerate([*segment.inputs, *segment.value_inputs]):
            dtype, shape, index = example.inputs[position][0], shapes[position], position - len(segment.inputs)
            if index in size_values:
                sizes = tuple(itertools.islice(remaining, example.value(index).size))
                self._tensors[name] = Tensor.constant(sizes, dtype).reshape(shape)
                continue
            tensor = self._tensors[name] = Tensor.of(self._trace.new_argument(dtype, shape, position))
            if index >= 0:
                tensor.follows_from_sizes = True
                tensor.derivation = _InputValue(example, index, shape, pinned_values)

    def _add_call(self, call: Call) -> None:
        segment = self._segment
        operands = [self._tensor(name) if name else None for name in call.node.inputs]
        results = self._folder.fold(call, operands) if call in segment.known else call.trace(operands)
        may_be_constant = call not in segment.known and _depend_on_sizes_alone(operands)
        for name, tensor in zip(call.node.outputs, results, strict=False):
            self._tensors[name] = tensor
            if may_be_constant and not _is_constant(tensor) and not any(tensor is x for x in operands):
                self._retraceable[name], tensor.retrace = call, functools.partial(self._retrace, name)
                if isinstance(tensor, Dequantized) and all(map(_follows_from_sizes, filter(None, operands))):
                    tensor.codes.follows_from_sizes = True
            if name in segment.outputs and tensor.value is not None:
                self._known[name] = tensor.value
            elif name in segment.outputs:
                self._computed[name] = tuple(_declared(self._trace.scope, size) for size in tensor.shape)
                _store_output(self._trace, tensor, is_read_again=name in segment.read)
            elif name in segment.shared:
                tensor.settle()
            if name in segment.rounded:
                tensor.round_to_floats()

    def _retrace(self, wanted: str) -> Tensor:
        """Traces the calls that it comes from again, on pinned sizes."""
        if wanted in self._retraced:
            return self._retraced[wanted]
        needed, calls = {wanted}, []
        for name, call in reversed(self._retraceable.items()):
            if name in needed and name not in self._retraced:
                needed.update(call.node.inputs)
                calls.append(call)
        for call in reversed(calls):
            operands = [self._tensor(name).pinned() if name else None for name in call.node.inputs]
            for name, tensor in zip(call.node.outputs, call.trace(operands), strict=False):
                self._retraced[name] = tensor
                if name in self._segment.shared or name in self._segment.rounded:
                    tensor.round_to_floats()
        return self._retraced[wanted]

    def _tensor(self, name: str) -> Tensor:
        if name not in self._tensors:
            self._tensors[name] = Tensor.constant(self._constants[name], is_static=True)
        return self._tensors[name]


def _follows_from_sizes(x: Tensor) -> bool:
    x = x.codes if isinstance(x, Dequantized) else x
    return x.follows_from_sizes or x.elements is not None


def _is_constant(x: Tensor) -> bool:
    return (x.codes if isinstance(x, Dequantized) else x).value is not None


def _depend_on_sizes_alone(operands: list[Tensor | None]) -> bool:
    """Whether some depend on open sizes, and none on anything else."""
    varying = [x for x in operands if x and not _is_constant(x)]
    return bool(varying) and all(x.retrace or _follows_from_sizes(x) for x in varying)


@dataclass(frozen=True)
class _InputValue:
    example: Example
    index: int
    shape: Shape
    pinned_values: dict[int, bytes]

    def value(self) -> Array:
        Trace.current().scope.note_pin()
        self.pinned_values[self.index] = self.example.values[self.index]
        return self.example.value(self.index).reshape([int(size) for size in self.shape])

    def bound(self) -> float:
        return math.inf


def _declared(scope: SizeScope, size: int) -> int | tuple[int, int]:
    """A size that a guard has fixed is still open to the next segment, since another variant may differ."""
    return (id(scope), size.serial) if isinstance(size, OpenSize) else size


def _relations(scope: SizeScope) -> dict[int, Polynomial]:
    resolved = {symbol: scope.resolve(size) for symbol, size in scope.replacements.items()}
    return {symbol: size.terms for symbol, size in resolved.items() if isinstance(size, OpenSize)}


def _store_output(trace: Trace, tensor: Tensor, *, is_read_again: bool) -> None:
    """Other readers get the tensor as they would if it were no output: as codes, and in its own layout."""
    if is_read_again:
        tensor.settle()
    if tensor.rank == 4 and list(tensor.natural_order()) == CHANNELS_LAST and tensor.shape[1] >= NARROW:
        tensor.settle()  # To transpose the whole is faster than to scatter each pixel.
        tensor = (
            on_codes(tensor, lambda stored: Tensor.of(stored.dense())) if isinstance(tensor, Dequantized) else tensor
        )
    tensor.store_in(trace.new_argument(tensor.dtype, tensor.shape))
