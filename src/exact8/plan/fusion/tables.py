"""A costly function of one 8-bit code, in any formula, becomes a table of its 256 results."""

from __future__ import annotations

from dataclasses import replace

from exact8.kernels.formula.tables import with_tables

from ..operations import PlanOperation, Stage, Staged
from .dataflow import Dataflow


def code_tables(operation: PlanOperation, flow: Dataflow) -> PlanOperation | None:
    if not isinstance(operation, Staged):
        return None
    formula = with_tables(flow.isa, operation.stage.formula)
    return None if formula is operation.stage.formula else replace(operation, stage=Stage(formula, operation.stage.out))
