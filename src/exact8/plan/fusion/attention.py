"""A float product, a softmax and a second product become one kernel, and the scores are never stored."""

from __future__ import annotations

import math
from dataclasses import replace

from exact8.kernels.rows.normalization import Softmax
from exact8.kernels.view import View
from exact8.sizes import same, same_shape

from ..operations import Elementwise, FusedAttention, MatrixProduct, PlanOperation, RowNormalization, WeightPacking
from .dataflow import Dataflow, Mismatch


def attention(second: PlanOperation, flow: Dataflow) -> PlanOperation | Mismatch | None:
    if not isinstance(second, MatrixProduct) or not (values := _computed_floats(second, flow)):
        return None
    softmax = flow.producer(second.left)
    if not isinstance(softmax, RowNormalization) or softmax.kernel != Softmax(flow.isa):
        return None
    first = flow.producer(softmax.values)
    if not isinstance(first, MatrixProduct) or not (keys := _computed_floats(first, flow)):
        return Mismatch("the softmax does not read a product of two computed float32 tensors as it stands")
    if not flow.is_read_once(softmax.values) or not flow.is_read_once(second.left):
        return Mismatch("something else reads the scores or the probabilities")
    if not same_shape(second.left.shape[:-1], second.stage.out.shape[:-1]):
        return Mismatch("the values have a larger batch than the scores")
    return FusedAttention(
        second.stage.out.shape[:-2], first.left, keys, values, first.stage.formula, softmax.stage.formula,
        stage=second.stage, origin=second.origin, why_float=second.why_float,
    )  # fmt: skip


def scaled_keys(fused: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    """PyTorch exports attention with half of its scale on the keys. A decoder would copy them all for each token."""
    if not isinstance(fused, FusedAttention) or not isinstance(scaling := flow.producer(fused.keys), Elementwise):
        return None
    formula = scaling.stage.formula
    keys, factor = [term.loaded for term in formula.inputs] if formula.operation == "multiply" else (None, None)
    if not keys or not factor or not same_shape(keys.shape, fused.keys.shape) or not same(factor.size, 1):
        return None
    return replace(fused, keys=keys, key_factor=factor.ref)


def shared_heads(fused: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    """Models repeat each head of keys and values for a group of query heads. The kernel reads it where it is."""
    if not isinstance(fused, FusedAttention) or len(fused.batch) != 2 or len(fused.keys.shape) != 4:
        return None
    keys, values = _repeated(fused.keys.transpose((0, 1, 3, 2)), flow), _repeated(fused.values, flow)
    if not keys or not values or not same_shape(keys.shape[:3], values.shape[:3]):
        return None
    (batch, heads), groups, matrix = fused.batch, keys.shape[1:3], fused.queries.shape[-2:]
    if not same(heads, math.prod(groups)):
        return None
    queries = fused.queries.broadcast_to((batch, heads, *matrix)).reshape((batch, *groups, *matrix))
    keys = keys.transpose((0, 1, 2, 4, 3))
    return replace(fused, batch=(batch, *groups), queries=queries, keys=keys, values=values) if queries else None


def _repeated(heads: View, flow: Dataflow) -> View | None:
    """What they were copied from, as [batch, head, repeat, position, feature]."""
    match flow.writers(heads.ref):
        case [Elementwise(stage=(formula, out))] if formula.loaded and len(out.shape) == 5:
            joined = out.reshape((out.shape[0], out.shape[1] * out.shape[2], *out.shape[3:]))
            return formula.loaded.broadcast_to(out.shape) if joined and joined.is_same(heads) else None
    return None


def _computed_floats(product: MatrixProduct, flow: Dataflow) -> View | None:
    """The right operand before it was packed, if it is float32 that a run computes."""
    match flow.writers(product.right.weights.panels):
        case [WeightPacking(source=source)] if source.dtype.kind == "f" and source.size:
            return source
    return None
