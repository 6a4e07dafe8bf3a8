"""Spells the demo's trained network in standard ONNX operators, as QDQ.

Activations are uint8 and weights int8 per channel. The last layer instead quantizes each row of its float input, as
`exact8 quantize` does. Every named tensor is NHWC, so that the demo can cut out one operator and time it beside
NumPy's. The transposes around a convolution cost nothing: they only change a view.
"""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from exact8 import quantize_symmetric
from exact8.demo.model import NODES, PIXEL_SCALE

TO_NCHW, TO_NHWC = (0, 3, 1, 2), (0, 2, 3, 1)


class Builder:
    """Nodes are named for the layer that they belong to."""

    def __init__(self, parameters, maxima):
        self.parameters, self.layer, self.nodes, self.constants = parameters, "", [], {}
        # No quantized tensor here is ever negative, so every zero point is 0.
        self.scales = {name: np.float32(top / 255) for name, top in maxima.items()} | {"image": np.float32(PIXEL_SCALE)}

    def node(self, op, *inputs, output=None, **attributes):
        name = f"{self.layer}/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output or name], name, **attributes))
        return output or name

    def constant(self, name, value, dtype=np.float32):
        self.constants[name] = numpy_helper.from_array(np.asarray(value, dtype), name)
        return name

    def quantization(self, tensor):
        return self.constant(f"{tensor}.scale", self.scales[tensor]), self.constant("zero_point", 0, np.uint8)

    def real(self, tensor):
        return self.node("DequantizeLinear", tensor, *self.quantization(tensor))

    def quantize(self, real):
        self.node("QuantizeLinear", real, *self.quantization(self.layer), output=self.layer)

    def weight_codes(self):
        """With their output channels first, and a scale for each of those."""
        weights = self.parameters[f"{self.layer}.weights"]
        weights = weights.transpose(3, 2, 0, 1) if weights.ndim == 4 else weights.T
        codes, scales = quantize_symmetric(weights.reshape(len(weights), -1))
        return codes.reshape(weights.shape), scales

    def bias(self):
        return self.constant(f"{self.layer}.bias", self.parameters[f"{self.layer}.bias"])

    def weights_and_bias(self):
        codes, scales = self.weight_codes()
        stored = [
            self.constant(f"{self.layer}.weights", codes, np.int8),
            self.constant(f"{self.layer}.weight_scales", scales),
            self.constant(f"{self.layer}.weight_zero_points", np.zeros(len(scales)), np.int8),
        ]
        return self.node("DequantizeLinear", *stored, axis=0), self.bias()

    def conv(self, x, stride=1):
        pads = [len(self.parameters[f"{self.layer}.weights"]) // 2] * 4
        planes = self.node("Transpose", x, perm=TO_NCHW)
        y = self.node("Conv", planes, *self.weights_and_bias(), pads=pads, strides=[stride] * 2)
        return self.node("Transpose", y, perm=TO_NHWC)

    def dense(self, x, output=None):
        return self.node("Gemm", x, *self.weights_and_bias(), transB=1, output=output)

    def symmetric_rows(self, x):
        """Codes from -127 to 127, plus 128, and one scale a row. These nodes run as one kernel."""
        largest = self.node("ReduceMax", self.node("Abs", x), self.constant("last_axis", [-1], np.int64))
        step = self.node("Div", largest, self.constant("largest_code", 127))
        scales = self.node("Max", step, self.constant("tiny", np.finfo(np.float32).tiny), output="row_scales")
        steps = self.node("Round", self.node("Div", x, scales))
        shifted = self.node("Add", steps, self.constant("row_offset", 128))
        return self.node("Cast", shifted, to=TensorProto.UINT8, output="row_codes"), scales

    def hybrid(self, x, output):
        """The weights are shifted to uint8 too, since ONNX Runtime saturates sums of uint8 times int8 on AVX2."""
        (rows, row_scales), (codes, scales) = self.symmetric_rows(x), self.weight_codes()
        weights = self.constant(f"{self.layer}.weights", codes.T.astype(int) + 128, np.uint8)
        middle = self.constant("middle_code", 128, np.uint8)
        sums = self.node("MatMulInteger", rows, weights, middle, middle)
        y = self.node("Mul", self.node("Cast", sums, to=TensorProto.FLOAT), row_scales)
        y = self.node("Mul", y, self.constant(f"{self.layer}.weight_scales", scales))
        return self.node("Add", y, self.bias(), output=output)


def quantized_model(parameters, maxima):
    b = Builder(parameters, maxima)
    zero, one = b.constant("zero", 0), b.constant("one", 1)
    layers = {
        "stem": lambda x: b.quantize(b.node("Relu", b.conv(b.real(x)))),
        "residual": lambda x, skip: b.quantize(b.node("Relu", b.node("Add", b.conv(b.real(x)), b.real(skip)))),
        "gate": lambda x: b.quantize(b.node("Clip", b.conv(b.real(x)), zero, one)),
        "gated": lambda x, gate: b.quantize(b.node("Mul", b.real(x), b.real(gate))),
        "reduced": lambda x: b.quantize(b.node("Relu", b.conv(b.real(x), stride=2))),
        "hidden": lambda x: b.quantize(b.node("Relu", b.dense(b.node("Flatten", b.real(x))))),
        "embedding": lambda x: b.dense(b.real(x), output="embedding"),
        "logits": lambda x: b.hybrid(x, output="logits"),
    }
    for name, node in NODES.items():
        b.layer = name
        layers[name](*node.inputs)
    image = helper.make_tensor_value_info("image", TensorProto.UINT8, ["batch", 8, 8, 1])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 10])
    graph = helper.make_graph(b.nodes, "digits", [image], [logits], list(b.constants.values()))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
