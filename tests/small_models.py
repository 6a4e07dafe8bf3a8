"""Small networks whose weights and inputs are the same on every machine and in every version of NumPy."""

import hashlib
import math

import numpy as np
from onnx import helper, numpy_helper, parser


def codes(seed, dtype, *shape):
    return np.frombuffer(hashlib.shake_128(seed.encode()).digest(math.prod(shape)), dtype).reshape(shape)


def reals(seed, scale, *shape):
    return codes(seed, np.int8, *shape).astype(np.float32) * np.float32(scale / 128)


class Builder:
    def __init__(self, is_quantized):
        self.is_quantized, self.nodes, self.constants = is_quantized, [], []

    @property
    def seed(self):
        return f"{len(self.nodes)} {len(self.constants)}"

    def __call__(self, op, *inputs, outputs=1, **attributes):
        names = [f"{op}{len(self.nodes)}_{index}" for index in range(outputs)]
        inputs = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(op, inputs, names, **attributes))
        return names if outputs > 1 else names[0]

    def constant(self, array):
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def finish(self, x, *outputs):
        """The serialized model and its feeds."""
        port = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "small", [port], results, self.constants)
        model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 19)])
        return model.SerializeToString(), {"x": x}

    def dense(self, x, depth, columns):
        scale, bias = 2 / math.sqrt(depth), reals(self.seed + "bias", 0.3, columns)
        if not self.is_quantized:
            return self("Add", self("MatMul", x, reals(self.seed, scale, depth, columns)), bias)
        x, x_scale, zero_point = self("DynamicQuantizeLinear", x, outputs=3)
        sums = self("MatMulInteger", x, codes(self.seed, np.int8, depth, columns), zero_point, np.int8(0))
        return self("Add", self("Mul", self("Cast", sums, to=1), self("Mul", x_scale, np.float32(scale / 128))), bias)

    def normalized(self, x, width):
        return self("LayerNormalization", x, 1 + reals(self.seed, 0.2, width), reals(self.seed + "bias", 0.2, width))

    def rounded(self, x, zero_point=0):
        if not self.is_quantized:
            return x
        quantization = self.constant(np.float32(0.031)), self.constant(np.uint8(zero_point))
        return self("DequantizeLinear", self("QuantizeLinear", x, *quantization), *quantization)

    def conv(self, x, inputs, outputs, side, stride=1, group=1):
        shape = (outputs, inputs // group, side, side)
        weights, bias = codes(self.seed, np.int8, *shape), codes(self.seed + "bias", np.int8, outputs).astype("i4") * 9
        scales = (1 + reals(self.seed + "scales", 0.2, outputs)) * np.float32(0.017 / math.sqrt(math.prod(shape[1:])))
        if self.is_quantized:
            weights = self("DequantizeLinear", weights, scales, np.zeros(outputs, np.int8), axis=0)
            bias = self("DequantizeLinear", bias, scales * np.float32(0.031), axis=0)
        else:
            weights, bias = weights * scales.reshape(-1, 1, 1, 1), bias.astype("f4") * scales * np.float32(0.031)
        return self("Conv", x, weights, bias, pads=[side // 2] * 4, strides=[stride] * 2, group=group)

    def pooled(self, x):
        return self("Flatten", self.rounded(self("GlobalAveragePool", x), 128))


def encoder(is_quantized):
    g, tokens, width = Builder(is_quantized), 37, 72
    x = g.normalized(g("Gather", reals("embeddings", 1, 256, width), "x"), width)
    q, k, v = (
        g("Transpose", g("Reshape", g.dense(x, width, width), np.int64([1, tokens, 3, -1])), perm=order)
        for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
    )
    attention = g("Softmax", g("Div", g("MatMul", q, k), np.float32(math.sqrt(24))), axis=-1)
    heads = g("Reshape", g("Transpose", g("MatMul", attention, v), perm=[0, 2, 1, 3]), np.int64([1, tokens, width]))
    x = g.normalized(g("Add", x, g.dense(heads, width, width)), width)
    wide = g.dense(x, width, 150)
    gate = g("Add", g("Erf", g("Div", wide, np.float32(math.sqrt(2)))), np.float32(1))
    x = g.normalized(g("Add", x, g.dense(g("Mul", g("Mul", wide, gate), np.float32(0.5)), 150, width)), width)
    return g.finish(
        codes("tokens", np.uint8, 1, tokens).astype(np.int64), x, g("Tanh", g("ReduceMean", x, np.int64([1])))
    )


def residual(is_quantized):
    g = Builder(is_quantized)
    x = g.rounded(g("Relu", g.conv(g.rounded("x", 128), 3, 20, 5, stride=2)))
    x = g.rounded(g("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    branch = g.rounded(g.conv(g.rounded(g("Relu", g.conv(x, 20, 35, 3))), 35, 20, 1), 128)
    x = g.rounded(g("Relu", g("Add", x, branch)))
    return g.finish(reals("image", 2, 1, 3, 45, 45), x, g("Softmax", g.pooled(x)))


def depthwise(is_quantized):
    g = Builder(is_quantized)

    def relu6(x):
        return g.rounded(g("Clip", x, np.float32(0), np.float32(6)))

    x = g.rounded(g.conv(g.rounded("x", 128), 3, 12, 3), 128)
    wide = relu6(g.conv(relu6(g.conv(x, 12, 52, 1)), 52, 52, 3, group=52))
    x = g.rounded(g("Add", x, g.rounded(g.conv(wide, 52, 12, 1), 128)), 128)
    x = relu6(g.conv(x, 12, 24, 5, stride=2, group=12))
    return g.finish(reals("image", 2, 1, 3, 19, 19), x, g.pooled(x))


def speech(is_quantized):
    """Signal, recurrent, random and decoder operators, half types and a loop."""
    g, bins, hidden = Builder(is_quantized), 21, 24
    spectra = g("STFT", "x", np.int64(10), g("HannWindow", np.int64(40)))
    real, imaginary = (g("Gather", spectra, np.int64(part), axis=3) for part in range(2))
    phase = g("Cast", g("Cast", g("Atan", g("Div", imaginary, real)), to=10), to=1)
    x = g("Transpose", g("Add", g("Asinh", real), phase), perm=[1, 0, 2])
    bias, settings = reals("gates", 0.3, 2, 8 * hidden), {"direction": "bidirectional", "hidden_size": hidden}
    if is_quantized:
        weights = [codes(f"codes {depth}", np.int8, 2, depth, 4 * hidden) for depth in (bins, hidden)]
        steps = [np.float32([0.002, 0.003]), np.int8([0, 0])] * 2
        x = g("DynamicQuantizeLSTM", x, *weights, bias, *[""] * 4, *steps, domain="com.microsoft", **settings)
    else:
        x = g("LSTM", x, *(reals(f"reals {n}", 0.3, 2, 4 * hidden, n) for n in (bins, hidden)), bias, **settings)
    for op, gates in (("GRU", 3), ("RNN", 1)):
        weights = (reals(f"{op} {name}", 0.5, 1, gates * hidden, hidden) for name in "wr")
        x = g(op, g("ReduceSum", x, np.int64([1]), keepdims=0), *weights, hidden_size=hidden)
    x = g("Transpose", g("Squeeze", x, np.int64([1])), perm=[1, 0, 2])
    turns = (reals(name, 1, 64, 4) for name in ("cosines", "sines"))
    turned = g("RotaryEmbedding", x, np.int64([0]), *turns, domain="com.microsoft")
    x = g("Add", x, g("MultiHeadAttention", turned, turned, x, num_heads=3, domain="com.microsoft"))
    noise = g("Mul", g("RandomNormalLike", x, seed=1.0), g("RandomUniformLike", x, seed=2.0))
    x = g("CumSum", g("Add", x, noise), np.int64(1))
    body = parser.parse_graph("""b (int64 i, bool on, float[] v) => (bool more, float[] w) {
        more = Identity(on)  wide = Cast<to = 11>(v)  waves = Sin(wide)  narrow = Cast<to = 1>(waves)
        w = Add(v, narrow)
    }""")
    looped = g("Loop", np.int64(3), "", x, body=body)
    best = g("Cast", g("ArgMax", x, axis=2), to=1)
    return g.finish(reals("sound", 1, 2, 400, 1), x, looped, best, g("DFT", g("Reshape", x, np.int64([2, -1, 1]))))


def build(name):
    """For a name such as "encoder-int8" or "residual-float"."""
    network, precision = name.split("-")
    networks = {"encoder": encoder, "residual": residual, "depthwise": depthwise, "speech": speech}
    return networks[network](precision == "int8")
