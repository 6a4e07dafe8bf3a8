"""An operator's inputs, attributes and outputs, read from the signature of its public function.

Parameters annotated `ArrayLike`, or as a sequence of those, are the inputs. The others but `name` are the
attributes, and those that are keyword-only follow from the inputs.
"""

from __future__ import annotations

import functools
import inspect
import numbers
import reprlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from exact8.layers import checks
from exact8.numerics import INT32_MAX

from . import outputs
from .dtypes import as_dtype, type_name

T = TypeVar("T")

_LIST = "Sequence[ArrayLike]"
_ONLY_OUTPUTS = {"Dequantize": "output", "QuantizedMatMulWithBiasAndDequantize": "out"}
_DESCRIBED_INPUTS = {"Tfilter": "filter", "Tbias": "bias", "Tsummand": "summand", "Tshape": "shape"}


@dataclass(frozen=True, eq=False)
class Schema:
    name: str
    inputs: tuple[str, ...]
    lists: tuple[str, ...]
    """The last inputs, if they are lists. They have one length."""
    attributes: dict[str, inspect.Parameter]
    outputs: tuple[str, ...]
    result: Callable[..., Any]
    """Makes the function's result from the outputs."""

    @functools.cached_property
    def inferred_types(self) -> dict[str, str]:
        """The input whose type each of these attributes states."""
        first = (self.lists or self.inputs)[0]
        described = _DESCRIBED_INPUTS | {"T2": self.inputs[1]}
        inferred = [name for name, p in self.attributes.items() if p.kind is p.KEYWORD_ONLY and is_type(p)]
        return {name: described.get(name, first) for name in inferred}

    def flatten(self, arguments: Mapping[str, Any]) -> list[tuple[str, Any]]:
        """Each input of a node, with the name of the argument that it comes from."""
        for name in self.lists:
            if not isinstance(arguments[name], list | tuple) and not np.ndim(arguments[name]):
                raise TypeError(f"{name} must be a list, not {reprlib.repr(arguments[name])}")
        if len({len(arguments[name]) for name in self.lists}) > 1:
            raise ValueError(f"{', '.join(self.lists)} must have one length")
        return [(n, item) for n in self.inputs for item in (arguments[n] if n in self.lists else [arguments[n]])]

    def group(self, flat: Sequence[T]) -> dict[str, T | Sequence[T]]:
        """The inverse of `flatten`."""
        single = len(self.inputs) - len(self.lists)
        grouped: dict[str, T | Sequence[T]] = dict(zip(self.inputs[:single], flat, strict=False))
        if self.lists:
            length, extra = divmod(len(flat) - single, len(self.lists))
            if extra or length < 1:
                raise ValueError(f"{', '.join(self.lists)} must have one length, which is not 0")
            grouped |= {name: flat[single + at * length :][:length] for at, name in enumerate(self.lists)}
        return grouped

    def node_attributes(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """A caller's attributes in the form that a NodeDef has. An optional one that is None is left out."""
        return {
            name: _attribute(parameter, arguments[name])
            for name, parameter in self.attributes.items()
            if arguments[name] is not None or not parameter.annotation.endswith("| None")
        }


@functools.cache
def schema_of(function: Callable[..., Any]) -> Schema:
    signature, name = inspect.signature(function), function.__name__
    parameters = signature.parameters
    inputs = tuple(p.name for p in parameters.values() if p.annotation in ("ArrayLike", _LIST))
    lists = tuple(each for each in inputs if parameters[each].annotation == _LIST)
    attributes = {p.name: p for p in parameters.values() if p.name not in (*inputs, "name")}
    if name in _ONLY_OUTPUTS:
        return Schema(name, inputs, lists, attributes, (_ONLY_OUTPUTS[name],), lambda output: output)
    result = getattr(outputs, signature.return_annotation)
    return Schema(name, inputs, lists, attributes, result._fields, result)


def is_type(attribute: inspect.Parameter) -> bool:
    return bool(attribute.annotation.startswith("DTypeLike"))


def _attribute(parameter: inspect.Parameter, value: Any) -> Any:
    name, kind = parameter.name, parameter.annotation.removesuffix(" | None")
    if is_type(parameter):
        return type_name(as_dtype(name, value))
    if kind == "bool":
        return int(checks.flag(name, value))
    if kind == "int":
        return checks.integer(name, value, -INT32_MAX, INT32_MAX)
    if kind == "float" and isinstance(value, numbers.Real):
        try:
            return float(value)
        except OverflowError:
            raise ValueError(f"{name} is too large for a float") from None
    if kind == "str" and isinstance(value, str):
        return value
    entries = value.tolist() if isinstance(value, np.ndarray) else value
    if kind == "Sequence[int]" and isinstance(entries, list | tuple):
        return tuple([checks.integer(f"each of {name}", entry, -INT32_MAX, INT32_MAX) for entry in entries])
    wanted = {"float": "a number", "str": "a string"}.get(kind, "a list of integers")
    raise TypeError(f"{name} must be {wanted}, not {reprlib.repr(value)}")
