"""The table of operators. An operator is one function, and its signature is its specification.

- Positional parameters are the inputs. A `Tensor` is traced. An `Array` is needed by value while planning,
  and may also come from the attribute of that name, as in older opsets. `Sizes` is the same, but its
  elements may be open sizes, and then its dtype is `object`. One that may be `None` is optional.
- Keyword-only parameters are the attributes, checked against their annotations when a model is loaded.
  Two are not attributes: `opset`, and `outputs`, the number that the node has. An attribute that is
  itself called `opset` is spelled `opset_`.
- Dequantized weights stay codes if they reach an operator that `takes_codes`, past any that `keeps_codes`.
- What a signature cannot say goes in `checks`, which also run when a model is loaded.
- A `host` operator runs in NumPy between native calls, on arrays.
"""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, TypeAlias, TypeVar

import numpy as np

from exact8.numerics import Array, DType

from .model import Graph, Node, quoted

Definition = TypeVar("Definition", bound=Callable[..., Any])

Sizes: TypeAlias = Array
SizesOrReals: TypeAlias = Array
"""As `Sizes`, and also floats that follow from open sizes."""

Check: TypeAlias = Callable[[Mapping[str, Any]], str | None]
"""What is wrong with a node, if anything. It gets the attributes, `outputs`, and True for each input that is given."""

_NOT_ATTRIBUTES = ("opset", "outputs")
_ATTRIBUTE_TYPES: dict[str, tuple[type, ...]] = {
    "int": (int,), "float": (float, int), "str": (str,), "Array": (np.ndarray,), "Subgraph": (Graph,),
    "Operation": (object,),
}  # fmt: skip


class Quantizations(IntEnum):
    """Those for which an operator works on the codes of a dequantized tensor."""

    NONE = 0
    PER_TENSOR = 1
    ANY = 2


@dataclass(frozen=True, eq=False)
class Operator:
    function: Callable[..., Any]
    inputs: tuple[inspect.Parameter, ...]
    attributes: dict[str, inspect.Parameter]
    elementwise: bool
    """Its result is a formula on its inputs, so a tensor that only such nodes read may not need storing."""
    makes_codes: bool
    """Its result is its first input, dequantized."""
    keeps_codes: Quantizations
    """Its result is still dequantized, and costs nothing to make again."""
    takes_codes: Quantizations
    """It gains by knowing that an input is dequantized."""
    only_picks: bool
    """Its results hold only elements of its inputs, and zeros."""
    is_stand_in: bool
    """Its result has no elements to pass on, so each segment that reads it makes it again."""
    host: bool
    reads_shape_only: bool
    when: Callable[[Node], bool] | None
    unsupported: Sequence[str]
    """Optional inputs that a node must leave out, and attributes that it must leave at 0."""
    checks: Sequence[Check]

    @property
    def is_random(self) -> bool:
        return bool(self.inputs) and str(self.inputs[-1].annotation).startswith("RandomKey")

    def by_value(self, position: int) -> bool:
        return self._annotation(position).startswith(("Array", "Sizes"))

    def takes_open_sizes(self, position: int, dtype: DType) -> bool:
        return self._annotation(position).startswith("SizesOrReals" if dtype.kind == "f" else "Sizes")

    def _annotation(self, position: int) -> str:
        return str(self.inputs[min(position, len(self.inputs) - 1)].annotation) if self.inputs else ""

    def problems(self, node: Node) -> list[str]:
        """What is wrong with the node's inputs and attributes."""
        found = []
        positional = {p.name: p for p in self.inputs if p.kind is not p.VAR_POSITIONAL}
        if len(positional) == len(self.inputs) and any(node.inputs[len(positional) :]):
            found.append(f"it has more than {len(positional)} inputs")
        if (
            len(positional) < len(self.inputs)
            and not all(node.inputs[len(positional) :])
            and "None" not in self.inputs[-1].annotation
        ):
            found.append("one of its inputs is missing")
        given = {name for name, source in zip(positional, node.inputs, strict=False) if source}
        for name, value in node.attributes.items():
            if name in positional and name not in given and self.by_value(list(positional).index(name)):
                given.add(name)
            elif _keyword(name) not in self.attributes:
                found.append(f"the attribute {quoted(name)} is not supported")
            elif not _has_type(value, self.attributes[_keyword(name)].annotation):
                found.append(f"the attribute {name} has the wrong type")
        used = given | {name for name, value in node.attributes.items() if isinstance(value, int) and value}
        found += [f"{name} is not supported" for name in self.unsupported if name in used]
        arguments = dict.fromkeys(given, True) | node.attributes | {"outputs": _wanted_outputs(node)}
        given.update(map(_keyword, node.attributes), _NOT_ATTRIBUTES)
        required = (p for p in (*positional.values(), *self.attributes.values()) if p.default is p.empty)
        missing = (p.name for p in required if p.name not in given and not p.annotation.endswith("| None"))
        found += [f"{name.rstrip('_')} is missing" for name in missing]
        return found or [problem for check in self.checks if (problem := check(arguments))]

    def bind(self, node: Node) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
        """A function from the node's inputs, with None for those left out, to its outputs."""
        keywords = {_keyword(name): value for name, value in node.attributes.items()}
        keywords.update(
            {k: v for k, v in (("opset", node.opset), ("outputs", len(node.outputs))) if k in self.attributes}
        )
        moved = {index: np.asarray(keywords.pop(p.name)) for index, p in enumerate(self.inputs) if p.name in keywords}
        count = max(
            [index + 1 for index, name in enumerate(node.inputs) if name] + [index + 1 for index in moved] + [0]
        )
        wanted = _wanted_outputs(node)

        def call(inputs: Sequence[Any]) -> tuple[Any, ...]:
            if moved or count != len(inputs):
                inputs = [moved.get(index, inputs[index] if index < len(inputs) else None) for index in range(count)]
            result = self.function(*inputs, **keywords)
            outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
            if len(outputs) < wanted:
                raise ValueError(f"it has {wanted} outputs, but only {len(outputs)} are supported")
            return outputs

        return call


def one_of(attribute: str, values: Collection[str | int]) -> Check:
    def check(arguments: Mapping[str, Any]) -> str | None:
        value = arguments.get(attribute)
        if value is None or value in values:
            return None
        shown = quoted(value) if isinstance(value, str) else value
        return f"{attribute} is {shown}, and must be one of {', '.join(map(repr, values))}"

    return check


def positive(attribute: str) -> Check:
    return lambda given: f"{attribute} is {given[attribute]}" if given.get(attribute, 1) < 1 else None


def needs(name: str, other: str) -> Check:
    """Each is an optional input, or an attribute that may be 0."""
    return lambda given: f"{name} needs {other}" if given.get(name) and not given.get(other) else None


def together(name: str, other: str) -> Check:
    return lambda given: needs(name, other)(given) or needs(other, name)(given)


def most_outputs(count: int) -> Check:
    return lambda given: f"it has more than {count} outputs" if given["outputs"] > count else None


def _wanted_outputs(node: Node) -> int:
    return max([index + 1 for index, name in enumerate(node.outputs) if name], default=0)


def _keyword(attribute: str) -> str:
    return f"{attribute}_" if attribute in _NOT_ATTRIBUTES else attribute


def _has_type(value: object, annotation: str) -> bool:
    annotation = annotation.removesuffix(" | None")
    if annotation.startswith("Sequence["):
        return isinstance(value, tuple) and all(_has_type(item, annotation[9:-1]) for item in value)
    return isinstance(value, _ATTRIBUTE_TYPES[annotation])


OPERATORS: dict[str, list[Operator]] = defaultdict(list)


def operator(
    *names: str, elementwise: bool = False, host: bool = False, reads_shape_only: bool = False,
    makes_codes: bool = False, keeps_codes: Quantizations = Quantizations.NONE,
    takes_codes: Quantizations = Quantizations.NONE, only_picks: bool = False, is_stand_in: bool = False,
    when: Callable[[Node], bool] | None = None, unsupported: Sequence[str] = (), checks: Sequence[Check] = (),
) -> Callable[[Definition], Definition]:  # fmt: skip
    """Register a function. With `when`, it serves only those nodes, ahead of the general one."""

    def register(function: Definition) -> Definition:
        parameters = inspect.signature(function).parameters.values()
        inputs = tuple(p for p in parameters if p.kind is not p.KEYWORD_ONLY)
        attributes = {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        entry = Operator(
            function, inputs, attributes, elementwise, makes_codes, keeps_codes, takes_codes, only_picks, is_stand_in,
            host, reads_shape_only, when, unsupported, checks,
        )  # fmt: skip
        for name in names:
            OPERATORS[name].insert(0 if when else len(OPERATORS[name]), entry)
        return function

    return register


def find(node: Node) -> Operator | None:
    return next((entry for entry in OPERATORS.get(node.op, ()) if entry.when is None or entry.when(node)), None)


def operator_of(node: Node) -> Operator:
    """For a node of a graph that has been checked."""
    entry = find(node)
    assert entry
    return entry
