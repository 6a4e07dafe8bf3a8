"""Picks the loop nest for a convolution."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from exact8.isa import Isa
from exact8.numerics import Array, DType
from exact8.runtime import Ref, Step

from .depthwise import DepthwiseWeights
from .elementwise import Evaluator
from .formula import Term
from .gemm import Activations, Operand, Plane, gemm_step
from .packing import PackedWeights, pack_weights
from .product import Integers, Product
from .view import View
from .window import Window


def is_depthwise(isa: Isa, groups: int, group_channels: int, channels: int) -> bool:
    """With a large multiplier, each group fills a panel of the matmul kernel, which is faster."""
    return group_channels == 1 and groups > 1 and 0 < channels < groups * isa.lanes


def convolution_step(
    isa: Isa, images: View, window: Window, padding: Ref, operand: Operand, pixels: range, output: Evaluator,
    threads: int,
) -> Step:  # fmt: skip
    """One matrix a group. `images` is NHWC with contiguous channels. `padding` is the byte for zero."""
    groups = np.arange(operand.weights.matrices)
    tap_bytes = images.shape[3] // len(groups) * images.dtype.itemsize
    planes = Plane.table(groups * tap_bytes, groups, pixels.start, pixels.stop, 0, groups * operand.weights.columns)
    activations = Activations(images.ref, images.dtype, window.over(images), tap_bytes, padding)
    return gemm_step(isa, activations, operand, planes, output, threads)


@dataclass(frozen=True, eq=False)
class ConvolutionWeights:
    """8-bit weights that are known in advance."""

    source: DepthwiseWeights | Product

    @staticmethod
    def pack(
        isa: Isa, weights: Array, zero_point: Array, groups: int, input_dtype: DType, pixels: int | None
    ) -> ConvolutionWeights:
        """`weights` is HWIO. `pixels` is the `rows` of `pack_weights`."""
        height, width, group_channels, channels = weights.shape
        if is_depthwise(isa, groups, group_channels, channels):
            taps = weights.reshape(height * width, channels)
            return ConvolutionWeights(DepthwiseWeights.pack(isa, taps, zero_point, groups))
        matrices = weights.reshape(height * width * group_channels, groups, channels // groups).swapaxes(0, 1)
        packed = pack_weights(isa, matrices, pixels)
        return ConvolutionWeights(Product.of(packed, (input_dtype, weights.dtype), zero_point, (channels,)))

    @property
    def packed(self) -> DepthwiseWeights | PackedWeights:
        return self.source.operand.weights if isinstance(self.source, Product) else self.source

    def exact_sums(self, input_zero_point: Integers, bias: Array | int = 0) -> Term:
        return self.source.exact_sums(input_zero_point, bias)

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: range, output: Evaluator, threads: int
    ) -> Step:
        if isinstance(self.source, DepthwiseWeights):
            return self.source.step(isa, images, window, padding, pixels, output, threads)
        return convolution_step(isa, images, window, padding, self.source.operand, pixels, output, threads)
