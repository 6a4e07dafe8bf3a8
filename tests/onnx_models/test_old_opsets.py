"""Nodes of opsets 7 to 10, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from text_models import Model, floats

from exact8 import InferenceSession, ModelError
from exact8.onnx.reader import read_graph
from exact8.quantizer.writing import to_proto

RNG = np.random.default_rng(0)
X = floats(RNG, 2, 3, 5, 7)
CHANNELS = {name: RNG.uniform(0.5, 2, 3).astype(np.float32) for name in "sbmv"}
ELEMENTS = {name: RNG.uniform(0.5, 2, X.shape[1:]).astype(np.float32) for name in "sbmv"}
ALL, TO_8, TO_9, FROM_9 = (7, 8, 9, 10), (7, 8), (7, 8, 9), (9, 10)
SCAN_BODY = "body = step (float[7] t, float[7] e) => (float[7] u, float[7] o) { u = Add(t, e)  o = Mul(u, e) }"

LOOP_BODY = """body = step (int64 i, bool go, float[] v) => (bool more, float[] u) {
    more = Identity(go)  t = Add(v, x)  u = Clip<max = 1.0>(t) }"""


def recurrent(gates):
    return {"x": X[0], "w": floats(RNG, 1, 2 * gates, 7), "r": floats(RNG, 1, 2 * gates, 2)}


def scales(*factors):
    return {"s": np.float32([1, 1, *factors])}


CASES = [
    (TO_9, "y = Slice<starts = [1, -4], ends = [1000, -1], axes = [1, 3]>(x)", {}),
    (TO_9, "y = Slice<starts = [1, 0], ends = [2, 2]>(x)", {}),
    (TO_9, "y = DynamicSlice(x, a, b, c)", {"a": [1], "b": [4], "c": [2]}),
    (TO_9, "y, i = TopK<k = 2, axis = 2>(x)", {"outputs": "y i"}),
    (ALL, "y = Pad<pads = [0, 0, 1, 2, 0, 1, -1, 3], value = 1.5>(x)", {}),
    (ALL, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect">(x)', {}),
    (ALL, "d = Cast<to = 11>(x)  y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], value = 0.5>(d)", {}),
    (ALL, "y = Clip<min = -0.5, max = 0.25>(x)", {}),
    (ALL, "y = Clip<min = 0.0>(x)", {"x": np.float32([-np.inf, -1, 1, np.inf])}),
    (ALL, "y = Dropout<ratio = 0.3>(x)", {}),
    (ALL, "y, unused = Dropout(x)", {}),
    (ALL, "y = BatchNormalization<epsilon = 0.01>(x, s, b, m, v)", CHANNELS),
    (TO_8, "y = BatchNormalization<spatial = 1, momentum = 0.5>(x, s, b, m, v)", CHANNELS),
    (TO_8, "y = BatchNormalization<spatial = 0, epsilon = 0.01>(x, s, b, m, v)", ELEMENTS),
    (TO_8, "y = Upsample<scales = [1.0, 1.0, 2.0, 1.5]>(x)", {}),
    (TO_8, 'y = Upsample<scales = [1.0, 1.0, 2.0, 2.5], mode = "linear">(x)', {}),
    ([9], "y = Upsample(x, s)", scales(3, 1.7)),
    ([9], 'y = Upsample<mode = "linear">(x, s)', scales(2, 3) | {"live": "x s"}),
    ([10], "y = Resize(x, s)", scales(2, 1.5)),
    ([10], "y = Resize(x, s)", scales(0.6, 0.45)),
    ([10], "y = Resize(x, s)", scales(0.7, 2.3) | {"live": "x s"}),
    ([10], 'y = Resize<mode = "linear">(x, s)', scales(0.6, 2)),
    (FROM_9, "y = Scatter<axis = 1>(x, i, u)", {"x": X[0, 0], "i": [[1, 3]], "u": np.float32([[8, 9]])}),
    (FROM_9, "y = OneHot<axis = 1>(x, d, v)", {"x": [[0, 2], [5, 1]], "d": 4, "v": np.float32([2, 3])}),
    (FROM_9, "y = Compress<axis = 1>(x, c)", {"c": [True, False, True]}),
    (FROM_9, "y = MeanVarianceNormalization(x)", {}),
    ([10], "y = RoiAlign<output_height = 2>(x, r, i)", {"r": np.float32([[0.5, 1, 5, 3.5]]), "i": [1]}),
    (ALL, "y = Softmax(x)", {}),
    (ALL, "y = LogSoftmax<axis = 2>(x)", {}),
    (ALL, "y = Hardmax<axis = 2>(x)", {}),
    (ALL, "y = LpNormalization<axis = 1>(x)", {}),
    (ALL, "y = Gemm<transB = 1, beta = 0.5>(x, w, c)", {"x": X[0, 0], "w": X[1, 1], "c": X[1, 2, 0, :5]}),
    (ALL, "a = Max(x, w)  b = Min(x, w)  c = Sum(a, b, x)  y = Mean(c, w)", {"w": X[::-1]}),
    (ALL, "y = ConvTranspose<strides = [2, 2], pads = [1, 0, 0, 1]>(x, w)", {"w": floats(RNG, 3, 2, 3, 3)}),
    (ALL, "y = AveragePool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(x)", {}),
    (ALL, "y, z = Split<axis = 3, split = [2, 5]>(x)", {"outputs": "y z"}),
    (ALL, "r = ReduceSum<axes = [1]>(x)  s = Squeeze<axes = [1]>(r)  y = Unsqueeze<axes = [0]>(s)", {}),
    (ALL, "y = LpPool<kernel_shape = [2, 3], p = 3>(x)", {}),
    (
        FROM_9,
        "p, i = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)  y = MaxUnpool<kernel_shape = [2, 2], "
        "strides = [2, 2]>(p, i)",
        {"x": X[:, :, :4, :6].copy()},
    ),
    (ALL, "y = RNN<hidden_size = 2>(x, w, r)", recurrent(1)),
    (ALL, "y = GRU<hidden_size = 2>(x, w, r)", recurrent(3)),
    (ALL, "y = LSTM<hidden_size = 2>(x, w, r)", recurrent(4)),
    (ALL, f"y = Loop<{LOOP_BODY}>(n, c, x)", {"n": 3, "c": True}),
    (TO_9, "y = ImageScaler<scale = 0.5, bias = [1.0, 2.0, 3.0]>(x)", {}),
    (TO_9, "y = Affine<alpha = 0.5, beta = 2.0>(x)", {}),
    (
        ALL,
        """y = If(c) <then_branch = yes () => (float[] a) { a = Clip<max = 0.0>(x) },
                      else_branch = no () => (float[] b) { b = Neg(x) }>""",
        {"c": True, "live": "x c"},
    ),
    (
        [8],
        f'y, z = Scan<num_scan_inputs = 1, directions = [1], {SCAN_BODY}>("", s, x)',
        {"x": X[0], "s": X[1, :, 0], "outputs": "y z"},
    ),
    (FROM_9, f"y, z = Scan<num_scan_inputs = 1, {SCAN_BODY}>(s, x)", {"x": X[0, 0], "s": X[1, 0, 0], "outputs": "y z"}),
]


@pytest.mark.parametrize(("opsets", "nodes", "tensors"), CASES, ids=[nodes[:50] for _, nodes, _ in CASES])
def test_as_onnx_runtime(opsets, nodes, tensors):
    for opset in opsets:
        model = Model(nodes, opset=opset, **{"x": X} | tensors)
        for ours, theirs in zip(model.ours(), model.theirs(), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)
        rewritten = to_proto(read_graph(model.data))  # As the quantizer writes it.
        for node in (node for node in rewritten.graph.node if node.op_type not in ("If", "Loop", "Scan")):
            context = onnx.checker.C.CheckerContext()
            context.ir_version, context.opset_imports = rewritten.ir_version, {"": 11}
            onnx.checker.check_node(node, context)


def test_mask_of_dropout_has_the_type_of_its_input():
    for opset, dtype in ((7, np.float32), (10, np.bool_)):
        Model("y, m = Dropout(x)", outputs="y m", opset=opset, x=X).check(X, np.ones(X.shape, dtype), peer=False)


def test_in_a_function_with_external_data(tmp_path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 9, "local": 1]>
        main (double[4] x) => (double[] y) { s = Add(x, w)  y = local.Limit<top = 2.5>(s) }
        <domain: "local", opset_import: ["": 9]>
        Limit <top> (a) => (c) { b = Clip<max: float = @top>(a)  c = Slice<starts = [1], ends = [4]>(b) }
    """)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.arange(4.0), "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    (y,) = InferenceSession(tmp_path / "model.onnx").run(None, {"x": np.zeros(4)})
    np.testing.assert_array_equal(y, np.float64([1, 2, 2.5]), strict=True)


@pytest.mark.parametrize(
    ("opset", "nodes", "message"),
    [
        (9, "y = Slice<starts = [0]>(x)", r"'y' \(Slice\): the attribute ends must be a list"),
        (9, "y = TopK<k = 1.5>(x)", "k must be an integer"),
        (9, "y = Clip(x, x)", "takes 1 input"),
        (9, "y = Clip<middle = 1.0>(x)", "'middle' is not supported"),
        (7, "y = Upsample(x)", "scales must be a list"),
        (7, "y, z = BatchNormalization<spatial = 0>(x, x, x, x, x)", "one output"),
        (8, f"y, z = Scan<num_scan_inputs = 1, {SCAN_BODY}>(x, x, x)", "sequence_lens is not supported"),
        (6, "y = Add(x, x)", "opsets 7 to"),
    ],
)
def test_refused_at_load(opset, nodes, message):
    with pytest.raises(ModelError, match=message):
        Model(nodes, opset=opset, x=X)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("ConstantFill<input_as_shape = 1, dtype = 1, value = 0.0>(s)", np.zeros((2, 3), np.float32)),
        ("ConstantFill<extra_shape = [4], dtype = 6, value = 7.0>(s)", np.full((2, 4), 7, np.int32)),
        ("ConstantFill<shape = [3], dtype = 10, value = 0.5>()", np.full(3, 0.5, np.float16)),
    ],
)
def test_constant_fill(node, expected):
    Model(f"y = {node}", "s", opset=8, s=[2, 3]).check(expected, peer=False)
