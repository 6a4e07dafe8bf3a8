"""Turns operations into steps, for models and layers alike. This is where kernels and task sizes are chosen."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple, TypeAlias, cast

from exact8.isa import Isa
from exact8.jit import F32, Type
from exact8.kernels.bands import Link, bands_step
from exact8.kernels.blocks.lookup import look_up_step
from exact8.kernels.blocks.multipliers import IntegerBlocks
from exact8.kernels.conv import line_pairs
from exact8.kernels.conv.convolution import convolution_step
from exact8.kernels.conv.depthwise import DepthwiseWeights
from exact8.kernels.conv.pooling import FloatDepthwise, PoolWindow
from exact8.kernels.conv.sliding import sliding_step
from exact8.kernels.formula.elementwise import (
    OutputStage,
    elementwise_round,
    elementwise_step,
    output_stage,
    stage_in_place,
)
from exact8.kernels.formula.terms import linearize
from exact8.kernels.matmul.attention import Stages, attention_step
from exact8.kernels.matmul.cached_attention import append_step, cached_attention_step
from exact8.kernels.matmul.gemm import gemm_step
from exact8.kernels.matmul.multipliers import DenseMultiplier
from exact8.kernels.matmul.operands import Activations, Planes, RightOperand
from exact8.kernels.moves.gather import gather_step
from exact8.kernels.moves.interleave import interleave_step
from exact8.kernels.moves.scatter import scatter_step
from exact8.kernels.moves.transpose import transpose_step
from exact8.kernels.rows.dynamic import dynamic_quantize_steps
from exact8.kernels.rows.normalization import Softmax, rows_step
from exact8.kernels.rows.symmetric import quantize_rows_step
from exact8.kernels.together import together
from exact8.kernels.view import View
from exact8.numerics import DType, Shape, Span, row_count
from exact8.runtime import Ref, Rounds, Step
from exact8.sizes import same, surely_at_least

from . import operations
from .layout import has_narrow_pixels, is_identity, memory_order, order_of_largest
from .operations import PlanOperation, Staged

Kind: TypeAlias = Literal["int8", "float", "integer", "numpy"]


class Lowering(NamedTuple):
    isa: Isa
    threads: int
    rows: Span | None = None
    """The rows of each result to compute, as a layer's `rows` gives them. By default all."""

    def rows_of(self, shape: Shape) -> Span:
        return self.rows or Span(0, row_count(shape))

    def stage_of(self, operation: Staged) -> OutputStage:
        return output_stage(self.isa, *operation.stage)

    def for_depthwise(self, operation: Staged) -> Lowering:
        fills_a_vector = surely_at_least(operation.stage.out.shape[-1], self.isa.lanes)
        return self if fills_a_vector else self._replace(isa=self.isa.narrower)


class Lowered(NamedTuple):
    step: Step | Rounds
    kernel: str
    """What `explain` calls it."""
    kind: Kind


@functools.singledispatch
def lower(operation: PlanOperation, how: Lowering) -> Iterator[Lowered]:
    raise NotImplementedError(type(operation).__name__)


def _kind(*dtypes: DType) -> Kind:
    names = {dtype.str[1:] for dtype in dtypes}
    return "int8" if names & {"u1", "i1"} else "float" if "f4" in names else "integer"


def _float_or(other: Kind, view: View) -> Kind:
    return "float" if view.dtype.kind == "f" else other


@lower.register
def _(operation: operations.Elementwise, how: Lowering) -> Iterator[Lowered]:
    (formula, out), isa = operation.stage, how.isa
    if how.rows:
        elements = Span(*(row * math.prod(out.shape[-1:]) for row in how.rows))
        yield Lowered(elementwise_step(isa, formula, out, how.threads, elements), "elementwise", _kind(out.dtype))
        return
    order, source, is_narrow = memory_order(out), formula.loaded, has_narrow_pixels(out)
    if source and not is_narrow:
        source = source.broadcast_to(out.shape).transpose(order)
        if step := transpose_step(isa, source, out.transpose(order), how.threads):
            yield Lowered(step, "transpose", _kind(out.dtype))
            return
    views, step = linearize(formula)[1], None
    # Between two layouts, follow the result's unless its rows are pixels too short for a vector, like RGB.
    if is_narrow:
        order = order_of_largest(views, out.shape)
        step = interleave_step(isa, formula, out, how.threads) if is_identity(order) else None
    step = step or elementwise_step(isa, formula.transposed(order), out.transpose(order), how.threads)
    kind = _kind(out.dtype, *(view.dtype for view in views if same(view.size, out.size)))
    yield Lowered(step, "copy" if source else "elementwise", kind)


@lower.register
def _(operation: operations.MatrixProduct, how: Lowering) -> Iterator[Lowered]:
    left, right, shape = operation.left, operation.right, operation.stage.out.shape
    if same(math.prod(operation.right_batch), 1):
        left = left.as_matrix() or left
    planes = Planes.of_batch(left, operation.right_batch, shape[:-2], how.rows_of(shape))
    stage, is_one_row = how.stage_of(operation), how.rows is None and same(row_count(shape), 1)
    step = gemm_step(how.isa, Activations.matrix(left), right, planes, stage, how.threads, is_one_row=is_one_row)
    kind = "int8" if isinstance(right.weights.multiplier, IntegerBlocks) else _float_or("int8", left)
    yield Lowered(step, f"matmul, {right.weights}", kind)


@lower.register
def _(operation: operations.SiblingProducts, how: Lowering) -> Iterator[Lowered]:
    parts = [part for member in operation.members for part in lower(member, how)]
    step = together(how.isa, [cast(Step, part.step) for part in parts])
    yield Lowered(
        step, f"{'; '.join(dict.fromkeys(part.kernel for part in parts))}, {len(parts)} in one", parts[0].kind
    )


@lower.register
def _(operation: operations.FusedAttention, how: Lowering) -> Iterator[Lowered]:
    isa, rows = how.isa, operation.stage.out.shape[:-1]
    scores, probabilities = (
        stage_in_place(isa, formula, (*rows, operation.keys.shape[-1]))
        for formula in (operation.scores, operation.probabilities)
    )
    factors = operation.queries, operation.keys, operation.values
    stages = Stages(scores, probabilities, how.stage_of(operation).evaluator)
    step = attention_step(isa, operation.batch, factors, operation.key_factor, stages, how.threads)
    yield Lowered(step, f"attention, {isa.float_dot}", "float")


@lower.register
def _(operation: operations.CachedAttention, how: Lowering) -> Iterator[Lowered]:
    isa, keys, values, (formula, out) = how.isa, operation.keys, operation.values, operation.stage
    last = len(out.shape) - 1
    by_token = [0, last - 1, *range(1, last - 1), last]
    out = out.transpose(by_token)
    scores, probabilities = (
        stage_in_place(isa, each.transposed(by_token), (*out.shape[:-1], operation.columns))
        for each in (operation.scores, operation.probabilities)
    )
    stages = Stages(scores, probabilities, output_stage(isa, formula.transposed(by_token), out).evaluator)
    yield Lowered(append_step(isa, keys, values, operation.key_factor, how.threads), "append to cache", "float")
    step = cached_attention_step(
        isa, operation.queries, keys, values, operation.columns, operation.window, stages, how.threads
    )
    yield Lowered(step, f"attention, {isa.float_dot} over the cache", "float")


@lower.register
def _(operation: operations.CacheExtension, how: Lowering) -> Iterator[Lowered]:
    raise TypeError("its keys or values are read by something other than float32 attention, so no cache can hold them")


@lower.register
def _(operation: operations.Convolution, how: Lowering) -> Iterator[Lowered]:
    if isinstance(operation.filters, DepthwiseWeights):
        how = how.for_depthwise(operation)
    filters, source = operation.filters, (how.isa, operation.images, operation.window, operation.padding)
    result = how.rows_of(operation.stage.out.shape), how.stage_of(operation), how.threads
    if isinstance(filters, RightOperand):
        step, description = convolution_step(*source, filters, *result), str(filters.weights)
    else:
        step, description = filters.step(*source, *result), str(filters)
    yield Lowered(step, f"conv, {description}", _float_or("int8", operation.images))


@lower.register
def _(operation: operations.FloatDepthwiseConvolution, how: Lowering) -> Iterator[Lowered]:
    images, window, shape = operation.images, operation.window, operation.stage.out.shape
    how = how.for_depthwise(operation)
    source, result = (images, window, operation.padding), (how.rows_of(shape), how.stage_of(operation), how.threads)
    if line_pairs.suits(how.isa, images, window, result[0]):
        step = line_pairs.line_pairs_step(how.isa, *source, operation.taps, 1, *result)
    else:
        step = sliding_step(FloatDepthwise(how.isa, F32), *source, shape[-1], *result, weights=operation.taps)
    yield Lowered(step, "conv, depthwise float32 FMA", "float")


@lower.register
def _(operation: operations.Pooling, how: Lowering) -> Iterator[Lowered]:
    images, shape = operation.images, operation.stage.out.shape
    kernel = PoolWindow(how.isa, Type.of(images.dtype), operation.reduction)
    result = shape[-1], how.rows_of(shape), how.stage_of(operation), how.threads
    step = sliding_step(kernel, images, operation.window, operation.padding, *result)
    yield Lowered(step, f"{operation.reduction.name.lower()} pool", _float_or("int8", images))


@lower.register
def _(operation: operations.Banded, how: Lowering) -> Iterator[Lowered]:
    lowered: list[Lowered] = []

    def link(member: operations.Windowed, passes_on: Ref | None) -> Link:
        def step(rows: Span) -> Step:
            lowered.extend(lower(member, Lowering(how.isa, 1, rows)))
            return cast(Step, lowered[-1].step)

        _, lines, width, channels = member.stage.out.shape
        return Link(step, member.window.y, lines, width, width * channels * member.stage.out.dtype.itemsize, passes_on)

    *passing, last = operation.members
    links = [link(member, member.stage.out.ref) for member in passing] + [link(last, None)]
    step = bands_step(how.isa, links, last.stage.out.shape[0], how.threads)
    kind: Kind = "float" if any(each.kind == "float" for each in lowered) else "int8"
    names, _, details = zip(*[each.kernel.partition(", ") for each in lowered], strict=True)
    yield Lowered(step, f"{' + '.join(names)}, {'; '.join(['in bands', *filter(None, details)])}", kind)


@lower.register
def _(operation: operations.RowNormalization, how: Lowering) -> Iterator[Lowered]:
    yield _normalization(operation, how)


@lower.register
def _(operation: operations.QuantizedNormalization, how: Lowering) -> Iterator[Lowered]:
    normalization, quantization = operation.members
    lowered = _normalization(normalization, how, _row_quantization(quantization, how, None))
    yield lowered._replace(kernel=f"{lowered.kernel} + quantize rows")


def _normalization(operation: operations.RowNormalization, how: Lowering, follower: Step | None = None) -> Lowered:
    output = how.stage_of(operation).evaluator
    step = rows_step(operation.kernel, operation.values, operation.epsilon, output, how.threads, follower)
    return Lowered(step, "softmax" if isinstance(operation.kernel, Softmax) else "normalize", "float")


@lower.register
def _(operation: operations.WeightPacking, how: Lowering) -> Iterator[Lowered]:
    packed = operation.packed
    assert isinstance(packed.multiplier, DenseMultiplier)
    step = packed.multiplier.pack_step(operation.source, packed.panels, operation.sums, how.threads)
    yield Lowered(step, "pack weights", _float_or("int8", operation.source))


@lower.register
def _(operation: operations.AlongAxis, how: Lowering) -> Iterator[Lowered]:
    kernel, values = operation.kernel, operation.values
    yield Lowered(kernel.step(values, operation.out, how.threads), str(kernel), _float_or("integer", values))


@lower.register
def _(operation: operations.Gathering, how: Lowering) -> Iterator[Lowered]:
    step = gather_step(how.isa, operation.values, operation.indices, operation.out, operation.fault, how.threads)
    yield Lowered(step, "check" if operation.is_check else "gather", _float_or("integer", operation.values))


@lower.register
def _(operation: operations.BlockLookUp, how: Lowering) -> Iterator[Lowered]:
    step = look_up_step(operation.panels, operation.indices, operation.out, operation.fault, how.threads)
    yield Lowered(step, f"gather, {operation.panels.layout.bits}-bit blocks", "int8")


@lower.register
def _(operation: operations.Scattering, how: Lowering) -> Iterator[Lowered]:
    step = scatter_step(how.isa, operation.out, operation.coordinates, operation.updates, operation.fault)
    yield Lowered(step, "scatter", _float_or("integer", operation.out))


@lower.register
def _(operation: operations.RangeQuantization, how: Lowering) -> Iterator[Lowered]:
    values = operation.values
    ranges, is_tracked = operation.tracked or operation.ranges, operation.tracked is not None
    find, quantize = dynamic_quantize_steps(
        how.isa, values.ref, values.size, ranges, operation.results, how.threads, is_tracked=is_tracked
    )
    if find:
        yield Lowered(find, "find range", "int8")
    yield Lowered(quantize, "quantize to range", "int8")


@lower.register
def _(operation: operations.RowQuantization, how: Lowering) -> Iterator[Lowered]:
    yield Lowered(_row_quantization(operation, how, how.threads), "quantize rows", "int8")


def _row_quantization(operation: operations.RowQuantization, how: Lowering, threads: int | None) -> Step:
    values, rows = operation.values, how.rows_of(operation.values.shape)
    return quantize_rows_step(how.isa, values, operation.codes, operation.scales, rows, threads, operation.scheme)


@lower.register
def _(operation: operations.Recurrence, how: Lowering) -> Iterator[Lowered]:
    product = next(each for each in operation.body if isinstance(each, operations.MatrixProduct))
    step = Rounds([_one_round(each, operation.rounds, how) for each in operation.body], operation.rounds)
    yield Lowered(step, f"recurrence, {product.right.weights}", _float_or("int8", product.left))


def _one_round(operation: PlanOperation, rounds: int, how: Lowering) -> Step:
    if isinstance(operation, operations.AlongAxis):
        return operation.kernel.round(operation.values, operation.out, rounds)
    assert isinstance(operation, Staged)
    formula, out = operation.stage
    assert out.is_dense
    if not isinstance(operation, operations.MatrixProduct):
        return elementwise_round(how.isa, formula, out, how.threads)
    left, stage = Activations.matrix(operation.left), how.stage_of(operation)
    planes = Planes.of_round(operation.left, operation.right_batch, out.shape[:-2])
    return gemm_step(how.isa, left, operation.right, planes, stage, how.threads)


@lower.register
def _(operation: operations.Placement, how: Lowering) -> Iterator[Lowered]:
    yield from ()
