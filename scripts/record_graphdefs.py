"""Writes the small frozen graphs in tests/tf/graphs, each with inputs and TensorFlow's outputs for them.

    pip install tensorflow-cpu
    python scripts/record_graphdefs.py

Each graph has a process of its own: the fused operators need oneDNN, and the classic ones are defined without it.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

FOLDER = Path(__file__).parents[1] / "tests" / "tf" / "graphs"
RANDOM = np.random.default_rng(0)
ONES = [1, 1, 1, 1]
ops = tf.raw_ops


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def codes(dtype, low, high, *shape):
    return tf.constant(RANDOM.integers(low, high, shape, endpoint=True), dtype)


def placeholder(name, *shape):
    return tf.compat.v1.placeholder(tf.float32, shape, name)


class Classifier(tf.Module):
    def __init__(self):
        self.filter, self.taps, self.dense = (tf.Variable(normal(*s)) for s in [(3, 3, 3, 8), (3, 3, 8, 2), (16, 5)])
        self.moments = [tf.Variable(np.abs(normal(8))) for _ in range(4)]

    @tf.function(input_signature=[tf.TensorSpec([None, 9, 9, 3], name="image")])
    def __call__(self, image):
        x = tf.nn.conv2d(image, self.filter, 2, "SAME")
        x = tf.nn.relu6(tf.compat.v1.nn.fused_batch_norm(x, *self.moments, is_training=False)[0])
        x = tf.nn.max_pool2d(tf.nn.depthwise_conv2d(x, self.taps, ONES, "SAME"), 2, 2, "SAME")
        x = tf.reshape(x, [tf.shape(x)[0], -1, 16])
        scores = tf.nn.softmax(tf.reduce_mean(x, 1) @ self.dense / 16)
        return scores, tf.argmax(scores, -1)


def classifier():
    """As a model is frozen today. Also writes what users pass by mistake."""
    model = Classifier()
    function = model.__call__.get_concrete_function()
    tf.io.write_graph(function.graph, str(FOLDER), "unfrozen.pb", as_text=False)
    with tempfile.TemporaryDirectory() as folder:
        tf.saved_model.save(tf.Module(), folder)
        (FOLDER / "saved_model.pb").write_bytes(Path(folder, "saved_model.pb").read_bytes())
    frozen, image = convert_variables_to_constants_v2(function), normal(3, 9, 9, 3)
    results = dict(zip((tensor.name for tensor in frozen.outputs), model(image), strict=True))
    save("classifier", frozen.graph, {"image:0": image}, results)


def floats():
    """Each float and shape operator, as an output of its own."""
    x = placeholder("x", None, 5, 6, 4)
    gain = tf.compat.v1.placeholder_with_default(2.0, [], "gain")
    row, cube, positive, vector = x[0, 0], x[0], tf.abs(x) + 0.5, normal(4)
    moments = {name: np.abs(normal(4)) for name in ("scale", "offset", "mean", "variance")}
    explicit = [[0, 0], [1, 0], [0, 1], [0, 0]]
    with tf.control_dependencies([tf.no_op(), positive]):
        results = [tf.identity(row * gain), tf.stop_gradient(row), ops.Snapshot(input=row), *tf.identity_n([row, gain])]
    for argument, names in {
        "x": "Abs Ceil Cos Erf Exp Floor Neg Round Sigmoid Sign Sin Square Tanh",
        "features": "Elu LeakyRelu Relu Relu6 Selu Softplus",
        "logits": "LogSoftmax Softmax",
    }.items():
        results += [getattr(ops, name)(**{argument: row * 4}) for name in names.split()]
    results += [getattr(ops, name)(x=positive[0, 0]) for name in ("Log", "Reciprocal", "Rsqrt", "Sqrt")]
    binary = "Add AddV2 Equal Greater GreaterEqual Less LessEqual Maximum Minimum Mul Pow RealDiv SquaredDifference Sub"
    results += [getattr(ops, name)(x=positive[0, 0], y=positive[0, 0, 2]) for name in binary.split()]
    for name in ("Max", "Mean", "Min", "Prod", "Sum"):
        axes = [([1, -2], False), (3, True), (tf.constant([], tf.int32), False)]
        results += [getattr(ops, name)(input=x[:, :2, :2], axis=axis, keep_dims=keep) for axis, keep in axes]
    results += [
        tf.where((row > 0) & ~(row > 1) | (row < -1), row, 7.0),
        tf.add_n([row, x[1, 1], row]),
        tf.clip_by_value(row, -0.5, 0.25),
        ops.ClipByValue(t=row, clip_value_min=-0.5, clip_value_max=0.25),
        tf.cast(row * 9, tf.int32),
        tf.cast(row > 0, tf.float32),
        tf.argmax(x, 1),
        tf.argmin(x, -1, tf.int32),
        tf.shape(x),
        tf.size(x, tf.int64),
        tf.fill(tf.shape(x)[:2], gain),
        tf.range(tf.shape(x)[0] + 3),
        tf.reshape(x, tf.stack([tf.shape(x)[0], -1])),
        tf.squeeze(x[:1, :1]),
        tf.squeeze(x[:1, :1], [1]),
        tf.expand_dims(row, -1),
        tf.transpose(cube, [2, 0, 1]),
        tf.tile(row, [2, 3]),
        tf.pad(row, [[1, 0], [2, 3]]),
        tf.pad(row, [[0, 2], [1, 0]], constant_values=1.5),
        tf.slice(cube, [1, 0, 2], [2, -1, 1]),
        x[..., ::-2, -1],
        x[-1, None, 4:0:-3, ..., None, 1:],
        x[:, -9:2, 7::-4][..., None],
        x[:, 3:1],
        x[:, -9::-1],
        tf.concat([row, x[1, 2, :, :1]], -1),
        tf.stack([row, x[1, 1]], -1),
        *tf.unstack(row, axis=1),
        *tf.split(row, 2, 1),
        *tf.split(row, [1, -1, 2]),
        tf.gather(cube, [[3, 0], [1, 1]], axis=1),
        tf.matmul(row, normal(3, 6), transpose_a=True, transpose_b=True),
        tf.matmul(x, cube, adjoint_b=True),
        ops.BatchMatMul(x=cube, y=cube, adj_x=True),
        tf.nn.bias_add(x, vector),
        tf.nn.bias_add(x, normal(5), "NCHW"),
        tf.nn.conv2d(x, normal(2, 3, 4, 3), [2, 1], "SAME"),
        tf.nn.conv2d(x, normal(2, 2, 2, 6), 1, "VALID", dilations=2),
        tf.nn.conv2d(x, normal(3, 3, 4, 2), 2, explicit),
        tf.nn.depthwise_conv2d(x, normal(3, 2, 4, 2), [1, 2, 2, 1], "SAME"),
        tf.nn.max_pool2d(x, 3, 2, "SAME"),
        tf.nn.max_pool2d(x, 2, 2, explicit),
        tf.nn.avg_pool2d(x, 3, 2, "SAME"),
        tf.nn.avg_pool2d(x, [2, 3], 1, "VALID"),
        ops.FusedBatchNorm(x=x, **moments, is_training=False)[0],
        ops.FusedBatchNormV3(x=x[:, :4], **moments, epsilon=0.1, data_format="NCHW", is_training=False)[0],
    ]
    return {x: normal(2, 5, 6, 4)}, results


def constants():
    """Each type as bytes, as one value to repeat, and as a list whose last value is repeated."""
    plain = [tf.float32, tf.float64, tf.bool, tf.int8, tf.int16, tf.int32, tf.int64]
    unsigned = [tf.uint8, tf.uint16, tf.uint32, tf.uint64]
    results = []
    for dtype in [*plain, *unsigned, tf.qint8, tf.quint8, tf.qint16, tf.quint16, tf.qint32]:
        stored = np.dtype(dtype.name.removeprefix("q"))
        values = np.array([0, 100, -100]).astype(stored)
        for given, shape in ((values, [3]), (values[2], [2, 2]), (values, [2, 3])):
            results.append(tf.compat.v1.constant(np.asarray(given), dtype, shape))
    return {}, [*results, tf.zeros([2, 0]), tf.zeros([3])]


def classic():
    """As TensorFlow 1's graph transforms wrote a network: every range is found during the run."""
    image = placeholder("image", None, 8, 8, 3)

    def narrowed(wide, low, high):
        needed = ops.RequantizationRange(input=wide, input_min=low, input_max=high)
        return ops.Requantize(
            input=wide, input_min=low, input_max=high, requested_output_min=needed[0], requested_output_max=needed[1],
            out_type=tf.quint8,
        )  # fmt: skip

    flat = tf.reshape(image, [-1])
    x, low, high = ops.QuantizeV2(
        input=image, min_range=tf.reduce_min(flat), max_range=tf.reduce_max(flat), T=tf.quint8, mode="MIN_FIRST"
    )
    x, low, high = narrowed(*ops.QuantizedConv2D(
        input=x, filter=codes(tf.quint8, 0, 255, 3, 3, 3, 4), min_input=low, max_input=high, min_filter=-0.7,
        max_filter=0.9, strides=ONES, padding="SAME",
    ))  # fmt: skip
    x, low, high = narrowed(*ops.QuantizedAdd(
        x=x, y=codes(tf.quint8, 0, 255, 4), min_x=low, max_x=high, min_y=-1.0, max_y=2.0
    ))  # fmt: skip
    x, low, high = ops.QuantizedRelu(features=x, min_features=low, max_features=high)
    window = {"ksize": [1, 2, 2, 1], "strides": [1, 2, 2, 1], "padding": "VALID"}
    pooled = x, low, high = ops.QuantizedMaxPool(input=x, min_input=low, max_input=high, **window)
    x, low, high = ops.QuantizedConcat(concat_dim=3, values=[x, x], input_mins=[low, low], input_maxes=[high, high])
    x, low, high = ops.QuantizedReshape(tensor=x, shape=[-1, 128], input_min=low, input_max=high)
    x, low, high = ops.QuantizedMatMul(
        a=x, b=codes(tf.quint8, 0, 255, 128, 5), min_a=low, max_a=high, min_b=-0.05, max_b=0.05
    )
    x, low, high = ops.QuantizeDownAndShrinkRange(input=x, input_min=low, input_max=high, out_type=tf.quint8)
    scores = tf.nn.softmax(ops.Dequantize(input=x, min_range=low, max_range=high, mode="MIN_FIRST"))
    return {image: normal(2, 8, 8, 3)}, [*pooled, x, low, high, scores]


def fused():
    """A residual block and a classifier, kept to where TensorFlow is right.

    Weights have 7 bits, so no pair of products saturates, and the signed sum's codes stay below 128.
    """
    image = placeholder("image", None, 8, 8, 4)

    def conv(op, x, size, channels, ends, out_type, **more):
        reach = RANDOM.uniform(0.3, 0.6, 8).astype(np.float32)
        return op(
            input=x[0], filter=codes(tf.qint8, -64, 63, size, size, channels, 8), bias=normal(8) / 4, min_input=x[1],
            max_input=x[2], min_filter=-reach, max_filter=reach, min_freezed_output=ends[0], max_freezed_output=ends[1],
            strides=ONES, padding="SAME", out_type=out_type, **more,
        )  # fmt: skip

    x = ops.QuantizeV2(input=image, min_range=0.0, max_range=3.0, T=tf.quint8, mode="SCALED")
    main = conv(ops.QuantizedConv2DWithBiasAndReluAndRequantize, x, 3, 4, (0.0, 3.1), tf.quint8)
    side = conv(ops.QuantizedConv2DWithBiasAndRequantize, x, 1, 4, (-1.7, 1.7), tf.qint8)
    total = conv(
        ops.QuantizedConv2DWithBiasSignedSumAndReluAndRequantize, main, 3, 8, (0.0, 9.7), tf.quint8,
        summand=side[0], min_summand=side[1], max_summand=side[2],
    )  # fmt: skip
    x, low, high = ops.QuantizedMaxPool(
        input=total[0], min_input=total[1], max_input=total[2], ksize=[1, 4, 4, 1], strides=[1, 4, 4, 1],
        padding="VALID",
    )  # fmt: skip
    logits = ops.QuantizedMatMulWithBiasAndDequantize(
        a=tf.reshape(x, [-1, 32]), b=codes(tf.qint8, -64, 63, 32, 5), bias=normal(5), min_a=low, max_a=high,
        min_b=-0.4, max_b=0.4, min_freezed_output=0.0, max_freezed_output=1.0, Toutput=tf.float32,
        input_quant_mode="SCALED", name="logits",
    )  # fmt: skip
    return {image: np.abs(normal(2, 8, 8, 4))}, [main[0], *total, logits]


def record(build):
    with tf.Graph().as_default() as graph, tf.compat.v1.Session() as session:
        feeds, outputs = build()
        results = session.run({tensor.name: tensor for tensor in outputs}, feeds)
    save(build.__name__, graph, {tensor.name: value for tensor, value in feeds.items()}, results)


def save(name, graph, feeds, results):
    tf.io.write_graph(graph, str(FOLDER), f"{name}.pb", as_text=False)
    if name == "fused":
        tf.io.write_graph(graph, str(FOLDER), f"{name}.pbtxt", as_text=True)
    arrays = {f"in {key}": value for key, value in feeds.items()}
    for key, value in results.items():
        array = np.asarray(value)
        arrays[f"out {key}"] = array.view(array.dtype[0]) if array.dtype.names else array
    np.savez_compressed(FOLDER / f"{name}.npz", **arrays)


def main():
    graphs = {build.__name__: build for build in (floats, constants, classic, fused)}
    match sys.argv[1:]:
        case ["classifier"]:
            classifier()
        case [name]:
            record(graphs[name])
        case _:
            for name in ["classifier", *graphs]:
                onednn = {"TF_ENABLE_ONEDNN_OPTS": str(int(name == "fused"))}
                subprocess.run([sys.executable, __file__, name], env=os.environ | onednn, check=True)


if __name__ == "__main__":
    main()
