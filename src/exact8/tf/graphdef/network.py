"""TensorFlow's float layers, on the graph's own. Those take channels first, which costs only a view."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from exact8.graph.model import quoted
from exact8.graph.operators import elementwise, linear, normalization, pooling
from exact8.graph.registry import operator
from exact8.graph.tracing import reductions
from exact8.graph.tracing.matmul import matmul
from exact8.graph.tracing.tensor import Tensor, normalize_axis
from exact8.graph.tracing.windows import slides_of
from exact8.kernels.view import inverse

_TO_CHANNELS_FIRST = {"NHWC": (0, 3, 1, 2), "NCHW": (0, 1, 2, 3)}
_AUTO_PAD = {"VALID": "VALID", "SAME": "SAME_UPPER", "EXPLICIT": "NOTSET"}


class _Layout:
    """Translates images, and attributes that have a value for each of their axes."""

    def __init__(self, data_format: str) -> None:
        if data_format not in _TO_CHANNELS_FIRST:
            raise ValueError(f"data_format is {quoted(data_format)}, and must be NHWC or NCHW")
        self.axes = _TO_CHANNELS_FIRST[data_format]

    def enter(self, x: Tensor) -> Tensor:
        if x.rank != 4:
            raise ValueError(f"its input must have 4 axes, but has shape {x.shape}")
        return x.transpose(self.axes)

    def leave(self, x: Tensor) -> Tensor:
        return x.transpose(inverse(self.axes))

    def spatial(self, name: str, values: Sequence[int], neutral: int = 1) -> list[int]:
        if len(values) != 4 or any(values[axis] != neutral for axis in self.axes[:2]):
            raise ValueError(f"{name} must have a value for each of 4 axes, and {neutral} for the batch and channels")
        return [values[axis] for axis in self.axes[2:]]

    def pads(self, padding: str, explicit: Sequence[int]) -> list[int]:
        if padding not in _AUTO_PAD:
            raise ValueError(f"padding is {quoted(padding)}, and must be VALID, SAME or EXPLICIT")
        if padding != "EXPLICIT" and explicit:
            raise ValueError(f"it has explicit_paddings, but its padding is {padding}")
        sides = (explicit[::2], explicit[1::2]) if padding == "EXPLICIT" else ()
        return [amount for side in sides for amount in self.spatial("each side of explicit_paddings", side, 0)]


@operator("tf.Conv2D")
def conv_2d(
    x: Tensor, filter: Tensor, *, strides: Sequence[int], padding: str, explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC", dilations: Sequence[int] = (1, 1, 1, 1),
) -> Tensor:  # fmt: skip
    layout = _Layout(data_format)
    x, pads = layout.enter(x), layout.pads(padding, explicit_paddings)
    if filter.rank != 4 or not filter.shape[2] or x.shape[1] % filter.shape[2]:
        raise ValueError(f"a filter of shape {filter.shape} does not fit an input of {x.shape[1]} channels")
    y = linear.conv(
        x, filter.transpose((3, 2, 0, 1)), auto_pad=_AUTO_PAD[padding], group=x.shape[1] // filter.shape[2],
        pads=pads, strides=layout.spatial("strides", strides), dilations=layout.spatial("dilations", dilations),
    )  # fmt: skip
    return layout.leave(y)


@operator("tf.DepthwiseConv2dNative")
def depthwise_conv_2d(
    x: Tensor, filter: Tensor, *, strides: Sequence[int], padding: str, explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC", dilations: Sequence[int] = (1, 1, 1, 1),
) -> Tensor:  # fmt: skip
    channels = _Layout(data_format).enter(x).shape[1]
    if filter.rank != 4 or filter.shape[2] != channels:
        raise ValueError(f"a filter of shape {filter.shape} does not fit an input of {channels} channels")
    return conv_2d(
        x, filter.reshape((*filter.shape[:2], 1, channels * filter.shape[3])), strides=strides, padding=padding,
        explicit_paddings=explicit_paddings, data_format=data_format, dilations=dilations,
    )  # fmt: skip


def _pooled(
    pool: Callable[..., Tensor], x: Tensor, taps: Sequence[int], steps: Sequence[int], pads: Sequence[int], padding: str
) -> Tensor:
    """ONNX's pools give a result for a window that is larger than its input, which TensorFlow's do not."""
    slides = slides_of(x.shape, taps, steps, (), pads, _AUTO_PAD[padding])
    if not all(slide.fits(size) for slide, size in zip(slides, x.shape[2:], strict=True)):
        raise ValueError(f"its window does not fit in an input of shape {x.shape}")
    return pool(x, kernel_shape=taps, auto_pad=_AUTO_PAD[padding], pads=pads, strides=steps)


@operator("tf.MaxPool")
def max_pool(
    x: Tensor, *, ksize: Sequence[int], strides: Sequence[int], padding: str, explicit_paddings: Sequence[int] = (),
    data_format: str = "NHWC",
) -> Tensor:  # fmt: skip
    layout = _Layout(data_format)
    pads, taps = layout.pads(padding, explicit_paddings), layout.spatial("ksize", ksize)
    steps = layout.spatial("strides", strides)
    return layout.leave(_pooled(pooling.max_pool, layout.enter(x), taps, steps, pads, padding))


@operator("tf.AvgPool")
def average_pool(
    x: Tensor, *, ksize: Sequence[int], strides: Sequence[int], padding: str, data_format: str = "NHWC"
) -> Tensor:
    layout = _Layout(data_format)
    pads, taps, steps = layout.pads(padding, ()), layout.spatial("ksize", ksize), layout.spatial("strides", strides)
    return layout.leave(_pooled(pooling.average_pool, layout.enter(x), taps, steps, pads, padding))


@operator("tf.FusedBatchNorm", "tf.FusedBatchNormV2", "tf.FusedBatchNormV3")
def fused_batch_norm(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, variance: Tensor, *, epsilon: float = 1e-4,
    exponential_avg_factor: float = 1.0, data_format: str = "NHWC", is_training: int = 1,
) -> Tensor:  # fmt: skip
    if is_training:
        raise ValueError("it is in training mode: export the graph for inference")
    layout = _Layout(data_format)
    return layout.leave(
        normalization.batch_normalization(layout.enter(x), scale, offset, mean, variance, epsilon=epsilon)[0]
    )


@operator("tf.BiasAdd", "tf.BiasAddV1", elementwise=True)
def bias_add(x: Tensor, bias: Tensor, *, data_format: str = "NHWC") -> Tensor:
    axis = 1 if _Layout(data_format).axes[1] == 1 else x.rank - 1
    if x.rank < 2 or bias.shape != (x.shape[axis],):
        raise ValueError(f"a bias of shape {bias.shape} does not fit an input of shape {x.shape}")
    return elementwise.add(x, bias.reshape((bias.size, *(1,) * (x.rank - 1 - axis))))


@operator("tf.MatMul")
def matmul_(a: Tensor, b: Tensor, *, transpose_a: int = 0, transpose_b: int = 0) -> Tensor:
    return linear.gemm(a, b, transA=transpose_a, transB=transpose_b)


@operator("tf.BatchMatMul", "tf.BatchMatMulV2")
def batch_matmul(x: Tensor, y: Tensor, *, adj_x: int = 0, adj_y: int = 0) -> Tensor:
    if min(x.rank, y.rank) < 2:
        raise ValueError(f"its inputs must hold matrices, but have shapes {x.shape} and {y.shape}")
    return matmul(_adjoint(x) if adj_x else x, _adjoint(y) if adj_y else y)


def _adjoint(x: Tensor) -> Tensor:
    return x.transpose((*range(x.rank - 2), x.rank - 1, x.rank - 2))


@operator("tf.Softmax")
def softmax(x: Tensor) -> Tensor:
    return reductions.softmax(x, normalize_axis(-1, x.rank))


@operator("tf.LogSoftmax")
def log_softmax(x: Tensor) -> Tensor:
    return reductions.softmax(x, normalize_axis(-1, x.rank), log=True)
