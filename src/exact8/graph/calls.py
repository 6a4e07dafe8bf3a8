"""Calls operators: to trace them, or to get their results at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from exact8.numerics import Array
from exact8.plan.binding import Plan, PlanError

from .model import ModelError, Node
from .registry import operator_of
from .tracing.tensor import Tensor
from .tracing.trace import ModelResources, Trace

INPUT_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, MemoryError)
"""What operators raise when a model's nodes do not fit together or do not fit its inputs."""


def blame(node: Node | None, error: Exception) -> ModelError:
    node = error.origin if isinstance(error, PlanError) else node
    return ModelError(f"{node}: {error}" if node else str(error))


class Call:
    """A node bound to its operator."""

    def __init__(self, node: Node) -> None:
        self.node, self.operator = node, operator_of(node)
        self._call, self.signature = self.operator.bind(node), node.signature()
        self.value_positions = [
            index for index, name in enumerate(node.inputs) if name and self.operator.by_value(index)
        ]

    def trace(self, inputs: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
        arguments: list[Any] = list(inputs)
        for position in self.value_positions:
            tensor = arguments[position]
            is_open = tensor.sizes is not None and self.operator.takes_open_sizes(position, tensor.dtype)
            arguments[position] = tensor.sizes if is_open else tensor.pinned().value
        return self._call(arguments)

    def on_host(self, inputs: Sequence[Array | None]) -> list[Array]:
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(result, order="C") for result in self._call(inputs)]
        except INPUT_ERRORS as error:
            raise blame(self.node, error) from error

    def evaluate(self, resources: ModelResources, inputs: Sequence[Array | None]) -> list[Array]:
        """The results for known inputs. What NumPy could compute differently on another CPU runs in kernels."""
        if self.operator.host:
            return self.on_host(inputs)
        trace = Trace(resources)
        trace.scope.subject = self.node
        try:
            with trace.recording():
                outputs = self.trace([None if value is None else Tensor.constant(value) for value in inputs])
                outputs = tuple(output.plain() for output in outputs[: len(self.node.outputs)])
                for output in outputs:
                    if output.value is None:
                        output.store_in(trace.new_argument(output.dtype, output.shape))
            computed = iter(_run_once(trace) if trace.arguments else [])
        except INPUT_ERRORS as error:
            raise blame(self.node, error) from error
        return [next(computed) if output.value is None else output.value for output in outputs]


def _run_once(trace: Trace) -> list[Array]:
    bound = Plan(trace, trace.isa, trace.resources.threads).bind()
    assert bound
    return bound.run([])
