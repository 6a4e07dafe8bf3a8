"""Depthwise convolution: channels in the lanes, and two taps to a multiply."""

from __future__ import annotations

import functools
import math
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from exact8 import jit
from exact8.isa import Isa
from exact8.jit import I16, I32, I64, Pointer, Type, Value, Var, loop
from exact8.numerics import Array, Span, round_up
from exact8.runtime import Ref, Step, aligned_empty

from ..formula.elementwise import Evaluator
from ..matmul.product import CentredWeights
from ..view import View
from .sliding import Sliding, sliding_step
from .window import Window

_HELD_TAPS = 9


def _interleaved_order(channels: int) -> list[int]:
    """The channel of each pair in the two results of `jit.interleave`, for int16."""
    return sorted(range(channels), key=lambda channel: channel % 8 >= 4)


@dataclass(frozen=True, eq=False)
class DepthwiseWeights(CentredWeights):
    """`packed` is int16 [block][pair of taps][channel, in interleaved order][2], less the zero point.

    A block is two vectors of channels. The last ends with the last channel, so that no load passes a pixel.
    """

    sources: Array | None
    """[block][channel]: the input channel to read, unless it is the output's own and a block fits."""
    width: int

    @staticmethod
    def pack(isa: Isa, weights: Array, zero_point: Array, input_channels: int) -> DepthwiseWeights:
        """`weights` is [taps, output channels]."""
        taps, channels = weights.shape
        width = 2 * isa.lanes
        if channels < width:  # Half a vector is still faster than gathering.
            width = max(isa.lanes, 8)
        centred = np.zeros((round_up(taps, 2), channels), np.int16)
        centred[:taps] = weights.astype(np.int16) - zero_point  # NumPy 1 would subtract a scalar in 8 bits.
        starts = np.minimum(np.arange(0, channels, width), max(channels - width, 0))
        members = np.minimum(starts[:, None] + np.arange(width), channels - 1)
        blocks = centred.reshape(-1, 2, channels)[:, :, members[:, _interleaved_order(width)]]
        packed = aligned_empty(blocks.size, np.int16)
        packed[:] = blocks.transpose(2, 0, 3, 1).ravel()
        is_direct = channels == input_channels and channels >= width
        sources = None if is_direct else (members // (channels // input_channels)).astype(np.int64)
        return DepthwiseWeights(packed, centred.sum(0, np.int64), sources, width)

    def __str__(self) -> str:
        return "depthwise int16 pairs"

    def step(
        self, isa: Isa, images: View, window: Window, padding: Ref, pixels: Span, output: Evaluator, threads: int
    ) -> Step:
        gathered, taps = self.sources is not None, math.prod(window.taps)
        held = taps if taps <= _HELD_TAPS and not gathered else None
        kernel = Depthwise(isa, Type.of(images.dtype), self.width, gathered, held)
        tables = Ref.to(self.packed), Ref() if self.sources is None else Ref.to(self.sources)
        return sliding_step(kernel, images, window, padding, self.sums.size, pixels, output, threads, *tables)


@dataclass(frozen=True)
class Depthwise(Sliding):
    width: int
    gathered: bool
    taps: int | None
    """Their number, if they are few enough to keep their addresses and a block's weights in registers."""

    @property
    def sums(self) -> Type:
        return I32

    def combine_taps(self, args: Any, taps: Pointer, sums: Pointer, pixels: Value) -> None:
        width, tap_count = self.width, (args.taps + 1) & -2
        addresses = [(taps + tap).load_pointer() for tap in range(self.taps or 0)]
        for block in loop(0, (args.channels + (width - 1)) // width):
            channel = jit.minimum(block * width, jit.maximum(args.channels - width, 0))
            weights = args.weights.view(I16) + block * tap_count * width
            sources = args.sources.view(I64) + block * width
            held = [(weights + tap * width).load(2 * width) for tap in range(0, len(addresses), 2)]
            for offset, out in self.along_run(args, sums + channel, pixels):
                at = offset if self.gathered else (offset + channel).opaque()
                if self.taps:
                    codes = [self._load(address + at, sources) for address in addresses]
                    pairs = map(self._multiply, codes[::2], [*codes[1::2], codes[-1]], held)
                    total = functools.reduce(operator.add, pairs)
                else:
                    total = Var(jit.constant(I32.x(width), 0))
                    for tap in loop(0, tap_count, 2):
                        a, b = (self._load((taps + (tap + index)).load_pointer() + at, sources) for index in range(2))
                        total += self._multiply(a, b, (weights + tap * width).load(2 * width))
                out.store(jit.shuffle(total, total, np.argsort(_interleaved_order(width)).tolist()))

    def _multiply(self, a: Value, b: Value, weights: Value) -> Value:
        """Two taps. The sums are in interleaved order."""
        return jit.concatenate([*map(self.isa.multiply_pairs, jit.interleave(a, b), weights.split(self.width))])

    def _load(self, pixel: Pointer, sources: Pointer) -> Value:
        codes = pixel.view(self.element)
        if self.gathered:
            return jit.concatenate([codes[sources[lane]] for lane in range(self.width)]).to(I16)
        return codes.load(self.width).to(I16)
