"""Brings all nodes of a graph to one opset, as a file needs.

ONNX's version converter gives up on many models that the engine runs. The reader has already rewritten what is older
than opset 11, and since then few operators have changed in more than their types.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import defs

from exact8.graph.model import Graph, ModelError, Node, all_nodes
from exact8.graph.value_types import ValueTypes

from .constants import Constants
from .editing import Builder, nested_graphs, standard_opset

PER_CHANNEL_OPSET = 13
"""DequantizeLinear has an axis from this one on."""

_RENAMED_MODES = {"bilinear": "linear", "bicubic": "cubic"}
_END = np.iinfo(np.int64).max


def with_one_opset(graph: Graph, least: int = 0) -> Graph:
    """The newest that it has, and at least `least`."""
    target = max(standard_opset(graph), least)
    if all("." in node.op or node.opset == target for node in all_nodes(graph)):
        return graph
    return _Raising(graph, target).graph()


class _Raising:
    def __init__(self, graph: Graph, target: int) -> None:
        self._builder, self._constants, self._types = Builder(graph), Constants(graph), ValueTypes([])
        self._builder.opset = self._target = target
        for each in nested_graphs(graph):
            self._types.add_graph(each)

    def graph(self) -> Graph:
        return self._builder.rebuilt(self._fill)

    def _fill(self, graph: Graph) -> None:
        for old in graph.nodes:
            if "." in old.op:
                self._builder.nodes.append(old)
                continue
            node = replace(old, inputs=list(old.inputs), attributes=dict(old.attributes), opset=self._target)
            crossed = range(old.opset + 1, self._target + 1)
            self._spell_out_defaults(node, crossed)
            if crossed:
                self._move_attributes_to_inputs(node)
            if node.op in ("Softmax", "LogSoftmax", "Hardmax") and 13 in crossed:
                self._add_over_trailing_axes(node)
            elif node.op == "GroupNormalization" and 21 in crossed:
                self._add_group_normalization(node)
            else:
                self._builder.nodes.append(node)

    def _spell_out_defaults(self, node: Node, crossed: range) -> None:
        attributes = node.attributes
        if node.op == "Resize" and 13 in crossed:  # An empty input used to stand for one that is left out.
            node.inputs = [
                "" if name in self._constants and not self._constants[name].size else name for name in node.inputs
            ]
        elif node.op == "RoiAlign" and 16 in crossed:
            attributes.setdefault("coordinate_transformation_mode", "output_half_pixel")
        elif node.op == "Split" and 18 in crossed and "split" not in attributes and not any(node.inputs[1:]):
            attributes["num_outputs"] = len(node.outputs)
        elif node.op == "DFT" and 20 in crossed:
            attributes.setdefault("axis", 1)
        elif node.op == "GridSample" and 20 in crossed and attributes.get("mode") in _RENAMED_MODES:
            attributes["mode"] = _RENAMED_MODES[attributes["mode"]]
        elif node.op == "HammingWindow" and 29 in crossed:
            attributes.update(alpha=25 / 46, beta=21 / 46)

    def _move_attributes_to_inputs(self, node: Node) -> None:
        try:
            schema = defs.get_schema(node.op, self._target)
        except defs.SchemaError:  # ONNX Runtime has some operators of its own in the standard domain.
            return
        for position, formal in enumerate(schema.inputs):
            if formal.name in node.attributes and formal.name not in schema.attributes:
                value = node.attributes.pop(formal.name)
                array = np.array(value, np.float32 if isinstance(value, float) else np.int64)
                node.inputs += [""] * (position + 1 - len(node.inputs))
                node.inputs[position] = self._builder.constant(f"{node.name}/{formal.name}", array)

    def _add_over_trailing_axes(self, node: Node) -> None:
        """A row used to be everything from the axis on."""
        add, name, x, axis = self._builder.add, node.name, node.inputs[0], node.attributes.get("axis", 1)
        shapes = (self._types[each].shape for each in (x, node.outputs[0]))
        if axis == -1 or any(shape is not None and len(shape) == axis + 1 for shape in shapes):
            add(node.op, name, x, name=name, output=node.outputs[0], axis=-1)
            return
        shape, cut = add("Shape", name, x), self._integers(axis)
        length = add("ReduceProd", name, add("Slice", name, shape, cut, self._integers(_END)))
        rows = add(
            "Reshape", name, x, add("Concat", name, add("Slice", name, shape, self._integers(0), cut), length, axis=0)
        )
        add("Reshape", name, add(node.op, name, rows, name=name, axis=-1), shape, output=node.outputs[0])

    def _add_group_normalization(self, node: Node) -> None:
        """Its scale and bias used to have a value for each group, and not for each channel."""
        add, name, groups = self._builder.add, node.name, node.attributes["num_groups"]
        if groups < 1:
            raise ModelError(f"{node}: num_groups is {groups}")
        size = add("Div", name, add("Shape", name, node.inputs[0], start=1, end=2), self._integers(groups))
        for position in (1, 2):
            spread = add("Expand", name, add("Reshape", name, node.inputs[position], self._integers(groups, 1)), size)
            node.inputs[position] = add("Reshape", name, spread, self._integers(-1))
        self._builder.nodes.append(node)

    def _integers(self, *values: int) -> str:
        return self._builder.constant("integers", np.array(values, np.int64))
