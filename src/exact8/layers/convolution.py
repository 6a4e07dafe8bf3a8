"""Two-dimensional convolution."""

from __future__ import annotations

import functools
import math
import reprlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from exact8.isa import Isa, current_isa
from exact8.kernels.conv.convolution import ConvolutionWeights, pack_convolution
from exact8.kernels.conv.window import MAX_GEOMETRY, Pair, Slide, Window
from exact8.kernels.formula import stages
from exact8.kernels.formula.terms import Term
from exact8.numerics import Array, Codes, Quantization, sum_bound
from exact8.plan.operations import Convolution, Stage
from exact8.runtime import Ref

from . import checks
from .checks import BYTES, INT32, TensorInfo, TensorLike
from .layer import Job, Layer, Verdict, argument_view, verdict
from .options import OutputOptions, check_bias, check_headroom


@dataclass(frozen=True, eq=False)
class _Problem:
    """A checked convolution."""

    x_info: TensorInfo
    window: Window
    groups: int
    x: Codes
    weights: Codes
    bias: Array | None
    summand: stages.Summand | None
    bound: int
    """On the magnitude of the sums, before the bias."""
    output: stages.ResultFormat
    result: TensorInfo


@dataclass(frozen=True, kw_only=True, eq=False)
class Conv2D(OutputOptions):
    """`conv(x, weights) + bias + summand`, then the clamp and one rounding.

    `x` is NHWC and `weights` is [height, width, input channels / groups, output channels], each uint8 or
    int8. Padding stands for real zero. With as many groups as input channels, it is depthwise.
    """

    x_quant: Quantization = field(default_factory=Quantization)
    """Per tensor."""
    weight_quant: Quantization = field(default_factory=Quantization)
    """Per tensor or per output channel."""
    strides: int | Sequence[int] = 1
    dilations: int | Sequence[int] = 1
    padding: str | int | Sequence[int | Sequence[int]] = "VALID"
    """Either "VALID" or "SAME", or one number, (vertical, horizontal) or ((top, bottom), (left, right))."""
    groups: int = 1
    summand_quant: Quantization | None = None
    """Of the summand, a uint8 or int8 tensor with the result's shape."""
    presum_quant: Quantization | None = None
    """Requantize to this before the sum, as a separate convolution and addition would."""
    presum_dtype: DTypeLike = np.uint8

    def validate(
        self, x: TensorLike, weights: TensorLike, bias: TensorLike | None = None, summand: TensorLike | None = None
    ) -> Verdict:
        """Whether `configure` would succeed. Each operand may be just a `TensorInfo`."""
        return verdict(self._check, x, weights, bias, summand)

    def configure(
        self, x: TensorLike, weights: ArrayLike, bias: ArrayLike | None = None, summand: TensorLike | None = None
    ) -> Layer:
        """Pack `weights`, tuned for inputs like `x`. The layer is run as `run(x)` or `run(x, summand)`."""
        return self._configure(x, weights, bias, summand, reused=True)

    def _configure(
        self, x: TensorLike, weights: ArrayLike, bias: ArrayLike | None, summand: TensorLike | None, *, reused: bool
    ) -> Layer:
        weights, bias = checks.as_array("weights", weights), None if bias is None else checks.as_array("bias", bias)
        problem, isa = self._check(x, weights, bias, summand), current_isa()
        packed = _pack(isa, problem, weights, reused=reused)
        options, weight_info = checks.snapshot(self), TensorInfo(weights.shape, weights.dtype)
        return Layer(
            isa,
            {"x": problem.x.dtype} | ({"summand": problem.summand.codes.dtype} if problem.summand else {}),
            lambda x, summand=None: _plan(options._check(x, weight_info, problem.bias, summand), packed),
            description=f"Conv2D by {packed}",
            weight_bytes=packed.nbytes,
        )

    def _check(
        self, x: TensorLike, weights: TensorLike, bias: TensorLike | None, summand: TensorLike | None
    ) -> _Problem:
        x, weights = checks.tensor("x", x, BYTES, range(4, 5)), checks.tensor("weights", weights, BYTES, range(4, 5))
        (*_, group_channels, channels), groups = weights.shape, checks.integer("groups", self.groups, 1, 2**31)
        if x.shape[3] != group_channels * groups:
            raise ValueError(
                f"x has {x.shape[3]} channels, but weights of shape {weights.shape} with groups={groups} "
                f"read {group_channels * groups}"
            )
        if channels % groups:
            raise ValueError(f"weights has {channels} output channels, which groups={groups} does not divide")
        window, size = _check_window(x, weights, self.strides, self.dilations, self.padding)
        result, output = self._check_output((x.shape[0], *size, channels))
        x_codes = checks.quantization("x_quant", self.x_quant, x, None)
        weight_codes = checks.quantization("weight_quant", self.weight_quant, weights, -1)
        bias_values, added = check_bias(bias, channels), self._check_summand(summand, result)

        bound = sum_bound("x and weights", math.prod(weights.shape[:3]), x_codes.reach, weight_codes.reach)
        scale = x_codes.scale * weight_codes.scale
        check_headroom(
            output, scale, bound + (added.codes.reach * added.codes.scale / scale if added else 0), bias_values
        )
        if added:
            checks.fits_float32("summand_quant.scale over out_quant.scale", added.codes.scale / output.unit)
        if added and added.requantize_first:
            first = added.requantize_first
            check_headroom(stages.ResultFormat(first.dtype, first), scale, bound, bias_values)
            checks.fits_float32("presum_quant.scale over out_quant.scale", first.scale / output.unit)
        return _Problem(x, window, groups, x_codes, weight_codes, bias_values, added, bound, output, result)

    def _check_summand(self, summand: TensorLike | None, result: TensorInfo) -> stages.Summand | None:
        presum_info = TensorInfo(result.shape, checks.as_dtype("presum_dtype", self.presum_dtype, BYTES))
        if summand is None:
            if self.summand_quant is not None or self.presum_quant is not None:
                raise ValueError("summand is missing, though summand_quant or presum_quant is given")
            return None
        info = checks.tensor("summand", summand, BYTES)
        if info.shape != result.shape:
            raise ValueError(f"summand must have the result's shape {result.shape}, not {info.shape}")
        codes = checks.quantization("summand_quant", self.summand_quant, info, -1)
        if self.presum_quant is not None and result.dtype == INT32:
            raise ValueError("presum_quant does not apply when out_dtype is int32")
        first = (
            None
            if self.presum_quant is None
            else checks.quantization("presum_quant", self.presum_quant, presum_info, -1)
        )
        return stages.Summand(Term.load(argument_view(1, info)), codes, first)


def _check_window(
    x: TensorInfo, weights: TensorInfo, strides: Any, dilations: Any, padding: Any
) -> tuple[Window, Pair]:
    """The window and the height and width of its result."""
    if 0 in weights.shape[:2]:
        raise ValueError(f"weights must be at least 1 x 1, but has shape {weights.shape}")
    slides = list(map(Slide, weights.shape[:2], _pair("strides", strides, 1), _pair("dilations", dilations, 1)))
    if not isinstance(padding, str):
        sides = [_pair("padding", side, 0) for side in _two("padding", padding)]
        slides = [slide._replace(padding=side) for slide, side in zip(slides, sides, strict=True)]
    elif checks.choice("padding", padding.upper(), ("VALID", "SAME")) == "SAME":
        slides = list(map(Slide.padded_same, slides, x.shape[1:3]))
    window = Window(*slides)
    if (size := window.result_sides(*x.shape[1:3])) is None:
        raise ValueError(
            f"weights spans {window.y.span} x {window.x.span} pixels, "
            f"which does not fit in x of shape {x.shape} with its padding"
        )
    return window, size


def _two(name: str, value: Any) -> Sequence[Any]:
    values = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(values, list | tuple):
        return values, values
    if len(values) != 2:
        raise ValueError(f"{name} must be one number or two, not {reprlib.repr(value)}")
    return values


def _pair(name: str, value: Any, low: int) -> Pair:
    first, second = (checks.integer(name, each, low, MAX_GEOMETRY) for each in _two(name, value))
    return first, second


def _pack(isa: Isa, problem: _Problem, weights: Array, *, reused: bool) -> ConvolutionWeights:
    pixels = problem.result.shape[:-1] if reused else None
    zero_point = problem.weights.zero_point
    return pack_convolution(isa, weights, zero_point, problem.groups, problem.window, problem.x.dtype, pixels)


def _plan(problem: _Problem, weights: ConvolutionWeights) -> Job:
    sums = stages.add_bias(functools.partial(weights.exact_sums, problem.x.zero_point), problem.bound, problem.bias)
    scale = problem.x.scale * problem.weights.scale
    formula = stages.to_output(sums, scale, problem.output, problem.bias, problem.summand)
    images, out = argument_view(0, problem.x_info), argument_view(2 if problem.summand else 1, problem.result)
    padding = Ref.to(problem.x.zero_point.astype(problem.x.dtype))
    return Job((problem.result,), [Convolution(images, problem.window, padding, weights, stage=Stage(formula, out))])
