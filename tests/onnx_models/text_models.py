"""Small models written as ONNX text, and quantized arithmetic in float64 to check them against."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from exact8 import InferenceSession

U8, S8 = np.uint8, np.int8


class Model:
    """The tensors named in `live` are inputs, and the others are constants. Python floats are float32."""

    def __init__(self, nodes, live="x", outputs="y", opset=21, **tensors):
        arrays = {k: np.asarray(v, np.float32 if isinstance(v, float) else None) for k, v in tensors.items()}
        self.feeds = {name: arrays.pop(name) for name in live.split()}
        graph = helper.make_graph(
            onnx.parser.parse_graph(f"main () => () {{ {nodes.replace('ms.', 'com.microsoft.')} }}").node,
            "main",
            [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
                for name, x in self.feeds.items()
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs.split()],
            [numpy_helper.from_array(array, name) for name, array in arrays.items()],
        )
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        self.data = helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
        self.session = InferenceSession(self.data)

    def ours(self, **feeds):
        return self.session.run(None, self.feeds | feeds)

    def theirs(self, fused=False):
        """From ONNX Runtime: node by node, or fused in its exact mode."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.add_session_config_entry("session.x64quantprecision", "1")
        if not fused:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return onnxruntime.InferenceSession(self.data, options, ["CPUExecutionProvider"]).run(None, self.feeds)

    def steps(self):
        """The kernel and kind of each step, like `conv int8`."""
        return [f"{s.kernel.split(',')[0]} {s.kind}" for s in self.session.explain(self.feeds)]

    def check(self, *expected, peer=True, fused=False):
        """Every output is exactly as expected, and ONNX Runtime agrees if it is a `peer` that runs the model."""
        for results in [self.ours(), *([self.theirs(fused)] if peer else [])]:
            for result, wanted in zip(results, expected, strict=True):
                wanted = wanted.astype(np.float32) if wanted.dtype == np.float64 else wanted
                np.testing.assert_array_equal(result, wanted, strict=True)


def codes(rng, dtype, *shape):
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def zero_points(rng, dtype, *shape):
    """Near the middle, so that results spread over many codes."""
    return np.asarray(rng.integers(-20, 20, shape) + (128 if dtype == U8 else 0), dtype)


def scales(rng, *shape):
    """Powers of two. With them float32 is exact, so there is one right answer even at a tie."""
    return np.asarray(2.0 ** rng.integers(-7, -4, shape), np.float32)


def floats(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def dequantize(x, scale, zero_point=0):
    return (x.astype(np.float64) - zero_point) * np.float64(scale)


def quantize(x, scale, zero_point):
    limits = np.iinfo(zero_point.dtype)
    return np.clip(np.rint(x / np.float64(scale)) + zero_point, limits.min, limits.max).astype(zero_point.dtype)


def assert_rounds(result, real, scale, zero_point):
    """Each code is the nearest one, unless float32 cannot tell which that is."""
    one, other = (quantize(real + np.float64(scale) * doubt, scale, zero_point) for doubt in (-1e-4, 1e-4))
    assert (result.dtype, result.shape) == (one.dtype, one.shape)
    np.testing.assert_array_equal(result, np.where(result == one, one, other))


def convolve(x, w, group=1, pads=(0, 0, 0, 0), strides=(1, 1), dilations=(1, 1)):
    padded = np.pad(x, [(0, 0), (0, 0), pads[::2], pads[1::2]])
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(w.shape[2:], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    windows = windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]
    pairs = zip(np.split(windows, group, 1), np.split(w, group), strict=True)
    return np.concatenate([np.einsum("ncyxij,ocij->noyx", a, b) for a, b in pairs], 1)


def assert_agrees(model):
    """With ONNX Runtime, and without NumPy."""
    for ours, theirs in zip(model.ours(), model.theirs(fused=True), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)
    assert not any(step.endswith("numpy") for step in model.steps())
