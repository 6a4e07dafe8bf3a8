"""Joins neighbouring operations into one step, so that threads do not wait for each other between them."""

from __future__ import annotations

from ..operations import (
    MatrixProduct,
    PlanOperation,
    QuantizedNormalization,
    RowNormalization,
    RowQuantization,
    SiblingProducts,
)


def with_neighbours_joined(operations: list[PlanOperation]) -> list[PlanOperation]:
    """It comes after the rules, which ask for the one producer of a tensor."""
    joined: list[PlanOperation] = []
    for operation in operations:
        if joined and (both := _siblings(joined[-1], operation) or _quantized_rows(joined[-1], operation)):
            joined[-1] = both
        else:
            joined.append(operation)
    return joined


def _siblings(last: PlanOperation, product: PlanOperation) -> PlanOperation | None:
    if not isinstance(last, MatrixProduct | SiblingProducts) or not isinstance(product, MatrixProduct):
        return None
    elders = last.members if isinstance(last, SiblingProducts) else (last,)
    written = {elder.stage.out.ref.buffer for elder in elders}
    if not product.left.is_same(elders[0].left) or any(ref.buffer in written for ref in product.reads()):
        return None
    return SiblingProducts((*elders, product))


def _quantized_rows(last: PlanOperation, quantization: PlanOperation) -> PlanOperation | None:
    if not isinstance(last, RowNormalization) or not isinstance(quantization, RowQuantization):
        return None
    return QuantizedNormalization((last, quantization)) if quantization.values.is_same(last.stage.out) else None
