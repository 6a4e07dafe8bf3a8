"""Registers a definition under the signature of the public function of the same name.

A definition takes by keyword the inputs, and those attributes that do not follow from them. Types come as dtypes.
"""

from __future__ import annotations

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from exact8 import tf
from exact8.graph.registry import Definition, operator

from ..arrays import BY_VALUE
from ..dtypes import as_dtype
from ..schema import Schema, is_type, schema_of
from .guards import expect_type

# TensorFlow's graph rewrites leave these on nodes. A plan sees for itself what is constant.
_HINTS = ("is_weight_const", "is_filter_const", "is_bias_const")


def defines(*names: str) -> Callable[[Definition], Definition]:
    def register(definition: Definition) -> Definition:
        for name in names:
            operator(f"tf.{name}")(_adapted(schema_of(getattr(tf, name)), definition))
        return definition

    return register


def _adapted(schema: Schema, definition: Callable[..., Any]) -> Callable[..., Any]:
    def call(*flat: Any, **given: Any) -> Any:
        inputs, attributes = schema.group(flat), {}
        for name, parameter in schema.attributes.items():
            value = given.get(name, parameter.default)
            if value is not None and is_type(parameter):
                value = as_dtype(name, value)
            if parameter.kind is not parameter.KEYWORD_ONLY:
                attributes[name] = value
            elif value is not None and name in schema.inferred_types:
                described = schema.inferred_types[name]
                tensor = flat[schema.inputs.index(described)]
                expect_type(f"{name}, the type of {described},", value, [tensor.dtype])
            elif value is not None and value != len(inputs[schema.lists[0]]):
                raise ValueError(f"{name} is {value}, but there are {len(inputs[schema.lists[0]])} {schema.lists[0]}")
        return definition(**inputs, **attributes)

    call.__signature__ = _signature(schema)  # type: ignore[attr-defined]
    return call


def _signature(schema: Schema) -> Signature:
    """In the registry's terms."""
    parameters = [
        Parameter(name, Parameter.POSITIONAL_ONLY, annotation="Array" if name in BY_VALUE else "Tensor")
        for name in schema.inputs
        if name not in schema.lists
    ]
    if schema.lists:
        parameters.append(Parameter("lists", Parameter.VAR_POSITIONAL, annotation="Tensor"))
    for parameter in schema.attributes.values():
        annotation = "str" if is_type(parameter) else parameter.annotation.replace("bool", "int")
        parameters.append(parameter.replace(kind=Parameter.KEYWORD_ONLY, annotation=annotation))
    return Signature(parameters + [Parameter(n, Parameter.KEYWORD_ONLY, default=0, annotation="int") for n in _HINTS])
