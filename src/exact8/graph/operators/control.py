"""Control flow."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

from exact8.numerics import Array

from ..registry import operator

Subgraph: TypeAlias = Callable[..., list[Array]]


@operator("If", host=True)
def if_(condition: Array, *captured: Array, then_branch: Subgraph, else_branch: Subgraph) -> list[Array]:
    if condition.size != 1:
        raise ValueError(f"its condition has shape {condition.shape}, and must be one element")
    return (then_branch if condition.item() else else_branch)(*captured)
