"""Guesses at what later runs will be given. A wrong one costs another plan, and changes no result."""

from __future__ import annotations

import numpy as np

from exact8.numerics import Shape

from ..model import Graph, Port
from .segments import Segment
from .signature import Declaration, Example

_EXAMPLE_BATCH, _EXAMPLE_LENGTH, _EXAMPLE_SIDE = 2, 64, 224


def like_input(shape: Shape, input_shape: Shape, declared: Declaration | None) -> Declaration:
    """For the result of a NumPy operator. An axis that has its input's size is taken for that axis."""
    own = zip(input_shape, declared or input_shape, strict=False)
    inherited = [name if size == result else None for (size, name), result in zip(own, shape, strict=False)]
    return (*inherited, *[None] * (len(shape) - len(inherited)))


def example_for(segment: Segment, graph: Graph) -> Example | None:
    """To plan with at load. It decides only which side of each guard is planned first."""
    ports = {port.name: port for port in graph.inputs if port.dtype and port.shape is not None}
    if segment.value_inputs or not all(name in ports for name in segment.inputs):
        return None
    return Example(tuple((np.dtype(ports[name].dtype), _example_shape(ports[name])) for name in segment.inputs))


def _example_shape(port: Port) -> Shape:
    declared = port.shape or ()
    other = _EXAMPLE_SIDE if len(declared) > 3 else _EXAMPLE_LENGTH
    return tuple(
        size if isinstance(size, int) else other if axis else _EXAMPLE_BATCH for axis, size in enumerate(declared)
    )
