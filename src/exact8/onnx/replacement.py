"""Builds the nodes that take one node's place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from exact8.graph.model import Graph, ModelError, Node, quoted
from exact8.graph.value_types import ValueTypes
from exact8.numerics import DType

from .names import UniqueNames
from .opsets import BASE_OPSET
from .tensors import frozen

_KINDS = {int: "an integer", float: "a float", str: "a string", Graph: "a graph"}


class Replacement:
    def __init__(self, node: Node, types: ValueTypes, value_names: UniqueNames, node_names: UniqueNames) -> None:
        self.node, self.graph = node, Graph([], {}, [], [])
        self.opset = max(node.opset, BASE_OPSET)
        self._types, self._value_names, self._node_names = types, value_names, node_names
        self._unread = dict(node.attributes)

    def refusal(self, reason: str) -> ModelError:
        return ModelError(f"{self.node}: {reason}")

    def inputs(self, required: int, optional: int = 0) -> list[str]:
        """With "" for those left out."""
        given, count = self.node.inputs, required + optional
        if not required <= len(given) <= count or not all(given[:required]):
            raise self.refusal(f"it takes {required}{f' to {count}' if optional else ''} input(s)")
        return given + [""] * (count - len(given))

    def output(self) -> str:
        if not self.node.outputs or not self.node.outputs[0] or any(self.node.outputs[1:]):
            raise self.refusal("it must have one output")
        return self.node.outputs[0]

    def take(self, name: str, kind: type, default: Any = None) -> Any:
        """An attribute, which `finish` then does not pass on. It is required unless it has a default."""
        if not isinstance(value := self._unread.pop(name, default), kind):
            raise self.refusal(f"the attribute {name} must be {_KINDS[kind]}")
        return value

    def take_list(self, name: str, kind: type, default: tuple[()] | None = None) -> tuple[Any, ...]:
        values = self._unread.pop(name, default)
        if not isinstance(values, tuple) or not all(isinstance(value, kind) for value in values):
            raise self.refusal(f"the attribute {name} must be a list, each {_KINDS[kind]}")
        return values

    def check_all_taken(self) -> None:
        if self._unread:
            raise self.refusal(f"the attribute {quoted(next(iter(self._unread)))} is not supported")

    def float_type(self, name: str) -> DType:
        dtype = self._types[name].dtype
        return np.dtype(np.float32) if dtype is None else dtype

    def fresh(self, word: str) -> str:
        return self._value_names.claim(f"{self.node.name}/{word}")

    def constant(self, value: object, dtype: Any = np.int64) -> str:
        name = self.fresh("constant")
        with np.errstate(all="ignore"):
            self.graph.constants[name] = frozen(np.array(value).astype(dtype))
        return name

    def new_node(self, op: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> Node:
        name = self._node_names.claim(f"{self.node.name}/{op}")
        return Node(op, name, list(inputs), list(outputs), attributes, self.opset)

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        """A step on the way, and the name of its result."""
        self.graph.nodes.append(self.new_node(op, inputs, [result := self.fresh(op)], **attributes))
        return result

    def finish(self, op: str, *inputs: str, outputs: Sequence[str] | None = None, **attributes: Any) -> None:
        """The step that has the node's name, its outputs unless others are given, and the attributes not taken."""
        results = list(self.node.outputs if outputs is None else outputs)
        self.graph.nodes.append(Node(op, self.node.name, list(inputs), results, self._unread | attributes, self.opset))
