"""Elementwise arithmetic and activations, whose operands have zero points."""

from __future__ import annotations

from numpy.typing import ArrayLike, DTypeLike

from .direct import run
from .outputs import ActivationOutputs, ArithmeticOutputs, BiasAddOutputs


def QuantizedMul(
    x: ArrayLike, y: ArrayLike, min_x: ArrayLike, max_x: ArrayLike, min_y: ArrayLike, max_y: ArrayLike,
    Toutput: DTypeLike | None = "qint32", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> ArithmeticOutputs:  # fmt: skip
    """`x * y` for quint8 operands, exactly, in qint32 and with NumPy's broadcasting.

    Ranges so far from zero that a product could overflow are refused.
    """
    return run(QuantizedMul, locals())


def QuantizedAdd(
    x: ArrayLike, y: ArrayLike, min_x: ArrayLike, max_x: ArrayLike, min_y: ArrayLike, max_y: ArrayLike,
    Toutput: DTypeLike | None = "qint32", name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> ArithmeticOutputs:  # fmt: skip
    """`x + y` for quint8 operands, with NumPy's broadcasting, in qint32 on a range 2^14 times theirs."""
    return run(QuantizedAdd, locals())


def QuantizedBiasAdd(
    input: ArrayLike, bias: ArrayLike, min_input: ArrayLike, max_input: ArrayLike, min_bias: ArrayLike,
    max_bias: ArrayLike, out_type: DTypeLike, name: str | None = None,
    *, T1: DTypeLike | None = None, T2: DTypeLike | None = None,
) -> BiasAddOutputs:  # fmt: skip
    """Adds a vector along the last axis, in qint32 on a range 2^17 times theirs. Both have one 8-bit type."""
    return run(QuantizedBiasAdd, locals())


def QuantizedRelu(
    features: ArrayLike, min_features: ArrayLike, max_features: ArrayLike, out_type: DTypeLike | None = "quint8",
    name: str | None = None,
    *, Tinput: DTypeLike | None = None,
) -> ActivationOutputs:  # fmt: skip
    """Raises quint8 or qint32 codes to that of 0. The type and range stay."""
    return run(QuantizedRelu, locals())


def QuantizedRelu6(
    features: ArrayLike, min_features: ArrayLike, max_features: ArrayLike, out_type: DTypeLike | None = "quint8",
    name: str | None = None,
    *, Tinput: DTypeLike | None = None,
) -> ActivationOutputs:  # fmt: skip
    """Clamps quint8 or qint32 codes between those of 0 and 6. The type and range stay."""
    return run(QuantizedRelu6, locals())


def QuantizedReluX(
    features: ArrayLike, max_value: ArrayLike, min_features: ArrayLike, max_features: ArrayLike,
    out_type: DTypeLike | None = "quint8", name: str | None = None,
    *, Tinput: DTypeLike | None = None,
) -> ActivationOutputs:  # fmt: skip
    """Clamps quint8 or qint32 codes between those of 0 and `max_value`. The type and range stay."""
    return run(QuantizedReluX, locals())
