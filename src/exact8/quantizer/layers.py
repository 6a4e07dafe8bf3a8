"""The one form in which the quantizer holds every layer that has weights."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np

from exact8.graph.model import Graph, Node
from exact8.numerics import Array

from .result import Scheme


@dataclass(eq=False)
class FloatLayer:
    """`input @ weights + bias`, on rows or on a convolution's patches; or a table to look up; or only weights."""

    node: Node
    """Its first input and its output are the layer's. For a table, the second input is the indices."""
    scheme: Scheme
    weights: Array
    """[groups, K, N], or rows. Along K a convolution has its taps outermost, as kernels read them."""
    bias: Array | None = None
    taps: tuple[int, ...] = ()
    shape: tuple[int, ...] = ()
    """That of the weights in the file, for a dense layer."""
    name: str = ""
    """That of the model's node. One node may be several layers, each of "weights only"."""
    reason: str = ""
    """Why it was returned to float, if it was."""
    twins: list[FloatLayer] = field(default_factory=list)
    """The dense layers that have these weights, if there are several. One copy must serve them all."""
    is_tied: bool = False
    """An embedding's rows are this dense layer's columns."""
    head: FloatLayer | None = None
    """For such an embedding, that layer."""
    is_skewed: bool = False
    """Its rows are mostly positive, so most codes go to that side."""
    input_divisor: Array = field(default_factory=lambda: np.ones((1, 1), np.float32))
    """[groups, K]: what its input has been divided by since calibration."""
    input_shift: Array = field(default_factory=lambda: np.zeros((1, 1), np.float32))
    """[groups, K]: what has been taken from it after that."""

    def __post_init__(self) -> None:
        self.name = self.name or self.node.name

    @property
    def input(self) -> str:
        return self.node.inputs[0]

    @property
    def output(self) -> str:
        return self.node.outputs[0]

    @property
    def is_shared(self) -> bool:
        return bool(self.twins) or self.is_tied

    @property
    def is_transposed(self) -> bool:
        return self.node.op == "ConvTranspose"

    @property
    def is_depthwise(self) -> bool:
        return 1 < len(self.weights) == self.input_channels == self.output_channels

    @property
    def input_channels(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[1] // math.prod(self.taps))

    @property
    def output_channels(self) -> int:
        return int(self.weights.shape[0] * self.weights.shape[2])

    def input_gains(self, output_gains: Array | None = None) -> Array:
        """For each input channel, the power of what its noise adds to the output channels, each times its own gain."""
        groups, squares = len(self.weights), np.square(self.weights, dtype=np.float64)
        along_depth = squares.sum(2) if output_gains is None else squares @ output_gains.reshape(groups, -1, 1)
        return np.asarray(along_depth.reshape(groups, math.prod(self.taps), -1).sum(1).ravel())

    def along_depth(self, by_channel: Array) -> Array:
        """[groups, K], from a value for each input channel."""
        return np.tile(by_channel.reshape(len(self.weights), -1), math.prod(self.taps))

    def expect_divided_input(self, divisor: Array) -> None:
        along_depth = self.along_depth(divisor)
        self.weights = self.weights * along_depth[:, :, None]
        self.input_divisor = self.input_divisor * along_depth

    def expect_shifted_input(self, shift: Array) -> None:
        """For a dense layer, once its input is divided."""
        self.add_bias(shift.astype(np.float64) @ self.weights[0])
        self.input_shift = shift[None]

    def scale_output(self, factor: Array) -> None:
        self.weights = (self.weights * factor.reshape(len(self.weights), 1, -1)).astype(np.float32)
        self.bias = None if self.bias is None else (self.bias * factor).astype(np.float32)

    def add_bias(self, bias: Array) -> None:
        self.bias = np.broadcast_to(bias.ravel() + (0 if self.bias is None else self.bias), self.output_channels)
        self.bias = self.bias.astype(np.float32)

    def as_stored(self, weights: Array) -> Array:
        """[groups, K, N] in the layout of the ONNX operator."""
        if not self.taps:
            return weights.reshape(self.shape)
        by_tap = weights.reshape(len(weights), *self.taps, -1, weights.shape[2])
        filters = np.moveaxis(by_tap, (-2, -1), (1, 2) if self.is_transposed else (2, 1))
        return filters.reshape(-1, *filters.shape[2:])


@dataclass
class Network:
    graph: Graph
    """A layer's node only marks its place: `rewriting.build` makes a graph that runs."""
    layers: dict[Node, FloatLayer]
    reasons: dict[str, str]
    """By node name, why a node that is none of `layers` stays in float."""
    unrounded: set[str] = field(default_factory=set)
    """Tensors that one range would serve badly, and that no convolution needs as codes."""
    warnings: list[str] = field(default_factory=list)

    def with_scheme(self, *schemes: Scheme) -> list[FloatLayer]:
        """Without those that were returned to float. With no scheme, all the others."""
        return [each for each in self.layers.values() if not each.reason and (not schemes or each.scheme in schemes)]
