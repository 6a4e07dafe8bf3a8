"""A small detector and a branching model, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from exact8 import InferenceSession

CLASSES = 3


def model_of(signature, body, constants):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> main {signature} {{ {body} }}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items())
    return model.SerializeToString()


def assert_matches_onnx_runtime(model, all_feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    ours, theirs = InferenceSession(model), onnxruntime.InferenceSession(model, options)
    for feeds in all_feeds:
        for actual, expected in zip(ours.run(None, feeds), theirs.run(None, feeds), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            np.testing.assert_allclose(actual, expected, *((1e-4, 1e-4) if actual.dtype.kind == "f" else (0, 0)))
    return ours


def detector(is_quantized):
    """Its scales are powers of two, so that ONNX Runtime's float sums of dequantized codes are exact too."""
    rng, constants, lines = np.random.default_rng(0), {"step": np.float32(1 / 32), "zero": np.uint8(120)}, []

    def layer(name, expression):
        if is_quantized:
            lines.append(f"{name}_real = {expression}  {name}_codes = QuantizeLinear({name}_real, step, zero)")
            expression = f"DequantizeLinear({name}_codes, step, zero)"
        lines.append(f"{name} = {expression}")

    def weights(name, shape, axis=0):
        codes = rng.integers(-127, 128, shape).astype(np.int8)
        scale = (2.0 ** rng.integers(-9, -7, shape[axis])).astype(np.float32)
        if is_quantized:
            constants.update({f"{name}_codes": codes, f"{name}_scale": scale})
            lines.append(f"{name} = DequantizeLinear<axis={axis}>({name}_codes, {name}_scale)")
        else:
            constants[name] = codes * scale.reshape(-1, *(1,) * (3 - axis))
        return name

    layer("x", "Identity(image)")
    layer("padded", "Pad(x, margins)")
    layer("a", f"Conv<strides=[2,2]>(padded, {weights('wa', (8, 3, 3, 3))})")
    layer("fine", "Relu(a)")
    layer("b", f"Conv<strides=[2,2], pads=[1,1,1,1]>(fine, {weights('wb', (16, 8, 3, 3))})")
    layer("coarse", "LeakyRelu<alpha=0.125>(b)")
    layer("up", 'Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(coarse, , twice)')
    layer("learnt", f"ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(coarse, {weights('wt', (16, 4, 4, 4), 1)})")
    layer("joined", "Concat<axis=1>(fine, up, learnt)")
    layer("head", f"Conv(joined, {weights('wh', (4 + CLASSES, 28, 1, 1))})")
    lines.append("""
        rows = Reshape(head, by_cell)  cells = Transpose<perm=[0,2,1]>(rows)
        shifts, extents, logits = Split<axis=2>(cells, parts)
        shape = Shape(head)  width = Gather(shape, three)  cells_shape = Shape(cells)  count = Gather(cells_shape, one)
        cell = Range(none, count, one)  cell_column = Unsqueeze(cell, last)
        column = Mod(cell_column, width)  row = Div(cell_column, width)
        pairs = Concat<axis=1>(column, row)  grid = Cast<to=1>(pairs)
        within = Sigmoid(shifts)  centres = Add(within, grid)
        fractions = Sigmoid(extents)  sizes = Mul(fractions, most)
        all_boxes = Concat<axis=2>(centres, sizes)
        best = ReduceMax<keepdims=0>(logits, last)  top, ranks = TopK(best, k)  order = Squeeze(ranks, first)
        top_boxes = Gather<axis=1>(all_boxes, order)  top_logits = Gather<axis=1>(logits, order)
        chances = Sigmoid(top_logits)  scores = Transpose<perm=[0,2,1]>(chances)
        kept = NonMaxSuppression<center_point_box=1>(top_boxes, scores, k, overlap, threshold)
        chosen = Gather<axis=1>(kept, two)  boxes = Gather<axis=1>(top_boxes, chosen)
        confidence = GatherND(scores, kept)
    """)
    integers = {
        "margins": [0, 0, 1, 1] * 2, "by_cell": [0, 0, -1], "parts": [2, 2, CLASSES], "k": [40], "first": [0],
        "last": [-1], "none": 0, "one": 1, "two": 2, "three": 3,
    }  # fmt: skip
    floats = {"twice": [1, 1, 2, 2], "most": 12, "overlap": [0.4], "threshold": [0.55]}
    constants |= {name: np.int64(x) for name, x in integers.items()} | {n: np.float32(x) for n, x in floats.items()}
    signature = "(float[1,3,h,w] image) => (int64[n,3] kept, float[1,n,4] boxes, float[n] confidence)"
    return model_of(signature, "\n".join(lines), constants)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_detector(is_quantized):
    rng = np.random.default_rng(1)
    feeds = [{"image": rng.standard_normal((1, 3, *size), np.float32)} for size in ((32, 32), (20, 44), (64, 48))]
    session = assert_matches_onnx_runtime(detector(is_quantized), feeds)
    assert 3 < len(session.run(["kept"], feeds[0])[0]) < 40 * CLASSES
    kinds = {step.kind for step in session.explain(feeds[0]) if step.kernel.startswith("conv")}
    assert kinds == {"int8" if is_quantized else "float"}


def test_nested_branches_read_outer_tensors_and_differ_in_shape():
    body = """
        y = Relu(x)  total = ReduceSum<keepdims=0>(x)  is_positive = Greater(total, zero)
        chosen = If(is_positive) <
            then_branch = a () => (float[?,?] product) { product = MatMul(y, w) },
            else_branch = b () => (float[?,?] inner) { inner = If(flag) <
                then_branch = c () => (float[?,?] both) { both = Concat<axis=0>(x, y) },
                else_branch = d () => (float[?,?] copy) { copy = Identity(w) } > } >
        z = Neg(chosen)"""
    rng = np.random.default_rng(2)
    constants = {"w": rng.standard_normal((4, 3), np.float32), "zero": np.float32(0)}
    feeds = [
        {"x": rng.standard_normal((rows, 4), np.float32) + shift, "flag": np.array(flag)}
        for rows in (1, 5) for shift in (-2, 2) for flag in (False, True)
    ]  # fmt: skip
    assert_matches_onnx_runtime(model_of("(float[n,4] x, bool flag) => (float[?,?] z)", body, constants), feeds)
