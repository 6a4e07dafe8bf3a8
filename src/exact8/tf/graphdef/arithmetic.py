"""TensorFlow's elementwise operators and reductions, on the graph's own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from exact8.graph.operators import elementwise
from exact8.graph.operators.shape import scalar
from exact8.graph.registry import OPERATORS, operator
from exact8.graph.tracing.tensor import Tensor, apply
from exact8.numerics import Array

from .tensors import dtype_named

COMPARISONS = {
    "Equal": "Equal", "Less": "Less", "LessEqual": "LessOrEqual", "Greater": "Greater",
    "GreaterEqual": "GreaterOrEqual",
}  # fmt: skip
_SAME_NAME = "Abs Ceil Cos Elu Erf Exp Floor Log Neg Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Sqrt Tanh"
_UNARY = {name: name for name in _SAME_NAME.split()} | {"LogicalNot": "Not"}
_BINARY = COMPARISONS | {
    "Add": "Add", "AddV2": "Add", "Sub": "Sub", "Mul": "Mul", "RealDiv": "Div", "Pow": "Pow", "Maximum": "Max",
    "Minimum": "Min", "LogicalAnd": "And", "LogicalOr": "Or",
}  # fmt: skip
_REDUCTIONS = ("Sum", "Mean", "Min", "Max", "Prod")


def _standard(name: str) -> Callable[..., Any]:
    """The graph's operator of this name."""
    return OPERATORS[name][-1].function


def _unary(function: Callable[..., Tensor], x: Tensor) -> Tensor:
    return function(x)


def _binary(function: Callable[..., Tensor], x: Tensor, y: Tensor) -> Tensor:
    return function(x, y)


def _equal(x: Tensor, y: Tensor, *, incompatible_shape_error: int = 1) -> Tensor:
    return elementwise.compare("equal", x, y)


def _reduce(function: Callable[..., Tensor], x: Tensor, axes: Array, *, keep_dims: int = 0) -> Tensor:
    return function(x, axes, keepdims=keep_dims, noop_with_empty_axes=1)


def _arg_extreme(function: Callable[..., Tensor], x: Tensor, dimension: Array, *, output_type: str = "int64") -> Tensor:
    return function(x, axis=scalar("dimension", dimension), keepdims=0).to(dtype_named(output_type))


for _op, _name in _UNARY.items():
    operator(f"tf.{_op}", elementwise=True)(functools.partial(_unary, _standard(_name)))
for _op, _name in _BINARY.items():
    operator(f"tf.{_op}", elementwise=True)(_equal if _op == "Equal" else functools.partial(_binary, _standard(_name)))
for _op in _REDUCTIONS:
    operator(f"tf.{_op}")(functools.partial(_reduce, _standard(f"Reduce{_op}")))
for _op in ("ArgMax", "ArgMin"):
    operator(f"tf.{_op}")(functools.partial(_arg_extreme, _standard(_op)))
operator("tf.AddN", elementwise=True)(elementwise.sum_)
operator("tf.SelectV2", elementwise=True)(elementwise.where)


@operator("tf.Cast", elementwise=True)
def cast(x: Tensor, *, DstT: str, Truncate: int = 0) -> Tensor:
    if Truncate and x.dtype.kind == dtype_named(DstT).kind == "f":
        raise ValueError("Truncate is not supported between float types")
    return x.to(dtype_named(DstT))


@operator("tf.Rsqrt", elementwise=True)
def rsqrt(x: Tensor) -> Tensor:
    return elementwise.reciprocal(_standard("Sqrt")(x))


@operator("tf.Square", elementwise=True)
def square(x: Tensor) -> Tensor:
    return elementwise.multiply(x, x)


@operator("tf.SquaredDifference", elementwise=True)
def squared_difference(x: Tensor, y: Tensor) -> Tensor:
    return square(apply("subtract", x, y))


@operator("tf.ClipByValue", elementwise=True)
def clip_by_value(x: Tensor, clip_value_min: Tensor, clip_value_max: Tensor) -> Tensor:
    return elementwise.clip(x, clip_value_min, clip_value_max)


@operator("tf.Relu6", elementwise=True)
def relu6(x: Tensor) -> Tensor:
    return elementwise.clip(x, Tensor.constant(0, x.dtype), Tensor.constant(6, x.dtype))


@operator("tf.LeakyRelu", elementwise=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.2) -> Tensor:
    return elementwise.leaky_relu(x, alpha=alpha)
