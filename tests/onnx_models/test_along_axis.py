"""ArgMax, ArgMin, CumSum and CumProd against NumPy."""

import numpy as np
import pytest
from text_models import Model

from exact8 import ModelError

SHAPES = [(1,), (15,), (16,), (17,), (100,), (3, 33), (2, 5, 41), (4, 1, 9), (2, 40, 3)]
DTYPES = [np.float32, np.float64, np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64]


def values(rng, dtype, shape):
    """With many ties, and the ends of the type."""
    if np.dtype(dtype).kind == "f":
        return rng.choice(np.array([0.0, -0.0, 1.5, -2, np.inf, -np.inf, np.nan], dtype), shape, p=[0.16] * 6 + [0.04])
    return rng.choice(np.array([0, 1, 7, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype), shape)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("op", "find", "last"), [("ArgMax", np.argmax, 0), ("ArgMin", np.argmin, 1)])
def test_extremes(op, find, last, dtype):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        for axis in range(len(shape)):
            x = values(rng, dtype, shape)
            model = Model(f"y = {op}<axis = {axis}, select_last_index = {last}, keepdims = 0>(x)", x=x)
            wanted = shape[axis] - 1 - find(np.flip(x, axis), axis) if last else find(x, axis)
            model.check(np.asarray(wanted), peer=False)


@pytest.mark.parametrize("last", [0, 1])
def test_a_single_extreme_is_found_at_every_place(isa, last):
    for length in (1, 15, 16, 17, 32, 50):
        x = np.eye(length, dtype=np.float32)
        for axis in (0, 1):
            model = Model(f"y = ArgMax<axis = {axis}, keepdims = 0, select_last_index = {last}>(x)", x=x)
            model.check(np.arange(length))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32, np.int64])
@pytest.mark.parametrize(("op", "accumulate"), [("CumSum", np.cumsum), ("CumProd", np.cumprod)])
@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
def test_running_totals_take_the_elements_in_order(op, accumulate, dtype, exclusive, reverse):
    rng = np.random.default_rng(1)
    for shape in SHAPES:
        for axis in range(len(shape)):
            x = (rng.standard_normal(shape) * 2).astype(dtype)
            wanted = accumulate(np.flip(x, axis) if reverse else x, axis, dtype)
            if exclusive:
                wanted = np.delete(np.insert(wanted, 0, op == "CumProd", axis), -1, axis)
            nodes = f"y = {op}<exclusive = {exclusive}, reverse = {reverse}>(x, axis)"
            (y,) = Model(nodes, opset=26, x=x, axis=axis).ours()
            np.testing.assert_array_equal(y, np.flip(wanted, axis) if reverse else wanted, strict=True)


def test_they_do_not_cut_a_model_in_segments():
    x = np.random.default_rng(2).standard_normal((2, 3, 4, 5), np.float32)
    model = Model("t = Transpose<perm = [0, 3, 1, 2]>(x)  s = CumSum(t, axis)  y = ArgMin<axis = 2>(s)", x=x, axis=1)
    model.check(x.transpose(0, 3, 1, 2).cumsum(1).argmin(2, keepdims=True))
    assert model.steps()[:2] == ["running sum float", "find min float"]


def test_empty_tensors():
    x = np.zeros((0, 3), np.float32)
    Model("y = CumSum(x, axis)", x=x, axis=0).check(x)
    Model("y = ArgMax<axis = 1>(x)", x=x).check(np.zeros((0, 1), np.int64), peer=False)
    with pytest.raises(ModelError, match=r"axis 0 of shape \(0, 3\) is empty"):
        Model("y = ArgMax(x)", x=x).ours()
