"""Where ONNX and ONNX Runtime differ, or ONNX says nothing: which of them exact8 follows."""

import itertools

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from text_models import U8, Model, codes, floats

from exact8 import ModelError

LINE = np.arange(1, 8, dtype=np.float32).reshape(1, 1, 7)


def assert_as_specified(model, expected):
    np.testing.assert_allclose(model.ours()[0].ravel(), expected, rtol=1e-6)


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1, -(2**63)])
@pytest.mark.parametrize("live", ["x", "x end"])
def test_a_backward_slice_to_int_max_reaches_the_first_element(end, live):
    model = Model("y = Slice(x, start, end, axis, step)", live, x=LINE, start=[-1], end=[end], axis=[2], step=[-2])
    model.check(LINE[..., ::-2])


def test_a_backward_slice_to_any_other_large_end_is_empty():
    model = Model("y = Slice(x, start, end, axis, start)", x=LINE, start=[-1], end=[2**31], axis=[2])
    model.check(LINE[..., :0])


def test_squeeze_with_empty_axes_removes_none():
    Model("y = Squeeze(x, axes)", x=LINE, axes=np.int64([])).check(LINE, peer=False)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_a_resize_that_keeps_the_shape_is_a_copy(mode):
    model = Model(f'y = Resize<mode="{mode}">(x, "", scales)', x=LINE[0], scales=np.float32([1, 1.14]))
    model.check(LINE[0])
    longer = np.arange(8, dtype=np.float32)[None]
    np.testing.assert_allclose(model.ours(x=longer), ReferenceEvaluator(model.data).run(None, {"x": longer}), 1e-6)


def test_a_crop_that_keeps_the_shape_still_crops():
    nodes = 'y = Resize<mode="linear", coordinate_transformation_mode="tf_crop_and_resize">(x, roi, "", sizes)'
    assert_as_specified(Model(nodes, x=LINE[0], roi=np.float32([0, 0.25, 1, 0.75]), sizes=[1, 7]), np.arange(5, 12) / 2)


@pytest.mark.parametrize("side", ["UPPER", "LOWER"])
@pytest.mark.parametrize("node", ["Conv<{}>(x, w)", "MaxPool<{}>(x)", "AveragePool<{}>(x)"])
def test_same_never_crops_for_a_large_stride(side, node):
    attributes = f'kernel_shape=[1], strides=[4], auto_pad="SAME_{side}"'
    assert_as_specified(Model(f"y = {node.format(attributes)}", x=LINE, w=LINE[..., :1]), [1, 5])


@pytest.mark.parametrize(
    ("op", "expected"), [("MaxPool", [2, 3, 4, 5, 6, 7, 6]), ("AveragePool", [2, 2, 3, 4, 5, 6, 6])]
)
def test_same_pads_for_the_dilated_window(op, expected):
    assert_as_specified(Model(f'y = {op}<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)', x=LINE), expected)


def test_the_first_nan_is_the_largest():
    assert_as_specified(Model("y = ArgMax(x)", x=np.float32([1, np.nan, 3, np.nan])), [1])


@pytest.mark.parametrize(
    ("side", "expected"), [("UPPER", [0, 0, 1, 0, 0, 0, 2, 0]), ("LOWER", [0, 1, 0, 0, 0, 2, 0, 0])]
)
def test_transposed_same_grows_at_both_ends(side, expected):
    nodes = f'y = ConvTranspose<strides=[4], auto_pad="SAME_{side}">(x, w)'
    assert_as_specified(Model(nodes, x=LINE[..., :2], w=LINE[..., :1]), expected)


@pytest.mark.parametrize("seed", range(16))
def test_transposed_same_is_the_reference_result(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    taps, dilations, strides = (rng.integers(1, most, rank).tolist() for most in (4, 3, 8))
    nodes = (
        f'y = ConvTranspose<strides={strides}, dilations={dilations}, auto_pad="SAME_{("UPPER", "LOWER")[seed % 2]}">'
    )
    x, w, b = (np.rint(floats(rng, *shape) * 3) for shape in ((1, 2, *rng.integers(1, 4, rank)), (2, 3, *taps), (3,)))
    model = Model(f"{nodes}(x, w, b)", x=x, w=w, b=b)
    model.check(*ReferenceEvaluator(model.data).run(None, model.feeds), peer=False)


@pytest.mark.parametrize("ceil_mode", [0, 1])
@pytest.mark.parametrize(
    "window",
    [
        "kernel_shape=[5], strides=[3], pads=[0, 1]",
        "kernel_shape=[3, 2], strides=[3, 2]",
        "kernel_shape=[4, 1, 3], strides=[2, 1, 3]",
    ],
)
@pytest.mark.parametrize(
    ("node", "opset"),
    [
        ("y = MaxPool<{}>(x)", 21),
        ("largest, y = MaxPool<{}>(x)", 21),
        ("y = AveragePool<{}>(x)", 12),
        ("y = AveragePool<{}, count_include_pad=1>(x)", 12),
        ("y = AveragePool<{}, count_include_pad=1>(x)", 21),
        ("y = ms.QLinearAveragePool<{}>(x, s, z, ys, z)", 21),
        ("y = ms.QLinearAveragePool<{}, count_include_pad=1>(x, s, z, ys, z)", 21),
    ],
)  # fmt: skip
def test_a_window_larger_than_its_input_is_as_in_onnx_runtime(ceil_mode, window, node, opset):
    rng, rank = np.random.default_rng(0), window.split("]")[0].count(",") + 1
    draw = (lambda *shape: codes(rng, U8, *shape)) if "ms." in node else (lambda *shape: floats(rng, *shape))
    nodes = node.format(f"{window}, ceil_mode={ceil_mode}")
    model = Model(nodes, opset=opset, x=draw(*[1] * (rank + 2)), s=0.5, ys=0.4321, z=U8(7))
    for sides in itertools.product((6, 3, 2, 1), repeat=min(rank, 2)):
        model.feeds["x"] = draw(2, 3, *sides, *sides[: max(rank - 2, 0)])
        np.testing.assert_allclose(model.ours()[0], model.theirs()[0], atol=1e-6, strict=True, err_msg=str(sides))


def test_a_window_two_strides_too_large_is_refused():
    with pytest.raises(ModelError, match="window of 9 does not fit in an axis of 7"):
        Model("y = MaxPool<kernel_shape=[9]>(x)", x=LINE).ours()


def test_a_layout_for_one_cpu_is_refused_with_advice():
    with pytest.raises(ModelError, match="ORT_ENABLE_EXTENDED"):
        Model("y = ms.nchwc.ReorderInput(x)", x=np.ones((1, 8, 2, 2), np.float32))
