"""An operator with its arguments, and one example of each kind."""

from dataclasses import dataclass

import numpy as np
import oracle
from support import assert_runs_exactly, assert_same, fenced, random_codes

import exact8
from exact8 import Quantization

OPERATORS = {
    "matmul": exact8.MatMul,
    "conv2d": exact8.Conv2D,
    "multiply": exact8.Multiply,
    "add": exact8.Add,
    "quantize": exact8.Quantize,
    "dequantize": exact8.Dequantize,
    "requantize": exact8.Requantize,
    "quantize_symmetric": exact8.QuantizeSymmetric,
    "hybrid_fully_connected": exact8.HybridFullyConnected,
}
_WEIGHTED = ("matmul", "conv2d", "hybrid_fully_connected")


@dataclass
class Case:
    function: str
    operands: dict
    options: dict

    @property
    def operator(self):
        return OPERATORS[self.function](**self.options)

    @property
    def inputs(self):
        """The operands that `run` takes."""
        constants = ("b", "weights", "bias") if self.function in _WEIGHTED else ()
        return [array for name, array in self.operands.items() if name not in constants and array is not None]

    def with_operands(self, change):
        operands = {name: None if array is None else change(array) for name, array in self.operands.items()}
        return Case(self.function, operands, self.options)

    def configure(self):
        return self.operator.configure(**self.operands)

    def call(self, module=exact8):
        return getattr(module, self.function)(**self.operands, **self.options)

    def expected(self):
        return self.call(oracle)

    def check(self):
        expected = self.expected()
        assert self.operator.validate(**self.operands)
        assert_runs_exactly(self.with_operands(fenced).configure(), self.inputs, expected)
        assert_same(self.with_operands(lambda array: fenced(array, "start")).call(), expected)


EXAMPLES = (*OPERATORS, "batched", "depthwise")


def example(name, rows=7):
    """`rows` is the size of an axis that a configured layer lets vary."""
    rng = np.random.default_rng(0)

    def codes(dtype, *shape):
        return random_codes(rng, shape, dtype)

    def reals(*shape):
        return rng.normal(size=shape).astype(np.float32)

    def per_channel(count):
        return Quantization(rng.uniform(0.01, 0.02, count), rng.integers(0, 9, count))

    whole, coarse = Quantization(0.02, 120), Quantization(0.3, 100)
    if name in ("matmul", "batched"):
        batch = (3,) if name == "batched" else ()
        operands = {"a": codes("u1", *batch, rows, 68), "b": codes("i1", *batch, 68, 77), "bias": reals(77)}
        return Case("matmul", operands, {"a_quant": whole, "b_quant": per_channel(77), "out_quant": coarse})
    if name in ("conv2d", "depthwise"):
        groups = 21 if name == "depthwise" else 1
        operands = {"x": codes("u1", 2, rows, 3, 21), "weights": codes("i1", 3, 3, 21 // groups, 21), "bias": reals(21)}
        options = {"x_quant": whole, "weight_quant": per_channel(21), "summand_quant": whole, "out_quant": coarse}
        operands["summand"] = codes("i1", 2, rows, 3, 21)
        return Case("conv2d", operands, options | {"padding": "SAME", "groups": groups})
    if name == "hybrid_fully_connected":
        operands = {"x": reals(rows, 68), "weights": codes("i1", 77, 68), "bias": reals(77)}
        return Case(name, operands, {"weight_scale": rng.uniform(0.01, 0.02, 77)})
    if name in ("multiply", "add"):
        operands = {"a": codes("u1", 3, rows, 77), "b": codes("i1", rows, 77)}
        return Case(name, operands, {"a_quant": whole, "b_quant": per_channel(77), "out_quant": Quantization(0.05, 99)})
    x, options = {
        "quantize": (reals(3, rows, 77), {"out_quant": per_channel(77)}),
        "dequantize": (codes("i1", 3, rows, 77), {"x_quant": per_channel(77)}),
        "requantize": (codes("i4", 3, rows, 77) >> 20, {"x_quant": Quantization(0.01), "out_quant": coarse}),
        "quantize_symmetric": (reals(rows, 77), {}),
    }[name]
    return Case(name, {"x": x}, options)
