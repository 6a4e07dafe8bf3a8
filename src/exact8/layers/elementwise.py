"""What the operators that are one formula have in common."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TypeAlias

from exact8.isa import current_isa
from exact8.kernels.formula.terms import Term
from exact8.plan.operations import Elementwise, Stage

from .checks import TensorInfo, TensorLike
from .layer import Job, Layer, argument_view

Checked: TypeAlias = tuple[list[TensorInfo], TensorInfo, Term]
"""The inputs, the result and the formula."""


def load(index: int, info: TensorInfo) -> Term:
    return Term.load(argument_view(index, info))


def formula_layer(description: str, check: Callable[..., Checked], inputs: Mapping[str, TensorLike]) -> Layer:
    infos, isa = check(*inputs.values())[0], current_isa()

    def plan(*given: TensorInfo) -> Job:
        _, result, formula = check(*given)
        return Job((result,), [Elementwise(stage=Stage(formula, argument_view(len(given), result)))])

    dtypes = {name: info.dtype for name, info in zip(inputs, infos, strict=True)}
    return Layer(isa, dtypes, plan, description=description)
