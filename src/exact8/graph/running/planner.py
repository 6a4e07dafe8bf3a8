"""Traces a segment for inputs of given shapes."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from exact8.numerics import Array, DType, Shape

from ..calls import INPUT_ERRORS, Call, Plan, blame
from ..tracing.quantized import Dequantized, on_codes
from ..tracing.tensor import NARROW, Tensor
from ..tracing.trace import Shared, Trace
from .segments import Segment

_SHAPE_LIKE = 32
"""Folded values up to this size are compared by content, and larger ones by identity."""


@dataclass(frozen=True, eq=False)
class SegmentPlan:
    plan: Plan
    computed: list[str]
    """The names of the plan's outputs."""
    known: dict[str, Array]
    """The segment's other outputs."""
    folded_bytes: int
    """The size of the values that follow from the shapes, such as a causal mask. The plan may hold them all."""


class Planner:
    def __init__(self, shared: Shared, constants: Mapping[str, Array]) -> None:
        self._shared, self._constants = shared, constants

    def plan(
        self, segment: Segment, inputs: Sequence[tuple[DType, Shape]], values: Sequence[Array], least_rows: int = 1
    ) -> SegmentPlan:
        trace = Trace(self._shared, least_rows)
        computed: list[str] = []
        known: dict[str, Array] = {}
        folded: dict[Hashable, list[Tensor]] = {}
        try:
            with trace.recording():
                tensors = dict(zip(segment.value_inputs, map(Tensor.constant, values), strict=True))
                for name, (dtype, shape) in zip(segment.inputs, inputs, strict=True):
                    tensors[name] = Tensor.of(trace.new_argument(dtype, shape))
                for call in segment.calls:
                    trace.node = call.node
                    operands = [self._tensor(name, tensors) if name else None for name in call.node.inputs]
                    results = self._fold(call, operands, folded) if call in segment.known else call.trace(operands)
                    for name, tensor in zip(call.node.outputs, results, strict=False):
                        tensors[name] = tensor
                        if name in segment.outputs and tensor.value is not None:
                            known[name] = tensor.value
                        elif name in segment.outputs:
                            computed.append(name)
                            _store_output(trace, tensor, is_read_again=name in segment.read)
                        elif name in segment.shared:
                            tensor.settle()
            trace.node = None
            folded_bytes = sum(x.size * x.dtype.itemsize for results in folded.values() for x in results)
            return SegmentPlan(Plan(trace, len(inputs)), computed, known, folded_bytes)
        except INPUT_ERRORS as error:
            raise blame(trace.node, error) from error

    def _tensor(self, name: str, tensors: dict[str, Tensor]) -> Tensor:
        if name not in tensors:
            tensors[name] = Tensor.constant(self._constants[name], is_static=True)
        return tensors[name]

    def _fold(
        self, call: Call, operands: list[Tensor | None], folded: dict[Hashable, list[Tensor]]
    ) -> Sequence[Tensor]:
        """For a call whose results are known. Every layer of a model repeats the same shape arithmetic."""
        if call.operator.reads_shape_only:
            return call.trace(operands)
        values = [None if operand is None else operand.value for operand in operands]
        key = (
            call.signature,
            *[
                None if v is None else (v.dtype, v.shape, v.tobytes()) if v.size <= _SHAPE_LIKE else id(v)
                for v in values
            ],
        )
        if key not in folded:
            folded[key] = [Tensor.constant(value) for value in call.evaluate(self._shared, values)]
        return folded[key]


def _store_output(trace: Trace, tensor: Tensor, *, is_read_again: bool) -> None:
    """Other readers get the tensor as they would if it were no output: as codes, and in its own layout."""
    if is_read_again:
        tensor.settle()
    if tensor.rank == 4 and tensor.shape[1] >= NARROW and list(tensor.natural_order()) == [0, 2, 3, 1]:
        tensor.settle()  # To transpose the whole is faster than to scatter each pixel.
        tensor = (
            on_codes(tensor, lambda stored: Tensor.of(stored.dense())) if isinstance(tensor, Dequantized) else tensor
        )
    tensor.store_in(trace.new_argument(tensor.dtype, tensor.shape))
