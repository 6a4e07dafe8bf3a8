"""A float product, a softmax and a second product become one kernel, and the scores are never stored."""

from __future__ import annotations

from dataclasses import replace

from exact8.kernels.matmul.attention import MAX_HEAD_BYTES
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
    if keys.shape[-1] * (keys.shape[-2] + values.shape[-1]) * keys.dtype.itemsize > MAX_HEAD_BYTES:
        return Mismatch(f"a head has over {MAX_HEAD_BYTES >> 20} MiB of keys and values")
    return FusedAttention(
        first.left, keys, values, first.stage.formula, softmax.stage.formula,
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


def _computed_floats(product: MatrixProduct, flow: Dataflow) -> View | None:
    """The right operand before it was packed, if it is float32 that a run computes."""
    match flow.writers(product.right.weights.panels):
        case [WeightPacking(source=source)] if source.dtype.kind == "f" and source.size:
            return source
    return None
