"""The small model and the inputs that tests give to commands."""

import numpy as np
import onnx
from onnx import numpy_helper

RANDOM = np.random.default_rng(0)
TABLE, WEIGHTS = RANDOM.integers(0, 256, (100, 8), np.uint8), RANDOM.integers(-60, 60, (8, 3), np.int8)
IDS, MASK = np.int64([[5, 99, 0], [7, 7, 1]]), np.float32([[1, 1, 0], [1, 2, 3]])
EXPECTED = ((TABLE[IDS].astype(np.int64) @ WEIGHTS).sum(axis=2) * MASK).astype(np.float32)


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> main {text}')


def make_model():
    model = parse("""(int64[batch, length] input_ids, float[batch, length] mask) => (float[batch, length] file)
        <int64[1] last = {2}>
        { rows = Gather(table, input_ids)  sums = MatMulInteger(rows, weights)  real = Cast<to = 1>(sums)
          total = ReduceSum<keepdims = 0>(real, last)  file = Mul(total, mask) }""")
    model.graph.initializer.extend(map(numpy_helper.from_array, (TABLE, WEIGHTS), ("table", "weights")))
    for node in model.graph.node:
        node.name = node.op_type
    return model


def save_files():
    """In the working folder."""
    onnx.save(make_model(), "m.onnx")
    np.save("ids.npy", IDS)
    np.save("a=b.npy", MASK)
    np.savez("both.npz", mask=MASK, input_ids=IDS)
