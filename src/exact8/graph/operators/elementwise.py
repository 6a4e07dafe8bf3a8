"""Arithmetic, comparisons and activations. Each only extends a formula."""

from __future__ import annotations

import functools
import math

import numpy as np

from exact8.numerics import Array

from ..registry import Quantizations, one_of, operator
from ..tracing import quantized
from ..tracing.tensor import BOOL, FLOAT32, UINT8, Tensor, apply, require
from .dtypes import dtype_of

_FLOAT_FUNCTIONS = {
    "Exp": "exp", "Log": "log", "Erf": "erf", "Tanh": "tanh", "Sigmoid": "sigmoid", "Softplus": "softplus",
    "Sin": "sin", "Cos": "cos", "Tan": "tan", "Asin": "asin", "Acos": "acos", "Atan": "atan", "Sinh": "sinh",
    "Cosh": "cosh", "Asinh": "asinh", "Acosh": "acosh", "Atanh": "atanh", "Expm1": "expm1", "Log1p": "log1p",
}  # fmt: skip
# Each with the kinds of dtype that it takes.
_UNARY = {
    "Abs": ("absolute", "fiu"), "Neg": ("negate", "fi"), "Sign": ("sign", "fiu"), "Sqrt": ("sqrt", "f"),
    "Floor": ("floor", "f"), "Ceil": ("ceil", "f"), "Round": ("round", "f"), "Not": ("logical_not", "b"),
    "BitwiseNot": ("bitwise_not", "iu"),
}  # fmt: skip
_BINARY = {
    "Sub": ("subtract", "fiu"), "And": ("logical_and", "b"), "Or": ("logical_or", "b"), "Xor": ("logical_xor", "b"),
    "BitwiseAnd": ("bitwise_and", "iu"), "BitwiseOr": ("bitwise_or", "iu"), "BitwiseXor": ("bitwise_xor", "iu"),
}  # fmt: skip
_COMPARISONS = {
    "Equal": "equal", "Less": "less", "LessOrEqual": "less_equal", "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}  # fmt: skip


def _of_kind(kinds: str, x: Tensor) -> Tensor:
    if x.dtype.kind not in kinds:
        raise TypeError(f"it does not apply to {x.dtype}")
    return x


def function(name: str, x: Tensor) -> Tensor:
    """One of the functions that we define by a polynomial."""
    return apply(name, _of_kind("f", x))


def _unary(name: str, kinds: str, x: Tensor) -> Tensor:
    return apply(name, _of_kind(kinds, x))


def _binary(name: str, kinds: str, a: Tensor, b: Tensor) -> Tensor:
    return apply(name, _of_kind(kinds, a), b)


def compare(name: str, a: Tensor, b: Tensor) -> Tensor:
    return apply(name, a, b, dtype=BOOL)


for _op, _name in _FLOAT_FUNCTIONS.items():
    operator(_op, elementwise=True)(functools.partial(function, _name))
for _op, _name in _COMPARISONS.items():
    operator(_op, elementwise=True)(functools.partial(compare, _name))
for _function, _table in ((_unary, _UNARY), (_binary, _BINARY)):
    for _op, _arguments in _table.items():
        operator(_op, elementwise=True)(functools.partial(_function, *_arguments))


@operator("Add", elementwise=True, takes_codes=Quantizations.ANY)
def add(a: Tensor, b: Tensor) -> Tensor:
    return quantized.add(_of_kind("fiu", a), b)


@operator("Mul", elementwise=True, takes_codes=Quantizations.ANY)
def multiply(a: Tensor, b: Tensor) -> Tensor:
    return quantized.multiply(_of_kind("fiu", a), b)


@operator("Div", elementwise=True)
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype == b.dtype and a.dtype.kind == "i" and a.value is not None and b.value is not None and b.value.all():
        return Tensor.constant((a.value - np.fmod(a.value, b.value)) // b.value)  # Shape arithmetic needs no kernel.
    return _of_kind("fiu", a) / b


@operator("Reciprocal", elementwise=True)
def reciprocal(x: Tensor) -> Tensor:
    return 1 / _of_kind("f", x)


@operator("Pow", elementwise=True)
def power(x: Tensor, exponent: Tensor) -> Tensor:
    is_single = exponent.is_static and exponent.size == 1 and exponent.rank <= x.rank
    if x.dtype.kind == "f" and is_single and exponent.value is not None and exponent.value.item() in (2, 3):
        return x * x if exponent.value.item() == 2 else x * x * x
    if _of_kind("fi", x).dtype.kind == "i" and exponent.dtype.kind in "iu":
        return apply("integer_power", x, exponent.to(x.dtype))
    real = x.dtype if x.dtype.kind == "f" else FLOAT32
    return apply("power", x.to(real), exponent.to(real)).to(x.dtype)


@operator("Sum", elementwise=True)
def sum_(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(add, others, first)


@operator("Mean", elementwise=True)
def mean(first: Tensor, *others: Tensor) -> Tensor:
    return sum_(first, *others) / (1 + len(others))


@operator("Min", elementwise=True)
def minimum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(apply, "minimum"), others, first)


@operator("Max", elementwise=True)
def maximum(first: Tensor, *others: Tensor) -> Tensor:
    return functools.reduce(functools.partial(apply, "maximum"), others, first)


@operator("Where", elementwise=True, only_picks=True)
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    require(BOOL, condition)
    require(a.dtype, b)
    return apply("where", condition, a, b, mixed=True)


@operator("IsNaN", elementwise=True)
def is_nan(x: Tensor) -> Tensor:
    return apply("is_nan", _of_kind("f", x), dtype=BOOL)


@operator("Cast", elementwise=True)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(dtype_of(to))


@operator("CastLike", elementwise=True)
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


@operator("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    if dtype.itemsize != x.dtype.itemsize:
        raise TypeError(f"it cannot read {x.dtype} as {dtype}, which has another size")
    return x.reinterpreted(UINT8).to(BOOL) if dtype == BOOL else x.reinterpreted(dtype)


@operator("Relu", elementwise=True)
def relu(x: Tensor) -> Tensor:
    return quantized.clamp(x, 0.0, math.inf) if x.dtype == FLOAT32 else apply("at_least", x, 0)


def _known_bound(bound: Tensor | None, default: float) -> float | None:
    """None unless it is one number that is known while planning."""
    if bound is None:
        return default
    return bound.value.item() if bound.value is not None and bound.shape in ((), (1,)) else None


@operator("Clip", elementwise=True)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if isinstance(x, quantized.Scaled | quantized.Dequantized):  # Known bounds are applied with another rounding.
        low, high = low and low.pinned(), high and high.pinned()
    least, most = _known_bound(low, -math.inf), _known_bound(high, math.inf)
    if x.dtype == FLOAT32 and least is not None and most is not None:
        return quantized.clamp(x, least, most)
    x = x if low is None else apply("at_least", x, low)
    return x if high is None else apply("at_most", x, high)


@operator("PRelu", elementwise=True)
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    x = x.plain()
    return where(apply("less", x, 0, dtype=BOOL), x * slope, x)


@operator("LeakyRelu", elementwise=True)
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return parametric_relu(x, Tensor.constant(alpha, _of_kind("f", x).dtype))


@operator("HardSigmoid", elementwise=True)
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    line = _of_kind("f", x) * alpha + beta
    return quantized.clamp(line, 0.0, 1.0) if x.dtype == FLOAT32 else line.apply("at_least", 0).apply("at_most", 1)


@operator("HardSwish", elementwise=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Gelu", "com.microsoft.Gelu", elementwise=True, checks=[one_of("approximate", ("none", "tanh"))])
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    if approximate == "none":
        return x * function("normal_cdf", x)
    gate = function("tanh", x * (x * x * (0.044715 * math.sqrt(2 / math.pi)) + math.sqrt(2 / math.pi)))
    return x * (apply("fma", gate, 0.5, 0.5) if x.dtype == FLOAT32 else gate * 0.5 + 0.5)


@operator("Elu", elementwise=True)
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(apply("less", x, 0, dtype=BOOL), function("expm1", x) * alpha, x)


@operator("Selu", elementwise=True)
def selu(x: Tensor, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu", elementwise=True)
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(apply("less", x, 0, dtype=BOOL), function("expm1", x / alpha) * alpha, x)


@operator("Softsign", elementwise=True)
def softsign(x: Tensor) -> Tensor:
    return x / (apply("absolute", _of_kind("f", x)) + 1)


@operator("Mish", elementwise=True)
def mish(x: Tensor) -> Tensor:
    return x * function("tanh", function("softplus", x))


@operator("Swish", elementwise=True)
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * function("sigmoid", x if alpha == 1 else x * alpha)


@operator("ThresholdedRelu", elementwise=True)
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return apply("where", apply("greater", _of_kind("f", x), alpha, dtype=BOOL), x, 0, mixed=True)


@operator("Shrink", elementwise=True)
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x.plain() if x.dtype.kind == "f" else _of_kind("iu", x).to(np.float64)
    above = apply("where", apply("greater", real, lambd, dtype=BOOL), real - bias, 0, mixed=True)
    return where(apply("less", real, -lambd, dtype=BOOL), real + bias, above).to(x.dtype)


@operator("IsInf", elementwise=True)
def is_infinite(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    # Nothing equals NaN.
    ends = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return apply("logical_or", *(apply("equal", _of_kind("f", x), end, dtype=BOOL) for end in ends))


@operator("Mod", elementwise=True)
def modulo(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    if _of_kind("fiu", a).dtype.kind == "f":
        return apply("float_fmod" if fmod else "float_remainder", a, b)
    if a.dtype == b.dtype and a.value is not None and b.value is not None:
        return Tensor.constant((np.fmod if fmod else np.remainder)(a.value, b.value))
    return apply("integer_fmod" if fmod else "remainder", a, b)


@operator("BitShift", elementwise=True, checks=[one_of("direction", ("LEFT", "RIGHT"))])
def bit_shift(x: Tensor, count: Tensor, *, direction: str) -> Tensor:
    return _binary(f"shift_{direction.lower()}", "iu", x, count)


@operator("Dropout", elementwise=True)
def dropout(x: Tensor, ratio: Array | None = None, *, seed: int = 0) -> tuple[Tensor, Tensor]:
    """A node that has a training mode is among the random operators."""
    return x, Tensor.constant(True).broadcast_to(x.shape)
