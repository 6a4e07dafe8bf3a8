"""Builds a graph of quantized operators, one checked operation at a time."""

from __future__ import annotations

import copy
import inspect
import re
import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.graph.model import Graph, Node, Port, quoted
from exact8.graph.registry import OPERATORS
from exact8.layers import checks
from exact8.numerics import MAX_ELEMENTS, MAX_RANK, Array, DType
from exact8.pickling import State, Unversioned, opened, public, versioned

from .arrays import TENSOR_TYPES, input_array, tensor_array
from .compiled import Session
from .dtypes import as_dtype, type_name
from .inference import Facts, PartialShape, infer
from .schema import schema_of

_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.-]*")


@dataclass(frozen=True, eq=False, repr=False)
class Output:
    """A tensor of a graph. A size, or the whole shape or type, is None if only a run can tell."""

    operation: Operation
    name: str
    """A placeholder's or constant's own name, and otherwise `<operation>:<index>`."""
    _facts: Facts

    @property
    def dtype(self) -> DType | None:
        return self._facts.dtype

    @property
    def shape(self) -> PartialShape | None:
        return self._facts.shape

    def __repr__(self) -> str:
        return f"<Output {self.name!r} {self.dtype} {self.shape}>"


@dataclass(frozen=True, eq=False, repr=False)
class Operation:
    """A node of a graph. Its inputs, outputs and attributes are also attributes of this object, by name.

    It unpacks into its outputs.
    """

    name: str
    type: str
    inputs: Mapping[str, Output | Sequence[Output]]
    attributes: Mapping[str, Any]
    control_inputs: tuple[Operation, ...]
    outputs: Mapping[str, Output]
    _sources: tuple[Output, ...]

    def __getattr__(self, name: str) -> Any:
        for group in ("outputs", "inputs", "attributes"):
            if name in vars(self).get(group, ()):
                return vars(self)[group][name]
        raise AttributeError(f"{vars(self).get('type')} has no input, output or attribute {name!r}")

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *self.inputs, *self.outputs, *self.attributes]

    def __iter__(self) -> Iterator[Output]:
        return iter(self.outputs.values())

    def __repr__(self) -> str:
        return f"<Operation {self.name!r} {self.type}>"


@dataclass(eq=False)
class _Contents:
    """What a scope shares with its sub-scopes."""

    operations: dict[str, Operation] = field(default_factory=dict)
    scopes: set[str] = field(default_factory=set)
    last_suffix: dict[str, int] = field(default_factory=dict)


class Scope:
    """A graph under construction, and a prefix for the names of what is added through it.

    A name that is taken gets a suffix: `_1`, `_2` and so on. A call that fails adds nothing.
    """

    def __init__(self) -> None:
        self._contents, self._prefix = _Contents(), ""

    def __getstate__(self) -> State:
        """Only a scope without operations pickles. A shallow copy gets the same containers, and so the same graph."""
        return versioned({"prefix": self._prefix, **vars(self._contents)})

    def __setstate__(self, state: State | Unversioned) -> None:
        version, saved = opened(state)
        saved = saved if version else {"prefix": saved["_prefix"], **vars(saved["_contents"])}
        self._contents = _Contents(saved["operations"], saved["scopes"], saved["last_suffix"])
        self._prefix = saved["prefix"]

    def sub_scope(self, name: str) -> Scope:
        """The same graph, with `name/` in front of the names."""
        scope, unique = copy.copy(self), self._unused(name)
        self._contents.scopes.add(unique)
        scope._prefix = f"{unique}/"
        return scope

    def placeholder(self, dtype: DTypeLike, shape: Sequence[int | None] = (), name: str = "Placeholder") -> Output:
        """An input that each run feeds. A size of None may differ from run to run."""
        dtype = checks.as_dtype("dtype", as_dtype("dtype", dtype), TENSOR_TYPES)
        if not isinstance(shape, list | tuple) or len(shape) > MAX_RANK:
            raise TypeError(f"shape must be a list of up to {MAX_RANK} sizes, not {reprlib.repr(shape)}")
        sizes = [None if n is None else checks.integer("each of shape", n, 0, MAX_ELEMENTS) for n in shape]
        return self._source(self._unused(name), "Placeholder", Facts(dtype, tuple(sizes)))

    def constant(self, value: ArrayLike, name: str = "Const") -> Output:
        """A copy of the value. Python's floats become float32."""
        return self._source(self._unused(name), "Const", _facts_of(tensor_array("value", value)))

    def add(
        self, operator: Callable[..., Any], /, *args: Any, control_inputs: Iterable[Operation | Output] = (),
        **kwargs: Any,
    ) -> Operation:  # fmt: skip
        """Adds a function of `exact8.tf` with its usual arguments, and checks their types and shapes.

        Each input is an `Output`, or a value that becomes a constant. Whenever this operation runs, its
        `control_inputs` run first.
        """
        if not inspect.isfunction(operator) or f"tf.{operator.__name__}" not in OPERATORS:
            raise TypeError(f"operator must be one of the operators in exact8.tf, not {reprlib.repr(operator)}")
        schema, bound = schema_of(operator), inspect.signature(operator).bind_partial(*args)
        given_name = kwargs.get("name", bound.arguments.get("name"))
        name = self._unused(schema.name if given_name is None else given_name)
        node = Node(f"tf.{schema.name}", name, [], list(schema.outputs))
        try:
            bound = bound.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            flat = schema.flatten(bound.arguments)
            node.inputs, node.attributes = [label for label, _ in flat], schema.node_attributes(bound.arguments)
            controls = tuple(
                dict.fromkeys(each.operation for each in self._outputs_of("control_inputs", control_inputs))
            )
            facts = [self._facts(label, value) for label, value in flat]
        except (TypeError, ValueError) as error:
            raise type(error)(f"{node}: {error}") from None
        results = infer(node, facts)

        sources = [
            value if isinstance(value, Output) else self._source(self._unique(f"{name}/{label}"), "Const", known)
            for (label, value), known in zip(flat, facts, strict=True)
        ]
        inputs, inferred = schema.group(sources), dict[str, Any]()
        for attribute, described in schema.inferred_types.items():
            dtype = sources[node.inputs.index(described)].dtype
            inferred |= {} if dtype is None else {attribute: type_name(dtype)}
        inferred |= {"N": node.inputs.count(schema.lists[0])} if schema.lists else {}
        outputs = {
            label: (f"{name}:{at}", known)
            for at, (label, known) in enumerate(zip(schema.outputs, results, strict=True))
        }
        return self._record(name, schema.name, outputs, inputs, inferred | node.attributes, controls, sources)

    def compile(self, outputs: Iterable[Output | Operation], *, threads: int | None = None) -> Session:
        """A session for these outputs. An operation stands for all of its own.

        The session's inputs are the placeholders that they depend on. Later changes to the scope do not reach it.
        """
        if not (wanted := self._outputs_of("outputs", outputs)):
            raise ValueError("outputs is empty")

        graph, controls = Graph([], {}, [], []), list[Output]()
        needed = {output.operation for output in wanted}
        for operation in reversed(self._contents.operations.values()):
            if operation in needed:
                needed.update(operation.control_inputs, (source.operation for source in operation._sources))
                controls += [output for control in operation.control_inputs for output in control]
        for operation in self._contents.operations.values():
            if operation in needed:
                _append(graph, operation)
        # As outputs, the results of control inputs are computed in their turn even if nothing reads them.
        graph.outputs += map(_port, [*wanted, *dict.fromkeys(controls)])
        return Session(graph, len(wanted), threads)

    def _unused(self, name: str) -> str:
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, not {reprlib.repr(name)}")
        if not _NAME.fullmatch(name):
            raise ValueError(f"name must be letters, digits, '.', and after the first '_' or '-', not {quoted(name)}")
        return self._unique(self._prefix + name)

    def _unique(self, name: str) -> str:
        contents, suffix = self._contents, self._contents.last_suffix.get(name, 0)
        while (unique := f"{name}_{suffix}" if suffix else name) in contents.operations or unique in contents.scopes:
            suffix += 1
        contents.last_suffix[name] = suffix
        return unique

    def _outputs_of(self, label: str, items: object) -> list[Output]:
        """From one output or operation of this graph, or several."""
        outputs: list[Output] = []
        for item in items if isinstance(items, Iterable) and not isinstance(items, str) else [items]:
            if not isinstance(item, Operation | Output):
                raise TypeError(f"each of {label} must be an Operation or an Output, not {reprlib.repr(item)}")
            outputs += [item] if isinstance(item, Output) else item
        for output in outputs:
            self._check_own(f"each of {label}", output)
        return outputs

    def _check_own(self, label: str, output: Output) -> None:
        operation = output.operation
        if self._contents.operations.get(operation.name) is not operation:
            raise ValueError(f"{label} must belong to this graph, but {quoted(operation.name)} belongs to another")

    def _facts(self, label: str, value: Any) -> Facts:
        if isinstance(value, Operation):
            raise TypeError(f"{label} must be one output of {quoted(value.name)}: {' or '.join(value.outputs)}")
        if not isinstance(value, Output):
            return _facts_of(input_array(label, value))
        self._check_own(label, value)
        return value._facts

    def _source(self, name: str, type: str, facts: Facts) -> Output:
        return self._record(name, type, {"output": (name, facts)}, {}, {}, (), ()).outputs["output"]

    def _record(
        self, name: str, type: str, outputs: Mapping[str, tuple[str, Facts]],
        inputs: Mapping[str, Output | Sequence[Output]], attributes: Mapping[str, Any],
        controls: tuple[Operation, ...], sources: Sequence[Output],
    ) -> Operation:  # fmt: skip
        made: dict[str, Output] = {}
        operation = self._contents.operations[name] = Operation(
            name, type, MappingProxyType(inputs), MappingProxyType(attributes), controls, MappingProxyType(made),
            tuple(sources),
        )  # fmt: skip
        made.update({label: Output(operation, *output) for label, output in outputs.items()})
        return operation


for _class in (Output, Operation, Scope):
    public(_class, "exact8.tf")


def _facts_of(array: Array) -> Facts:
    return Facts(array.dtype, array.shape, np.array(array))


def _port(output: Output) -> Port:
    return Port(output.name, output.dtype, output.shape)


def _append(graph: Graph, operation: Operation) -> None:
    first = next(iter(operation))
    if operation._sources:
        inputs, outputs = [source.name for source in operation._sources], [output.name for output in operation]
        graph.nodes.append(Node(f"tf.{operation.type}", operation.name, inputs, outputs, dict(operation.attributes)))
    elif first._facts.value is None:
        graph.inputs.append(_port(first))
    else:
        graph.constants[first.name] = first._facts.value
