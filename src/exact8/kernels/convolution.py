"""Picks the loop nest for a convolution."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from exact8.isa import Isa
from exact8.numerics import Array, Codes, DType
from exact8.runtime import Ref, Step

from .depthwise import DepthwiseWeights, depthwise_step
from .elementwise import Evaluator
from .formula import Term
from .gemm import Activations, Plane, Product, gemm_step
from .packing import PackedWeights, pack_weights
from .view import View
from .window import Window


@dataclass(frozen=True, eq=False)
class ConvolutionWeights:
    source: DepthwiseWeights | Product
    groups: int

    @staticmethod
    def pack(
        isa: Isa, weights: Array, codes: Codes, groups: int, input_dtype: DType, pixels: int | None
    ) -> ConvolutionWeights:
        """`weights` is HWIO. `pixels` is the `rows` of `pack_weights`."""
        height, width, group_channels, channels = weights.shape
        # With a large multiplier, each group fills a panel of the matmul kernel, which is faster.
        if group_channels == 1 and groups > 1 and 0 < channels < groups * isa.lanes:
            taps = weights.reshape(height * width, channels)
            return ConvolutionWeights(DepthwiseWeights.pack(isa, taps, codes.zero_point, groups), groups)
        matrices = weights.reshape(height * width * group_channels, groups, channels // groups).swapaxes(0, 1)
        packed = pack_weights(isa, matrices, pixels)
        return ConvolutionWeights(Product.of(packed, input_dtype, codes, (channels,)), groups)

    @property
    def packed(self) -> DepthwiseWeights | PackedWeights:
        return self.source.weights if isinstance(self.source, Product) else self.source

    def exact_sums(self, input_zero_point: Array, bias: Array | int = 0) -> Term:
        return self.source.exact_sums(input_zero_point, bias)

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: range, output: Evaluator, threads: int
    ) -> Step:
        """`images` is NHWC with contiguous channels, and `padding` holds the code that stands for zero."""
        if isinstance(self.source, DepthwiseWeights):
            return depthwise_step(isa, images, window, padding, self.source, pixels, output, threads)
        tap_bytes, group = images.shape[3] // self.groups * images.dtype.itemsize, np.arange(self.groups)
        planes = Plane.table(
            group * tap_bytes, group, pixels.start, pixels.stop, 0, group * self.source.weights.columns
        )
        activations = Activations(images.ref, images.dtype, window.over(images), tap_bytes, padding)
        return gemm_step(isa, activations, self.source, planes, output, threads)
