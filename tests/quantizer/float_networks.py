"""Small float networks, and the check of a quantized file against them in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import exact8


class Net:
    def __init__(self, shape, opset=17, dtype=TensorProto.FLOAT):
        self.rng, self.shape, self.opset = np.random.default_rng(0), shape, opset
        self.inputs = [helper.make_tensor_value_info("x", dtype, ["batch", *shape])]
        self.nodes, self.constants = [], []

    def constant(self, value, name=None):
        self.constants.append(numpy_helper.from_array(np.asarray(value, np.float32), name or f"c{len(self.constants)}"))
        return self.constants[-1].name

    def normal(self, *shape):
        return self.rng.normal(size=shape).astype(np.float32)

    def op(self, op, *inputs, name=None, **attributes):
        inputs = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        name = name or f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def conv(self, x, inputs, outputs, side=3, **attributes):
        weights = self.normal(outputs, inputs, side, side) / (side * inputs**0.5)
        return self.op("Conv", x, weights, self.normal(outputs) / 4, **{"pads": [side // 2] * 4} | attributes)

    def model(self, rank, *outputs):
        ports = [
            helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * rank)
            for name in outputs or self.nodes[-1].output
        ]
        graph = helper.make_graph(self.nodes, "net", self.inputs, ports, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", self.opset)], ir_version=8)

    def feeds(self, count=8, batch=4):
        return [{"x": self.normal(batch, *self.shape)} for _ in range(count)]


def peer(model, feed, optimized=None, *, exact=False):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    if optimized:
        options.optimized_model_filepath = str(optimized)
    return onnxruntime.InferenceSession(model, options).run(None, feed)


def decibels(result, reference):
    return 10 * np.log10(np.square(reference).sum() / max(np.square(result - reference).sum(), 1e-30))


def check(model, path, feed, least=30, exact_modes=(False, True)):
    """The file is valid, and close to the float model in both engines."""
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    expected = peer(model.SerializeToString(), feed)
    for results in (
        exact8.InferenceSession(path).run(None, feed),
        *(peer(path, feed, exact=mode) for mode in exact_modes),
    ):
        for result, reference in zip(results, expected, strict=True):
            assert result.shape == reference.shape
            assert decibels(result, reference) >= least


def schemes(result):
    return [layer.scheme for layer in result.layers]


def residual_network(opset=17):
    net = Net((3, 8, 8), opset)
    gain, shift, mean, variance = net.normal(4, 16)
    x = net.op("BatchNormalization", net.conv("x", 3, 16), gain, shift, mean / 4, np.abs(variance) + 0.5)
    x = net.op("MaxPool", net.op("Relu", x), kernel_shape=[2, 2], strides=[2, 2])
    branch = net.conv(net.op("Relu", net.conv(x, 16, 16)), 16, 16)
    x = net.conv(net.op("Relu", net.op("Add", branch, x)), 16, 16, 1)
    x = net.op("Flatten", net.op("GlobalAveragePool", net.op("Relu", x)))
    net.op("Gemm", x, net.normal(10, 16), net.normal(10), transB=1)
    return net


def dense_network(depth=1):
    net, x = Net((32,)), "x"
    for _ in range(depth):
        x = net.op("MatMul", x, net.normal(32, 32) / 6)
    return net
