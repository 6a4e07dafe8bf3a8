"""The products of a recurrent layer, in float32 and in 8 bits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

from exact8.kernels.rows.reduction import Reduction

from ..tracing import quantized
from ..tracing.matmul import integer_matmul, matmul
from ..tracing.products import IntegerOperand
from ..tracing.reductions import reduce
from ..tracing.tensor import BOOL, FLOAT32, UINT8, Tensor, apply, require
from .quantization import dynamic_quantize
from .recurrent_layer import RecurrentLayer, where_given, with_shape


class GateWeights(Protocol):
    def project(self, layer: RecurrentLayer, bias: Tensor | None) -> Tensor:
        """The layer's input times these weights, plus the bias, by step."""

    def times_state(self, layer: RecurrentLayer, state: Tensor) -> Tensor: ...


def _of_direction(x: Tensor, index: int) -> Tensor:
    return x.along(0, slice(index, index + 1))


@dataclass
class FloatGateWeights:
    matrices: Tensor
    """[direction, input, output]."""

    @staticmethod
    def of(name: str, weights: Tensor, layer: RecurrentLayer, inputs: int, gates: int) -> FloatGateWeights:
        require(FLOAT32, weights)
        shape = (layer.directions, gates * layer.hidden, inputs)
        return FloatGateWeights(with_shape(name, weights, shape).plain().transpose((0, 2, 1)))

    def project(self, layer: RecurrentLayer, bias: Tensor | None) -> Tensor:
        x = layer.x.plain().reshape((1, *layer.x.shape))
        return layer.by_step(lambda at: matmul(x, _of_direction(self.matrices, at), bias and _of_direction(bias, at)))

    def times_state(self, layer: RecurrentLayer, state: Tensor) -> Tensor:
        return matmul(state, self.matrices)


@dataclass
class QuantizedGateWeights:
    """Their input is quantized as by DynamicQuantizeLinear: all of X at once, and the state anew for each step."""

    codes: Tensor
    scale: Tensor
    zero_point: Tensor

    @staticmethod
    def of(
        name: str, codes: Tensor, scale: Tensor, zero_point: Tensor, layer: RecurrentLayer, inputs: int
    ) -> QuantizedGateWeights:
        require(FLOAT32, scale)
        with_shape(name, codes, (layer.directions, inputs, 4 * layer.hidden))
        shape = (layer.directions, 4 * layer.hidden) if scale.rank == 2 else (layer.directions,)
        parts = with_shape(f"{name}_scale", scale, shape), with_shape(f"{name}_zero_point", zero_point, shape)
        return QuantizedGateWeights(codes, *(x.reshape((shape[0], 1, shape[-1] if x.rank == 2 else 1)) for x in parts))

    def _product(self, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        sums = integer_matmul(IntegerOperand(codes, zero_point), IntegerOperand(self.codes, self.zero_point))
        return sums.to(FLOAT32) * (scale * self.scale)

    def project(self, layer: RecurrentLayer, bias: Tensor | None) -> Tensor:
        quantization = dynamic_quantize(layer.x.plain().reshape((1, *layer.x.shape)))

        def of_direction(at: int) -> Tensor:
            own = QuantizedGateWeights(*(_of_direction(x, at) for x in (self.codes, self.scale, self.zero_point)))
            y = own._product(*quantization)
            return y if bias is None else y + _of_direction(bias, at)

        return layer.by_step(of_direction)

    def times_state(self, layer: RecurrentLayer, state: Tensor) -> Tensor:
        state = where_given(layer.is_active, state, 0)
        low = apply("minimum", reduce(state, (2, 3), Reduction.MIN), 0)
        high = apply("maximum", reduce(state, (2, 3), Reduction.MAX), 0)
        scale = where_given(apply("greater", high, low, dtype=BOOL), (high - low) / 255, 1)
        scale.settle()
        zero_point = quantized.quantize(0 - low, scale, Tensor.constant(0, UINT8))
        zero_point.settle()
        return self._product(quantized.quantize(state, scale, zero_point), scale, zero_point)
