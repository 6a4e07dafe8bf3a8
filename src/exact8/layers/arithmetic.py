"""Multiplication and addition of quantized tensors."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np

from exact8.kernels.formula import stages
from exact8.kernels.formula.terms import Term
from exact8.numerics import Codes, Quantization

from . import checks
from .checks import BYTES, INT32, TensorLike
from .elementwise import Checked, formula_layer, load
from .layer import Layer, Verdict, verdict
from .options import OutputOptions, check_headroom


@dataclass(frozen=True, kw_only=True, eq=False)
class _Binary(OutputOptions, ABC):
    a_quant: Quantization = field(default_factory=Quantization)
    b_quant: Quantization = field(default_factory=Quantization)

    def validate(self, a: TensorLike, b: TensorLike) -> Verdict:
        """Whether `configure` would succeed. Each operand may be just a `TensorInfo`."""
        return verdict(self._check, a, b)

    def configure(self, a: TensorLike, b: TensorLike) -> Layer:
        """Prepare for inputs like these. The layer is run as `run(a, b)`."""
        self._check(a, b)
        return formula_layer(type(self).__name__, checks.snapshot(self)._check, {"a": a, "b": b})

    def _check(self, a: TensorLike, b: TensorLike) -> Checked:
        a, b = checks.tensor("a", a, BYTES), checks.tensor("b", b, BYTES)
        result, output = self._check_output(checks.broadcast("a and b", a.shape, b.shape))
        a_codes = checks.quantization("a_quant", self.a_quant, a, -1, any_axis=True)
        b_codes = checks.quantization("b_quant", self.b_quant, b, -1, any_axis=True)
        return [a, b], result, self._formula(load(0, a), a_codes, load(1, b), b_codes, output)

    @abstractmethod
    def _formula(self, a: Term, a_codes: Codes, b: Term, b_codes: Codes, output: stages.ResultFormat) -> Term: ...


class Multiply(_Binary):
    """`a * b` for uint8 or int8 tensors, with NumPy's broadcasting.

    Without `out_quant`, an int32 result counts in steps of the two scales' product.
    """

    def _formula(self, a: Term, a_codes: Codes, b: Term, b_codes: Codes, output: stages.ResultFormat) -> Term:
        scale = a_codes.scale * b_codes.scale
        check_headroom(output, scale, 0)
        products = stages.centred(a, a_codes.zero_point) * stages.centred(b, b_codes.zero_point)
        return stages.to_output(products, scale, output)


class Add(_Binary):
    """`a + b` for uint8 or int8 tensors, with NumPy's broadcasting.

    Without `out_quant`, an int32 result counts in steps of the operands' scale, which must be the same.
    """

    def _formula(self, a: Term, a_codes: Codes, b: Term, b_codes: Codes, output: stages.ResultFormat) -> Term:
        first = stages.centred(a, a_codes.zero_point)
        if output.dtype == INT32 and output.codes is None:
            if np.any(a_codes.scale != b_codes.scale):
                raise ValueError("a_quant and b_quant have different scales, so an int32 result needs out_quant")
            return stages.to_output(first + stages.centred(b, b_codes.zero_point), a_codes.scale, output)
        check_headroom(output, np.maximum(a_codes.scale, b_codes.scale), 0)
        return stages.to_output(first, a_codes.scale, output, summand=stages.Summand(b, b_codes))
