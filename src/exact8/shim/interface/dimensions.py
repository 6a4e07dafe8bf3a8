"""Free-dimension overrides: sizes that a model leaves open, and that a session's options fix."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from exact8.frontend.options import SessionOptions
from exact8.frontend.parsed import ParsedModel
from exact8.frontend.source import Source
from exact8.graph.model import ModelError, Port, quoted
from exact8.onnx import wire
from exact8.onnx.types import check_shape


def with_fixed_dimensions(model: ParsedModel, source: Source, options: SessionOptions) -> ParsedModel:
    """The inputs get the sizes, and so do the outputs' axes that have the same names as theirs."""
    if not options._sizes_by_name and not options._sizes_by_denotation:
        return model
    denoted = _denoted_sizes(source, options._sizes_by_denotation)

    def fixed_inputs(ports: Iterable[Port]) -> list[Port]:
        return [_fixed(port, options._sizes_by_name, denoted.get(port.name, {})) for port in ports]

    graph = model.graph
    inputs = fixed_inputs(graph.inputs)
    settled = {
        old: new
        for before, after in zip(graph.inputs, inputs, strict=True)
        for old, new in zip(before.shape or (), after.shape or (), strict=True)
        if isinstance(old, str) and isinstance(new, int)
    }
    outputs = [_fixed(port, settled, {}) for port in graph.outputs]
    return replace(
        model, graph=replace(graph, inputs=inputs, outputs=outputs), overridable=fixed_inputs(model.overridable)
    )


def _denoted_sizes(source: Source, by_denotation: Mapping[str, int]) -> dict[str, dict[int, int]]:
    """By input and axis. A port keeps no denotations, since nothing else reads them."""
    if not by_denotation or not source.is_onnx:
        return {}
    proto, _ = wire.parse(source.data)
    return {
        value.name: {
            axis: by_denotation[size.denotation.lower()]
            for axis, size in enumerate(value.type.tensor_type.shape.dim)
            if size.denotation.lower() in by_denotation
        }
        for value in proto.graph.input
    }


def _fixed(port: Port, by_name: Mapping[str, int], by_axis: Mapping[int, int]) -> Port:
    if port.shape is None:
        return port
    shape = [by_name.get(size, size) if isinstance(size, str) else size for size in port.shape]
    for axis, size in by_axis.items():
        if isinstance(shape[axis], int) and shape[axis] != size:
            raise ModelError(
                f"axis {axis} of input {quoted(port.name)} has size {shape[axis]}, but is overridden to {size}"
                " by its denotation"
            )
        shape[axis] = size
    check_shape(shape, f"{quoted(port.name)}, with its overridden sizes,")
    return replace(port, shape=tuple(shape))
