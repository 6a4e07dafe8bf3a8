"""Checks one node and finds the types and shapes of its outputs, by tracing its definition.

Unknown sizes are guessed in several ways. What all guesses agree on, a size or a fault, is taken as known.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from exact8.graph.calls import INPUT_ERRORS, Call, blame
from exact8.graph.model import Node
from exact8.graph.tracing.tensor import FLOAT32, Tensor
from exact8.graph.tracing.trace import Shared, Trace
from exact8.isa import current_isa
from exact8.numerics import Array, DType
from exact8.runtime import default_floats

from . import operators  # noqa: F401  Fills the registry.

PartialShape: TypeAlias = tuple[int | None, ...]

_GUESSES = (24, 60, 1020)


class Facts(NamedTuple):
    """What is known of a tensor before a run."""

    dtype: DType | None = None
    shape: PartialShape | None = None
    value: Array | None = None


def infer(node: Node, inputs: Sequence[Facts]) -> list[Facts]:
    call, unknown = Call(node), [Facts()] * len(node.outputs)
    if any(x.shape is None for x in inputs) or any(inputs[at].value is None for at in call.value_positions):
        return unknown
    sizes = {size for x in inputs for size in x.shape or ()}
    guesses = {*_GUESSES, *filter(None, sizes)} if None in sizes else {0}
    results, errors = [], []
    for guess in sorted(guesses):
        try:
            results.append(_trace(call, inputs, guess))
        except TypeError as error:
            raise TypeError(f"{node}: {error}") from None
        except INPUT_ERRORS as error:
            errors.append(error)
    if not results:
        if len(set(map(str, errors))) == 1:
            raise blame(node, errors[0]) from None
        return unknown
    if None not in sizes:
        return results[0]
    return [_agreed(versions) for versions in zip(*results, strict=True)]


def _trace(call: Call, inputs: Sequence[Facts], guess: int) -> list[Facts]:
    trace = Trace(Shared(current_isa(), 1))
    trace.node, tensors = call.node, []
    with default_floats(), trace.recording():
        for position, (dtype, shape, value) in enumerate(inputs):
            assert dtype is not None
            assert shape is not None
            # Ranges and biases are checked by value. Weights are left out, so that nothing is packed.
            if value is not None and (position in call.value_positions or (dtype == FLOAT32 and len(shape) < 2)):
                tensors.append(Tensor.constant(value))
            else:
                tensors.append(Tensor.of(trace.new_argument(dtype, tuple(guess if n is None else n for n in shape))))
        return [Facts(output.dtype, output.shape, output.value) for output in call.trace(tensors)]


def _agreed(versions: Sequence[Facts]) -> Facts:
    """A single guess that works proves no size."""
    first = versions[0]
    axes = zip(*[version.shape or () for version in versions], strict=True)
    shape = tuple(sizes[0] if len(sizes) > 1 and len(set(sizes)) == 1 else None for sizes in axes)
    return Facts(first.dtype, shape, first.value if shape == first.shape else None)
