"""ScatterND among other nodes, and at the edges of what it takes."""

import numpy as np
import onnx
import pytest
from text_models import Model, floats

from exact8 import InferenceSession, ModelError


def test_other_readers_see_the_data_as_it_was():
    rng = np.random.default_rng(0)
    nodes = "a = Neg(x)  b = ScatterND(a, i, u)  y = ScatterND(b, j, u)  z = Sub(a, b)"
    model = Model(nodes, "x i u", "y z a", x=floats(rng, 5, 3), i=[[-1], [0]], j=[[1], [4]], u=floats(rng, 2, 3))
    model.check(*model.theirs())


@pytest.mark.parametrize(("reduction", "wanted"), [("none", [5, 6]), ("add", [9, 12])])
def test_without_coordinates_an_update_is_of_the_whole_tensor(reduction, wanted):
    tensors = {"x": np.float32([1, 2]), "i": np.zeros((2, 0), np.int64), "u": np.float32([[3, 4], [5, 6]])}
    for live in ("x u", "x i u"):
        Model(f'y = ScatterND<reduction = "{reduction}">(x, i, u)', live, **tensors).check(np.float32(wanted))


@pytest.mark.parametrize("index", [3, -4])
def test_a_constant_index_outside_a_fixed_axis_is_refused_at_load(index):
    model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 21]>
        main (float[n, 3] x, float[1] u) => (float[n, 3] y) <int64[1, 2] i = {{70, {index}}}> {{
            y = ScatterND(x, i, u)
        }}""")
    with pytest.raises(ModelError, match=rf"\(ScatterND\): an axis of length 3 has no index {index}"):
        InferenceSession(model)


def test_a_constant_index_along_an_open_axis_is_checked_by_each_run():
    model = Model("y = ScatterND(x, i, u)", x=np.zeros(71, np.float32), i=[[70]], u=np.float32([1]))
    model.check(np.eye(71)[70])
    with pytest.raises(ModelError, match="an axis of length 70 has no index 70"):
        model.ours(x=np.zeros(70, np.float32))
