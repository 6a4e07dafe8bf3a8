"""Checks one node and finds the types and shapes of its outputs, by tracing its definition on open sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from exact8.graph.calls import INPUT_ERRORS, Call, blame
from exact8.graph.model import Node
from exact8.graph.tracing.tensor import FLOAT32, Tensor
from exact8.graph.tracing.trace import ModelResources, Trace
from exact8.isa import current_isa
from exact8.numerics import MAX_ELEMENTS, Array, DType
from exact8.runtime import default_floats
from exact8.sizes import is_open

from . import operators  # noqa: F401  Fills the registry.

PartialShape: TypeAlias = tuple[int | None, ...]


_ROOMY = 2 * 3 * 4 * 5 * 7
"""An example of an open size that most windows fit in, and most numbers divide."""


class Facts(NamedTuple):
    """What is known of a tensor before a run."""

    dtype: DType | None = None
    shape: PartialShape | None = None
    value: Array | None = None


def infer(node: Node, inputs: Sequence[Facts]) -> list[Facts]:
    call, unknown = Call(node), [Facts()] * len(node.outputs)
    if any(x.shape is None for x in inputs) or any(inputs[at].value is None for at in call.value_positions):
        return unknown
    # Tracing needs an example that the operator accepts. Where it refuses one, an open size must match a known one.
    for example in dict.fromkeys([_ROOMY, *sorted((n for x in inputs for n in x.shape or () if n), reverse=True)]):
        trace = Trace(ModelResources(current_isa(), 1))
        try:
            return _trace(call, inputs, trace, example)
        except TypeError as error:
            raise TypeError(f"{node}: {error}") from None
        except INPUT_ERRORS as error:
            if not trace.scope.was_shown:
                raise blame(node, error) from None
    return unknown


def _trace(call: Call, inputs: Sequence[Facts], trace: Trace, example: int) -> list[Facts]:
    scope, tensors = trace.scope, []
    scope.subject = call.node
    with default_floats(), trace.recording():
        for position, (dtype, shape, value) in enumerate(inputs):
            assert dtype is not None
            assert shape is not None
            # Ranges and biases are checked by value. Weights are left out, so that nothing is packed.
            if value is not None and (position in call.value_positions or (dtype == FLOAT32 and len(shape) < 2)):
                tensors.append(Tensor.constant(value))
            else:
                sizes = tuple(scope.symbol(example, 0, MAX_ELEMENTS) if n is None else n for n in shape)
                tensors.append(Tensor.of(trace.new_argument(dtype, sizes, position)))
        outputs = call.trace(tensors)
    # A pinned size, or one that broadcasts as 1, says nothing of other runs.
    is_general = not scope.pinned_by and (example > 1 or not scope.atoms)
    return [
        Facts(x.dtype, tuple(n if is_general and not is_open(n) else None for n in x.shape), x.value) for x in outputs
    ]
