"""Convolutions whose weights come with each run, so that the size of the window is open."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support import assert_same

from exact8 import InferenceSession
from exact8.jit import compiler
from exact8.kernels.conv.line_pairs import DepthwiseLinePairs
from exact8.sizes import is_open


@pytest.mark.parametrize("groups", [1, 16])
def test_a_window_that_changes_size(isa, groups):
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1, 16, 9, 9])
    w, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [None] * 4) for name in "wy")
    graph = helper.make_graph([helper.make_node("Conv", ["x", "w"], ["y"], group=groups)], "main", [x, w], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)]).SerializeToString()
    for order in [(3, 2, 5, 4), (4, 5, 2, 3)]:
        session = InferenceSession(model)
        for taps in order:
            feeds = {"x": np.ones((1, 16, 9, 9), "f4"), "w": np.ones((16, 16 // groups, taps, taps), "f4")}
            assert_same(session.run(None, feeds)[0], np.full((1, 16, 10 - taps, 10 - taps), feeds["w"][0].size, "f4"))
    # A kernel outlives the plan whose sizes those are.
    assert not any(is_open(*kernel.taps) for kernel in compiler._addresses if isinstance(kernel, DepthwiseLinePairs))
